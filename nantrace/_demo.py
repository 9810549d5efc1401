"""Defines a small fp16 model whose activations grow from block to block until they overflow."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from ._report import Report
from ._trace import trace

WIDTH = 32


class Block(nn.Module):
    """A gated feed-forward block with no norm in front, so it squares whatever the residual stream holds."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, 2 * WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        nn.init.normal_(self.down.weight, std=0.5)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.gate(x).relu() * self.up(x))


def run() -> Report:
    torch.manual_seed(0)
    blocks = nn.Sequential(*(Block() for _ in range(8)))
    layers = OrderedDict(embed=nn.Linear(8, WIDTH), blocks=blocks, norm=nn.LayerNorm(WIDTH), head=nn.Linear(WIDTH, 4))
    model = nn.Sequential(layers)
    inputs, labels = torch.randn(16, 8), torch.randint(4, (16,))
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    with trace(model, scaler=scaler) as report:
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return report
