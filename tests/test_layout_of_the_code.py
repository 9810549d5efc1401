"""Imports point one way, and torch's private names stay in one file."""

import ast
from pathlib import Path

import pytest

import nantrace

ROOT = Path(nantrace.__file__).parent
FILES = [path.relative_to(ROOT) for path in sorted(ROOT.rglob("*.py"))]
BASE = {"_formats", "_ops", "_record", "_diagnosis", "_storage"}
MAY_IMPORT = dict.fromkeys(BASE, BASE) | {stage: BASE | {stage} for stage in ("_capture", "_analysis", "_render")}


def nodes(file):
    return ast.walk(ast.parse((ROOT / file).read_text(encoding="utf-8")))


def imports(file):
    """The top-level name of each import, within the package for a relative one."""
    for node in nodes(file):
        if isinstance(node, ast.Import):
            yield from ((False, alias.name.split(".")[0]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                package = file.parts[: len(file.parts) - node.level] if node.level else ()
                yield bool(node.level), (*package, *(node.module or alias.name).split("."))[0]


@pytest.mark.parametrize("stage", sorted(MAY_IMPORT))
def test_imports_point_back(stage):
    found = {name for file in FILES if file.parts[0].removesuffix(".py") == stage for name in imports(file)}
    assert found and {name for ours, name in found if ours} <= MAY_IMPORT[stage]
    assert ((False, "torch") in found) == (stage == "_capture")


def foreign_attributes(file):
    for node in nodes(file):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            yield node.attr


def test_private_names_of_torch_are_in_one_file():
    used = {file: set(foreign_attributes(file)) for file in FILES}
    private = {name for name in used.pop(Path("_capture/private.py")) if name[0] == "_" and not name.endswith("__")}
    assert {"_C", "_version", "_parameters"} <= private
    assert {str(file): names & private for file, names in used.items() if names & private} == {}
