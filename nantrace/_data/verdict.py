"""Defines the rows of a verdict. Their text comes in parts, so that no renderer has to guess which words are code."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Code:
    """Code or a command. Plain text puts it between backticks, unless it is `bare`."""

    code: str
    _: KW_ONLY
    bare: bool = False


@dataclass(frozen=True)
class Samples:
    """Rows of the batch. The page shows them all, and plain text shows only `summary`."""

    samples: tuple[int, ...]
    summary: str


Part = str | Code | Samples
Text = tuple[Part, ...]
Words = Part | tuple["Words", ...]  # parts as they are written: alone, or in tuples to any depth


@dataclass(frozen=True)
class Row:
    """One labelled row. With no text, it is only its lines to paste, and a terminal prints those."""

    label: str
    text: Text
    _: KW_ONLY
    paste: tuple[str, ...] = ()  # lines of code, which the page offers with a button that copies them
    is_unproven: bool = False  # no rerun has tried those lines, so a `Fix` takes this row's place
    caption: str = ""  # its figure and its hedge in short, to stand under the chart


def row(label: str, *words: Words, paste: tuple[str, ...] = (), is_unproven: bool = False, caption: str = "") -> Row:
    """Builds a row, as in `row("fix", "Call ", Code("model.float()"), " first.", paste=("model.float()",))`."""
    return Row(label, text_of(words), paste=paste, is_unproven=is_unproven, caption=caption)


def text_of(words: Words) -> Text:
    """Returns the parts in order, with neighbouring strings joined and empty ones removed."""
    if not isinstance(words, tuple):
        return (words,) if words else ()
    parts: list[Part] = []
    for item in words:
        for part in text_of(item):
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            else:
                parts.append(part)
    return tuple(parts)


def plain(words: Words, quote: str = "`") -> str:
    """Returns the words as a terminal shows them."""
    if isinstance(words, tuple):
        return "".join(plain(item, quote) for item in words)
    if isinstance(words, Code):
        return words.code if words.bare else f"{quote}{words.code}{quote}"
    if isinstance(words, Samples):
        return words.summary
    return words
