"""Defines `replay`, which turns a saved step back into a function."""

import inspect
import os
import warnings
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._data import storage
from .._data.diagnosis import Diagnosis
from .._data.failures import Attempt
from .._data.formats import FORMATS
from .._rerun import Modes, Rerun, Saved, drawing_from, loss_in
from .._torch import private
from .._torch.containers import map_tensors
from .._torch.model import Model, ModelIndex
from .._torch.patching import patch
from .._torch.randomness import RandomState, devices_of, global_sources, undrawn
from .._torch.tensors import local
from .layout import can_be_copied
from .saving import prefix_of, state_of
from .unpacking import Unpacker

_HALVES = ("float16", "bfloat16")


def replay(
    path: str | os.PathLike[str], model: Model, compute_loss: Callable[..., Any] | None = None
) -> Callable[[], Tensor]:
    """Load a step that `run` or `watch` saved into `model`, and return a function that runs it and returns its loss.

    Every call has the step's own batch, buffers, train mode, autocast and random state.

    Args:
        path: The step's `.json`, with its `.batch.pt` and `.snapshot.pt` beside it.
        model: The model, built as it was in that run. Its weights are replaced.
        compute_loss: After `watch`, the function that was watched; after a callback, leave it out. After `run`, a
            function that takes the model's arguments and then the rest of the batch, such as the labels. If you leave
            it out there, the model is called, and its output is returned.

    Returns:
        A function of no arguments, for `trace`, `find_fix` or `compare`.

    Raises:
        FileNotFoundError: One of the step's three files is missing.
        ValueError: A file is damaged, or the model does not match the snapshot.
        TypeError: The step needs `compute_loss`, and none was given.

    Example:
        >>> import nantrace, tempfile, torch
        >>> model, folder = torch.nn.Linear(4, 1), tempfile.mkdtemp()
        >>> def compute_loss(x):
        ...     return model(x.log()).mean()
        >>> watched = nantrace.watch(compute_loss, model, directory=folder, snapshot=True)
        >>> watched(-torch.ones(2, 4)).backward()
        >>> watched.close()
        >>> model = torch.nn.Linear(4, 1)  # built afresh, as in a later process
        >>> step = nantrace.replay(f"{folder}/step-000000.json", model, compute_loss)
        >>> step().item()
        nan
    """
    path, index = Path(path).expanduser(), ModelIndex(model)
    if compute_loss is not None and not callable(compute_loss):
        raise TypeError(f"compute_loss must be the function that was watched, not a {type(compute_loss).__name__}.")
    report = storage.read(path)
    why = (
        "The weights from before that update were already overwritten when the failure was found, so trace the "
        "optimizer's step instead."
    )
    if not report.origin or report.origin.phase != "optimizer":
        why = "Run again with --snapshot, or watch(..., snapshot=True), and keep the step's files together."
    snapshot = _load(path.with_suffix(".snapshot.pt"), "snapshot", "state_dict", why)
    batch = _load(path.with_suffix(".batch.pt"), "batch", "args", "Keep the step's files together.")
    _check_match(snapshot, index, path)
    step = _LoadedStep(index, snapshot, batch, compute_loss)
    _load_weights(snapshot, index)
    step.buffers = _copies_of_buffers(index)
    if "autocast" not in snapshot:
        step.infer_autocast(report, model)
    return partial(_LoadedStep.run, step, step.function)  # where a rerun can reach the function's state


def _copies_of_buffers(index: ModelIndex) -> list[Saved]:
    tables = map(private.buffers_of, index.modules.values())
    found = ((table, name, buffer) for table in tables for name, buffer in table.items() if can_be_copied(buffer))
    return [Saved(table, name, buffer, buffer.detach().clone()) for table, name, buffer in found]


def _load(path: Path, what: str, key: str, remedy: str) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"This step has no {what}: there is no file {str(path)!r}. {remedy}")
    with Attempt():
        _check_sums(path)
        content: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        if key in content:
            return content
    raise ValueError(f"{str(path)!r} is damaged, or is not a {what} that nantrace wrote. Copy it again.")


def _check_sums(path: Path) -> None:
    """Verifies the file's checksums, which `torch.load` does not do.

    Torch writes a checksum of 0 when it is told to compute none.
    """
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.CRC:
                with archive.open(member) as file:
                    while file.read(1 << 24):  # it raises at the end, if the sum is wrong
                        pass


def _check_match(snapshot: dict[str, Any], index: ModelIndex, path: Path) -> None:
    saved: dict[str, Any] = {key: getattr(value, "shape", None) for key, value in snapshot["state_dict"].items()}
    saved |= snapshot.get("frozen", {})
    own = state_of(index)
    faults = [f"it has no {key}" for key in saved if key not in own]
    faults += [f"the snapshot has no {key}" for key in own if key not in saved]
    for key, value in own.items():
        if saved.get(key) is not None and not nn.parameter.is_lazy(value) and list(value.shape) != list(saved[key]):
            faults.append(f"its {key} has shape {list(value.shape)}, not {list(saved[key])}")
    if faults:
        more = f", and {len(faults) - 3} more differences" if len(faults) > 3 else ""
        raise ValueError(
            f"The model does not match the snapshot of {str(path)!r}: {'; '.join(faults[:3])}{more}. "
            "Build it as that run did. It was not changed."
        )


