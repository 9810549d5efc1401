"""Runs checks that need values from the device, with shared fetches.

A check is a generator. It yields tensors of at most one dimension, and is resumed with their values in one flat list,
after a fetch that it shares with every other check. It may also yield a Task, to be resumed when that has ended.
"""

import heapq
from collections.abc import Generator, Sequence
from functools import partial
from typing import TypeVar

from torch import Tensor

from .._data.failures import Guard
from .meter import Meter

T = TypeVar("T")
Asking = Generator["Sequence[Tensor] | Task", list[float], T]


class Task:
    __slots__ = ("check", "done", "waiting")

    def __init__(self, check: Asking[None]) -> None:
        self.check, self.done = check, False
        self.waiting: list[int] = []


def answer_all(tasks: list[Task], meter: Meter, guard: Guard) -> None:
    """Runs the tasks to their ends, the earlier first, with one fetch for each round of questions."""
    ready, answers = list(range(len(tasks))), dict[int, list[float]]()
    while ready:
        asked = []
        while ready:
            number, request = heapq.heappop(ready), None
            with guard("examine an op"):
                try:
                    request = tasks[number].check.send(answers.pop(number, None))  # type: ignore[arg-type]
                except StopIteration:
                    pass
            if request is None:
                tasks[number].done = True
                for waiter in tasks[number].waiting:
                    heapq.heappush(ready, waiter)
            elif isinstance(request, Task):
                request.waiting.append(number)
            else:
                asked.append(number)
                meter.ask(request, partial(answers.__setitem__, number))
        ready = sorted(asked)
        if asked:
            meter.fetch()
