"""A rerun, by `watch` or by `find_fix`, leaves every kind of state as it was."""

import collections
import gc
import itertools
import random
import threading
import types
import weakref
from contextlib import closing
from queue import SimpleQueue

import numpy as np
import pytest
import torch
from helpers import Apply, assert_identical, blamed, chain, half_autocast, linear, state_of
from test_watch import FAULT, batches, found, network, train
from torch import nn

import nantrace

CALLS = 0
SHARED = {}


# Each gives a function that changes some state, and returns a number that depends on it.
def rebound_data():
    weight = nn.Parameter(torch.ones(()), requires_grad=False)
    return lambda: setattr(weight, "data", weight.data * 0.9) or weight + 0


def large_tensor_beyond_reach():
    table = SHARED["table"] = torch.zeros(100_000)
    hidden = weakref.ref(table)
    return lambda: hidden().add_(1)[0] + 0


def reshaped_in_place():
    log = torch.zeros(1)
    return lambda: len(log.resize_(len(log) + 1))


def batch_norm():
    norm = nn.BatchNorm1d(2)
    return lambda: norm(torch.tensor([[1.0, 2], [3, 4]])).sum().detach() + norm.running_mean[0]


def containers():
    queue, seen, counts = collections.deque(maxlen=50), set(), collections.Counter()
    return lambda: queue.append(1) or seen.add(len(queue)) or counts.update("a") or len(queue) + len(seen) + counts["a"]


def nonlocal_number():
    count = 0

    def advance():
        nonlocal count
        return (count := count + 1)

    return advance


def global_number():
    globals()["CALLS"] = 0

    def advance():
        global CALLS
        return (CALLS := CALLS + 1)

    return advance


def slots_and_class_attributes():
    class Schedule:
        __slots__ = ("step",)
        total = 0

        def advance(self):
            self.step += 1
            Schedule.total += 1
            return self.step + self.total

    schedule = Schedule()
    schedule.step = 0
    return schedule.advance


def new_attribute():
    cache = types.SimpleNamespace()
    return lambda: setattr(cache, f"entry{len(vars(cache))}", 1) or len(vars(cache))


def array():
    totals = np.zeros(3)
    return lambda: float(np.add(totals, 1, out=totals)[0])


def generators():
    own = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    return lambda: sum(each.random() for each in own)


def iterators():
    count, items = itertools.count(), iter(list(range(500)))
    return lambda: next(count) + next(items)


STATES = [rebound_data, large_tensor_beyond_reach, reshaped_in_place, batch_norm, containers, nonlocal_number]
STATES += [global_number, slots_and_class_attributes, new_attribute, array, generators, iterators]


@pytest.mark.parametrize("state", STATES)
def test_a_replay_changes_nothing(state):
    def run(watched):
        model, advance = network(), state()
        function = train(model, batches(6, [2]), 4.0, watched=watched, function=lambda x: model(x).mean() * advance())
        assert not watched or found(function) == [(2, FAULT)]
        return state_of(model, torch.as_tensor(advance()))

    assert_identical(run(True), run(False))


@pytest.mark.parametrize("state", STATES)
def test_find_fix_changes_nothing(state):
    model, advance = chain(layer=linear(1e4)), state()

    def compute_loss():
        with half_autocast():
            return model(torch.full((1, 4), 2.0)).float().mean() * 1e-6 + advance()

    assert nantrace.find_fix(compute_loss, model).fp32_modules == ["layer"]
    assert float(advance()) == float(state()())


def test_a_cache_among_the_arguments():
    model, cache = network(), types.SimpleNamespace(keys=[])
    data = ((x, cache) for x in batches(4, [1]))
    train(model, data, 4.0, function=lambda pair: pair[1].keys.append(1) or model(pair[0]).mean())
    assert len(cache.keys) == 4


def test_a_graph_that_waits_for_its_backward_pass_survives():
    model, x = chain(layer=linear(1.0)), torch.ones(4, requires_grad=True)
    features, scale = x.exp(), torch.ones(4)
    pending = (features * scale).sum()
    assert nantrace.find_fix(lambda: (model(features) * scale.mul_(2)).sum(), model).verified and x.grad is None
    pending.backward()
    assert_identical(x.grad, features.detach())


def test_what_another_thread_adds_is_kept():
    model, received, asked, answered = chain(layer=linear(1.0)), [], SimpleQueue(), SimpleQueue()

    def serve():
        while asked.get():
            with torch.autocast("cpu", torch.bfloat16):
                received.append((torch.ones(2, 2) @ torch.ones(2, 2)).dtype)
            answered.put(1)

    def compute_loss():
        asked.put(True), answered.get()
        return model(torch.ones(4)).sum() + len(received)

    thread = threading.Thread(target=serve)
    thread.start()
    asked.put(True), answered.get()
    nantrace.find_fix(compute_loss, model)
    asked.put(False), thread.join()
    assert len(received) == 3 and set(received) == {torch.bfloat16}


