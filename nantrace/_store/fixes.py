"""Reads the precision fixes that `--fix` applies, and collects them in one file as a run verifies them."""

import json
from pathlib import Path

from .._data import storage
from .._data.diagnosis import Diagnosis
from .folder import FIXES, Folder, report_files

Fixes = dict[str, str | None]  # the modules to keep in fp32, each with its class if that is known
_FORMAT, _VERSION = "nantrace-fixes", 1


def write_fixes(folder: Path, fixes: Fixes) -> None:
    content = json.dumps({"format": _FORMAT, "version": _VERSION, "fp32_modules": fixes}, indent=1).encode()
    folder.mkdir(parents=True, exist_ok=True)
    storage.write_atomically(folder / FIXES, lambda file: file.write(content))


def read_fixes(path: Path) -> Fixes:
    """Reads the fixes of a report or of a run's folder. Raises OSError or ValueError if there are none."""
    fixes: Fixes = {}
    for file in [*report_files(path), *path.glob(FIXES)] if path.is_dir() else [path]:
        fixes |= _gathered_in(file) if file.name == FIXES else _proven_in(storage.read(file))
    if not fixes:
        earlier = next((each for each in Folder(path).earlier_runs() if (each / FIXES).exists()), None)
        remedy = "Give the folder or the .json of a run that printed --fix."
        if earlier is not None:
            remedy = f"An earlier run has one: give {str(earlier)!r}."
        raise ValueError(f"{str(path)!r} contains no verified precision fix. {remedy}")
    return fixes


def _proven_in(report: Diagnosis) -> Fixes:
    types = {module.name: module.type for module in report.modules}
    return {name: types.get(name) for name in report.fix.fp32_modules} if report.fix and report.fix.verified else {}


def _gathered_in(file: Path) -> Fixes:
    try:
        content = json.loads(file.read_bytes())
        if (content["format"], content["version"]) == (_FORMAT, _VERSION):
            return {name: kind and str(kind) for name, kind in content["fp32_modules"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise ValueError(f"{str(file)!r} is damaged, or was not written by this nantrace. Give a report's .json instead.")
