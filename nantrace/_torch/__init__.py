"""Wraps PyTorch's private APIs, unusual tensors, containers, op schemas and the model's tree."""

__all__ = [
    "axes",
    "bounds",
    "containers",
    "deepspeed",
    "devices",
    "distributed",
    "finder",
    "frames",
    "linalg",
    "model",
    "objects",
    "opinfo",
    "patching",
    "private",
    "randomness",
    "tensors",
    "trainers",
    "unwritten",
]
