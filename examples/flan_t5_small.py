"""google/flan-t5-small overflows under fp16 autocast, with no fault added. Needs `transformers`.

python examples/flan_t5_small.py    # prints the verdict and the fix, and writes flan-t5-small.svg
"""

import torch
import transformers

import nantrace

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(name="google/flan-t5-small"):
    """The model, and a function that computes one sentence's loss under autocast."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).to(DEVICE).eval()
    batch = tokenizer(
        "translate English to German: The house is wonderful.",
        text_target="Das Haus ist wunderbar.",
        return_tensors="pt",
    ).to(DEVICE)

    def compute_loss(autocast=True):
        with torch.autocast(DEVICE, torch.float16, enabled=autocast):
            return model(**batch).loss

    return model, compute_loss


if __name__ == "__main__":
    model, compute_loss = load()
    scaler = torch.amp.GradScaler(DEVICE)
    with nantrace.trace(model, scaler=scaler) as report:
        scaler.scale(compute_loss()).backward()
    print(report)
    report.save("flan-t5-small.svg")
    print(nantrace.find_fix(compute_loss, model, scaler=scaler))
