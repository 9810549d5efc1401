"""Defines the options of `nantrace run`, which every process of a run receives through its environment."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

VARIABLE = "NANTRACE_RUN"
_STARTUP = str(Path(__file__).with_name("startup"))


@dataclass(frozen=True)
class RunOptions:
    folder: str
    from_step: int | None = None
    keep_going: bool = False
    rescue: bool = False
    strict: bool = False
    snapshot: bool | None = None
    tensorboard: str | None = None
    fixes: dict[str, str | None] = field(default_factory=dict)
    pdb: bool = False
    compare_from: int | None = None  # for `nantrace compare`, the first step that will do
    command: str = ""  # without the script's arguments, which may hold a secret
    status_file: str = ""

    @staticmethod
    def inherited() -> "RunOptions":
        return RunOptions(**json.loads(os.environ[VARIABLE]))

    def passed_on(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Returns the environment variables that make nantrace check a child process."""
        paths = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path and path != _STARTUP]
        return {VARIABLE: json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join([_STARTUP, *paths])}
