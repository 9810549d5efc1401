"""Defines `nantrace.run`, which does for a block of code what the command does for a script."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._capture import is_tracing, step_in
from .._history import Run, RunContents, run_of
from .._report import NonFiniteError, Report
from .._store import Folder, StatusFile
from .follower import Follower, Host
from .options import RunOptions

_log = logging.getLogger("nantrace")
_running = threading.Lock()


@contextmanager
def run(
    directory: str | os.PathLike[str] | None = None,
    strict: bool = False,
    rescue: bool = False,
    keep_going: bool = False,
) -> Iterator[Run]:
    """Check every step that this thread makes in the block, as `nantrace run` does for a script.

    The model and the optimizer may exist already. Nothing stays patched after the block.

    Args:
        directory: Where to write the history, its page and the reports. With None, nothing is written.
        strict: Raise at the first inf or NaN that gets a report, even if it does no lasting harm.
        rescue: Drop a bad step and continue. If an overflow recurs, apply its verified fix.
        keep_going: Report failures, but never raise.

    Returns:
        A context manager that gives the `Run`, which can be read during the block and after it.

    Raises:
        NonFiniteError: Where the command would stop the script. The weights are then as they were before that step,
            if they could be kept.
        RuntimeError: Another `nantrace.run` or `nantrace.trace` block is running.
        TypeError, ValueError: An argument is invalid.

    Example:
        >>> import nantrace, torch
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), 0.1)
        >>> try:
        ...     with nantrace.run() as run:
        ...         for batch in torch.ones(2, 4), -torch.ones(2, 4):
        ...             optimizer.zero_grad()
        ...             model(batch.log()).mean().backward()
        ...             optimizer.step()
        ... except nantrace.NonFiniteError as error:
        ...     print(error.report.step, error.report.origin.op, len(run.steps))
        1 log 2
    """
    if directory is not None and not isinstance(directory, (str, os.PathLike)):
        raise TypeError(
            f"directory must be a path or None, not {type(directory).__name__}. The model is found for you."
        )
    if strict and (rescue or keep_going):
        raise ValueError(
            "strict stops at the first failure, so rescue and keep_going would never act. Give one of them."
        )
    if is_tracing() or not _running.acquire(blocking=False):
        raise RuntimeError(
            "Another nantrace.run or nantrace.trace block is running in this process, and they cannot nest or overlap. "
            "Remove the inner one: the outer one already checks this code."
        )
    folder = None if directory is None else Folder(Path(directory).expanduser().absolute())
    try:
        step_in()
        if folder is not None:
            folder.begin_run(_log)
        yield from _RunBlock(RunOptions("", keep_going=keep_going, rescue=rescue, strict=strict), folder).follow()
    finally:
        if folder is not None:
            folder.end_run()
        _running.release()


class _RunBlock:
    def __init__(self, options: RunOptions, folder: Folder | None) -> None:
        self._options, self._has_raised = options, False
        self._follower = Follower(options, StatusFile(), Host(folder, _log, self._raise))

    def _raise(self, report: Report) -> None:
        self._has_raised = True
        raise NonFiniteError(report)

    def _contents(self) -> RunContents:
        session = self._follower.session
        return RunContents(session.history.histories(), session.reports.all)

    def follow(self) -> Iterator[Run]:
        shown = run_of(self._contents)
        try:
            yield shown
        except BaseException as error:
            self._end(shown, error)
            raise
        self._end(shown, None)
        session = self._follower.session
        is_harm = self._follower.has_stopped or (session.tally.has_corrupted_weights and not self._options.keep_going)
        if session.reports.failures and (self._options.strict or (is_harm and not self._has_raised)):
            raise NonFiniteError(session.reports.failures[-1])

    def _end(self, shown: Run, error: BaseException | None) -> None:
        """Afterwards the `Run` holds only plain data."""
        follower = self._follower
        has_given_way = follower.is_disabled  # to a trace or a watch inside the block
        try:
            follower.end_thread(None if isinstance(error, NonFiniteError) else error)
        finally:
            follower.disable()
        _log.info("nantrace: %s", follower.summary(failed_elsewhere=has_given_way))
        contents = self._contents()
        shown._contents = lambda: contents
        follower.session.history.release()
