"""Remedies that are proven by a rerun: a guard, the step without some samples, and another kernel."""

import pytest
import torch
from helpers import verdict
from scripts import forked
from torch import nn

import nantrace

LOOP = """
torch.manual_seed(0)
line = nn.Linear(4, 4, bias=False)
optimizer = torch.optim.SGD(line.parameters(), 1e-3)
for step in range(6):
    rows = torch.randn(6, 4)
    if step == 3:
        rows[2] = 0
    y = line(rows)
    loss = {}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(all(weight.isfinite().all() for weight in line.parameters()))
"""
CURED = [
    "y.square().sum(1).sqrt().mean()",
    "(y / y.norm(dim=1, keepdim=True).detach()).mean().detach() + y.mean()",
    "torch.where(y > 5, (y + 9 - 10 * (step == 3)) ** 2.4, y).mean()",
]


@pytest.mark.parametrize("loss", CURED)
def test_the_pasted_edit_makes_the_script_finite(tmp_path, loss):
    (report,) = forked(tmp_path, LOOP.format(loss)).reports
    (edit,) = report.fix.edits
    assert report.fix.verified and edit.old == f"loss = {loss}" and ".clamp(min=" in edit.new
    assert (tmp_path / "train.py").read_text().splitlines()[edit.line - 1].strip() == edit.old
    done = forked(tmp_path, LOOP.format(edit.new.removeprefix("loss = ")))
    assert (done.stdout, done.reports) == ("True\n", [])


@pytest.mark.parametrize(
    ("loss", "why"),
    [
        ("(y.abs() + 1 - 2 * (step == 3)).sqrt().mean()", "outside the domain"),
        ("(1 / y.square().sum(1)).mean()", "a smaller eps made the loss or the gradient larger"),
    ],
)
def test_a_guard_that_would_hide_a_bug_gets_no_edit(tmp_path, loss, why):
    (report,) = forked(tmp_path, LOOP.format(loss)).reports
    assert not report.fix.edits and why in verdict(report) and "that made the bad operand" in verdict(report)


def test_a_sample_that_the_script_wrote_to_is_left_out_of_the_rerun(tmp_path):
    (report,) = forked(tmp_path, LOOP.format("(1 / y.square().sum(1)).mean()")).reports
    assert "A rerun without row 2, with another row in its place, was finite." in verdict(report)


def test_a_floor_is_low_enough_to_leave_small_values_alone():
    model, sizes = nn.Linear(1, 1), torch.tensor([[0.0], [1e-8], [1.0]])

    def compute_loss():
        return model(sizes / sizes.abs()).mean()

    (edit,) = nantrace.find_fix(compute_loss, model).edits
    assert "sizes.abs().clamp(min=1e-12)" in edit.new


def test_find_fix_gives_the_edit_and_a_report_keeps_its_environment(tmp_path):
    model = nn.Linear(4, 4, bias=False)

    def compute_loss():
        return model(torch.zeros(2, 4)).square().sum(1).sqrt().mean()

    (edit,) = nantrace.find_fix(compute_loss, model).edits
    assert (edit.file, edit.new) == (__file__, edit.old.replace(".sqrt", ".clamp(min=1e-12).sqrt"))
    with nantrace.trace(model) as report:
        compute_loss().backward()
    report.save(tmp_path / "step.json")
    assert nantrace.load(tmp_path / "step.json")._diagnosis.environment.torch == torch.__version__


def test_a_faulty_attention_kernel_is_blamed(tmp_path):
    source = """
    library = torch.library.Library("aten", "IMPL")
    def faulty(query, key, value, *args, **kwargs):
        output = (query @ key.mT).softmax(-1) @ value
        return output * (torch.nan if query.max() > 50 else 1), query.new_zeros(query.shape[:-1])
    library.impl("_scaled_dot_product_flash_attention_for_cpu", faulty, "CPU")
    class Attend(nn.Linear):
        def forward(self, rows):
            return super().forward(nn.functional.scaled_dot_product_attention(rows, rows, rows))
    net = Attend(4, 1)
    train(5, lambda step: net(torch.rand(2, 1, 3, 4) + 60 * (step == 3)).mean(), net)
    """
    (report,) = forked(tmp_path, source).reports
    assert "The kernel is at fault" in verdict(report) and "SDPBackend.MATH" in str(report.fix)


def test_a_fault_that_never_comes_back_is_called_transient(tmp_path):
    source = """
    import os
    def fail_once(context, gradient):
        if not os.path.exists("armed"):
            return gradient
        os.remove("armed")
        return gradient * torch.nan
    class Flaky(torch.autograd.Function):
        forward = staticmethod(lambda context, value: value.clone())
        backward = staticmethod(fail_once)
    def loss_of(step):
        if step == 5:
            open("armed", "w").close()
        return Flaky.apply(model(batch())).mean()
    train(8, loss_of)
    """
    (report,) = forked(tmp_path, source).reports
    assert "The fault is transient" in verdict(report) and "--from-step" not in verdict(report)


def test_a_script_with_no_module_that_exits_on_its_own_bad_loss_is_explained(tmp_path):
    source = """
    weights = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weights], 0.01)
    for step in range(9):
        loss = (torch.rand(8, 3) @ weights - 9 * (step == 6)).log().mean()
        if loss.item() != loss.item():
            sys.exit(3)
        optimizer.zero_grad(), loss.backward(), optimizer.step()
    """
    done = forked(tmp_path, source)
    assert (done.returncode, done.found) == (3, [(6, ("forward", None, "log", "domain"))])
