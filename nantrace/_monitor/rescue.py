"""Keeps the verified precision fixes, and applies one to the live model when its overflow happens again."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from .._data.diagnosis import Origin
from .._data.findings import Proof
from .._data.incident import FixApplied, Search
from .._data.tally import Tally
from .._fix import Remedy, names_to_paste
from .._rerun import keep_fp32
from .._torch import private
from .._torch.model import Model, ModelIndex
from .._wording import rescue


class Rescue:
    def __init__(self) -> None:
        self._searched: dict[Hashable, Remedy | None] = {}  # by origin
        self._applied: dict[str, list[str]] = {}  # the modules, by the script's variable for their model

    def has_searched(self, origin: Origin) -> bool:
        return _place_of(origin) in self._searched

    def remember(self, origin: Origin, search: Search | None) -> None:
        fix = None
        if search is not None and isinstance(search.result, Proof) and search.result.modules:
            fix = Remedy(search.result.modules, search.result.scale)
        self._searched[_place_of(origin)] = fix

    @property
    def latest_fix(self) -> Remedy | None:
        """Returns the latest fix that has been verified but not applied."""
        return next(filter(None, reversed(self._searched.values())), None)

    def fix_for(self, origin: Origin | None) -> Remedy | None:
        return None if origin is None else self._searched.get(_place_of(origin))

    def apply(self, fixes: list[Remedy], model: Model, scaler: Any) -> FixApplied:
        """Applies them for the rest of the run, and lowers the loss scale if that is too high for them."""
        known = ModelIndex(model).modules
        modules = list(dict.fromkeys(name for fix in fixes for name in fix.modules if name in known))
        keep_fp32(model, modules)
        for variable, names in names_to_paste(model, modules).items():
            self._applied[variable] = list(dict.fromkeys(self._applied.get(variable, []) + names))
        # The other proofs were for the model as it was.
        self._searched = {place: None for place, fix in self._searched.items() if fix is None}
        scale = min((fix.scale for fix in fixes if fix.scale), default=None)
        current = private.scale_of(scaler) if scaler else None
        if scale is None or not isinstance(current, Tensor) or scale >= float(current):
            return FixApplied(modules, None)
        current.fill_(scale)
        return FixApplied(modules, scale)

    def summary(self, tally: Tally) -> str | None:
        if not self._applied and not tally.dropped:
            return None
        return rescue.summary(self._applied, tally.first_dropped, tally.dropped)


def _place_of(origin: Origin) -> Hashable:
    return origin.module, origin.op, origin.cause, origin.line
