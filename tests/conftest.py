import os
import sys

import devices
import pytest

os.environ.setdefault("NANTRACE_STRICT", "1")


def pytest_configure(config):
    if config.option.markexpr == "cuda":
        devices.attach()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and (reason := devices.obstacle(bool(item.get_closest_marker("standin")))):
        pytest.skip(reason)
    if item.get_closest_marker("pretrained"):
        pytest.importorskip("transformers")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("cuda") and not sys.modules["torch"].cuda.is_available():
        devices.take_result_from_child(pyfuncitem)
        return True
    return None


def installed():
    import torch
    from torch.optim import optimizer
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    hooks = (optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks)
    wrapped = (torch.nn.Module._call_impl, torch.autograd._engine_run_backward, torch.autocast.__enter__)
    return *wrapped, torch.Tensor.numpy, torch.amp.GradScaler.step, *map(len, hooks), _get_current_dispatch_mode_stack()


@pytest.fixture(autouse=True)
def seeded_and_leaves_nothing_behind():
    import torch

    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # any use of the compiler turns it off for good
    before = installed()
    yield
    assert installed() == before


@pytest.fixture(params=["at once", "in windows"])
def either_way(request, monkeypatch):
    """Statistics read op by op, as on a CPU, and fetched in batches, as on an accelerator."""
    monkeypatch.setattr("nantrace._measure.meter.DEFER_ON_CPU", request.param == "in windows")


@pytest.fixture
def lenient(monkeypatch):
    """As users run it: a failure of ours is noted in the report."""
    monkeypatch.delenv("NANTRACE_STRICT")
