"""What a replay from the outline gets right, and what it declines to blame."""

from functools import partial

import pytest
import torch
from helpers import Apply, blamed, chain, linear, watched_steps
from scripts import FAULT, forked

ONES = torch.ones(2, 4)


@pytest.fixture
def run(tmp_path):
    return partial(forked, tmp_path)


def test_only_modules_run_twice(run):
    done = run("""
    def loss_of(step):
        print(step)
        out = model(batch(step == 6))
        out.register_hook(lambda gradient: print("hook"))
        return out.mean()
    train(9, loss_of)
    """)
    assert done.found == [(6, FAULT)] and done.stdout.split() == [word for n in range(7) for word in (str(n), "hook")]


def test_a_late_step_is_not_traced(run):
    done = run("train(6, lambda step: print(torch._C._len_torch_dispatch_stack()) or model(batch()).mean())")
    assert done.stdout.split()[3:] == ["0", "0", "0"]


LOSSES = {
    "a draw between units": ("(torch.randn(3, 1) - 9 * (step == 6) + 5).sqrt().mul(model(batch())).mean()", None),
    "a custom Function": ("Root.apply(model(batch()) + (-9 if step == 6 else 9)).mean()", None),
    "a bound Function": ("root(model(batch()) + (-9 if step == 6 else 9)).mean()", None),
    "TorchScript": ("scripted(model(batch()) + (-9 if step == 6 else 9)).mean()", None),
    "a compiled function": ("compiled(model(batch()) + (-9 if step == 6 else 9)).mean()", None),
    "in place": ("model(batch()).add_(-9 if step == 6 else 9).sqrt_().mean()", None),
    "an object": ("boxed(Box(model(batch()) + (-9 if step == 6 else 9))).value.mean()", "Boxed"),
    "an attribute": ("(keeper(model(batch()) + (-9 if step == 6 else 9)) + keeper.extra).mean()", "Keeper"),
    "a hook": ("(keeper(model(batch()) + (-9 if step == 6 else 9)) + hooked.pop()).mean()", "Keeper"),
    "other weights": (
        "functional_call(boxed, {}, Box(model(batch()) + (-9 if step == 6 else 9))).value.sum()",
        "Boxed",
    ),
}
PARTS = """
from torch.func import functional_call

class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sqrt()

    @staticmethod
    def backward(ctx, gradient):
        return gradient

class Box:
    def __init__(self, value):
        self.value = value

class Boxed(nn.Module):
    def forward(self, box):
        return Box(box.value.sqrt())

class Keeper(nn.Module):
    def forward(self, x):
        self.extra = x.sqrt()
        return x

def plain(x):
    return x.sqrt()

root, boxed, keeper, hooked = Root.apply, Boxed(), Keeper(), []
keeper.register_forward_hook(lambda module, args, out: hooked.append(module.extra * 2))
compiled = torch.compile(plain, backend="eager")
scripted = torch.jit.script(plain) if hasattr(torch.jit, "script") else None
"""


@pytest.mark.parametrize("way", LOSSES)
def test_the_origin_is_found_through(run, way):
    if way == "TorchScript" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    loss, module = LOSSES[way]
    done = run(PARTS + f"train(9, lambda step: {loss})")
    ((step, (phase, found, op, cause)),) = done.found
    assert (step, phase, found, op.rstrip("_"), cause) == (6, "forward", module, "sqrt", "domain"), done.stderr


def test_a_generator_whose_backward_pass_comes_after_the_critics_update(run):
    done = run("""
    class Root(nn.Module):
        def forward(self, x):
            return x.abs().sqrt()
    generator = nn.Sequential(nn.Linear(4, 4, bias=False), Root(), nn.Linear(4, 4))
    critic = nn.Linear(4, 1)
    of_generator, of_critic = (torch.optim.SGD(each.parameters(), lr=1e-3) for each in (generator, critic))
    for step in range(9):
        fake = generator(batch() * (step != 6))
        train(1, lambda _: critic(fake.detach()).mean(), optimizer=of_critic)
        train(1, lambda _: -critic(fake).mean(), optimizer=of_generator)
    """)
    assert done.found == [(13, ("backward", "1", "sqrt", "division_by_zero"))], done.stderr


