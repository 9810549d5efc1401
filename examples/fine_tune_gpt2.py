"""Fine-tunes GPT-2 in bf16 with the Trainer. It knows nothing of nantrace, and no value in it is inf or NaN.

nantrace compare examples/fine_tune_gpt2.py
"""

import argparse

import torch
import transformers

tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype=torch.float32)
text = torch.tensor(tokenizer(argparse.__doc__).input_ids)  # some English that every Python has

arguments = transformers.TrainingArguments(
    "gpt2-output",
    bf16=True,
    use_cpu=not torch.cuda.is_available(),
    max_steps=20,
    per_device_train_batch_size=2,
    save_strategy="no",
    disable_tqdm=True,
)
pieces = [{"input_ids": piece, "labels": piece} for piece in text.unfold(0, 32, 32)]
transformers.Trainer(model, arguments, train_dataset=pieces).train()
