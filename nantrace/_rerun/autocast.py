"""The state of autocast: read, and put in force again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from .._torch import private


def current_autocast() -> dict[str, torch.dtype]:
    return {
        kind: torch.get_autocast_dtype(kind) for kind in filter(torch.is_autocast_enabled, private.AUTOCAST_DEVICES)
    }


@contextmanager
def autocast_as(dtypes: dict[str, torch.dtype]) -> Iterator[None]:
    with private.no_autocast(), ExitStack() as stack:
        for device, dtype in dtypes.items():
            stack.enter_context(torch.autocast(device, dtype))
        yield
