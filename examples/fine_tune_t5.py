"""Fine-tunes google/flan-t5-small in fp16 with the Trainer. It knows nothing of nantrace, and its loss is NaN.

nantrace run examples/fine_tune_t5.py
nantrace run --rescue examples/fine_tune_t5.py
python examples/fine_tune_t5.py --fp32
"""

import argparse
import random

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--fp32", action="store_true")
parser.add_argument("--steps", type=int, default=60)
options = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small", dtype=torch.float32)


def example(number):
    words = random.Random(number).sample("red old house river cat bread night green road stone".split(), 3)
    return tokenizer(f"Reverse: {' '.join(words)}", text_target=" ".join(reversed(words)))


arguments = transformers.TrainingArguments(
    "t5-output",
    fp16=not options.fp32,
    max_steps=options.steps,
    per_device_train_batch_size=4,
    learning_rate=3e-4,
    logging_strategy="no",
    eval_strategy="no",
    save_strategy="no",
    disable_tqdm=True,
    dataloader_pin_memory=False,
)
trainer = transformers.Trainer(
    model,
    arguments,
    data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
    train_dataset=[example(number) for number in range(1000)],
)
if arguments.fp16 and arguments.device.type == "cpu":  # Accelerate turns these on only for a GPU
    trainer.accelerator.native_amp, trainer.accelerator.scaler = True, torch.amp.GradScaler("cpu")
trainer.train()
print("Held-out loss:", trainer.evaluate([example(-number) for number in range(1000, 1032)])["eval_loss"])
