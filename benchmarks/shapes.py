"""What `nantrace run` and `watch` cost scripts of many shapes: the mean time of a step over plain Python's.

python benchmarks/shapes.py [WORDS]

Words pick shapes by name. Each figure is CPU time on one thread, after the first ten steps, as the best of three
processes that take turns.
"""

import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

HEAD = """
import copy, sys, time, types
import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

def mlp(*widths):
    layers = [layer for a, b in zip(widths, widths[1:]) for layer in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])

def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

def step():
    descend(optimizer, compute_loss())
"""
TAIL = """
if "watch" in sys.argv:
    import nantrace
    compute_loss = nantrace.watch(compute_loss, model)
for _ in range(10):
    step()
count, start = 0, time.process_time()
while count < 30 or time.process_time() < start + 1:
    step()
    count += 1
print((time.process_time() - start) / count)
"""
# Each makes `model`, and either `optimizer` and `compute_loss`, which `watch` is timed on too, or its own `step`.
SHAPES = {
    "tiny network": """
        model, x, y = mlp(64, 128, 10), torch.randn(64, 64), torch.randint(10, (64,))
        optimizer = torch.optim.Adam(model.parameters())
        def compute_loss():
            return F.cross_entropy(model(x), y)
    """,
    "rollouts": """
        model = mlp(4, 64, 2)
        optimizer = torch.optim.Adam(model.parameters())
        def policy(states):
            return torch.distributions.Categorical(logits=model(states))
        def step():
            states, actions = torch.randn(32, 4), []
            with torch.no_grad():
                for state in states.split(1):
                    actions.append(policy(state).sample().item())
            descend(optimizer, -(policy(states).log_prob(torch.tensor(actions)) * torch.randn(32)).mean())
    """,
    "ODE solver": """
        model, start_values = mlp(2, 32, 2), torch.randn(16, 2)
        optimizer = torch.optim.Adam(model.parameters())
        def compute_loss():
            y = start_values
            for _ in range(40):
                y = y + 0.02 * model(y + 0.01 * model(y))
            return y.square().mean()
    """,
    "no modules": """
        matrices, x = [torch.randn(64, 64).div(8).requires_grad_() for _ in range(24)], torch.randn(32, 64)
        optimizer = torch.optim.SGD(matrices, 1e-3)
        def step():
            y = x
            for matrix in matrices:
                y = y + F.silu(F.rms_norm(y, (64,)) @ matrix) / 10
            descend(optimizer, y.square().mean())
    """,
    "generation": """
        from transformers import LlamaConfig, LlamaForCausalLM
        sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=4)
        config = LlamaConfig(vocab_size=1000, **sizes)
        model, prompt = LlamaForCausalLM(config).eval(), torch.arange(8)[None]
        def step():
            model.generate(prompt, do_sample=True, min_new_tokens=16, max_new_tokens=16, pad_token_id=0)
    """,
    "sparse table": """
        model = nn.Sequential(nn.Embedding(500_000, 64, sparse=True), nn.Linear(64, 1))
        optimizer = torch.optim.Adagrad(model.parameters())
        def compute_loss():
            return model(torch.randint(500_000, (512,))).square().mean()
    """,
    "constant buffer": """
        model = mlp(128, 128)
        model.register_buffer("targets", torch.randn(200_000, 128))
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        def compute_loss():
            return F.mse_loss(model(torch.randn(256, 128)), model.targets[torch.randint(200_000, (256,))])
    """,
    "large argument": """
        class Scaled(nn.Linear):
            def forward(self, x, settings):
                return settings.factor * super().forward(x)
        model, settings = Scaled(256, 256), types.SimpleNamespace(factor=2, index=[[at] for at in range(200_000)])
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        def compute_loss():
            return model(torch.randn(64, 256), settings).square().mean()
    """,
    "two optimizers": """
        model, critic = mlp(16, 128, 64), mlp(64, 128, 1)
        optimizer, critics = torch.optim.Adam(model.parameters()), torch.optim.Adam(critic.parameters())
        def step():
            fake = model(torch.randn(64, 16))
            descend(critics, F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(torch.randn(64, 64))).mean())
            descend(optimizer, F.softplus(-critic(fake)).mean())
    """,
    "recurrent cell": """
        model = nn.LSTMCell(32, 64)
        optimizer = torch.optim.Adam(model.parameters())
        def compute_loss():
            state = None
            for x in torch.randn(50, 16, 32):
                state = model(x, state)
            return state[0].square().mean()
    """,
    "large input": """
        class Lookup(nn.Linear):
            def forward(self, features, nodes):
                return super().forward(features[nodes])
        model, features = Lookup(128, 128), torch.randn(200_000, 128)
        optimizer = torch.optim.Adam(model.parameters())
        def compute_loss():
            return model(features, torch.randint(200_000, (256,))).square().mean()
    """,
    "buffer written in part": """
        class Memory(nn.Linear):
            def forward(self, x, rows):
                y = super().forward(x)
                loss = F.mse_loss(y, self.bank[rows])
                self.bank[rows] = y.detach()
                return loss
        model = Memory(128, 128)
        model.register_buffer("bank", torch.randn(200_000, 128))
        optimizer = torch.optim.Adam(model.parameters())
        def compute_loss():
            return model(torch.randn(256, 128), torch.randint(200_000, (256,)))
    """,
    "rarely called modules": """
        model = nn.ModuleList(nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128)) for _ in range(300))
        optimizer = torch.optim.Adam(model.parameters())
        def compute_loss():
            return model[torch.randint(300, ()).item()](torch.randn(128, 128)).relu().mean()
    """,
    "weight average": """
        model = mlp(*[64] * 17)
        average, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
        def step():
            descend(optimizer, model(torch.randn(64, 64)).square().mean())
            with torch.no_grad():
                for mean, weight in zip(average.parameters(), model.parameters()):
                    mean.mul_(0.99).add_(weight, alpha=0.01)
    """,
}
RUN = ["-m", "nantrace", "run"]


def source_of(shape):
    return HEAD + textwrap.dedent(SHAPES[shape])


def seconds_of(command, folder):
    return float(subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, check=True).stdout)


def measure(shape):
    commands = {"plain": ["train.py"], "run": [*RUN, "train.py"]}
    if "def compute_loss" in SHAPES[shape]:
        commands["watch"] = ["train.py", "watch"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(source_of(shape) + TAIL)
        rounds = [{way: seconds_of(command, folder) for way, command in commands.items()} for _ in range(3)]
    best = {way: min(each[way] for each in rounds) for way in commands}
    ratios = [f"{best[way] / best['plain']:.1f}" if way in best else "" for way in ("run", "watch")]
    print(f"| {shape} | {1000 * best['plain']:.2f} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    print("| script | plain step, ms | `run` | `watch` |\n|---|---|---|---|")
    for name in SHAPES:
        if any(word in name for word in sys.argv[1:] or [""]):
            measure(name)
