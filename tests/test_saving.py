"""Saved JSON, and the command line."""

import html
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import chain, hostile_report, linear, traced

import nantrace
from nantrace._cli import main
from nantrace._data import storage

VERSION_1 = Path(__file__).with_name("data") / "version-1.json"
ONES = torch.ones(2, 4)


def test_a_loaded_report_is_the_original(tmp_path):
    report, _ = hostile_report()
    report.save(tmp_path / "a.json")
    json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
    loaded = nantrace.load(str(tmp_path / "a.json"))
    for name in ("status", "origin", "layers", "warnings", "max_loss_scale", "rank", "step"):
        assert getattr(loaded, name) == getattr(report, name)
    assert (str(loaded), list(loaded.graph.edges)) == (str(report), list(report.graph.edges))
    assert loaded._repr_mimebundle_() == report._repr_mimebundle_()


def test_version_1_opens_whole(tmp_path):
    report = nantrace.load(VERSION_1)
    assert report.origin == nantrace.Origin("forward", "large", "mm", "overflow", None, 0, "train.py", 7, 80000.0)
    assert (report.status, report.step, [warning.kind for warning in report.warnings]) == (
        "non_finite",
        2,
        ["poisoned_state"],
    )
    assert report.layers["small"].activation == nantrace.Range(4.0, 4.0, 0, 0, "float16")
    assert list(report.graph.edges) == [("small", "large"), ("large", "norm")]
    assert f"{report}\n" == VERSION_1.with_suffix(".txt").read_text()
    report.save(tmp_path / "again.json")
    old, new = (json.loads(path.read_text()) for path in (VERSION_1, tmp_path / "again.json"))
    assert {key for key in new if new[key] != old.get(key)} == {"version", "nantrace_version", "verdict", "warnings"}
    assert (new["version"], new["nantrace_version"]) == (2, nantrace.__version__)
    again = nantrace.load(tmp_path / "again.json")
    assert (str(again), again.warnings) == (str(report), report.warnings)


def test_the_code_in_version_1_is_still_code_and_can_be_copied(tmp_path):
    rows = [
        ["where", "train.py:7  y = `x`"],
        ["samples", "Only in rows 0, 1 and 1 more of the batch, counting from 0. Those are items 5, 6 and 1 more."],
        ["fix", "`nantrace.keep_fp32(model, ['large'])`, or nantrace.find_fix."],
        ["replay", "step = nantrace.replay('a.json', model)"],
    ]
    document = json.loads(VERSION_1.read_text()) | {"verdict": rows, "warnings": []}
    document["origin"]["samples"] = [0, 1, 2]
    (tmp_path / "a.json").write_text(json.dumps(document))
    report = nantrace.load(tmp_path / "a.json")
    assert [line.split(maxsplit=1) for line in str(report).splitlines()[1:]] == rows
    report.save(tmp_path / "a.html")
    page = html.unescape((tmp_path / "a.html").read_text())
    assert re.findall("<pre><code>(.*?)</code>", page) == ["nantrace.keep_fp32(model, ['large'])", rows[-1][1]]
    assert "<code>train.py:7  y = `x`</code>" in page and "<code>nantrace.find_fix</code>" in page
    assert re.findall('class="sample">(.)', page) == ["0", "1", "2"] and "Those are items" in page


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again(encoding, tmp_path):
    text = json.dumps(json.loads(VERSION_1.read_text()), indent="\t", sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "a.json").write_bytes(text.encode(encoding))
    assert str(nantrace.load(tmp_path / "a.json")) == str(nantrace.load(VERSION_1))


