"""Runs parts side by side, each in its own folder and within its time."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from .parts import CHECKOUT, Row
from .rows import recorded


def environment(folder):
    paths = [str(CHECKOUT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


class Running:
    def __init__(self, part, parent, deadline):
        self.part, self.folder, self.start = part, Path(tempfile.mkdtemp(dir=parent)), time.monotonic()
        self.deadline = min(deadline, self.start + part.limit)
        with (self.folder / "stdout").open("w") as stdout, (self.folder / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, *part.arguments],
                cwd=self.folder,
                env=environment(self.folder),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    def is_over(self):
        return self.process.poll() is not None or time.monotonic() > self.deadline

    def kill(self):
        """With whatever it has started."""
        if hasattr(os, "killpg"):
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver cannot be killed
            self.process.wait(1)

    def finish(self):
        part, status = self.part, self.process.poll()
        self.kill()
        part.seconds = time.monotonic() - self.start
        part.stdout = (self.folder / "stdout").read_text(errors="replace")
        part.stderr = (self.folder / "stderr").read_text(errors="replace")
        part.rows = recorded(self.folder)
        if status is None:
            part.trouble = f"stopped after {part.seconds:.0f} s"
        elif status != 0:
            part.trouble = f"exit status {status}"
        if part.trouble:
            part.rows.append(Row("runs to its end", "FAILED", part.trouble, part.stderr or part.stdout))
        elif not part.rows:
            part.rows.append(Row("runs to its end", "ok"))
        failed = [row.check for row in part.rows if row.result == "FAILED"]
        print(f"{part.name} ({part.seconds:.0f} s):", f"FAILED {'; '.join(failed)}" if failed else "ok", flush=True)


def run_all(parts, folder, jobs, deadline, on_change):
    waiting, running = list(parts), []
    try:
        while waiting or running:
            if waiting and len(running) < jobs:
                part = waiting.pop(0)
                if part.skipped:
                    part.rows = [Row("all", "skipped", part.skipped)]
                elif time.monotonic() > deadline:
                    part.rows = [Row("all", "skipped", "no time was left; name it to run it alone")]
                else:
                    running.append(Running(part, folder, deadline))
                on_change()
                continue
            for over in [each for each in running if each.is_over()]:
                running.remove(over)
                over.finish()
                on_change()
            time.sleep(0.1)
    finally:
        for each in running:
            each.kill()
