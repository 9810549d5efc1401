"""Made-up histories of runs, for the tests of the run's page."""

import math

from nantrace._data.history import LayerHistory, LayerRow, Mark, RunHistory, StepRow

PARTS = {"norm": "LayerNorm", "attn": "Attention", "attn.qkv": "Linear", "attn.out": "Linear", "mlp": "Linear"}


def creeping_run(steps=400, blocks=3, samples=21, rank=None, dtype="float16", **changes):
    """`blocks.1.attn.qkv` grows from 2 to 60,000. The losses of steps 100 to 129 are not finite."""
    rows = tuple(
        StepRow(
            step,
            None if 100 <= step < 130 else 2 + 3 * math.exp(-5 * step / steps) + (rank or 0),
            0.007 if step < steps // 2 else 0.2,
            2.0 ** (16 if step < 100 else 12),
            step == 100,
        )
        for step in range(steps)
    )
    types = {"": "Model", "embed": "Embedding"}
    for block in range(blocks):
        types |= {f"blocks.{block}": "Block"} | {f"blocks.{block}.{name}": kind for name, kind in PARTS.items()}
    types["head"] = "Linear"
    sampled = sorted({(steps - 1) * at // max(samples - 1, 1) for at in range(samples)})

    def peaks(at, name):
        for step in sampled:
            grown = 2 * 30_000 ** (step / max(steps - 1, 1))
            usual = 1 + (at * 7 + step * 13) % 17 / 3
            yield LayerRow(step, grown if name == "blocks.1.attn.qkv" else usual, usual / 1234)

    layers = tuple(LayerHistory(name, types[name], dtype, tuple(peaks(at, name))) for at, name in enumerate(types))
    leaves = [name for name, kind in types.items() if kind not in ("Model", "Block", "Attention")]
    flow = tuple((name, (at - 1,) if at else ()) for at, name in enumerate(leaves))
    marks = (
        Mark(100, "report", "inf born in head", "step 100.html"),
        Mark(100, "rescue", "The step was dropped."),
        Mark(250, "restart", "The run was resumed."),
    )
    marks = tuple(mark for mark in marks if mark.step < steps)
    return RunHistory(**{"rank": rank, "steps": rows, "layers": layers, "flow": flow, "marks": marks} | changes)
