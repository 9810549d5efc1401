"""A run's files: its folder, its reports, and what each of its processes tells the first. It imports no torch."""

from .folder import Folder
from .reports import Attachments, Reports
from .status import StatusFile

__all__ = ["Attachments", "Folder", "Reports", "StatusFile"]
