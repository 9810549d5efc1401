"""Upgrades a report of format version 1, whose rows were plain strings. Only here is code detected by a pattern."""

import dataclasses
import re

from .diagnosis import Diagnosis, StepWarning
from .verdict import Code, Part, Row, Samples, Text, row, text_of

OldRow = tuple[str, str]  # label and text

_ALL_CODE = ("where", "from", "inside", "used", "replay")
_SOME_CODE = ("fix", "next", "proof", "note", "why")  # the other rows name the user's modules
_CALL = r"\b(?:nantrace|torch|model|optimizer|numpy)\.[\w.]*\w(?:\((?:[^()]|\([^()]*\))*\))?"
_CODE = re.compile(rf"`([^`]+)`|({_CALL})")
_SAMPLES = re.compile(r"(Only in rows? )(.{1,200}?)( of the batch.*)", re.DOTALL)


def upgrade(diagnosis: Diagnosis, rows: tuple[OldRow, ...]) -> Diagnosis:
    """Returns the diagnosis with these rows as its verdict. It prints exactly as it did."""
    verdict = tuple(_row(diagnosis, label, text) for label, text in rows)
    return dataclasses.replace(diagnosis, verdict=verdict, warnings=tuple(map(_warning, diagnosis.warnings)))


def _row(diagnosis: Diagnosis, label: str, text: str) -> Row:
    if label in _ALL_CODE:
        return row(label, Code(text, bare=True), paste=(text,) if label == "replay" else ())
    if label == "samples" and diagnosis.origin and diagnosis.origin.samples and (found := _SAMPLES.fullmatch(text)):
        return row(label, found[1], Samples(diagnosis.origin.samples, found[2]), found[3])
    if label not in _SOME_CODE:
        return row(label, text)
    parts = _split(text)
    if label != "fix":
        return Row(label, parts)
    if diagnosis.fix is not None:
        return Row(label, parts, paste=diagnosis.fix._lines)
    calls = [part.code for part in parts if isinstance(part, Code) and part.code.startswith("nantrace.keep_fp32(")]
    return Row(label, parts, paste=tuple(calls), is_unproven=bool(calls))


def _warning(warning: StepWarning) -> StepWarning:
    return dataclasses.replace(warning, _text=_split(warning.message))


def _split(text: str) -> Text:
    parts: list[Part] = []
    end = 0
    for match in _CODE.finditer(text):
        quoted, bare = match.groups()
        parts += [text[end : match.start()], Code(quoted) if quoted else Code(bare, bare=True)]
        end = match.end()
    return text_of((*parts, text[end:]))