def test_of_a_scalers_first_descent_only_the_first_step_is_replayed():
    model, calls = network(), SimpleQueue()
    model.log.register_forward_pre_hook(lambda *_: calls.put(1))
    assert train(model, batches(8), 2.0**30).reports == [] and calls.qsize() == 8 + 1


def test_a_rare_backward_fault_at_a_settled_scale():
    model = chain(layer=linear(1.0), root=Apply(torch.sqrt))
    data = [torch.ones(2, 4) * (step != 5) for step in range(8)]
    watched = train(model, data, 4.0, function=lambda x: model(x).sum())
    assert found(watched) == [(5, ("backward", "root", "sqrt", "division_by_zero"))]


def test_a_head_that_is_replaced():
    model = chain(body=linear(1.0).requires_grad_(False), head=linear(1.0))
    with closing(nantrace.watch(lambda: model(torch.ones(4)).sqrt().sum(), model)) as watched:
        for step in range(8):
            model.head = linear(float(step != 6)) if step > 3 else model.head
            watched().backward()
            torch.optim.SGD(model.head.parameters(), lr=0.0).step()
    assert [(report.step, report.origin.op) for report in watched.reports] == [(6, "sqrt")]


def held(shape):
    gc.collect()
    return sum(type(item) is torch.Tensor and item.shape == shape for item in gc.get_objects())


def test_dropped_batches_and_large_buffers_are_not_hoarded():
    model = Apply(lambda m, x: m.layer(x).sum() + m.bank.add_(1)[0], layer=linear(1.0))
    model.register_buffer("bank", torch.zeros(70_001))
    with closing(nantrace.watch(model, model)) as watched:
        for _ in range(20):
            watched(torch.ones(17, 4)).item()
        assert held((17, 4)) == 1
        for _ in range(20):
            watched(torch.ones(1, 4)).backward()
        assert held((70_001,)) == 2


def test_a_nan_on_another_thread_is_not_blamed():
    model = chain(layer=linear(1.0))

    def elsewhere(function):
        thread = threading.Thread(target=function, args=[torch.full((4,), torch.nan)])
        thread.start(), thread.join()

    with closing(nantrace.watch(lambda x: model(x).sum(), model)) as watched, nantrace.trace(model) as report:
        watched(torch.ones(4)).backward()
        elsewhere(watched)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert (watched.reports, report.status) == ([], "healthy")


class Modes(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch._C._len_torch_dispatch_stack()


@pytest.mark.filterwarnings("ignore")
def test_a_forked_worker_is_not_traced():
    with nantrace.trace(linear(1.0)):
        assert list(torch.utils.data.DataLoader(Modes(), num_workers=1, multiprocessing_context="fork")) == [0]


@pytest.mark.parametrize("draw", [lambda: torch.rand(()) < 0.5, lambda: np.random.rand() < 0.5])
def test_a_fix_holds_under_other_random_draws(draw):
    def forward(m, x):
        with half_autocast():
            return (m.a if draw() else m.b)(x).float().sum() * 1e-6

    model = Apply(forward, a=linear(2e4), b=linear(2e4))
    fix = nantrace.find_fix(lambda: model(torch.ones(4)), model)
    assert (sorted(fix.fp32_modules), fix.verified) == (["a", "b"], True)
    assert "with 16 sets of random numbers" in str(fix) and "again when you resume" in str(fix)


def test_find_fix_does_not_confirm_the_optimizer():
    model = chain(layer=linear(1.0)).half()
    fix = nantrace.find_fix(lambda: model(torch.ones(4).half()).sum(), model)
    assert not fix.verified and "The optimizer was not run" in str(fix)


def test_an_exception_on_a_nan():
    model = chain(layer=linear(2e4))

    def compute_loss(x):
        with half_autocast():
            return torch.distributions.Normal(model(x).float() * 0, 1).log_prob(torch.ones(())).sum()

    assert nantrace.find_fix(lambda: compute_loss(torch.ones(4)), model).fp32_modules == ["layer"]
    with closing(nantrace.watch(compute_loss, model)) as watched:
        with pytest.raises(RuntimeError, match="size mismatch|shapes"):
            watched(torch.full((3,), torch.nan))
        with pytest.raises(ValueError, match="loc"):
            watched(torch.ones(4))
    assert list(map(blamed, watched.reports)) == [("forward", "layer", "mm", "overflow")]
