"""`watch`, in plain training loops."""

import gc
import math
import pickle
import re
import weakref
from contextlib import closing
from queue import SimpleQueue

import pytest
import torch
from helpers import Apply, assert_identical, blamed, chain, half_autocast, linear, state_of, verdict, watched_steps
from torch import nn

import nantrace
from nantrace._policy import MAX_REPLAYS

FAULT = ("forward", "log", "log", "domain")
ONES = torch.ones(2, 4)


def network():
    torch.manual_seed(0)
    return chain(
        log=Apply(torch.log), a=nn.Linear(4, 8), norm=nn.BatchNorm1d(8), drop=nn.Dropout(0.3), b=nn.Linear(8, 1)
    )


def batches(count, bad=()):
    generator = torch.Generator().manual_seed(1)
    for index in range(count):
        x = torch.rand(6, 4, generator=generator) + 0.5
        x[0, 0] = -1.0 if index in bad else 1.0
        yield x


def train(model, data, scale=None, accumulate=1, watched=True, optimizer=None, function=None, zero=True, **options):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1.0, enabled=scale is not None)
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=1e-3)

    def compute_loss(x):
        with half_autocast(scale is not None):
            return model(x).float().square().mean()

    compute_loss = function or compute_loss
    if watched:
        compute_loss = nantrace.watch(compute_loss, model, scaler=scaler, **options)
    try:
        for index, x in enumerate(data, 1):
            scaler.scale(compute_loss(x) / accumulate).backward()
            if index % accumulate == 0:
                scaler.step(optimizer)
                scaler.update()
                if zero:
                    optimizer.zero_grad()
    finally:
        if watched:
            compute_loss.close()
    return compute_loss


def found(watched):
    return [(report.step, blamed(report)) for report in watched.reports]


@pytest.mark.parametrize("scale", [None, 1024.0])
def test_one_bad_batch_in_300_steps(scale, tmp_path, caplog):
    plain = network()
    train(plain, batches(300, bad=[120]), scale, watched=False)
    expected, model = state_of(plain), network()
    watched = train(model, batches(300, bad=[120]), scale, directory=tmp_path, sample_every=7)
    assert_identical(state_of(model), expected)
    assert found(watched) == [(120, FAULT)] and watched.warnings == []
    assert sorted(path.name for path in tmp_path.glob("step-*")) == [
        f"step-000120.{s}" for s in ("batch.pt", "html", "json", "svg")
    ]
    assert torch.load(tmp_path / "step-000120.batch.pt", weights_only=True)["args"][0][0, 0] == -1
    assert "Step 120: NaN born in log" in caplog.text
    assert "The run so far" in (tmp_path / "step-000120.svg").read_text()


def test_the_replay_has_the_same_dropout_mask():
    torch.manual_seed(3)
    model = chain(layer=linear(1.0, 4, 1), drop=nn.Dropout(0.05), log=Apply(torch.log))
    watched = train(model, [torch.ones(2, 4)] * 200, scale=1.0)
    assert [origin for _, origin in found(watched)] == [("forward", "log", "log", "division_by_zero")]


def test_finds_the_guilty_micro_batch(tmp_path):
    watched = train(network(), batches(24, bad=[14]), accumulate=4, directory=tmp_path)
    assert found(watched) == [(3, FAULT)] and "micro-batch 2 of this step's 4" in verdict(watched.reports[0])
    assert torch.load(tmp_path / "step-000003.batch.pt", weights_only=True)["args"][0][0, 0] == -1


def test_routine_back_offs_are_no_alarm():
    assert train(network(), batches(40), scale=2.0**24).reports == []


def test_a_collapse_names_the_forward_op():
    model = chain(layer=nn.Linear(4, 4), root=Apply(lambda x: (x - x.detach()).sqrt() + x), head=linear(10.0))
    assert [origin for _, origin in found(train(model, batches(60), scale=2.0**24))] == [
        ("backward", "root", "sqrt", "division_by_zero")
    ]


