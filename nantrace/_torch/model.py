"""Indexes the user's model: the name of each module, and the owner of each parameter and buffer."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler

from .._data.record import Label
from . import private
from .deepspeed import Engine, LossScaler, engine_among
from .distributed import is_parallel, world_size
from .finder import Finder

Model = nn.Module | Mapping[str, nn.Module]
_RATES = ("lr", "weight_decay", "betas", "momentum", "dampening", "alpha", "rho", "lr_decay")


class NamedRoots(dict[str, nn.Module]):
    """The models that a Finder has found. Unlike in a user's dict, one may be named "", and there may be none."""


class ModelIndex:
    """An index of a model. A wrapper (compile, DDP, checkpoint) has no name: the module inside it takes its place."""

    def __init__(self, model: Model | Finder) -> None:
        """Indexes the model. With a Finder, the index begins empty."""
        self.modules: dict[str, nn.Module] = {}
        self.parents: dict[str, str | None] = {}
        self.names: dict[int, str] = {}
        self.wrappers: list[nn.Module] = []
        self.compiled = False
        self._owners: dict[int, tuple[Tensor, tuple[str, str] | None]] = {}
        self._wrapper_types = private.wrapper_types()
        if isinstance(model, nn.Module):
            self._add([("", None, model)])
        elif isinstance(model, NamedRoots):
            self._add([(key, None, root) for key, root in model.items()])
        elif isinstance(model, Mapping) and model:
            for key, part in model.items():
                if not isinstance(key, str) or not key or not isinstance(part, nn.Module):
                    raise TypeError(
                        f"model[{key!r}] is a {type(part).__name__}. A dict of models maps non-empty names to "
                        "torch.nn.Module objects, as in {'generator': generator, 'critic': critic}."
                    )
            self._add([(key, "", part) for key, part in model.items()])
        elif not isinstance(model, Finder):
            what = f"the class {model.__name__}" if isinstance(model, type) else f"{model!r:.60}"
            raise TypeError(
                f"model must be a torch.nn.Module, or a dict of named modules, but got {what} "
                f"({type(model).__name__}). Pass the model object itself, not its output, parameters or a function."
            )

    def _add(self, roots: list[tuple[str, str | None, nn.Module]]) -> None:
        stack = roots[::-1]
        while stack:
            name, parent, module = stack.pop()
            if id(module) in self.names:
                continue
            children = [(key, child) for key, child in private.children_of(module).items() if child is not None]
            self.compiled = self.compiled or private.is_compiled(module)
            if isinstance(module, self._wrapper_types) and (inner := private.wrapped_child(module)) is not None:
                self.wrappers.append(module)
                stack.append((name, parent, inner))
                continue
            self.names[id(module)], self.modules[name], self.parents[name] = name, module, parent
            if children:
                stack += [(f"{name}.{key}" if name else key, name, child) for key, child in reversed(children)]

    def adopt(self, name: str, root: nn.Module) -> "ModelIndex":
        """Adds a root, and returns an index of only the new modules."""
        part = ModelIndex(Finder())
        part.names = self.names
        part._add([(name, None, root)])
        self.modules |= part.modules
        self.parents |= part.parents
        self.wrappers += part.wrappers
        self.compiled, self._owners = self.compiled or part.compiled, {}
        return part

    def roots(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.modules.items() if self.parents[name] not in self.modules}

    def parameters(self) -> Iterator[tuple[str, str, Tensor]]:
        """Yields (owner, name, tensor) for each parameter. A tied parameter comes once for each owner."""
        for owner, module in self.modules.items():
            for name, parameter in private.parameters_of(module).items():
                if parameter is not None:
                    yield owner, name, parameter

    def owner_of(self, parameter: Tensor) -> tuple[str, str] | None:
        """Returns the parameter's first owner and its name there.

        A miss rebuilds the table, as FSDP swaps parameters.
        """
        known = self._owners.get(id(parameter))
        if known is None or known[0] is not parameter:
            self._owners.update({id(t): (t, (owner, name)) for owner, name, t in reversed(list(self.parameters()))})
            known = self._owners.setdefault(id(parameter), (parameter, None))
        return known[1]

    def buffers(self) -> Iterator[tuple[Label, Tensor]]:
        for owner, module in self.modules.items():
            for name, buffer in private.buffers_of(module).items():
                if buffer is not None:
                    yield Label("buffer", owner, name), buffer

    def release(self) -> None:
        self.modules, self.wrappers, self._owners = {}, [], {}

    def is_parallel(self) -> bool:
        """Returns whether running the model makes ranks wait for each other."""
        return world_size() > 1 and any(map(is_parallel, [*self.wrappers, *self.modules.values()]))

    @property
    def engine(self) -> Engine | None:
        return engine_among(self.wrappers)

    def is_sharded(self) -> bool:
        if self.engine is not None:
            return self.engine.shards_weights
        return any(isinstance(module, private.sharded_types()) for module in (*self.wrappers, *self.modules.values()))


