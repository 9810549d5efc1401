"""Small pieces that the tests build their steps from."""

import re
from collections import OrderedDict
from contextlib import closing

import torch
from torch import nn

import nantrace


class Apply(nn.Module):
    """A module that applies a function, with any modules or tensors that it needs as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.has_parts = function, bool(parts)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs) if self.has_parts else self.function(*args, **kwargs)


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def linear(weight, inputs=4, outputs=4):
    """Every weight is the same and there is no bias, so that results can be worked out by hand."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.constant_(layer.weight, weight)
    return layer


def half_autocast(enabled=True):
    return torch.autocast("cpu", torch.float16, enabled=enabled)


def traced(model, *inputs, loss=lambda output: output.float().sum(), autocast=False, scale=None, **options):
    """The report of one forward and backward pass."""
    scaler = options.get("scaler")
    with nantrace.trace(model, **options) as report:
        with half_autocast(autocast):
            value = loss(model(*inputs))
        (scaler.scale(value) if scaler else value if scale is None else value * scale).backward()
    return report


def verdict(report):
    """The printed report on one line."""
    return " ".join(str(report).split())


def prose(report):
    """The same without the source lines that it quotes, which may hold the very words that a test looks for."""
    return " ".join(re.sub(r"(?ms)^  (where|from|used) .*?(?=^  \w)", "", str(report)).split())


def blamed(report):
    origin = report.origin
    return origin and (origin.phase, origin.module, origin.op, origin.cause)


def kinds(report):
    return [warning.kind for warning in report.warnings]


def state_of(model, *more):
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state(), *more]
    return [tensor.detach().to_dense().clone() for tensor in tensors if isinstance(tensor, torch.Tensor)]


def assert_identical(these, those):
    torch.testing.assert_close(these, those, rtol=0, atol=0, equal_nan=True)


def hostile_report():
    """A failed step whose origin has a name and a source line full of markup, and that name as it is shown."""
    model = nn.Sequential(linear(1.0))
    name = "</script><script>window.pwned=1</script> & \"q\" 'r' a:b 层\n\x1b"
    model.add_module(name.replace(".", "_"), Apply(lambda x: (-x).sqrt() if "</td><img src=x>" else x))
    return traced(model, torch.ones(1, 4)), name.replace(".", "_").replace("\n", "\\n").replace("\x1b", "\\x1b")


def watched_steps(model, compute_loss, steps, rate=0.0, scaler=None, **options):
    """`compute_loss` is given the step's number."""
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with closing(nantrace.watch(compute_loss, model, scaler=scaler, **options)) as watched:
        for step in range(steps):
            optimizer.zero_grad()
            if scaler is None:
                watched(step).backward()
                optimizer.step()
            else:
                scaler.scale(watched(step)).backward()
                scaler.step(optimizer)
                scaler.update()
    return watched
