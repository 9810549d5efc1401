"""The Markdown file."""

import getpass
import platform
import re
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from .parts import CHECKOUT

TAIL_LINES, LINE_LENGTH = 25, 200
ALL_TAILS = 40_000  # characters; an issue on GitHub holds 65,536


def tally(parts):
    counts = Counter(row.result for part in parts for row in part.rows)
    text = f"{counts['ok']} ok, {counts['FAILED']} failed, {counts['skipped']} skipped"
    if unfinished := sum(not part.rows for part in parts):
        text += f", {unfinished} parts not finished"
    return text


def table_row(*cells):
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|")[:LINE_LENGTH] for cell in cells) + " |"


def results(parts):
    lines = ["| part | check | result | note |", "|---|---|---|---|"]
    for part in parts:
        if not part.rows:
            lines.append(table_row(part.name, "all", "not finished", ""))
        lines += [table_row(part.name, row.check, row.result, row.note) for row in part.rows]
    return lines


def failures(parts):
    failed = [(part, row) for part in parts for row in part.rows if row.result == "FAILED" and row.details]
    lines = ["", "## Failures"] if failed else []
    for part, row in failed:
        tail = "\n".join(line[:LINE_LENGTH] for line in row.details.strip().splitlines()[-TAIL_LINES:])
        lines += ["", f"### {part.name}: {row.check}", "", "````", tail[-(ALL_TAILS // len(failed)) :], "````"]
    return lines


def figures(parts):
    lines = []
    for part in parts:
        if part.prints_figures and part.stdout.strip():
            lines += ["", f"## The {part.name}", "", part.stdout.strip()]
    return lines


def written(machine, parts, seconds):
    lines = ["# nantrace on a GPU", ""]
    if machine["standin"]:
        lines += ["**This ran on the stand-in device, not on a GPU**, with small sizes and no timings.", ""]
        lines += [f"{tally(parts)}.", ""]
    else:
        lines += [f"{tally(parts)}, in {seconds:.0f} s.", ""]
    lines += [f"- {name}: {value}" for name, value in machine["versions"].items()]
    return "\n".join([*lines, *figures(parts), "", "## Results", "", *results(parts), *failures(parts), ""])


def anonymous(text, folder):
    """Without this machine's paths, its name or its user's."""
    places = {str(CHECKOUT): ".", str(folder): "<tmp>", sys.prefix: "<python>", sys.base_prefix: "<python>"}
    places[str(Path.home())] = "~"
    for path in sorted(places, key=len, reverse=True):
        if Path(path).name:
            text = re.sub(rf"{re.escape(path)}\b", places[path], text)
    names = {platform.node(): "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name, placeholder in names.items():
        if name not in ("", "root"):  # which names nobody, and is a word in reports
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", placeholder, text)
    return text
