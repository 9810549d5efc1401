"""What is patched is listed: for a whole run in `_hooks/table.py`, and for a moment in docs/how-it-works.md."""

import ast
import re
from contextlib import closing
from pathlib import Path

import torch
from helpers import chain, half_autocast, linear

import nantrace
from nantrace._hooks.table import TABLE
from nantrace._torch import patching

ROOT = Path(nantrace.__file__).parent
PRIVATE = ast.parse((ROOT / "_torch/private.py").read_text(encoding="utf-8"))
PATCHERS = ("patch", "patch_unseen")
ONES = torch.ones(2, 4)


def listed():
    """(file, owner, attribute)"""
    page = (Path(__file__).parents[1] / "docs/how-it-works.md").read_text(encoding="utf-8")
    section = page.partition("\n## What is patched\n")[2].partition("\n## ")[0]
    for file, targets, why in re.findall(r"(?m)^\| `(\S+\.py)` \| (.+) \| (.+) \|$", section):
        assert why.strip()
        for target in re.findall(r"`([\w.]+)`", targets):
            yield file, *target.split(".")[-2:]


def sources_of(name, scope):
    """What it is assigned, loops over or, as a function, returns."""
    for node in ast.walk(scope):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            yield from (each.value.body for each in node.body if isinstance(getattr(each, "value", None), ast.IfExp))
        elif isinstance(node, (ast.For, ast.Assign, ast.AnnAssign, ast.NamedExpr)):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if any(getattr(part, "id", None) == name for part in ast.walk(target)):
                value = node.iter if isinstance(node, ast.For) else node.value
                is_paired = isinstance(target, ast.Tuple) and not isinstance(node, ast.For)
                yield value.elts[[part.id for part in target.elts].index(name)] if is_paired else value


def strings_in(node, scope):
    """Those that the expression may stand for, or hold."""
    if isinstance(node, ast.Constant):
        yield node.value
    elif isinstance(node, (ast.Tuple, ast.List)):
        for item in node.elts:
            if not (isinstance(item, ast.Name) and item.id.islower()):  # that is an owner, or a replacement
                yield from strings_in(item, scope)
    elif isinstance(node, ast.Starred):
        yield from strings_in(node.value, scope)
    elif isinstance(node, ast.Call):
        yield from strings_in(node.func, scope)
    elif isinstance(node, ast.Name):
        for source in sources_of(node.id, scope):
            yield from strings_in(source, scope)
    elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "private":
        for source in sources_of(node.attr, PRIVATE):
            yield from strings_in(source, PRIVATE)


def patched_by(function, modules):
    """The attributes that it hands to `patch`, or sets on an imported module."""
    for node in ast.walk(function):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node).partition(".")[0] in modules:
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in PATCHERS:
            names = set(strings_in(node.args[-2], function))
            assert names, f"cannot tell what this patches: {ast.unparse(node)}"
            yield from names


def in_the_source():
    for path in ROOT.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        imports = [n for n in nodes if isinstance(n, ast.Import) or (isinstance(n, ast.ImportFrom) and not n.level)]
        modules = {(alias.asname or alias.name).partition(".")[0] for node in imports for alias in node.names}
        functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
        for function in (each for each in functions if each.name != "patch_unseen"):
            yield from ((path.relative_to(ROOT).as_posix(), name) for name in patched_by(function, modules))


def test_the_table_and_the_source_have_the_same_patches():
    assert {(file, name) for file, _, name in listed()} == set(in_the_source())


def test_the_table_names_the_owners_that_a_run_patches(monkeypatch):
    """The source shows each attribute's name, but not always whose it is."""
    seen = set()

    def note(owner, name, value):
        seen.add((owner, name))
        setattr(owner, name, value)

    monkeypatch.setattr(patching, "setattr", note, raising=False)
    model = chain(layer=linear(1.0))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def compute_loss(x):
        with half_autocast():
            return model(x).float().mean()

    with closing(nantrace.watch(compute_loss, model)) as watched:
        for size in (1.0, 1.0, 3e4):
            optimizer.zero_grad()
            watched(torch.full((2, 4), size)).backward()
            optimizer.step()
    assert watched.reports[0].fix.verified and len(seen) > 20
    table = {(owner, name) for _, owner, name in listed()}
    lasting = {row.target.rpartition(".")[2] for rows in TABLE.values() for row in rows}
    for owner, name in (each for each in seen if each[1] not in lasting):
        bases = [base.__name__.rpartition(".")[2] for base in getattr(owner, "__mro__", [owner])]
        assert any((base, name) in table for base in bases), f"{bases[0]}.{name} is not listed"


def test_a_patch_that_another_library_has_wrapped_only_passes_calls_on_afterwards():
    model, unpatched = chain(layer=linear(3e4)), torch.autocast.__enter__

    def compute_loss():
        if (enter := torch.autocast.__enter__) is not unpatched:  # the fp32 rerun keeps autocast off
            torch.autocast.__enter__ = lambda context: enter(context)
        with half_autocast():
            return model(ONES).float().mean()

    try:
        nantrace.find_fix(compute_loss, model)
        assert torch.autocast.__enter__ is not unpatched
        with half_autocast():
            assert model(ONES).dtype is torch.float16
    finally:
        torch.autocast.__enter__ = unpatched
