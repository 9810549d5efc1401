"""What every process of one run shares: the options, and a file in which each tells the first how it fared."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "NANTRACE_RUN"
_STARTUP = str(Path(__file__).with_name("startup"))


@dataclass(frozen=True)
class Settings:
    folder: str
    from_step: int | None = None
    keep_going: bool = False
    rescue: bool = False
    compare_from: int | None = None  # for `nantrace compare`, the first step that will do
    command: str = ""  # without the script's arguments, which may hold a secret
    ledger: str = ""

    @staticmethod
    def inherited() -> "Settings":
        return Settings(**json.loads(os.environ[VARIABLE]))

    def passed_on(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The variables that have a child process followed."""
        paths = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path and path != _STARTUP]
        return {VARIABLE: json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join([_STARTUP, *paths])}

    def tell(self, event: str) -> None:
        with contextlib.suppress(OSError):  # the first process has ended
            descriptor = os.open(self.ledger, os.O_WRONLY | os.O_APPEND)
            os.write(descriptor, f"{os.getpid()} {event}\n".encode())
            os.close(descriptor)

    def told(self) -> list[tuple[int, str]]:
        """Each process's id, and an event."""
        with contextlib.suppress(OSError):
            lines = Path(self.ledger).read_text(encoding="utf-8").splitlines()
            return [(int(process), event) for process, _, event in (line.partition(" ") for line in lines)]
        return []
