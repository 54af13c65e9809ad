"""Sorting, matching and folding of tensor names."""

import difflib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

_DIGITS = re.compile(r"[0-9]+")
_COUNTER = re.compile(r"(?<![^./])[0-9]{1,9}(?![^./])")
_MOST_COMPARED = 300

# Usual in any architecture, with a family's record or without.
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings|token_embd|embed_in|shared)\.weight$")
HEAD = re.compile(r"((^|\.)(lm_head|embed_out|proj_out|output_layer)|^output)\.weight$")
_AUXILIARY = re.compile(
    r"(^|[._])((input|output|activation|act|[qkv]|kv|prob|pre_quant|weight)(_global)?_(scale(_inv|_2)?|zero_point)"
    r"|scale_input|qscale_act|scaled_fp8|qzeros|g_idx|weight_shape|comfy_quant|(output_0|ids)_(scale|zero_point))$"
)


def is_auxiliary(name: str) -> bool:
    """A scale or marker that quantisation adds. It is no parameter of the model."""
    return not name.endswith(("weight", "bias")) and bool(_AUXILIARY.search(name))


def natural_key(name: str) -> str:
    """Sorts `layers.2` before `layers.10`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(12), name)


def natural_sorted(names: Iterable[str]) -> list[str]:
    return sorted(names, key=_by_halves(natural_key))


def _by_halves(change: Callable[[str], str]) -> Callable[[str], str]:
    """Thousands of names share a tail, and a few dozen a head, so each distinct half is changed only once."""
    change = cache(change)

    def whole(name: str) -> str:
        tail = name.split(".", 4)[-1]
        return change(name[: len(name) - len(tail)]) + change(tail)

    return whole


def is_glob(pattern: str) -> bool:
    return any(mark in pattern for mark in "*?[")


def matching(names: Collection[str], pattern: str | None, *, exact_wins: bool = True) -> list[str]:
    """An exact name selects itself; a glob may start after any dot; other text is found anywhere, in any case."""
    if not pattern:
        return list(names)
    if exact_wins and pattern in names:
        return [pattern]
    if is_glob(pattern):
        expression = fnmatch.translate(pattern)
        glob = re.compile(expression if pattern.startswith("*") else rf"(?:.*\.)?{expression}")
        if found := [name for name in names if glob.match(name)]:
            return found
    text = pattern.lower()
    return [name for name in names if text in name.lower()]


def nearest(name: str, names: Collection[str], most: int = 3) -> list[str]:
    name = name[:300]
    candidates = [other for other in names if name.lower() in other.lower()][:most]
    if len(names) > _MOST_COMPARED:
        # difflib takes minutes on 100,000 names, so shared parts pick a shortlist first.
        parts = set(name.split("."))
        names = sorted(names, key=lambda other: len(parts.symmetric_difference(other.split("."))))[:_MOST_COMPARED]
    candidates += difflib.get_close_matches(name, names, most, cutoff=0.5)
    return list(dict.fromkeys(candidates))[:most]


def series_of(name: str) -> str:
    """`layers.3.experts.7.up` belongs to the series `layers.*.experts.*.up`."""
    return _COUNTER.sub("*", name)


def counters(name: str) -> tuple[int, ...]:
    return tuple(map(int, _COUNTER.findall(name)))


def spans(numbers: Iterable[int], most: int = 4) -> str:
    """`0..3,7` for 0, 1, 2, 3, 7."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    texts = [str(first) if first == last else f"{first}..{last}" for first, last in runs]
    return ",".join(texts if len(texts) <= most else [*texts[: most - 1], "…", texts[-1]])


@dataclass(frozen=True)
class Series:
    """Tensors whose names differ only in their layer or expert numbers."""

    key: str
    members: Sequence[str]

    @property
    def label(self) -> str:
        first, parts = (".".join(each).replace("/", ".").split(".") for each in (self.members[:1], self.members))
        numbered = (place for place, part in enumerate(first) if _COUNTER.fullmatch(part))
        columns = (map(int, filter(str.isdecimal, set(parts[place :: len(first)]))) for place in numbered)

        def fold(match: re.Match[str]) -> str:
            numbers = set(next(columns, ()))
            return match[0] if len(numbers) <= 1 else "{" + spans(numbers) + "}"

        return _COUNTER.sub(fold, self.members[0])


def series(names: Iterable[str]) -> list[Series]:
    grouped: dict[str, list[str]] = defaultdict(list)
    fold = _by_halves(series_of)
    for name in names:
        grouped[fold(name)].append(name)
    return [Series(key, members) for key, members in grouped.items()]
