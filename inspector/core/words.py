"""Sizes, counts and numbers as people read them."""

import math
import re
from collections.abc import Sequence

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _scaled(amount: float, units: Sequence[str]) -> str:
    power = 0
    while amount >= 999.5 and power < len(units) - 1:
        amount /= 1000
        power += 1
    digits = 1 if power and amount < 9.95 else 0
    return f"{amount:.{digits}f}{units[power]}"


def size(nbytes: float | None) -> str:
    return "unknown size" if nbytes is None else _scaled(nbytes, (" B", " KB", " MB", " GB", " TB", " PB"))


def magnitude(count: int) -> str:
    return _scaled(count, ("", "K", "M", "B", "T"))


def plural(count: int, noun: str, nouns: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def number(value: complex | None, digits: int = 6) -> str:
    """Significant digits, so that 1e-8 never reads as zero. Integers stay whole."""
    if value is None:
        return "n/a"
    if isinstance(value, int):
        return str(value)
    if isinstance(value, complex):
        return f"{value:.{digits}g}"
    if math.isfinite(value):
        return f"{value:.{digits}g}"
    return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"


def percent(share: float | None) -> str:
    """Never rounds a part to 0% or to 100%."""
    if share is None:
        return "n/a"
    return ">99.9%" if 0.999 < share < 1 else f"{100 * share:.3g}%"


def shape(dims: Sequence[object]) -> str:
    return "[" + ", ".join(map(str, dims)) + "]"


def some(items: Sequence[object], most: int = 3) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def listed(items: Sequence[str]) -> str:
    """`a, b and c`."""
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, so that text from a file cannot drive a terminal or forge a line."""
    if text.isprintable():
        return text
    return _CONTROL.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)
