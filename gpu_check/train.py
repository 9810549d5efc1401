"""A script that knows nothing of nantrace, for `nantrace run`: healthy steps, their weights' digest, then a fault."""

from gpu_check.device import memory_capped  # isort: skip (before torch)

import sys
from contextlib import nullcontext

from gpu_check.steps import DTYPES, HEALTHY_STEPS, STEPS


def main(step, dtype, cap):
    with memory_capped(int(cap)) if int(cap) else nullcontext():
        training = STEPS[step](DTYPES[dtype])
        for _ in range(HEALTHY_STEPS):
            training.step()
        print("digest", training.digest(), flush=True)
        training.plant_before_the_kernel()
        training.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