def test_gradients_that_are_never_cleared():
    (report,) = train(network(), batches(30), scale=2.0**24, zero=False).reports
    assert (report.origin.phase, report.origin.cause) == ("parameter", "already_non_finite")
    assert "zero_grad" in str(report)


def test_damage_by_the_optimizer():
    model = chain(table=nn.Embedding(8, 4).half())
    watched = train(model, [torch.arange(4)] * 5)
    assert found(watched) == [(0, ("optimizer", "table", None, "division_by_zero"))]


def test_raises_before_the_weights_are_harmed_and_the_snapshot_reproduces_it(tmp_path):
    model = network()
    with pytest.raises(nantrace.NonFiniteError) as caught:
        train(model, batches(9, bad=[5]), on_failure="raise", directory=tmp_path, snapshot=True)
    assert blamed(pickle.loads(pickle.dumps(caught.value)).report) == FAULT
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    before = network()
    train(before, batches(5), watched=False)
    snapshot = torch.load(tmp_path / "step-000005.snapshot.pt", weights_only=True)
    assert_identical(snapshot["state_dict"], dict(before.state_dict()))
    assert_identical(snapshot["rng_state"], torch.get_rng_state())


def test_repeats_are_counted_and_replays_are_bounded(tmp_path, caplog):
    model, calls = network(), SimpleQueue()  # which a replay does not put back
    model.log.register_forward_pre_hook(lambda *_: calls.put(1))
    watched = train(model, batches(200, bad=range(1, 200, 2)), 8.0, directory=tmp_path)
    assert found(watched) == [(1, FAULT)] and len(list(tmp_path.glob("step-*"))) == 4
    reruns = MAX_REPLAYS["lone failure"] + 4  # the search for a fix tries it as it is, in fp32, and with changes
    assert 200 < calls.qsize() <= 200 + reruns and "99 more steps have failed" in caplog.text


@pytest.mark.parametrize(
    ("error", "phrase"), [(None, "did not reproduce"), (torch.OutOfMemoryError("full"), "out of memory")]
)
def test_a_replay_that_fails_is_reported_and_the_run_goes_on(error, phrase):
    calls = SimpleQueue()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))  # so a compiled replay follows the eager one

    def forward(self, x):
        calls.put(1)
        if calls.qsize() == 4 and error:
            raise error
        return self.body(x) * (math.nan if calls.qsize() == 3 else 1)

    (report,) = train(Apply(forward, body=network()), batches(6), 8.0).reports
    assert (report.step, report.origin, report.status) == (2, None, "non_finite") and phrase in verdict(report)
    assert calls.qsize() == 8