@pytest.mark.parametrize("refill", ["array[:] = batch(bad).numpy()", "staged.copy_(batch(bad))"])
@pytest.mark.parametrize("rows", [3, 30_000])
def test_a_staging_buffer_that_is_refilled_for_each_micro_batch(run, refill, rows):
    done = run(f"""
    import numpy as np
    array, plain = np.ones(({rows}, 4), np.float32), batch
    batch = lambda bad: plain(bad).repeat({rows // 3}, 1)
    staged = torch.from_numpy(array) if "array" in "{refill}" else torch.ones({rows}, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(9):
        optimizer.zero_grad()
        for micro in range(3):
            bad = (step, micro) == (6, 1)
            {refill}
            model(staged).mean().backward()
        optimizer.step()
    """)
    assert done.found == [(6, FAULT)] and "micro-batch 1 of this step's 3" in done.stderr, done.stderr


STATES = {
    "a counter": ("self.state = 0", "self.state += 1; x = x * (7 - self.state - 0.5)"),
    "a hidden state": ("self.state = torch.full((), 6.5)", "self.state = x = (self.state - 1).expand_as(x)"),
    "a tensor changed in place": ("self.state = torch.full((), 6.5)", "x = x * self.state.sub_(1)"),
    "a list": ("self.state = []", "self.state.append(0); x = x * (6.5 - len(self.state))"),
}


@pytest.mark.parametrize("state", STATES)
def test_a_module_is_replayed_from_the_state_that_it_began_with(run, state):
    begin, advance = STATES[state]
    done = run(f"""
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            {begin}

        def forward(self, x):
            {advance}
            return x
    model = nn.Sequential(Stateful(), model)
    train(9)
    """)
    assert done.found == [(6, ("forward", "1.log", "log", "domain"))], done.stderr
    assert -1 <= float(done.said.split("domain: log(")[1].split(")")[0]) <= -0.5


def test_a_step_that_cannot_be_replayed_blames_no_op_and_the_second_run_does(run):
    source = """
    signs = (1 if step != 6 else -1 for step in range(99))
    model.register_forward_pre_hook(lambda module, args: args[0] * next(signs))
    train(9)
    """
    done = run(source, "train.py", "--token", "secret")
    assert (done.returncode, done.found) == (1, [(6, None)]), done.stderr
    assert "`nantrace run --from-step 6 train.py ...`" in done.said and "secret" not in done.stderr
    assert run(source, "--from-step", "6", "train.py").found == [(6, FAULT)]


def test_what_torch_func_made_is_not_blamed_on_the_data(run):
    done = run("train(9, lambda step: model.head(torch.vmap(torch.log)(batch(step == 6))).mean())")
    assert done.found == [(6, None)] and "torch.func" in done.said, done.stderr


def test_a_weight_that_the_script_corrupts_itself(run):
    done = run("""
    def loss_of(step):
        with torch.no_grad():
            model.head.weight.mul_(torch.tensor(2.0 if step == 6 else 0.5).acos())
        return model(batch()).mean()
    train(9, loss_of)
    """)
    assert done.found == [(6, ("forward", None, "acos", "domain"))], done.stderr


