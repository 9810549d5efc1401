"""Finds the batch that a failure was in: which micro-batch, which samples, and how to save it."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._data.incident import FailingSamples, MicroBatch
from .._replay import Outline, Tensors, batch_of, micro_batch_at, save_batch
from .._store import Attachments, Snapshot
from .diagnosis import Explanation
from .names import Names
from .snapshots import snapshot_of
from .step import Phase, Step, WatchedCall


class FailingBatch(NamedTuple):
    micro_batch: MicroBatch | None = None
    samples: FailingSamples | None = None
    attachments: Attachments = Attachments()


def failing_batch(step: Step, outline: Outline, explanation: Explanation, names: Names) -> FailingBatch:
    if step.call_count:
        return _among_calls(step, explanation.order)
    with torch.inference_mode(False):
        return _in_the_outline(step, outline, explanation, names)


def _in_the_outline(step: Step, outline: Outline, explanation: Explanation, names: Names) -> FailingBatch:
    origin, order = explanation.origin, explanation.order
    micro_batch = samples = None
    if order is not None and step.passes > 1:
        number = step.passes_before + micro_batch_at(outline, order)
        is_over = step.phase is Phase.CHECKING
        micro_batch = MicroBatch(min(number, step.passes - 1), step.passes) if is_over else MicroBatch(number, None)
    batch = batch_of(outline, order)
    more: dict[str, Any] = {"others": batch.others}
    if batch.items is not None:
        more["indices"] = list(batch.items.indices)
        if origin is not None and (rows := batch.rows_of(origin)):
            samples = FailingSamples(rows, batch.items)
    if not (batch.args or batch.kwargs or batch.others):
        return FailingBatch(micro_batch, samples)
    is_in_the_call = origin is not None and origin.phase in ("input", "forward") and origin.module is not None
    snapshot = snapshot_of(outline, batch.first, names.model_of(outline.entries), not is_in_the_call)
    files = Attachments(partial(save_batch, (batch.args, batch.kwargs), more), None if outline.obstacle else snapshot)
    return FailingBatch(micro_batch, samples, files)


def _among_calls(step: Step, order: int | None) -> FailingBatch:
    if not step.calls:
        return FailingBatch()
    call = _call_at(step.calls, order)
    micro_batch = None
    if order is not None and step.call_count > 1:
        micro_batch = MicroBatch(call.number, step.call_count if step.phase is Phase.CHECKING else None)
    if call.state is None:
        return FailingBatch(micro_batch, None, batch_file_of(call))
    snapshot = Snapshot(call.state.save_snapshot, function=None if call.state.archive.trainer else "compute_loss")
    files = Attachments(partial(_save_arguments, call), snapshot)
    return FailingBatch(micro_batch, None, files)


def _call_at(calls: list[WatchedCall], order: int | None) -> WatchedCall:
    """Returns the call whose forward or backward pass was running when a trace had reached `order`."""
    starts = [(call.arguments.order, call) for call in calls]
    starts += [(call.loss.backward.order, call) for call in calls if call.loss and call.loss.backward]
    begun = [(start, call) for start, call in starts if order is not None and start < order]
    return max(begun, key=lambda each: each[0])[1] if begun else calls[0]


def batch_file_of(call: WatchedCall) -> Attachments:
    return Attachments(partial(_save_arguments, call))


def batch_file_in(outline: Outline) -> Attachments:
    """Returns the attachment that saves the outline's last micro-batch."""
    with torch.inference_mode(False):
        batch = batch_of(outline, None)
    return Attachments(partial(save_batch, (batch.args, batch.kwargs), {"others": batch.others}))


def _save_arguments(call: WatchedCall, path: Path) -> set[str]:
    arguments = Tensors([]).operands_of(call.arguments)
    if arguments is None:
        raise ValueError("the batch was too large to keep, or was made by an earlier call")
    return save_batch(arguments, {}, path)
