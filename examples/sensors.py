"""A small fp16 training script that knows nothing of nantrace, and goes wrong. docs/walkthrough.md explains it.

nantrace run examples/sensors.py
"""

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 1)

    def forward(self, readings):
        hidden = self.embed(readings)
        return self.head(self.norm(hidden).relu())


readings = torch.randn(2000, 8) * 2000
readings[613] = 60_000  # a storm
data = torch.utils.data.TensorDataset(readings, readings.mean(1, keepdim=True).div(700).tanh())

model = Forecaster().to(DEVICE)
optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-2), torch.amp.GradScaler(DEVICE, init_scale=256)
for inputs, targets in torch.utils.data.DataLoader(data, 16):
    optimizer.zero_grad()
    with torch.autocast(DEVICE, torch.float16):
        loss = nn.functional.mse_loss(model(inputs.to(DEVICE)), targets.to(DEVICE))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()

with torch.no_grad():
    print(f"Validation error: {(model.eval()(readings[:500].to(DEVICE)).cpu() - data[:500][1]).square().mean():.3f}")
