"""The rooms: imports point one way, through each room's surface; private names and broad catches have one home."""

import ast
import graphlib
import importlib
from pathlib import Path

import pytest

import nantrace

ROOT = Path(nantrace.__file__).parent
FILES = [path.relative_to(ROOT) for path in sorted(ROOT.rglob("*.py"))]
ROOMS = sorted({".".join(file.parent.parts) for file in FILES if file.name == "__init__.py"} - {""})
WITHOUT_TORCH = {"_data", "_analysis", "_wording", "_render", "_policy", "_store"}
CAPTURE = {"_data", "_torch", "_measure", "_capture.state"}
ON_TORCH = {"_data", "_torch", "_measure", "_hooks"}
ON_THE_MONITOR = ON_TORCH | {"_capture", "_wording", "_rerun", "_replay", "_policy", "_store", "_monitor", "_report"}
MAY_IMPORT = {
    "_data": set(),
    "_analysis.onset": {"_data"},
    "_analysis": {"_data", "_analysis.onset"},
    "_wording": {"_data"},
    "_render": {"_data", "_render.picture"},
    "_render.picture": {"_data", "_render"},
    "_policy": {"_data"},
    "_store": {"_data", "_policy", "_wording", "_render", "_report"},
    "_torch": {"_data"},
    "_measure": {"_data", "_torch"},
    "_hooks": {"_data", "_torch"},
    "_capture.state": CAPTURE,
    "_capture.intercept": CAPTURE,
    "_capture.per_op.recompute": CAPTURE | {"_capture.per_op"},
    "_capture.per_op.checks": CAPTURE | {"_capture.per_op", "_capture.per_op.recompute"},
    "_capture.per_op": CAPTURE | {"_capture.per_op.checks", "_capture.per_op.recompute"},
    "_capture.per_module": CAPTURE | {"_capture.intercept"},
    "_capture.adapters": CAPTURE | {"_hooks", "_capture.intercept"},
    "_capture": CAPTURE
    | {"_hooks", "_capture.adapters", "_capture.intercept", "_capture.per_op", "_capture.per_module"},
    "_rerun": ON_TORCH | {"_capture", "_analysis"},
    "_fix": {"_data", "_torch", "_hooks", "_analysis", "_wording", "_rerun"},
    "_replay": ON_TORCH | {"_capture", "_rerun", "_policy"},
    "_compare.tape": {"_data", "_torch", "_capture"},
    "_compare": {"_data", "_torch", "_analysis", "_wording", "_rerun", "_fix", "_report", "_compare.tape"},
    "_monitor": ON_THE_MONITOR - {"_monitor"} | {"_analysis", "_fix", "_compare"},
    "_watch": ON_THE_MONITOR,
    "_run": ON_THE_MONITOR | {"_compare", "_history"},
}


def nodes(file):
    return ast.walk(ast.parse((ROOT / file).read_text(encoding="utf-8")))


def own_imports(file):
    """(room, the name that is taken from it)"""
    for node in nodes(file):
        if isinstance(node, ast.ImportFrom) and node.level:
            for alias in node.names:
                path = [*file.parts[: -node.level], *(node.module.split(".") if node.module else ()), alias.name]
                depth = max((n for n in range(1, len(path)) if ".".join(path[:n]) in ROOMS), default=0)
                yield (".".join(path[:depth]), path[depth]) if depth else (path[0], None)


def files_of(room):
    return [file for file in FILES if ".".join(file.parent.parts) == room]


@pytest.mark.parametrize("room", ROOMS)
def test_a_rooms_imports_point_back(room):
    files = files_of(room)
    assert {other for file in files for other, _ in own_imports(file)} - {room} <= MAY_IMPORT[room]
    plain = [alias.name for file in files for n in nodes(file) if isinstance(n, ast.Import) for alias in n.names]
    plain += [n.module for file in files for n in nodes(file) if isinstance(n, ast.ImportFrom) and not n.level]
    assert any(name.split(".")[0] == "torch" for name in plain) == (room.split(".")[0] not in WITHOUT_TORCH)