def test_an_unwritable_folder_costs_only_a_log_line(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert found(train(network(), batches(4, bad=[1]), directory=tmp_path / "file" / "reports")) == [(1, FAULT)]
    assert "Could not use the folder" in caplog.text


def test_a_full_disk_costs_only_a_log_line(tmp_path, caplog, monkeypatch):
    def full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.replace", full)
    assert found(train(network(), batches(4, bad=[1]), directory=tmp_path)) == [(1, FAULT)]
    assert "No space left" in caplog.text and [path.name for path in tmp_path.iterdir()] == ["run.jsonl"]


def test_arguments_that_cannot_be_saved(tmp_path):
    model = network()
    data = ({"x": x, "callback": lambda: None} for x in batches(3, bad=[1]))
    assert found(train(model, data, function=lambda batch: model(batch.pop("x")).sum(), directory=tmp_path)) == [
        (1, FAULT)
    ]
    (saved,) = torch.load(tmp_path / "step-000001.batch.pt", weights_only=True)["args"]
    assert saved["callback"] == "<function, not saved>" and saved["x"].shape == (6, 4)


@pytest.mark.parametrize("growth", [1.01, 1.03, 1.1])
def test_a_climbing_layer_is_warned_of_in_time(growth):
    model = chain(grows=linear(20.0), after=Apply(lambda x: x * 1e-4), head=linear(0.1))

    def data():
        for _ in range(int(math.log(1000) / math.log(growth))):
            model.grows.weight.data *= growth
            yield torch.ones(2, 4)

    watched = train(model, data(), 1.0, optimizer=torch.optim.SGD(model.parameters(), lr=0.0), sample_every=5)
    (warning,) = watched.warnings
    assert (warning.kind, warning.module) == ("climbing", "grows")
    assert int(warning.message.split()[1].rstrip(":")) + 20 <= watched.reports[0].step


def test_memory_stays_flat():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with closing(nantrace.watch(lambda x: model(x).sum(), model)) as watched:
        live = []
        for index, x in enumerate(batches(60)):
            watched(x).backward()
            optimizer.step()
            optimizer.zero_grad()
            if index in (9, 59):
                gc.collect()
                live.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
        assert live[0] == live[1]


def test_a_compiled_model_stays_compiled():
    torch.compiler.reset()
    compilations, runs = [], []

    def backend(graph, inputs):
        compilations.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    watched = train(torch.compile(network(), backend=backend), batches(8, bad=[3]), 8.0, sample_every=2)
    assert found(watched) == [(3, FAULT)] and "eager mode" in str(watched.reports[0])
    assert (len(compilations), len(runs)) == (1, 8)


def test_a_loop_that_skips_bad_losses_itself():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with closing(nantrace.watch(lambda x: (model(x).sum(), "extra"), model)) as watched:
        for x in batches(6, bad=[2]):
            optimizer.zero_grad()
            loss, _ = watched(x)
            if loss.isfinite():
                loss.backward()
                optimizer.step()
    assert found(watched) == [(2, FAULT)]


def test_a_forgotten_watcher_keeps_nothing_alive():
    model = network()
    nantrace.watch(model, model)(torch.ones(2, 4))
    weight = weakref.ref(model.a.weight)
    del model
    gc.collect()
    assert weight() is None
    nantrace.watch(print, network()).close()


def test_bad_arguments():
    for options, phrase in [
        ({"on_failure": "stop"}, "'raise'"),
        ({"sample_every": 0}, "1 or more"),
        ({"snapshot": True}, "directory"),
        ({"snapshot": "all"}, "'trainable'"),
    ]:
        with pytest.raises(ValueError, match=phrase):
            nantrace.watch(print, network(), **options)
    with pytest.raises(TypeError, match="function itself"):
        nantrace.watch(torch.ones(1), network())
    with closing(nantrace.watch(lambda: 1.0, network())) as watched, pytest.raises(TypeError, match="no loss in it"):
        watched()


def test_a_back_off_right_after_a_bad_step_is_still_routine():
    assert found(train(network(), batches(20, bad=[3]), scale=2.0**24)) == [(3, FAULT)]


def test_repeats_do_not_hide_a_later_collapse():
    model = network()

    def data():
        yield from batches(100, bad=range(1, 100, 2))
        model.b.weight.data.fill_(6e4)
        yield from batches(10)

    assert [report.origin.module for report in train(model, data(), 2.0**60).reports] == ["log", "b"]


def test_masks_kept_as_parameters_or_buffers_are_no_damage():
    model = Apply(lambda m, x: (m.layer(x) + m.frozen + m.mask).softmax(-1), layer=nn.Linear(4, 3))
    model.frozen = nn.Parameter(torch.tensor([0, 0, -math.inf]), requires_grad=False)
    model.register_buffer("mask", torch.tensor([-math.inf, 0, 0]))
    assert train(model, batches(4), on_failure="raise").reports == []


def test_a_buffer_corrupted_under_a_finite_loss():
    data = [torch.randn(8, 4) * (1e20 if step == 2 else 1) for step in range(5)]
    (report,) = train(chain(norm=nn.BatchNorm1d(4)), data).reports
    assert (report.origin.module, report.origin.tensor) == ("norm", "running_var")


def test_noise_is_no_climb():
    model = chain(layer=nn.Linear(4, 4))
    data = (torch.randn(16, 4) * 3000 for _ in range(150))
    assert train(model, data, optimizer=torch.optim.SGD(model.parameters(), lr=0.0), sample_every=1).warnings == []


def test_a_replay_does_not_advance_the_users_own_generator():
    def run(watched):
        model, generator = network(), torch.Generator().manual_seed(0)
        train(
            model,
            batches(5, bad=[1]),
            8.0,
            watched=watched,
            function=lambda x: (model(x) * torch.rand(1, generator=generator)).sum(),
        )
        return state_of(model, generator.get_state())

    assert_identical(run(True), run(False))


def test_a_hand_written_update():
    model = network()
    with closing(nantrace.watch(lambda x: model(x).sum(), model)) as watched:
        for x in batches(6, bad=[2]):
            watched(x).backward()
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad
            model.zero_grad()
    assert found(watched) == [(2, FAULT)]


def test_a_jagged_batch():
    model = chain(log=Apply(torch.log), layer=nn.Linear(4, 1))
    data = [torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged) for x in batches(3, bad=[1])]
    assert found(train(model, data, function=lambda x: model(x).values().sum())) == [(1, FAULT)]


