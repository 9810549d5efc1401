"""Defines the limits of each float format, and formats numbers and the user's text for reports."""

import math
import re
import sys
from dataclasses import dataclass

NEAR = 4  # a value within this factor of the largest is "near"
_NARROW_BELOW = 1e6


@dataclass(frozen=True)
class Format:
    short: str
    largest: float
    normal: float
    subnormal: float

    def step_at(self, value: float) -> float:
        """Returns the gap between neighbouring numbers of this size."""
        return power_below(max(abs(value), self.normal)) * (self.subnormal / self.normal)


FORMATS = {
    "float64": Format("fp64", sys.float_info.max, 2.0**-1022, 2.0**-1074),
    "float32": Format("fp32", (2 - 2.0**-23) * 2.0**127, 2.0**-126, 2.0**-149),
    "bfloat16": Format("bf16", (2 - 2.0**-7) * 2.0**127, 2.0**-126, 2.0**-133),
    "float16": Format("fp16", 65504.0, 2.0**-14, 2.0**-24),
    "float8_e5m2": Format("fp8 e5m2", 57344.0, 2.0**-14, 2.0**-16),
    "float8_e5m2fnuz": Format("fp8 e5m2fnuz", 57344.0, 2.0**-15, 2.0**-17),
    "float8_e4m3fn": Format("fp8 e4m3", 448.0, 2.0**-6, 2.0**-9),
    "float8_e4m3fnuz": Format("fp8 e4m3fnuz", 240.0, 2.0**-7, 2.0**-10),
}
_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
FP16, FP32 = FORMATS["float16"], FORMATS["float32"]


def format_of(dtype: str) -> Format:
    """Returns a dtype's limits. A complex dtype has the limits of its parts, and an unknown one those of fp32."""
    return FORMATS.get(_PARTS.get(dtype, dtype), FP32)


def is_narrow(dtype: str) -> bool:
    """Returns whether ordinary training values can leave this dtype's range: fp16 and fp8, but not bf16."""
    return format_of(dtype).largest < _NARROW_BELOW


def is_fp8(dtype: str) -> bool:
    return format_of(dtype).largest < FP16.largest


def power_below(value: float) -> float:
    """Returns the largest power of two that is at most `value`."""
    return math.ldexp(0.5, math.frexp(value)[1])


def is_power_of_two(count: int) -> bool:
    """Returns whether the count is a power of two. Work that is done only at such counts becomes rarer over time."""
    return count & (count - 1) == 0


def number(value: float | None) -> str:
    if value is None:
        return "–"
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value + 0.0:.3g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def percent(share: float | None) -> str:
    """Formats a share as a percentage with two digits."""
    if share is None:
        return "–"
    if share > 1e4:
        return "over 1,000,000%"
    if 0 < share < 1e-4:
        return "<0.01%"
    if share < 1:
        share = min(share, 0.99)  # so that only the whole is 100%
    return f"{100 * share:,.0f}%" if share >= 0.095 else f"{100 * share:.2g}%"


def power(value: float, symbol: str = "^") -> str:
    """Formats a power of two as `2^14`, and any other value as a plain number."""
    fraction, exponent = math.frexp(value)
    return f"2{symbol}{exponent - 1}" if fraction == 0.5 and value != 1 else f"{value:g}"


# Control characters, bidirectional overrides and lone surrogates: they break XML, or a terminal.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def for_the_console(text: str) -> str:
    """Escapes what standard output cannot encode, so that printing never fails."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|[/\\]lib[/\\]python3\.\d+t?[/\\]|\\Lib\\|^<frozen |^<string>")


LONGEST_CODE = 240  # characters of a source line. A report holds no more of it than it prints.


def is_library(file: str) -> bool:
    """Returns whether this source file was installed, rather than written by the user."""
    return bool(_LIBRARY.search(file))