def _load_weights(snapshot: dict[str, Any], index: ModelIndex) -> None:
    saved = snapshot["state_dict"]
    for key, value in state_of(index).items():  # a trainer may have made it a half-precision model
        if isinstance(value, Tensor) and local(value) is value and key in saved and saved[key].dtype != value.dtype:
            value.grad, value.data = None, value.data.to(saved[key].dtype)
    for name, root in index.roots().items():
        prefix = prefix_of(name)
        root.load_state_dict(
            {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}, strict=False
        )
        root.zero_grad()  # the failed step's gradients are not finite
    for key, buffer in snapshot.get("buffers", {}).items():
        owner, _, name = key.rpartition(".")
        if owner in index.modules and (now := private.buffers_of(index.modules[owner]).get(name)) is not None:
            setattr(index.modules[owner], name, buffer.to(now.device))


class _LoadedStep:
    def __init__(
        self, index: ModelIndex, snapshot: dict[str, Any], batch: dict[str, Any], function: Callable[..., Any] | None
    ) -> None:
        self.index, self.training = index, snapshot.get("training", {})
        self.device = next((p.device for _, _, p in index.parameters() if not p.is_meta), torch.device("cpu"))
        self.unpacker = Unpacker(self.device, ran_on_host=not snapshot["device_rng_states"])
        self.batch = ((batch["args"], batch["kwargs"]), batch.get("form"))
        args, _ = self.unpacker.unpack(*self.batch)
        self.others: list[Tensor] = []
        if snapshot.get("trainer") == "run":
            self.function = function or _called_in(index, snapshot["called"])
            self.others = batch.get("others", []) if function else []
        else:
            self.function = function or _as_the_trainer_did(index, snapshot.get("trainer"), args)
        if self.unpacker.lacking:
            warnings.warn(f"The replayed batch lacks {'; '.join(sorted(self.unpacker.lacking))}.", stacklevel=3)
        dtypes = snapshot.get("autocast", {}) | ({} if function else snapshot.get("trainer_autocast", {}))
        dtype = dtypes.get(self.device.type) or next(iter(dtypes.values()), None)  # it may have run on another device
        self.autocast = {self.device.type: getattr(torch, dtype)} if dtype in FORMATS else {}
        self.random = _random_state(snapshot, index)
        self.buffers: list[Saved] = []

    def infer_autocast(self, report: Diagnosis, model: Model) -> None:
        """Infers the autocast setting, which the first release did not save.

        Autocast was on if the layers ran in half precision then, and do not now.
        """
        then = {m.layer.activation.dtype for m in report.modules if m.layer.activation}.intersection(_HALVES)
        if then:
            with Rerun(model, [self.function]) as rerun:
                layers = rerun.trace(lambda capture: self.run(self.function)).record.layers
            if not any(layer.activation and layer.activation.dtype in _HALVES for layer in layers):
                self.autocast = {self.device.type: getattr(torch, min(then))}

    def run(self, function: Callable[..., Any]) -> Tensor:
        for saved in self.buffers:
            saved.restore()  # in sight of a trace, which may have read what an earlier call left in it
        for name, module in self.index.modules.items():
            module.training = self.training.get(name, True)
        with private.Quiet():  # to a trace, the batch is older than the step
            args, kwargs = self.unpacker.unpack(map_tensors(self.batch[0], torch.clone), self.batch[1])
            others = [tensor.to(self.device, copy=True) for tensor in self.others]
        modes = Modes.now()._replace(autocast=self.autocast)
        with undrawn(devices_of(self.index)), drawing_from(self.random), modes.applied():
            result = function(*args, *others, **kwargs)
        if (loss := loss_in(result)) is None:
            raise TypeError(f"The replayed call returned a {type(result).__name__} with no loss in it.")
        return loss


def _random_state(snapshot: dict[str, Any], index: ModelIndex) -> RandomState:
    devices = devices_of(index)
    random = RandomState(global_sources(devices))
    saved = {"cpu": snapshot["rng_state"], "python": snapshot.get("python_rng_state")}
    saved["numpy"] = tuple(snapshot.get("numpy_rng_state", ())) or None
    for name, state in snapshot["device_rng_states"].items():  # another rank's device may be this process's only one
        saved.update(
            {str(d): state for d in devices if name == str(d) or name.startswith(d.type) and str(d) not in saved}
        )
    random.states.update({name: state for name, state in saved.items() if state is not None and name in random.sources})
    return random


def _called_in(index: ModelIndex, name: str | None) -> nn.Module:
    if name not in index.modules:
        raise TypeError("This step did not begin with a call of the model. Pass compute_loss too.")
    return index.modules[name]


def _as_the_trainer_did(index: ModelIndex, style: str | None, args: Any) -> Callable[..., Any]:
    model: Any = index.modules.get("")
    if style is None and model is not None:  # the first release did not say
        if hasattr(model, "training_step"):
            style = "lightning"
        elif len(args) == 1 and isinstance(args[0], Mapping) and hasattr(model, "config"):
            kinds = [parameter.kind for parameter in inspect.signature(model.forward).parameters.values()]
            style = "transformers with count" if inspect.Parameter.VAR_KEYWORD in kinds else "transformers"
    if not style or model is None:
        raise TypeError(
            "This step's loss was computed by a function of yours. Pass it too: replay(path, model, compute_loss)."
        )
    return partial(_training_step, model) if style == "lightning" else partial(_forward, model, style.endswith("count"))


def _training_step(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as undo:
        for name in ("log", "log_dict"):
            patch(undo, model, name, lambda *args, **kwargs: None)
        return model.training_step(*args, **kwargs)


def _forward(model: Any, takes_count: bool, inputs: Any, num_items_in_batch: Any = None, **options: Any) -> Any:
    counted = takes_count and num_items_in_batch is not None
    return model(**inputs, **({"num_items_in_batch": num_items_in_batch} if counted else {}))