def changed(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


@pytest.mark.parametrize(
    ("spoil", "phrase"),
    [
        (lambda text: text[:500], "truncated"),
        (lambda text: "", "empty"),
        (lambda text: "<svg/>", "not JSON"),
        (lambda text: '{"name": "package"}', "not a nantrace report"),
        (lambda text: "[" * 200_000, "too deeply nested"),
        (changed(version=3), "Upgrade nantrace"),
        (changed(verdict=[["why"]]), "verdict cannot be"),
        (changed(version=2, verdict=[{"label": "why", "text": [{"code": 1}]}]), "text.code cannot be 1"),
        (changed(version=2, verdict=[{"label": "why", "text": [None]}]), "text cannot be None"),
        (changed(modules=[{"name": "a"}]), "has no 'type'"),
        (changed(max_loss_scale=float("nan")), "max_loss_scale cannot be nan"),
        (changed(flow=[[None, [5]]]), "flow node 0"),
    ],
)
def test_a_bad_file_names_the_cause(spoil, phrase, tmp_path, capsys):
    (tmp_path / "a.json").write_text(spoil(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=phrase):
        nantrace.load(tmp_path / "a.json")
    assert main(["show", str(tmp_path / "a.json")]) == 2 and phrase in capsys.readouterr().err


def test_an_oversized_file_is_not_read(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(storage.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="128 MiB"):
        nantrace.load(tmp_path / "a.json")


def test_a_bad_path_names_the_remedy(tmp_path):
    report = nantrace.load(VERSION_1)
    with pytest.raises(ValueError, match=r"\.svg, \.html or \.json"):
        report.save(tmp_path / "a.png")
    with pytest.raises(FileNotFoundError, match="Create it"):
        report.save(tmp_path / "missing" / "a.svg")
    with pytest.raises(FileNotFoundError, match="no file"):
        nantrace.load(tmp_path / "a.json")
    assert main(["show", str(tmp_path)]) == 2 and list(tmp_path.iterdir()) == []


def test_a_failed_write_keeps_the_earlier_file(tmp_path, monkeypatch):
    def fail(*args):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.json").write_text("earlier")
    monkeypatch.setattr("os.replace", fail)
    with pytest.raises(OSError, match="No space left"):
        nantrace.load(VERSION_1).save(tmp_path / "a.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def run(*arguments, cwd):
    command = [sys.executable, "-X", "importtime", "-m", "nantrace", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, cwd=cwd)


def test_show_draws_without_torch(tmp_path):
    done = run("show", VERSION_1, "-o", "a.html", cwd=tmp_path)
    assert done.stdout.startswith(VERSION_1.with_suffix(".txt").read_text()) and " torch" not in done.stderr
    assert "<svg" in (tmp_path / "a.html").read_text()
    assert run("--version", cwd=tmp_path).stdout == f"nantrace {nantrace.__version__}\n"
    assert "--output" in run("show", "--help", cwd=tmp_path).stdout


def test_show_into_a_closed_pipe_still_writes(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "nantrace", "show", str(VERSION_1), "-o", str(tmp_path / "a.json")]
    with os.fdopen(writer, "w") as pipe:
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert nantrace.load(tmp_path / "a.json").origin == nantrace.load(VERSION_1).origin


def test_the_demo_overflows(tmp_path):
    assert "fp16 overflow" in run("demo", cwd=tmp_path).stdout.splitlines()[0]
    assert "No layout" not in (tmp_path / "nantrace-demo.svg").read_text()


def test_a_field_with_a_default_may_be_absent(tmp_path):
    document = json.loads(VERSION_1.read_text())
    del document["history"], document["origin"]["magnitude"]
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert nantrace.load(tmp_path / "a.json").origin.magnitude is None


def test_a_report_that_version_1_pickled():
    assert str(pickle.loads(VERSION_1.with_suffix(".pickle").read_bytes())) == str(nantrace.load(VERSION_1))


def test_a_saved_flow_that_feeds_itself_is_refused(tmp_path):
    path = tmp_path / "report.json"
    traced(chain(first=linear(1.0), second=linear(1.0)), ONES).save(path)
    document = json.loads(path.read_text())
    document["flow"][1][1] = [1]
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match="flow node 1"):
        nantrace.load(path)
