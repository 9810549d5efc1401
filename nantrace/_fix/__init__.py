"""Finds a fix for a step by trying it. It holds `find_fix`, and the search for a run's verified fix."""

from .experiments import repeat, try_fixes
from .find_fix import find_fix
from .naming import names_to_paste
from .search import FixSearch, Remedy, outermost, scaler_device
from .shared import SharedSearch
from .trials import experiment

__all__ = ["FixSearch", "Remedy", "SharedSearch", "find_fix", "names_to_paste", "outermost", "scaler_device"]
__all__ += ["experiment", "repeat", "try_fixes"]
