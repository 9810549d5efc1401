"""The steps that the benchmarks time: models with random weights, and for `compare` two published checkpoints."""

import copy
from contextlib import contextmanager

import torch
import transformers

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Training:
    """A step is `zero_grad`, forward, backward and plain SGD."""

    fused = False  # whether `script.py` gives it a fused optimizer

    def __init__(self, model, **batch):
        self.model = model.to(DEVICE).train()
        self.batch = {name: tensor.to(DEVICE) for name, tensor in batch.items()}
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6)
        self.scaler = torch.amp.GradScaler(DEVICE.type, enabled=False)

    def loss(self, batch):
        return self.model(**batch).loss

    @contextmanager
    def failing(self):
        """Meanwhile a step overflows early in the model, and its NaNs reach every weight."""
        saved = copy.deepcopy(self.model.state_dict())
        matrices = [weight for weight in self.model.parameters() if weight.dim() > 1]
        torch.nn.init.constant_(matrices[len(matrices) // 10], 3e38)
        yield
        self.model.load_state_dict(saved)

    def step(self, loss=None):
        self.optimizer.zero_grad()
        (loss or self.loss)(self.batch).backward()
        self.optimizer.step()


def language_model(model, batch, length):
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    return Training(model, input_ids=tokens, labels=tokens)


def gpt2():
    config = transformers.GPT2Config(n_layer=6, n_embd=512, n_head=8, use_cache=False)
    return language_model(transformers.GPT2LMHeadModel(config), 4, 128)


class InFp16(Training):
    """A step is fp16 autocast, a loss scaler and AdamW."""

    def __init__(self, model, **batch):
        super().__init__(model, **batch)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6)
        self.scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**10)

    def loss(self, batch):
        with torch.autocast(DEVICE.type, torch.float16):
            return super().loss(batch)

    def step(self, loss=None):
        self.optimizer.zero_grad()
        self.scaler.scale((loss or self.loss)(self.batch)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


def rows_that_fit():
    """script.py has two processes on the card at once."""
    gibibytes = torch.cuda.mem_get_info()[1] / 2**30 if DEVICE.type == "cuda" else 0
    if gibibytes >= 75:
        return 8
    return 2 if gibibytes >= 30 else 1


def gpt2_medium():
    config = transformers.GPT2Config(n_layer=24, n_embd=1024, n_head=16, use_cache=False)
    with DEVICE:  # drawing its weights takes a CPU many seconds
        model = transformers.GPT2LMHeadModel(config)
    tokens = torch.randint(config.vocab_size, (rows_that_fit(), config.n_positions))
    return InFp16(model, input_ids=tokens, labels=tokens)


class WithoutSync(Training):
    """Large layers in bf16 with a fused optimizer. The host's own work is hidden behind the device's."""

    fused = True

    def loss(self, batch):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return self.model(batch["rows"]).float().square().mean()


def without_sync():
    width = 4096 if DEVICE.type == "cuda" else 256
    layers = (layer for _ in range(24) for layer in (torch.nn.Linear(width, width), torch.nn.LayerNorm(width)))
    return WithoutSync(torch.nn.Sequential(*layers), rows=torch.randn(2 * width, width))


def resnet50():
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return Training(model, pixel_values=torch.randn(8, 3, 128, 128), labels=torch.randint(1000, (8,)))


def llama(layers=32):
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=64,
        intermediate_size=172,
        num_attention_heads=4,
        vocab_size=1000,
        use_cache=False,
    )
    return language_model(transformers.LlamaForCausalLM(config), 2, 32)


class Masked(torch.nn.Module):
    """Keeps its causal mask of -inf in a buffer, which every layer's attention is given."""

    def __init__(self, inner, length):
        super().__init__()
        self.inner = inner
        self.register_buffer("mask", torch.full((1, 1, length, length), -torch.inf).triu(1))

    def forward(self, **batch):
        return self.inner(**batch, attention_mask=self.mask.expand(len(batch["input_ids"]), -1, -1, -1))


def masked_llama():
    run = llama()
    return Training(Masked(run.model, 32), **run.batch)


MODELS = {"GPT-2": gpt2, "ResNet-50": resnet50, "Llama": llama, "masked Llama": masked_llama}
ON_ANY_MACHINE = list(MODELS)
MODELS |= {"GPT-2 medium": gpt2_medium, "no sync": without_sync}


TEXT = (
    "A lighthouse keeper on the northern coast wrote down the weather four times a day for thirty years. When the "
    "lamp was at last made automatic, he went on writing, because nobody had told him what else a morning was for."
)


class InBf16(Training):
    """A published checkpoint. A step is the forward pass under bf16 autocast, and the backward pass."""

    def __init__(self, kind, name, rows, masked):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokens = tokenizer(TEXT, return_tensors="pt").input_ids
        labels = tokens = torch.cat([tokens.roll(-5 * row, 1) for row in range(rows)])
        if masked:
            hidden = torch.arange(tokens.shape[1]) % 5 == 2
            tokens, labels = tokens.masked_fill(hidden, tokenizer.mask_token_id), tokens.masked_fill(~hidden, -100)
        super().__init__(kind.from_pretrained(name, dtype=torch.float32), input_ids=tokens, labels=labels)
        self.model.eval()

    def autocast_loss(self):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return self.loss(self.batch)

    def step(self):
        self.optimizer.zero_grad()
        self.autocast_loss().backward()


PUBLISHED = {
    "GPT-2": lambda rows: InBf16(transformers.AutoModelForCausalLM, "openai-community/gpt2", rows, False),
    "DistilBERT": lambda rows: InBf16(
        transformers.AutoModelForMaskedLM, "distilbert/distilbert-base-uncased", rows, True
    ),
}
