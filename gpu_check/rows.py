"""How a part hands its results over: one line each in its own folder, so that a crash loses none."""

import json
from pathlib import Path

from .parts import Row

FILE = "rows.jsonl"


def record(check, result, note="", details=""):
    with Path(FILE).open("a", encoding="utf-8") as file:
        print(json.dumps(Row(check, result, note, details)), file=file)


def recorded(folder):
    if not (folder / FILE).exists():
        return []
    *whole_lines, _ = (folder / FILE).read_text(encoding="utf-8").split("\n")
    return [Row(*json.loads(line)) for line in whole_lines]
