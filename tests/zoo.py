"""Models of different shapes, each with a fault, for the tests of drawing."""

import torch
from torch import nn


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if stride != 1 or inputs != 4 * width:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, 4 * width, 1, stride), nn.BatchNorm2d(4 * width))

    def forward(self, x):
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.bn3(self.conv3(self.relu(self.bn2(self.conv2(y)))))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


def resnet50(width=4):
    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, width, 7, 2, 3), nn.BatchNorm2d(width)
    model.relu, model.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    inputs = width
    for stage, depth in enumerate((3, 4, 6, 3)):
        blocks = []
        for block in range(depth):
            blocks.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
            inputs = 4 * width << stage
        model.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
    model.avgpool, model.flatten, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10)
    return model


def double_conv(inputs, outputs):
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()),
        *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(double_conv(4 if level else 3, 4) for level in range(3))
        self.middle = double_conv(4, 4)
        self.up = nn.ModuleList(double_conv(8, 4) for _ in range(3))
        self.head = nn.Conv2d(4, 1, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for block in self.up:
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Linear(4, 8), nn.LSTMCell(8, 8)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(8, 4)

    def forward(self, x):
        state, outputs = None, []
        for _ in range(50):
            state = self.cell(self.embed(x), state)
            x = self.head(self.drop(state[0]))
            outputs.append(x)
        return torch.stack(outputs)


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.router = nn.Linear(4, count)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)) for _ in range(count))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        weights = self.router(x).softmax(-1)
        return self.head((torch.stack([expert(x) for expert in self.experts], -1) * weights[:, None]).sum(-1))


def faulty(kind):
    """A model, its input, and the module where a NaN or an overflow is born."""
    torch.manual_seed(0)
    model, shape, name = {
        "resnet": lambda: (resnet50(), (2, 3, 64, 64), "layer3.4.conv2"),
        "unet": lambda: (UNet(), (2, 3, 16, 16), "up.1.3"),
        "lstm": lambda: (Decoder(), (2, 4), "embed"),
        "experts": lambda: (Experts(2500), (2, 4), "experts.1700.0"),
    }[kind]()
    with torch.no_grad():
        model.get_submodule(name).weight.fill_(3e38)
    return model, torch.rand(shape) + 1, name