def is_within(name: str | None, outer: str) -> bool:
    """Returns whether the module of this name is `outer`, or lies inside it."""
    return name is not None and (not outer or name == outer or name.startswith(outer + "."))


def gradient_of(parameter: Tensor) -> Tensor | None:
    """Returns `.grad`, without the warning that a non-leaf gives, as under `functional_call`."""
    return parameter.grad if parameter.is_leaf else None


def weights_of(owner: Any) -> list[Tensor]:
    """Returns the parameters of an optimizer, a module or a DeepSpeed engine."""
    if isinstance(owner, nn.Module):
        return list(owner.parameters())
    return [weight for group in owner.param_groups for weight in group["params"]]


def gradients_of(owner: Any) -> list[Tensor]:
    return gradients_among(weights_of(owner))


def gradients_among(weights: list[Tensor]) -> list[Tensor]:
    return [gradient for weight in weights if weight.is_leaf and (gradient := weight.grad) is not None]


def state_of(optimizer: Any) -> list[tuple[Tensor, str, Tensor]]:
    """Returns each tensor in the optimizer's state, with the weight that it belongs to and its name."""
    tensors = []
    for weight, state in getattr(optimizer, "state", {}).items():
        if isinstance(state, dict):
            tensors += [(weight, name, value) for name, value in state.items() if isinstance(value, Tensor)]
    return tensors


def active_scaler(scaler: Any) -> Any:
    """Returns the scaler if it is enabled, or else None."""
    if scaler is None or isinstance(scaler, LossScaler):
        return scaler
    if not all(hasattr(scaler, name) for name in ("is_enabled", "get_scale", "step")):
        raise TypeError(
            f"scaler must be a torch.amp.GradScaler or None, but got {type(scaler).__name__}. "
            "If you multiply the loss by a constant yourself, leave scaler out: the scale is inferred."
        )
    return scaler if scaler.is_enabled() else None


def scaler_types(method: str) -> list[type]:
    """Returns GradScaler and each subclass that overrides the method, since an override may not call its base."""
    kinds: list[type] = [GradScaler]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [kind for kind in dict.fromkeys(kinds) if method in vars(kind)]


def least_eps(optimizer: Any) -> float | None:
    settings = (group.get("eps") for group in optimizer.param_groups)
    return min((float(eps) for eps in settings if isinstance(eps, Real)), default=None)


def bad_setting(groups: list[dict[str, Any]]) -> str | None:
    """Returns the first setting that is inf or NaN, as "lr = nan". A limit may be infinite, but a rate may not."""
    found = []
    for number, group in enumerate(groups):
        for name, setting in group.items():
            values = setting if isinstance(setting, (tuple, list)) and name != "params" else [setting]
            for value in values:
                if isinstance(value, Real) and not math.isfinite(value) and (math.isnan(value) or name in _RATES):
                    where = f" in param_groups[{number}]" if len(groups) > 1 else ""
                    found.append((name not in _RATES, f"{name} = {value}{where}"))
    return min(found, key=lambda entry: entry[0])[1] if found else None
