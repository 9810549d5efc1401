"""Recognizes a resumed job by its weights, and brings its earlier history and reports back into the folder."""

from pathlib import Path
from typing import IO, NamedTuple

from .._data.failures import Attempt
from .folder import Folder, open_history
from .history_format import FILE_NAME, MAX_BYTES, ResumePoint, StoredStep, checksum_text, history_files, read_history

_EARLIER_RUNS = 16  # that are looked at, the latest first


class Resume(NamedTuple):
    step: int
    file: IO[bytes]  # the history, open and locked
    earlier: list[StoredStep]  # the steps before, of the same optimizer
    applied: list[str]  # the modules that a rescue had kept in fp32


def find_resume(folder: Folder, rank: int | None, checksum: int, trainers_step: int | None) -> Resume | None:
    """Finds the earlier job that had the weights with this `checksum`. It skips a file that cannot be read."""
    for path in _candidates(folder, rank):
        with Attempt():
            if path.stat().st_size > MAX_BYTES or checksum_text(checksum).encode() not in path.read_bytes():
                continue
            reader = read_history(path)
            if not (places := reader.places_of(checksum)):
                continue
            if (place := _choose(places, trainers_step)) is None:
                return None
            if (file := open_history(folder.bring_back(path, rank))) is not None:
                reader.go_back_to(place.step)
                earlier = [each for each in reader.steps if each.optimizer == place.optimizer]
                return Resume(place.step, file, earlier, list(dict.fromkeys(reader.applied)))
    return None


def _candidates(folder: Folder, rank: int | None) -> list[Path]:
    found: list[Path] = []
    with Attempt():
        for each in (folder.path, *folder.earlier_runs()[:_EARLIER_RUNS]):
            found += history_files(each)
    wanted = None if rank is None else str(rank)
    return [path for path in found if (match := FILE_NAME.fullmatch(path.name)) and match[1] == wanted]


def _choose(places: list[ResumePoint], trainers_step: int | None) -> ResumePoint | None:
    """Returns the step to resume from, or None for a fresh start. Skipped steps share weights, so several may match."""
    for place in places:
        if place.step and place.step == trainers_step:
            return place
    return None if any(place.step == 0 for place in places) else places[-1]
