"""Reads and writes saved reports as versioned, strict JSON. `docs/format.md` describes it."""

import dataclasses
import functools
import json
import math
import os
import re
import types
import typing
import uuid
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from . import version_1
from .diagnosis import Diagnosis

FORMAT, VERSION = "nantrace-report", 2
MAX_BYTES = 128 << 20
_MARK = re.compile(rf'"format"\s*:\s*"{FORMAT}"')
_ALWAYS_PARSED = 1 << 20  # bytes
_SAVE_AGAIN = "Save it again with report.save('name.json')."


def to_json(diagnosis: Diagnosis, nantrace_version: str) -> str:
    document = {"format": FORMAT, "version": VERSION, "nantrace_version": nantrace_version, **_encode(diagnosis)}
    return json.dumps(document, allow_nan=False, separators=(",", ":")) + "\n"


def _encode(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_encode(item) for item in value]
    if dataclasses.is_dataclass(value):
        # A field that came after the first release is keyword-only, and is left out while it has its default.
        fields = (f for f in dataclasses.fields(value) if not (f.kw_only and getattr(value, f.name) == f.default))
        return {field.name: _encode(getattr(value, field.name)) for field in fields}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Writes a file through a temporary one, so that a failed write leaves any earlier file unchanged."""
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            write(file)
        os.replace(temporary, path)
    except OSError as error:
        raise type(error)(error.errno, f"Could not write: {error.strerror}", str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def read(path: Path) -> Diagnosis:
    name = repr(str(path))
    content = _content_of(path, name)
    is_foreign = len(content) > _ALWAYS_PARSED and not _has_one_mark(content)
    document = None if is_foreign else _parse(content, name)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{name} is not a nantrace report. Give a file that report.save('name.json') wrote.")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{name} has format version {version}, newer than the version {VERSION} that this nantrace reads. "
            "Upgrade nantrace."
        )
    try:
        diagnosis = _diagnosis_in(document, version)
        _check_modules(diagnosis)
        _check_flow(diagnosis)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{name} is a damaged report: {error}. {_SAVE_AGAIN}") from None
    return diagnosis


def _content_of(path: Path, name: str) -> bytes:
    if path.is_dir():
        raise IsADirectoryError(f"{name} is a folder. Load one .json report in it, or run `nantrace show` on it.")
    if not path.exists():
        raise FileNotFoundError(f"There is no file {name}. Give the path of a report saved as .json.")
    with path.open("rb") as file:
        too_large = path.stat().st_size > MAX_BYTES or len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES
    if too_large:
        raise ValueError(f"{name} is too large: the limit for a report is {MAX_BYTES >> 20} MiB. Is it the right file?")
    return content


def _diagnosis_in(document: dict[str, Any], version: object) -> Diagnosis:
    if type(version) is not int or version < 1:
        raise ValueError("version is not a positive whole number")
    if version == 1:
        rows = _decode(document.get("verdict"), tuple[version_1.OldRow, ...], "report.verdict")
        return version_1.upgrade(_decode(document | {"verdict": []}, Diagnosis, "report"), rows)
    return _decode(document, Diagnosis, "report")


def _has_one_mark(content: bytes) -> bool:
    """Returns whether the format marker occurs exactly once, without parsing the file.

    Parsing a large file takes seconds, and ten times its size in memory.
    """
    text = content.decode(json.detect_encoding(content), "replace")
    return len(list(islice(_MARK.finditer(text), 2))) == 1


def _parse(content: bytes, name: str) -> Any:
    if not content.strip():
        raise ValueError(f"{name} is empty. {_SAVE_AGAIN}")
    try:
        return json.loads(content)  # detects a BOM, and UTF-16
    except RecursionError:
        raise ValueError(f"{name} is too deeply nested to be a nantrace report. Is it the right file?") from None
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and error.doc.lstrip().startswith("{"):
            raise ValueError(f"{name} is truncated or damaged JSON ({error}). {_SAVE_AGAIN}") from None
        raise ValueError(f"{name} is not JSON. Only a .json report can be loaded, not .svg or .html.") from None


@functools.cache
def _shape(kind: Any) -> tuple[Any, Any]:
    if dataclasses.is_dataclass(kind):
        return dataclasses.dataclass, typing.get_type_hints(kind)
    return typing.get_origin(kind), typing.get_args(kind)


def _decode(value: Any, kind: Any, where: str) -> Any:
    """Builds a value from JSON data, and checks it against the dataclasses' annotations."""
    origin, parts = _shape(kind)
    if origin in (types.UnionType, typing.Union):
        return _decode(value, _choose(value, parts), where)
    if origin is dataclasses.dataclass and isinstance(value, dict):
        return _decode_object(value, kind, parts, where)
    if origin is list and isinstance(value, list):
        return [_decode(item, parts[0], where) for item in value]
    if origin is tuple and isinstance(value, list):
        kinds = [parts[0]] * len(value) if parts[-1] is Ellipsis else parts
        if len(value) == len(kinds):
            return tuple(_decode(item, part, where) for item, part in zip(value, kinds))
    return _decode_scalar(value, kind, where)


def _choose(value: Any, kinds: tuple[Any, ...]) -> Any:
    """Returns the member of a union that the value belongs to. An object is recognized by its first field's name."""
    if value is None and types.NoneType in kinds:
        return types.NoneType
    if isinstance(value, dict):
        for kind in kinds:
            if dataclasses.is_dataclass(kind) and dataclasses.fields(kind)[0].name in value:
                return kind
    return kinds[0]


def _decode_object(value: dict[str, Any], kind: Any, hints: dict[str, Any], where: str) -> Any:
    given = {}
    for field in dataclasses.fields(kind):
        if field.name in value:
            given[field.name] = _decode(value[field.name], hints[field.name], f"{where}.{field.name}")
        elif field.default is dataclasses.MISSING:
            raise ValueError(f"{where} has no {field.name!r}")
    return kind(**given)


def _decode_scalar(value: Any, kind: Any, where: str) -> Any:
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    if kind in (str, int, bool, types.NoneType) and type(value) is kind:
        return value
    raise ValueError(f"{where} cannot be {value!r:.40}")


def _check_modules(diagnosis: Diagnosis) -> None:
    parents = {module.name: module.parent for module in diagnosis.modules}
    if len(parents) < len(diagnosis.modules):
        raise ValueError("a module is listed twice")
    for name, parent in parents.items():
        if parent is not None and (parent not in parents or len(parent) >= len(name)):
            raise ValueError(f"module {name!r:.60} has a wrong parent")


def _check_flow(diagnosis: Diagnosis) -> None:
    names = {module.name for module in diagnosis.modules}
    for index, (module, sources) in enumerate(diagnosis.flow):
        if (module is not None and module not in names) or not all(0 <= source < index for source in sources):
            raise ValueError(f"flow node {index} refers to something that is not there")
    if diagnosis.origin_flow is not None and not 0 <= diagnosis.origin_flow < len(diagnosis.flow):
        raise ValueError("origin_flow refers to something that is not there")
