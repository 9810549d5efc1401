"""Begins the run's history at the first step, and detects whether the job resumes an earlier one."""

import math
from dataclasses import replace

from .._data.history import Mark
from .._data.metrics import StepMetrics
from .._fix import names_to_paste
from .._rerun import is_kept_in_fp32
from .._store import Resume, find_resume
from .._torch.distributed import rank
from .._torch.model import Model, ModelIndex
from .._torch.trainers import step_of_the_running_trainer
from .._wording import rescue, runs
from .session import Session
from .tensorboard import TensorBoard

_FIRST, _LATEST = 3, 200  # of the earlier steps, that the onset's detectors are given


def begin_history(session: Session, first: StepMetrics, model: Model) -> list[StepMetrics]:
    """Gives the `first` step its number in the whole run. Returns the steps before it that matter to an onset."""
    history, resume, trainers_step = session.history, None, first.step or None
    with session.guard("check whether this job was resumed"):
        trainers_step = trainers_step or step_of_the_running_trainer()
        if history.folder is not None and first.checksum is not None:
            resume = find_resume(history.folder, rank(), first.checksum, trainers_step)
    history.begin(rank(), resume.file if resume else None)
    first.step = resume.step if resume else trainers_step or 0
    session.tally.go_on_from(first.step)
    if session.settings.tensorboard:
        with session.guard("write to TensorBoard"):
            history.board = TensorBoard(session.settings.tensorboard, rank(), first.step)
    if resume is None:
        return []
    history.add_mark(Mark(resume.step, "restart", f"The job was resumed at step {resume.step:,}."))
    if not rank():
        session.log.warning("nantrace: %s", runs.resumed(resume.step))
        _warn_of_missing_fixes(session, resume.applied, model)
    return _steps_before(resume, first)


def _warn_of_missing_fixes(session: Session, applied: list[str], model: Model) -> None:
    modules = ModelIndex(model).modules
    if missing := [name for name in applied if name in modules and not is_kept_in_fp32(modules[name])]:
        session.log.warning("nantrace: %s", rescue.missing_after_a_resume(names_to_paste(model, missing)))


def _steps_before(resume: Resume, first: StepMetrics) -> list[StepMetrics]:
    """Rebuilds the metrics of the earlier job's steps.

    The history has only the highest learning rate, so this assumes that the groups kept their proportions.
    """
    steps, highest = resume.earlier, max(first.rates, default=0.0)
    fastest = max(steps, key=lambda each: each.row.rate or 0.0, default=None)
    chosen = {each.row.step: each for each in (*steps[:_FIRST], fastest, *steps[-_LATEST:]) if each is not None}
    unchanged = StepMetrics(0, math.nan, settings=first.settings, in_eval=first.in_eval)
    return [
        replace(
            unchanged,
            step=row.step,
            loss=math.nan if row.loss is None else row.loss,
            scale=row.scale,
            skipped=row.skipped,
            rates=tuple(row.rate * rate / highest for rate in first.rates) if row.rate is not None and highest else (),
            with_state=with_state,
        )
        for _, (row, _, with_state) in sorted(chosen.items())
    ]
