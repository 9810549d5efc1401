"""Writes what the engine decided, and why, to stderr under `NANTRACE_DEBUG=steps,hooks,ranks`."""

import os
import sys

TOPICS = ("steps", "hooks", "ranks")


class Topic:
    """A debug topic, called with a line to write. On a hot path, test `is_on` first, so that the line is not built."""

    def __init__(self, name: str) -> None:
        self.name, self.is_on = name, False

    def __call__(self, line: str) -> None:
        if self.is_on:
            print(f"nantrace [{self.name}, pid {os.getpid()}] {line}", file=sys.stderr, flush=True)


steps, hooks, ranks = map(Topic, TOPICS)


def read_environment() -> None:
    """Turns the topics on or off. Raises ValueError for one that does not exist."""
    wanted = set(os.environ.get("NANTRACE_DEBUG", "").lower().replace(",", " ").split())
    if unknown := sorted(wanted.difference(TOPICS)):
        raise ValueError(f"NANTRACE_DEBUG has no topic {unknown[0]!r}. Give one or more of {','.join(TOPICS)}.")
    for topic in (steps, hooks, ranks):
        topic.is_on = topic.name in wanted
