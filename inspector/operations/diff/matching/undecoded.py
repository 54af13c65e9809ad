"""Quantised weights whose real values are unknown. Their codes say nothing about the original."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inspector.checkpoint.binding import MISSING_SCALE, QUANTISATION
from inspector.core import names, words
from inspector.core.dtypes import Array
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.core.views import View
from inspector.core.windows import Window
from inspector.engine.sweep import UNREADABLE_TENSOR
from inspector.errors import FormatError
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Match, Operand

UNDECODED_WEIGHT = Rule(
    "undecoded-weight",
    "warning",
    "values",
    "One side holds a weight as codes that cannot be decoded. It was not compared, so the comparison cannot pass.",
    "Its layout is unknown, or a part is missing.",
    "Dequantise it with the library that made it, and compare that.",
    gap="undecided",
)

HOW = "not decoded"
_WEIGHT_AND_PART = re.compile(r"(.*\bweight)[._].*|(.*)_(?:blocks|quantized)")
_FLATTENED = re.compile(r"\._(\w+)_qdata$")


@dataclass(frozen=True)
class _Unknown(View):
    """Has its partner's shape, and no values."""

    def read(self, window: Window, job: Job) -> Array:
        raise FormatError("The real values of this quantised weight are unknown. `ls` says why.")


def pair(sides: Sequence[Side], matches: list[Match]) -> None:
    """Each with the weight that it stands for, in a pair that is never read. Its other parts need no partner."""
    for number, (side, other) in enumerate((sides, sides[::-1])):
        for place, match in enumerate(matches):
            codes, real = (match.a, match.b)[number], (match.b, match.a)[number]
            # Codes of the right shape that lack nothing but a scale are what a loader would compute with.
            if _is_codes(codes) and not _is_codes(real) and (_take_parts(side, codes) or codes.shape != real.shape):
                matches[place] = _unread(codes, real, number)
        for key in [key for key, each in side.left.items() if _is_codes(each)]:
            wanted = (each for each in _weights_of(key) if each in other.left and not _is_codes(other.left[each]))
            if key in side.left and (partner := next(wanted, None)):
                codes = side.left.pop(key)
                _take_parts(side, codes)
                matches.append(_unread(codes, other.left.pop(partner), number))


def unless_comparable(match: Match) -> Match:
    """For two tensors that were picked by hand."""
    if match.a.shape == match.b.shape or _is_codes(match.a) == _is_codes(match.b):
        return match
    return _unread(match.a, match.b, 0) if _is_codes(match.a) else _unread(match.b, match.a, 1)


def without_read_errors(found: Sequence[Finding], matches: Sequence[Match]) -> list[Finding]:
    """That these pairs cannot be read is said once, and is no fault of theirs."""
    unread = {match.a.name for match in matches if match.how == HOW}
    return [each for each in found if each.check != UNREADABLE_TENSOR.code or each.tensor not in unread]


def findings(matches: Sequence[Match]) -> Iterator[Finding]:
    if unread := names.natural_sorted({match.a.name for match in matches if match.how == HOW}):
        message = f"{words.plural(len(unread), 'weight')} could not be compared, for want of real values on one side"
        yield UNDECODED_WEIGHT.found(f"{message}: {words.some(unread)}.", unread[0], others=unread[1:])


def _is_codes(operand: Operand) -> bool:
    caveat = operand.tensor.caveat
    return caveat is not None and caveat.check in (QUANTISATION.code, MISSING_SCALE.code)


def _unread(codes: Operand, real: Operand, number: int) -> Match:
    unknown = codes.through(_Unknown(real.values))
    return Match(real, unknown, HOW) if number else Match(unknown, real, HOW)


def _weights_of(codes: str) -> list[str]:
    """What the weight may be called whose codes have this name."""
    if _FLATTENED.search(codes):
        return [_FLATTENED.sub(r".\1", codes)]
    if named := _WEIGHT_AND_PART.fullmatch(codes):
        return [named[1] or named[2]]
    holder = codes.rpartition(".")[0]
    return [holder, f"{holder}.weight"]


def _take_parts(side: Side, codes: Operand) -> bool:
    """Sets aside the scales and the like that lie beside the codes, and says whether there were any."""
    weight = _weights_of(codes.name)[-1]
    module, dot, leaf = weight.rpartition(".")

    def is_part(name: str) -> bool:
        if not name.startswith(module + dot):
            return False
        rest = name.removeprefix(module + dot)
        return rest.lstrip("_").startswith(leaf) or (leaf == "weight" and "." not in rest and rest != "bias")

    return bool(side.set_aside(key for key, each in side.left.items() if is_part(each.name)))
