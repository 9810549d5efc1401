import pytest
import torch
from torch.optim import optimizer
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from nantrace._capture import meter


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("pretrained"):
        pytest.importorskip("transformers")


def installed():
    hooks = (optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks)
    wrapped = (torch.nn.Module._call_impl, torch.autograd._engine_run_backward, torch.autocast.__enter__)
    return *wrapped, *map(len, hooks), _get_current_dispatch_mode_stack()


@pytest.fixture(autouse=True)
def seeded_and_leaves_nothing_behind():
    torch.manual_seed(0)
    before = installed()
    yield
    assert installed() == before


@pytest.fixture(params=["at once", "in windows"])
def either_way(request, monkeypatch):
    """Statistics read op by op, as on a CPU, and fetched in batches, as on an accelerator."""
    monkeypatch.setattr(meter, "DEFER_ON_CPU", request.param == "in windows")
