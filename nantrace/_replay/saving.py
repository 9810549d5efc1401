"""Writes the two files that `replay` reads. `docs/format.md` describes them.

Each function that saves returns the classes of the objects that it could not save.
"""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._data.storage import write_atomically
from .._rerun import current_autocast
from .._torch.model import Model, ModelIndex
from .._torch.randomness import RandomState
from .._torch.tensors import dtype_name
from .packing import Packer
from .state import ModuleState


def save_batch(arguments: tuple[Any, Any], more: dict[str, Any], path: Path) -> set[str]:
    packer = Packer()
    (args, kwargs), form = packer.pack(arguments)
    content = {"args": args, "kwargs": kwargs, "form": form, **packer.pack(more)[0]}
    _save(content, path)
    return packer.dropped


class CallState(NamedTuple):
    """The state that a step began with."""

    random: RandomState
    models: ModuleState
    training: dict[int, bool]  # by the module's id
    autocast: dict[str, torch.dtype]
    archive: "Archive"

    def save_snapshot(self, path: Path) -> set[str]:
        return self.archive.save_snapshot(self, path)


class Archive:
    def __init__(self, model: Model, trainable_only: bool) -> None:
        self.model, self.trainable_only = model, trainable_only
        self.trainer = ""
        self.called: str | None = None  # under `run`, the module that was given the batch
        self._trainer_autocast: dict[str, torch.dtype] = {}

    def record_trainer(self, style: str, autocast: AbstractContextManager[Any]) -> None:
        """Records how `replay` should call the model: as "lightning", "transformers" or "transformers with count"."""
        with autocast:
            self.trainer, self._trainer_autocast = style, current_autocast()

    def save_snapshot(self, call: CallState, path: Path) -> set[str]:
        """Saves the current weights, with the buffers, modes and random state that this call began with."""
        index, random, packer = ModelIndex(self.model), dict(call.random.states), Packer()
        state, frozen = state_of(index), {id(p) for _, _, p in index.parameters() if not p.requires_grad}
        omitted = {
            key: list(value.shape) for key, value in state.items() if self.trainable_only and id(value) in frozen
        }
        copied = (each for each in call.models.buffers if each.name in each.table and not each.is_stale)
        before = {id(each.table[each.name]): each.before for each in copied}
        listed = set(map(id, state.values()))
        others = {
            ".".join(filter(None, label[1:])): buffer for label, buffer in index.buffers() if id(buffer) not in listed
        }
        content, _ = packer.pack(
            {
                "state_dict": {key: before.get(id(value), value) for key, value in state.items() if key not in omitted},
                "frozen": omitted,
                "buffers": {key: before.get(id(buffer), buffer) for key, buffer in others.items()},
                "rng_state": random.pop("cpu"),
                "python_rng_state": random.pop("python"),
                "numpy_rng_state": [x.tolist() if hasattr(x, "tolist") else x for x in random.pop("numpy", ())],
                "device_rng_states": random,
                "training": {name: call.training.get(id(module), True) for name, module in index.modules.items()},
                "autocast": {device: dtype_name(dtype) for device, dtype in call.autocast.items()},
                "trainer": self.trainer,
                "called": self.called,
                "trainer_autocast": {device: dtype_name(dtype) for device, dtype in self._trainer_autocast.items()},
            }
        )
        _save(content, path)
        return packer.dropped


def prefix_of(root: str) -> str:
    return f"{root}." if root else ""


def state_of(index: ModelIndex) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for name, root in index.roots().items():
        state.update(root.state_dict(prefix=prefix_of(name), keep_vars=True))
    return state


def _save(content: Any, path: Path) -> None:
    """Saves the content with checksums, whatever the script has chosen for its own files."""
    chosen = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        write_atomically(path, lambda file: torch.save(content, file))
    finally:
        torch.serialization.set_crc32_options(chosen)