def test_the_history_has_the_mean_loss_of_the_micro_batches_and_marks_a_dropped_step():
    model, parts = network(), iter([1.0, 2.0] * 9)
    data = ((x, next(parts)) for x in batches(8, bad=[2, 7]))
    with closing(nantrace.watch(lambda x, part: model(x).mean() * 0 + part, model, on_failure="skip")) as watched:
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for index, (x, part) in enumerate(data, 1):
            watched(x * (1 if index < 8 else math.nan), part).backward()
            if index % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
    history = watched.reports[-1]._diagnosis.history
    assert [(moment.loss, moment.skipped) for moment in history[:3]] == [(1.5, False), (None, True), (1.5, False)]


def test_a_replay_does_not_run_the_hooks_in_which_an_optimizer_would_step():
    model, calls = network(), SimpleQueue()
    model.b.weight.register_post_accumulate_grad_hook(lambda weight: calls.put(1))
    assert found(train(model, batches(3, bad=[2]))) == [(2, FAULT)] and calls.qsize() == 3


def test_finite_gradients_whose_sum_is_not_finite_are_no_failure():
    model = linear(1e-30, outputs=1)
    watched = watched_steps(model, lambda step: model(torch.full((4,), 3e38)).sum(), 5, on_failure="raise")
    assert watched.reports == []


def test_the_layers_are_sampled_only_as_often_as_asked():
    model = chain(layer=linear(1.0))
    watched = watched_steps(model, lambda step: model(ONES * 100 * 1.05**step).mean(), 80, sample_every=13)
    (warning,) = watched.warnings
    step, span = map(int, re.match(r"Step (\d+):.* in (\d+) steps", warning.message).groups())
    assert step % 13 == span % 13 == 0


def test_a_function_is_given_each_new_report_and_may_fail(caplog):
    seen = []
    train(network(), batches(9, bad=[2, 5]), 4.0, on_failure=lambda report: seen.append(report.step) or 1 / 0)
    assert seen == [2] and "ZeroDivisionError" in caplog.text


def test_a_bad_learning_rate_is_named_and_its_batch_saved(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def data():
        for step, x in enumerate(batches(5)):
            optimizer.param_groups[0]["lr"] = math.nan if step == 2 else 0.1
            yield x

    watched = train(model, data(), optimizer=optimizer, directory=tmp_path, snapshot=True)
    assert found(watched) == [(2, ("optimizer", "a", None, "hyperparameter"))] and "lr = nan" in str(watched.reports[0])
    assert_identical(torch.load(tmp_path / "step-000002.batch.pt", weights_only=True)["args"][0], list(batches(3))[2])
    with pytest.raises(FileNotFoundError, match="trace the optimizer's step"):
        nantrace.replay(tmp_path / "step-000002.json", network(), print)