def test_an_early_micro_batch_of_a_step_that_is_too_long_to_keep(run):
    done = run("""
    from nantrace._replay import outline
    outline.MAX_SIZE = 200
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1e-3), torch.amp.GradScaler("cpu", init_scale=4.0)
    for step in range(6):
        optimizer.zero_grad()
        for micro in range(100):
            scaler.scale(model(batch((step, micro) == (4, 30))).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    """)
    assert (done.returncode, done.found) == (0, [(4, FAULT)]) and "micro-batch 30 of" in done.stderr, done.stderr


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_a_running_total_that_is_read_long_after_it_went_bad(run, mode):
    done = run(f"""
    from nantrace._replay import outline
    outline.MAX_SIZE = 200
    train(1)
    total = 0
    with torch.{mode}():
        for index in range(500):
            total = total + model(batch()[: 0 if index == 90 else 3]).mean()
    print(total.item())
    train(2)
    """)
    assert (done.returncode, done.found) == (0, [(1, ("forward", None, "mean", "empty_reduction"))]), done.stderr


def test_a_best_score_that_begins_infinite_is_not_looked_into(run):
    done = run("""
    model.register_forward_hook(lambda *_: print("call"))
    best = torch.tensor(torch.inf)
    train(9, lambda step: model(batch()).mean() * (1 if best.item() > 0 else 2))
    """)
    assert (done.found, done.stdout.count("call")) == ([], 9) and "none failed" in done.stderr


DATA = """
from torch.utils.data import DataLoader, Subset, TensorDataset
inputs, targets = torch.rand(60, 4) + 1, torch.rand(60, 1)
data = TensorDataset(inputs, targets)
def fit(loader, prepare=lambda x: x):
    batches = iter(list(loader))
    train(len(loader), lambda step: nn.functional.mse_loss(model(prepare((pair := next(batches))[0])), pair[1]))
"""


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("inputs[41, 2] = -1\nfit(DataLoader(data, 5, shuffle=True), lambda x: (x * 2).float())", "item 41 of"),
        (
            "inputs[41, 2] = torch.nan\n"  # the script has no main guard, so its workers have to be forked
            "fit(DataLoader(data, 5, shuffle=True, num_workers=2, multiprocessing_context='fork'))",
            "item 41 of",
        ),
        ("inputs[41] = 0\nfit(DataLoader(data, 5), lambda x: x / x.amax(1, keepdim=True))", "item 41 of"),
        ("targets[41] = torch.nan\nfit(DataLoader(data, 5))", "row 1 of the batch, counting from 0. That is item 41"),
        ("inputs[41, 2] = -1\nfit(DataLoader(Subset(data, range(10, 60)), 5))", "31 of the dataset, a Subset (41 of"),
    ],
)
def test_a_bad_sample_is_named_by_its_index(run, source, phrase):
    done = run(DATA + source)
    assert phrase in done.said and len(done.reports) == 1, done.stderr
    saved = torch.load(next(done.folder.glob("nan-reports/*.batch.pt")), weights_only=True)
    assert (saved["args"][0].shape, saved["others"][0].shape, len(saved["indices"])) == ((5, 4), (5, 1), 5)


def test_no_index_is_given_once_the_script_has_moved_the_rows(run):
    done = run(DATA + "inputs[41, 2] = -1\nfit(DataLoader(data, 5), lambda x: x.flip(0))")
    assert done.reports[0].origin.samples == (3,) and "item" not in done.stderr


def test_a_model_that_is_called_and_then_wrapped(run):
    done = run("model(batch())\nmodel = nn.Sequential(model)\ntrain(9, lambda step: model(batch(step == 0)).mean())")
    assert done.found == [(0, ("forward", "0.log", "log", "domain"))], done.stderr


def test_a_dropped_model_is_let_go_before_the_next_is_built(run):
    done = run("""
    import weakref
    train(4)
    with torch.no_grad():
        model(batch())
    first = weakref.ref(model.head)
    del model
    nn.Linear(4, 4)
    import gc; gc.collect()
    print(first() is None)
    """)
    assert done.stdout == "True\n", done.stderr


