"""A small script with a bug that no precision cures. It knows nothing of nantrace. docs/fixes.md explains it.

nantrace run examples/distances.py
"""

import torch
from torch import nn

torch.manual_seed(0)
pairs = torch.randn(10, 2, 16, 8)
pairs[7, 1, 3] = pairs[7, 0, 3]  # one pair has the same item twice

model = nn.Linear(8, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for left, right in pairs:
    optimizer.zero_grad()
    distance = (model(left) - model(right)).square().sum(1).sqrt()
    (distance - 1).square().mean().backward()
    optimizer.step()
