"""Describes the machine: its GPU, or else the stand-in."""

import importlib.metadata
import json
import platform
import subprocess
import sys

from .parts import CHECKOUT

sys.path.append(str(CHECKOUT / "tests"))

import standin  # noqa: E402
import torch  # noqa: E402

STANDIN = standin.ACTIVE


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
    return {"standin": STANDIN, "free bytes": free, "versions": versions}


if __name__ == "__main__":
    print(json.dumps(description()))