def test_attentions_fast_path_and_the_default_device_are_left_alone(run):
    done = run("""
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, padding = nn.TransformerEncoder(layer, 1).eval(), torch.tensor([[False, False, True]])
    with torch.no_grad():
        for call in (encoder, encoder.forward):
            print(call(torch.ones(1, 3, 8), src_key_padding_mask=padding)[0, 2].abs().sum().item())
    if hasattr(torch.jit, "script"):
        torch.jit.script(layer)
    with torch.device("meta"):
        print(nn.Linear(2, 2)(torch.ones(2)).device)
    torch.set_default_device("cpu")
    train(9, lambda step: model(batch(step == 6)).mean())
    """)
    assert (done.stdout.split(), done.reports[0].origin.op) == (["0.0", "0.0", "meta"], "log"), done.stderr


def test_a_module_that_holds_the_whole_loop(run):
    done = run("""
    class Trainer(nn.Module):
        def forward(self):
            train(9, lambda step: print(step) or model(batch(step == 6)).mean())
    Trainer()()
    """)
    assert (done.found, done.stdout.split()) == ([(6, FAULT)], list("0123456")), done.stderr


def test_an_optimizer_with_a_closure(run):
    done = run("""
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)
    for step in range(9):
        x = batch(step == 6)
        optimizer.step(lambda: (optimizer.zero_grad(), (loss := model(x).square().mean()).backward(), loss)[2])
    """)
    assert (done.returncode, done.found) == (1, [(6, FAULT)]), done.stderr


def test_an_optimizer_inside_the_backward_pass(run):
    source = """
    for weight in model.parameters():
        optimizer = torch.optim.SGD([weight], lr=1e-3)
        weight.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step() or own.zero_grad())
    for step in range(9):
        model(batch(step == 6)).square().mean().backward()
    """
    done = run(source)
    assert (done.returncode, done.found) == (1, [(6, None)]) and "--from-step 6" in done.said, done.stderr
    assert run(source, "--from-step", "6", "train.py").found == [(6, FAULT)]


def test_what_the_outline_holds_and_patches_does_not_show(run):
    done = run("""
    import gc, pickle, weakref
    train(4)
    with torch.device("meta"):
        nn.Linear(2, 2)(torch.ones(2))
    a, b = torch.ones(2) * 2, torch.ones(2) * 3
    torch.utils.swap_tensors(a, b)
    assert pickle.loads(pickle.dumps(nn.utils.clip_grad_norm_)) is nn.utils.clip_grad_norm_
    with torch.no_grad():
        model(batch())
    weight = weakref.ref(model.head.weight)
    del model
    gc.collect()
    print(a.tolist(), a.device, weight() is None)
    """)
    assert done.stdout == "[3.0, 3.0] cpu True\n", done.stderr


def test_a_hook_on_a_weight_runs_again_only_if_it_changes_the_gradient(run):
    done = run("""
    model.head.weight.register_hook(lambda gradient: print("logged"))
    model.head.weight.register_hook(lambda gradient: gradient * 2)
    train(9, lambda step: (model(batch()).abs() * (step != 6)).sqrt().sum())
    """)
    assert (done.stdout.count("logged"), done.found) == (7, [(6, ("backward", None, "sqrt", "division_by_zero"))])


def test_steps_under_torch_func_are_counted_and_no_op_is_blamed(run):
    done = run("""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loss_of = lambda weights, x: torch.func.functional_call(model, weights, x).mean()
    for step in range(9):
        gradients = torch.func.grad(loss_of)({n: p.detach() for n, p in model.named_parameters()}, batch(step == 6))
        for name, weight in model.named_parameters():
            weight.grad = gradients[name]
        optimizer.step()
    """)
    assert (done.returncode, done.found) == (1, [(6, None)]), done.stderr