def test_a_room_is_entered_only_through_its_surface():
    entered = {
        (str(file), room, name)
        for file in FILES
        for room, name in own_imports(file)
        if name and not f"{'.'.join(file.parent.parts)}.".startswith(f"{room}.")
    }
    assert len(entered) > 100
    assert [e for e in entered if e[2] not in importlib.import_module(f"nantrace.{e[1]}").__all__] == []


def files_imported_by(file):
    """Also under TYPE_CHECKING, and inside functions."""
    for node in nodes(file):
        if isinstance(node, ast.ImportFrom) and node.level:
            package = Path(*file.parts[: -node.level], *(node.module.split(".") if node.module else ()))
            for alias in node.names:
                named = (package / alias.name, package)
                found = (each for path in named for each in (Path(f"{path}.py"), path / "__init__.py") if each in FILES)
                yield next(found)


def test_no_files_import_each_other_in_a_cycle():
    graph = {file: set(files_imported_by(file)) - {Path("__init__.py")} for file in FILES}
    assert Path("_policy/rules.py") in graph[Path("_policy/__init__.py")]
    graphlib.TopologicalSorter(graph).prepare()


def test_no_failure_is_caught_broadly_outside_the_guard():
    handlers = [(file, node) for file in FILES for node in nodes(file) if isinstance(node, ast.ExceptHandler)]
    broad = [(f, n) for f, n in handlers if n.type is None or ast.unparse(n.type) in ("Exception", "BaseException")]
    # The hottest paths cannot afford a `with`, and hand the error to the guard themselves.
    swallowing = [(str(f), n.lineno) for f, n in broad if not ast.unparse(n).endswith((".caught(error)", "raise"))]
    assert handlers and swallowing == []


def foreign_attributes(file):
    for node in nodes(file):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            yield node.attr


def test_private_names_of_torch_are_in_one_file():
    used = {file: set(foreign_attributes(file)) for file in FILES}
    private = {name for name in used.pop(Path("_torch/private.py")) if name[0] == "_" and not name.endswith("__")}
    assert {"_C", "_version"} <= private
    assert {str(file): names & private for file, names in used.items() if names & private} == {}


# The compiler's private APIs are too many for that file, and DeepSpeed's are not torch's.
HOMES_OF_PRIVATE_NAMES = {"_torch/private.py", "_hooks/compiler.py", "_torch/deepspeed.py"}
HOMES_OF_PRIVATE_NAMES |= {file.as_posix() for file in files_of("_capture.adapters")}
PYTHONS_OWN = {"_getframe", "_current_frames", "_shutdown", "_run_module_as_main", "_replace", "_asdict", "_fields"}


def names_defined_in(file):
    for node in nodes(file):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def private_names_in(file, ours):
    """Those that are read or imported. A name that is reached from `torch` is never ours."""
    for node in nodes(file):
        names = []
        if isinstance(node, ast.Attribute):
            if node.attr not in ours or ast.unparse(node).startswith(("torch.", "nn.", "Tensor.")):
                names = [node.attr]
        elif isinstance(node, ast.Import):
            names = [part for alias in node.names for part in alias.name.split(".")]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            if isinstance(node.args[1], ast.Constant) and node.args[1].value not in ours:
                names = [node.args[1].value]
        yield from (name for name in names if name.startswith("_") and not name.endswith("__"))


def test_no_other_file_uses_a_private_name_that_is_not_ours():
    ours = PYTHONS_OWN | {name for file in FILES for name in names_defined_in(file)}
    used = {file.as_posix(): set(private_names_in(file, ours)) for file in FILES}
    assert {"_C", "_python_dispatch"} <= used["_torch/private.py"]
    assert {file: names for file, names in used.items() if names and file not in HOMES_OF_PRIVATE_NAMES} == {}
