"""Adapts each library whose work bypasses the dispatcher. An adapter is disabled if the private APIs differ."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from ..._data.failures import Fitting
from ..._data.record import Record
from ..intercept import Kernels
from ..state import Context
from .dynamo import Regions
from .inductor import Inductor
from .triton import follow_triton

__all__ = ["Adapters"]


class Adapters:
    """The adapters of one capture. Each is installed once its library is in use, and removed when `undo` closes."""

    def __init__(self, context: Context, undo: ExitStack, meet_inputs: Callable[[list[Tensor]], None]) -> None:
        self.context, self._undo, self._meet_inputs = context, undo, meet_inputs
        self.kernels: Kernels | None = None
        self._regions = Regions(context, self._follow_inductor)
        self._inductor: Inductor | None = None
        self._misfits: dict[str, str] = {}  # for each library that was tried, the reason, if any

    def fit(self, library: str, install: Callable[[ExitStack], None]) -> bool:
        """Installs an adapter and returns whether that worked. One that does not fit this version changes nothing."""
        if library not in self._misfits:
            with Fitting() as attempt, ExitStack() as undo:
                install(undo)
                self._undo.enter_context(undo.pop_all())
            self._misfits[library] = attempt.reason
        return not self._misfits[library]

    def keep_compiled(self) -> Regions | None:
        return self._regions if self.fit("torch.compile", self._regions.install) else None

    def follow_triton(self) -> None:
        if self.kernels and "triton.runtime.jit" in sys.modules:
            self.fit("Triton", partial(follow_triton, self.kernels))

    def _follow_inductor(self) -> None:
        if self.kernels:
            self.kernels.mode.compiled_code = self._regions
            self._inductor = self._inductor or Inductor(self.context, self.kernels, self._meet_inputs)
            self._regions.before_op = self._inductor.record_line
            self._inductor.origins.record_state()
            self.fit("inductor", self._inductor.install)
            self.follow_triton()

    def finish(self, ran_eagerly: bool) -> Callable[[Record], Record] | None:
        """Notes what was not seen. If compiled code ran, the function gives its kernels their modules and lines."""
        for library, reason in self._misfits.items():
            if reason and (library != "torch.compile" or ran_eagerly):
                self.context.guard.add_note(
                    f"{library} was not traced, because this version of it is not supported ({reason})"
                )
        if not self._regions.entered:
            return None
        if self._inductor is None:
            return lambda record: record._replace(compiled=True)
        (origins := self._inductor.origins).record_model()
        return lambda record: origins.relocated(record._replace(compiled=True))
