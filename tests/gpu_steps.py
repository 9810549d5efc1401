"""Training steps through the kernels that only a GPU has. Each can be given a fault.

As a script, it knows nothing of nantrace: it makes healthy steps, prints their weights' digest, and plants a fault.
"""

import standin  # isort: skip (before torch)

import hashlib
import sys
from collections import OrderedDict
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn

STANDIN = standin.ACTIVE
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
HEALTHY_STEPS = 6  # past those that `nantrace run` traces live
FEATURES = 4  # few, as with tokens, so that the copy of the batch that `run` and `watch` keep is small
WIDTH = 16 if STANDIN else 256


@contextmanager
def memory_capped(size):
    """Only for this process, so that others can share the card. With 0 there is no cap."""
    if not size:
        yield
    elif STANDIN:
        with standin.limit(size):
            yield
    else:
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(1.0, size / torch.cuda.mem_get_info()[1]))
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.tensor(1.0))

    def forward(self, x):
        return (x.abs() + self.shift).sqrt()


class Training:
    """stem, root, body and head. The body has the kernel, which must pass the root's NaN on without being blamed."""

    kernel = ""  # a pattern for the op that the step is there to reach
    stays_compiled = False
    may_be_incomplete = False
    is_cramped = False
    shape = (8, 16 if STANDIN else 64, FEATURES)

    def __init__(self, dtype):
        torch.manual_seed(0)
        torch.backends.cudnn.deterministic = True
        self.dtype, self.count = dtype, 0
        stem = nn.Linear(FEATURES, WIDTH, bias=False)
        self.model = nn.Sequential(OrderedDict(stem=stem, root=Root(), body=self.body(), head=nn.Linear(WIDTH, 4)))
        self.call = self.model.cuda()
        self.batch = torch.randn(self.shape).cuda()
        self.optimizer = self.make_optimizer()
        self.scaler = torch.amp.GradScaler("cuda", init_scale=256.0, enabled=dtype is torch.float16)

    def body(self):
        layers = [nn.Linear(WIDTH, WIDTH, bias=False), nn.LayerNorm(WIDTH), nn.GELU()]
        return nn.Sequential(*layers)

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)

    def loss(self, batch):
        with torch.autocast("cuda", self.dtype, cache_enabled=False):  # a CUDA graph cannot hold the cache
            return (self.call(batch).float() - 1).square().mean()

    def find_gradients(self):
        self.optimizer.zero_grad()
        self.scaler.scale(self.loss(self.batch)).backward()

    def step(self):
        self.find_gradients()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.count += 1

    def plant_before_the_kernel(self):
        """Returns the phase and the module that are to be blamed."""
        self.model.root.shift.fill_(-0.5)
        return "forward", "root"

    def plant_in_the_kernel(self):
        """The same, or None if this kernel cannot be made to fail in this dtype."""

    def is_finite(self):
        return all(tensor.isfinite().all() for tensor in self.model.state_dict().values())

    def digest(self):
        values = (tensor.cpu().double().numpy() for tensor in self.model.state_dict().values())
        return hashlib.sha256(b"".join(each.tobytes() for each in values)).hexdigest()


class Recurrent(nn.Module):
    def __init__(self, dropout, dtype):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, batch_first=True, dropout=dropout)
        self.drop = nn.Dropout(dropout)
        self.in_bf16 = dtype is torch.bfloat16
        if self.in_bf16:  # autocast may run cuDNN's RNN in fp16, whatever it is asked for
            self.lstm.bfloat16()

    def forward(self, x):
        with torch.autocast("cuda", torch.float16, enabled=not self.in_bf16, cache_enabled=False):
            return self.drop(self.lstm(x)[0])


class Lstm(Training):
    kernel, dropout = "cudnn_rnn", 0.0

    def body(self):
        return Recurrent(self.dropout, self.dtype)


class LstmWithDropout(Lstm):
    dropout = 0.3


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x):
        return self.norm(self.conv(x[:, None])).relu().mean(1)


class BatchNorm(Training):
    kernel = "batch_norm"

    def body(self):
        return Convolution()

    def plant_in_the_kernel(self):
        if self.dtype is torch.float16:  # no variance of fp16 numbers is too large for fp32
            return None
        nn.init.constant_(self.model.body.conv.weight, 1e21)
        return "forward", "body.norm"


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class Attention(Training):
    kernel = "scaled_dot_product_(flash|efficient|cudnn)"

    def body(self):
        return SelfAttention()

    def plant_in_the_kernel(self):
        if self.dtype is torch.float16:  # its scores are held in fp32
            return None
        nn.init.constant_(self.model.body.qkv.bias[: 2 * WIDTH], 1e20)
        return "forward", "body"


class FusedOptimizer(Training):
    kernel = "fused_adam"

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def plant_in_the_kernel(self):
        """The stem's gradient is zero for one input, and its update is then 0 / 0."""
        self.batch[..., 0] = 0
        self.optimizer = torch.optim.AdamW(self.model.stem.parameters(), eps=0.0, fused=True)
        return "optimizer", "stem"


class Compiled(Training):
    stays_compiled = True
    shape = (2, 2, FEATURES) if STANDIN else Training.shape  # the interpreter takes a row at a time

    def __init__(self, dtype):
        if STANDIN:
            standin.interpret_inductor()
        super().__init__(dtype)
        self.call = torch.compile(self.model, fullgraph=True)


class Graph(Training):
    """Three steps on a side stream, a capture of forward and backward, its replays, and then eager steps again."""

    may_be_incomplete = True

    def find_gradients(self):
        if self.count >= HEALTHY_STEPS:
            super().find_gradients()
        elif STANDIN:
            self.imitate()
        elif self.count < 3:
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                super().find_gradients()
            torch.cuda.current_stream().wait_stream(side)
        else:
            if self.count == 3:
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph):
                    super().find_gradients()
            self.graph.replay()

    def imitate(self):
        if self.count == 3:
            with standin.capturing():
                super().find_gradients()
        else:
            super().find_gradients()


class FullCard(Training):
    """Activations are nearly all of its memory."""

    is_cramped = True
    shape = (8, 512 if STANDIN else 16384, FEATURES)


class FullOfState(FusedOptimizer):
    """Weights, gradients and the optimizer's state are nearly all of its memory, as in a large language model."""

    is_cramped = True
    shape = (2, 2, FEATURES)

    def body(self):
        width = 256 if STANDIN else 2048
        layers = [nn.Linear(width, width) for _ in range(24)]
        return nn.Sequential(nn.Linear(WIDTH, width), *layers, nn.Linear(width, WIDTH))

    def plant_in_the_kernel(self):
        return None


STEPS = {
    "compiled": Compiled,
    "full_card": FullCard,
    "full_of_state": FullOfState,
    "lstm": Lstm,
    "lstm_dropout": LstmWithDropout,
    "batch_norm": BatchNorm,
    "attention": Attention,
    "fused_optimizer": FusedOptimizer,
    "graph": Graph,
}


if __name__ == "__main__":
    name, dtype, cap = sys.argv[1:]
    with memory_capped(int(cap)):
        training = STEPS[name](DTYPES[dtype])
        for _ in range(HEALTHY_STEPS):
            training.step()
        print(training.digest(), flush=True)
        training.plant_before_the_kernel()
        training.step()
