"""Defines the result of checking a step, or a segment of one, for inf and NaN."""

from typing import NamedTuple


class Health(NamedTuple):
    """Flags for what is not finite. Where ranks check a step together, a flag is set if it is set on any of them."""

    scale: float | None = None  # of this rank's loss scaler
    bad_loss: bool = False
    bad_gradients: bool = False  # those that the coming update is given
    bad_earlier: bool = False  # gradients were not finite, but the script has changed them since, or still may
    bad_elsewhere: bool = False  # the gradients of another optimizer
    uncleared: bool = False  # the gradients were already not finite before the last backward pass
    bad_state: bool = False  # a buffer or a frozen parameter that was finite when the step began
    bad_saved_state: bool = False  # and `state_dict()` holds it
    bad_update: bool = False  # the weights, after the previous update
    bad_optimizer_state: bool = False
    bad_number: bool = False  # the script read one, or met an exception that may have come from one
    bad_output: bool = False  # of a module that ran with no gradient

    @property
    def has_bad_passes(self) -> bool:
        """Returns whether a loss or a gradient is not finite."""
        return self.bad_loss or self.bad_gradients or self.bad_earlier or self.bad_elsewhere

    @property
    def is_bad_step(self) -> bool:
        return self.has_bad_passes or self.bad_state

    @property
    def flags(self) -> list[str]:
        """Returns the names of the flags that are set."""
        return [name for name, value in zip(self._fields, self) if value is True] if True in self else []
