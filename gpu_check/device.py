"""The GPU, or else the stand-in. Import this before torch. As a script, it describes the machine."""

import importlib.metadata
import json
import platform
import subprocess
import sys
from contextlib import contextmanager

from .parts import CHECKOUT

sys.path.append(str(CHECKOUT / "tests"))

import standin  # noqa: E402
import torch  # noqa: E402

STANDIN = standin.ACTIVE


@contextmanager
def memory_capped(size):
    """Only for this process, so that other parts can share the card."""
    if STANDIN:
        with standin.limit(size):
            yield
        return
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, size / torch.cuda.mem_get_info()[1]))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def installed(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def commit():
    try:
        done = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=CHECKOUT, capture_output=True, text=True)
    except FileNotFoundError:
        return "unknown"
    return done.stdout.strip() or "unknown"


def description():
    import nantrace

    card = torch.cuda.get_device_properties(0)
    versions = {"nantrace": f"{nantrace.__version__}, commit {commit()}", "card": card.name}
    if not STANDIN:
        versions["card"] += f", {card.total_memory / 2**30:.0f} GiB, compute capability {card.major}.{card.minor}"
        versions["cards"] = torch.cuda.device_count()
        versions["CUDA"] = torch.version.cuda
        versions["cuDNN"] = torch.backends.cudnn.version()
    versions["Python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    versions["torch"] = str(torch.__version__)
    versions |= {package: installed(package) for package in ("triton", "transformers", "sherlorch")}
    free, _ = torch.cuda.mem_get_info()
    return {"standin": STANDIN, "bf16": card.major >= 8, "free bytes": free, "versions": versions}


if __name__ == "__main__":
    print(json.dumps(description()))
