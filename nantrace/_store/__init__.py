"""Manages a run's files: its folder, its history, its reports and its status file. It imports no torch."""

from .fixes import Fixes, read_fixes, write_fixes
from .folder import Folder, report_files
from .history import HistoryWriter, draw_page
from .history_format import history_files, read_histories
from .reports import Attachments, Reports, Snapshot
from .resume import Resume, find_resume
from .status import StatusFile

__all__ = ["Attachments", "Folder", "HistoryWriter", "Reports", "Resume", "Snapshot", "StatusFile"]
__all__ += ["draw_page", "find_resume", "history_files", "read_histories", "report_files"]
__all__ += ["Fixes", "read_fixes", "write_fixes"]
