"""Answers prompts with google/flan-t5-small under fp16 autocast. It knows nothing of nantrace, and gets NaN.

python examples/generate_t5.py
nantrace run examples/generate_t5.py
nantrace run --fix nan-reports examples/generate_t5.py
"""

import argparse

import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TASKS = ["Translate to German: {}", "Translate to French: {}", "Is this good or bad news? {}", "Ask a question: {}"]
SENTENCES = [
    "The house is wonderful.",
    "My train is late again.",
    "We won the game.",
    "The shop closes at six.",
    "She has lost her keys.",
    "It will rain tomorrow.",
]

parser = argparse.ArgumentParser()
parser.add_argument("--prompts", type=int, default=24)
prompts = [task.format(sentence) for sentence in SENTENCES for task in TASKS][: parser.parse_args().prompts]

tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small", dtype=torch.float32).to(DEVICE)


def answer(prompt, fp16):
    with torch.autocast(DEVICE, torch.float16, enabled=fp16):
        tokens = model.generate(**tokenizer(prompt, return_tensors="pt").to(DEVICE), max_new_tokens=10)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


answers = [answer(prompt, fp16=True) for prompt in prompts]
print(f"{prompts[0]} -> {answers[0]!r}")
same = sum(text == answer(prompt, fp16=False) for prompt, text in zip(prompts, answers))
print(f"{same} of {len(prompts)} answers are the same as in fp32.")
