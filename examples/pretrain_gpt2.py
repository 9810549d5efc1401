"""Trains a small GPT-2 from random weights with the Trainer. It knows nothing of nantrace, and downloads nothing.

nantrace run examples/pretrain_gpt2.py               # healthy
nantrace run examples/pretrain_gpt2.py --rate 0.3    # the attention logits run away
"""

import argparse

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float, default=0.002)
parser.add_argument("--steps", type=int, default=400)
options = parser.parse_args()

transformers.set_seed(0)
sizes = {"vocab_size": 128, "n_positions": 32, "n_embd": 64, "n_layer": 4, "n_head": 4}
config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
model = transformers.GPT2LMHeadModel(config)
words = torch.randint(128, (50, 4))  # a made-up language: 50 words of 4 tokens each
texts = words[torch.randint(50, (4000, 8))].flatten(1)

arguments = transformers.TrainingArguments(
    "gpt2-output",
    max_steps=options.steps,
    learning_rate=options.rate,
    warmup_steps=options.steps,
    per_device_train_batch_size=8,
    logging_strategy="no",
    save_strategy="no",
    disable_tqdm=True,
    dataloader_pin_memory=False,
)
transformers.Trainer(model, arguments, train_dataset=[{"input_ids": text, "labels": text} for text in texts]).train()
