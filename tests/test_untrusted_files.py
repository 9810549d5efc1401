"""Files are passed around. Opening one runs nothing, and saving one gives nothing away."""

import collections
import dataclasses
import fileinput
import json
import tracemalloc

import pytest
import torch
from helpers import chain, linear

import nantrace

RAN = []


class Cleans:
    def __del__(self):
        RAN.append("__del__")


@dataclasses.dataclass
class Checks:
    x: torch.Tensor

    def __post_init__(self):
        RAN.append("__post_init__")

    def __setattr__(self, name, value):
        RAN.append("__setattr__")
        vars(self)[name] = value


class Table(collections.UserDict):
    def __init__(self, *args):
        RAN.append("__init__")
        super().__init__(*args)
        self.note = "kept"


def save_a_step(folder, batch, x_of):
    model = chain(layer=linear(1.0))
    watched = nantrace.watch(lambda batch: model(x_of(batch).log()).sum(), model, directory=folder, snapshot=True)
    watched(batch).backward()
    torch.optim.SGD(model.parameters(), lr=0.0).step()
    watched.close()
    return model, next(folder.glob("*.json"))


def replayed_batch(path, model):
    seen = []
    nantrace.replay(path, model, lambda batch: seen.append(batch) or torch.zeros(()))()
    return seen[0]


def test_classes_come_back_without_any_of_their_code_being_run(tmp_path):
    model, path = save_a_step(tmp_path, Table({"a": Checks(-torch.ones(2, 4))}), lambda batch: batch["a"].x)
    RAN.clear()
    batch = replayed_batch(path, model)
    assert (type(batch), batch.note, type(batch["a"]), batch["a"].x.sum(), RAN) == (Table, "kept", Checks, -8, [])


@pytest.mark.parametrize("kind", [Cleans, fileinput.FileInput, torch.utils.data.DataLoader])
def test_a_file_cannot_choose_a_class_that_does_things(kind, tmp_path):
    model, path = save_a_step(tmp_path, Checks(-torch.ones(2, 4)), lambda batch: batch.x)
    content = torch.load(path.with_suffix(".batch.pt"))
    content["form"]["items"][0]["items"][0] |= {"module": kind.__module__, "class": kind.__qualname__}
    torch.save(content, path.with_suffix(".batch.pt"))
    RAN.clear()
    with pytest.warns(UserWarning, match="which a file may not build"):
        batch = replayed_batch(path, model)
    assert (type(batch).__name__, batch.x.sum(), RAN) == ("SimpleNamespace", -8, [])


@pytest.mark.parametrize("suffix", [".snapshot.pt", ".batch.pt"])
def test_one_flipped_bit_is_refused(suffix, tmp_path):
    model, path = save_a_step(tmp_path, -torch.ones(2, 4), lambda batch: batch)
    content = bytearray(path.with_suffix(suffix).read_bytes())
    content[content.index(torch.full((8,), 1.0 if "snap" in suffix else -1.0).numpy().tobytes())] ^= 1
    path.with_suffix(suffix).write_bytes(content)
    with pytest.raises(ValueError, match="is damaged"):
        nantrace.replay(path, model, lambda batch: batch)


@pytest.mark.parametrize("suffix", [".json", ".html", ".svg"])
def test_only_the_source_that_the_verdict_shows_is_saved(suffix, tmp_path):
    def fine_tune(token):
        model(-torch.ones(4)).log().sum().backward()

    model = linear(1.0)
    with nantrace.trace(model) as report:
        fine_tune(token="not-to-be-seen")
    report.save(path := tmp_path / f"step{suffix}")
    assert ".log()" in path.read_text() and "not-to-be-seen" not in path.read_text()


@pytest.mark.parametrize("mark", ["", '{"format": "nantrace-report"},'])
def test_a_large_foreign_file_is_refused_without_being_parsed(mark, tmp_path):
    (path := tmp_path / "foreign.json").write_text(f'{{"rows": [{mark * 2}{"{}," * 4_000_000}0]}}')
    tracemalloc.start()
    with pytest.raises(ValueError, match="not a nantrace report"):
        nantrace.load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (128 << 20) + 3 * path.stat().st_size


def test_a_large_report_opens_however_it_was_reformatted(tmp_path):
    model = linear(1.0)
    with nantrace.trace(model) as report:
        model(torch.ones(4))
    report.save(path := tmp_path / "step.json")
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True, indent=20_000), encoding="utf-16")
    assert path.stat().st_size > 1 << 20 and str(nantrace.load(path)) == str(report)
