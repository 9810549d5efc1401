"""Saves the weights that a failed step of a script began with, so that `replay` can load that step later."""

import shutil
from pathlib import Path

from torch import nn

from .._replay import Archive, CallState, Entry, Outline
from .._store import Snapshot
from .._torch.model import Model, ModelIndex, NamedRoots
from .._torch.randomness import RandomState, devices_of, global_sources
from .._torch.tensors import local

_MOST_BYTES, _SHARE_OF_THE_DISK = 2 << 30, 0.25  # unless a snapshot has been asked for


def snapshot_of(outline: Outline, first: Entry | None, found: Model, needs_the_function: bool) -> Snapshot | None:
    """Returns the step's snapshot, or None if the whole model is not available. `first` received the batch."""
    model = _as_the_user_gives_it(found)
    if first is None or model is None or (index := ModelIndex(model)).is_sharded():
        return None
    tensors = {id(each): each for _, _, each in index.parameters()} | {id(each): each for _, each in index.buffers()}
    if any(local(each) is not each or each.is_meta for each in tensors.values()):
        return None
    random = RandomState(global_sources(devices_of(index)))
    random.states.update(first.random.states if first.random else {})
    archive = Archive(model, trainable_only=False)
    archive.trainer, archive.called = "run", _name_of(first.unit, index)
    training = {id(module): module.training for module in index.modules.values()}
    call = CallState(random, outline.state, training, first.modes.autocast, archive)
    names = () if isinstance(model, nn.Module) else tuple(model)
    nbytes = sum(each.nbytes for each in tensors.values())
    function = "your_loss_function" if needs_the_function or archive.called is None else None
    return Snapshot(call.save_snapshot, nbytes, names, function)


def _as_the_user_gives_it(found: Model) -> Model | None:
    """Leaves out modules with no state, such as a loss."""
    if not isinstance(found, NamedRoots):
        return None
    roots = {name: root for name, root in found.items() if [*root.parameters(), *root.buffers()]}
    if len(roots) < 2:
        return next(iter(roots.values()), None)
    main = type(ModelIndex(roots[""]).modules[""]).__name__ if "" in roots else ""
    return {name or ("model" if main in roots else main): root for name, root in roots.items()}


def _name_of(unit: object, index: ModelIndex) -> str | None:
    inner = ModelIndex(unit).modules.get("") if isinstance(unit, nn.Module) else None
    return index.names.get(id(inner))


def fits(snapshot: Snapshot, folder: Path) -> bool:
    return snapshot.nbytes < min(_MOST_BYTES, _SHARE_OF_THE_DISK * shutil.disk_usage(folder).free)