def test_decoding_with_a_cache_that_begins_empty(run):
    done = run("""
    class Cache:
        def __init__(self):
            self.seen, self.layout = [], torch.contiguous_format

    class Decoder(nn.Module):
        def forward(self, x, cache):
            cache.seen.append(x.contiguous(memory_format=cache.layout))
            return (2.5 - torch.cat(cache.seen).sum()).log()

    train(4)
    with torch.no_grad():
        decoder, cache = Decoder(), Cache()
        print([decoder(torch.ones(1), cache).item() for _ in range(3)], len(cache.seen))
    """)
    assert [(r.origin.op, r.origin.cause) for r in done.reports] == [("log", "domain")], done.stderr
    assert done.stdout.endswith("nan] 3\n")


def test_a_module_takes_the_same_path_though_the_script_draws_from_python_too(run):
    done = run("""
    import random
    class Paths(nn.Module):
        def forward(self, x):
            return x * random.random()

    paths = Paths()
    def loss_of(step):
        first = paths(model(batch()))
        random.random()
        return (paths(first).abs() * (step != 6)).sqrt().sum()
    train(9, loss_of)
    """)
    assert done.found == [(6, ("backward", None, "sqrt", "division_by_zero"))], done.stderr


@pytest.mark.parametrize("size", [1, 100_000, 5_000_000])
def test_a_weight_that_the_forward_pass_corrupts_is_not_said_to_have_been_bad_before(run, size):
    done = run(f"""
    class Codebook(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.Parameter(torch.ones({size}), requires_grad=False)

        def forward(self, x, count):
            before = x * self.codes.clone()
            self.codes.data.copy_(x.detach().mean() * count / count)
            return before + self.codes

    book = Codebook()
    train(9, lambda step: book(model(batch()), float(step != 6)).square().mean())
    """)
    name = "Codebook" if size == 1 else ""  # the largest model has no name
    assert (done.returncode, done.found) == (1, [(6, ("forward", name, "div", "division_by_zero"))]), done.stderr


def test_the_profiler_and_export_work_as_under_python(run):
    done = run("""
    train(4)
    with torch.profiler.profile(with_stack=True, record_shapes=True):
        train(3)
    torch.export.export(nn.Sequential(nn.Linear(2, 2)), (torch.ones(1, 2),), strict=True)
    """)
    assert done.returncode == 0 and "7 steps checked, and none failed" in done.said, done.stderr


def test_a_context_that_a_subclass_sets_in_its_own_call_is_there_in_the_replay(run):
    done = run("""
    import contextvars
    floor = contextvars.ContextVar("floor", default=5.0)
    class Layer(nn.Linear):
        def __call__(self, x):
            token = floor.set(0.0)
            try:
                return super().__call__(x)
            finally:
                floor.reset(token)
        def forward(self, x):
            return super().forward((x + floor.get()).log())
    net = Layer(4, 1)
    train(9, lambda step: net(batch(step == 6)).square().mean(), net)
    """)
    assert done.found == [(6, ("forward", "", "log", "domain"))] and done.reports[0].fix.fails_in_fp32, done.stderr


def test_a_replay_has_the_draws_of_a_modules_own_generator():
    generator = torch.Generator().manual_seed(0)
    sixth = [torch.rand((), generator=generator).item() for _ in range(6)][-1]
    noise = Apply(lambda m, x: x / (torch.rand((), generator=m.generator) - sixth), generator=generator.manual_seed(0))
    model = chain(layer=linear(1.0), noise=noise)
    (report,) = watched_steps(model, lambda step: model(ONES).sum(), 8).reports
    assert (report.step, blamed(report)) == (5, ("forward", "noise", "div", "division_by_zero"))


def test_a_replay_starts_from_the_first_value_of_an_attribute_that_the_step_set_twice():
    def forward(self, x):
        self.calls += 1
        return x / (self.calls - 11)

    model = chain(layer=linear(1.0), counter=Apply(forward, calls=0))
    (report,) = watched_steps(model, lambda step: (model(ONES) + model(ONES)).sum(), 8).reports
    assert (report.step, blamed(report)) == (5, ("forward", "counter", "div", "division_by_zero"))
