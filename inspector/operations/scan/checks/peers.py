"""A tensor held against the same role in the other layers."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from inspector.checkpoint.tensor import TensorInfo
from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.models import anatomy
from inspector.models.adapting import adapters
from inspector.operations.scan.checks import experts
from inspector.operations.scan.checks.values import bulk, is_quantised
from inspector.operations.scan.evidence import Evidence

OUT_OF_SCALE = Rule(
    "out-of-scale",
    "warning",
    "values",
    "A bulk 20 × above or 40 × below the median of the same role and shape; five times that for norms.",
    "One layer then drowns the others, or falls silent.",
    "Convert it again, and compare with the original.",
)
IDENTICAL_WEIGHTS = Rule(
    "identical-weights",
    "warning",
    "values",
    "Equal matrices in different layers or experts; for stacked experts, equal in each row's first and largest value. "
    "A note if all share it.",
    "Training never makes two layers or experts equal.",
    "A conversion or merge probably wrote one layer twice. Unless layers were duplicated on purpose, convert it again.",
)

_TOO_LARGE, _TOO_SMALL, _FOR_A_VECTOR = 20, 40, 5


class _Twins(NamedTuple):
    """Equal experts, out of the `total` in their `block`. `tensor` holds a copy."""

    block: str
    tensor: str
    numbers: tuple[int, ...]
    total: int


def out_of_scale(evidence: Evidence) -> Iterator[Finding]:
    all_series: dict[tuple[str, tuple[int, ...]], dict[str, float]] = defaultdict(dict)
    matrices = {info.name: size for info, profile in evidence.matrices if (size := bulk(profile.stats))}
    for info, profile in evidence.scanned():
        name, stats = info.name, profile.stats
        is_gain = len(info.shape) == 1 and name.endswith(".weight") and anatomy.is_float(info) and bulk(stats)
        if (name in matrices or is_gain) and stats.min != stats.max and not adapters.is_part(name):
            all_series[names.series_of(name), info.shape][name] = bulk(stats)
    overall = statistics.median(matrices.values()) if matrices else 1
    for (_, shape), sizes in all_series.items():
        if len(sizes) < 2 or (len(shape) == 1 and len(sizes) < 4):
            continue
        # Two middle values may disagree; the one more like the rest of the model is then the standard.
        middles = statistics.median_low(sizes.values()), statistics.median_high(sizes.values())
        usual = min(middles, key=lambda size: abs(math.log(size) - math.log(overall)))
        slack = _FOR_A_VECTOR if len(shape) == 1 else 1
        for name, size in sizes.items():
            if size > slack * _TOO_LARGE * usual or size * slack * _TOO_SMALL < usual:
                factor, how = (size / usual, "larger") if size > usual else (usual / size, "smaller")
                cause = _why_out_of_scale(evidence.tensors[name], size > usual, evidence)
                times = words.number(float(f"{factor:.2g}"))
                message = f"{name} is about {times} × {how} than the same tensor in the other layers. {cause}."
                yield OUT_OF_SCALE.found(message, name)


def _why_out_of_scale(info: TensorInfo, is_larger: bool, evidence: Evidence) -> str:
    if is_quantised(info):
        return "Its quantisation scales are probably wrong"
    if len(info.shape) > 1 and any(map(is_quantised, evidence.tensors.values())):
        return "A quantisation scale was probably dropped" if is_larger else "A scale may have been applied twice"
    if is_larger:
        return "Training may have diverged there, or a merge or conversion multiplied it"
    return "A merge or conversion may have scaled it down, or it was initialised afresh"


def identical(evidence: Evidence) -> Iterator[Finding]:
    groups = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    for info, profile in evidence.matrices:
        stats = profile.stats
        is_own_layer = names.counters(info.name) and info.name not in evidence.aliases
        if is_own_layer and profile.coverage == 1 and stats.unique not in (1, 2):
            groups[info.shape, stats.mean, stats.std, stats.min, stats.max, profile.fingerprint].append(info.name)
            sizes[names.series_of(info.name)] += 1
    twins = [
        _Twins(experts.block_of(info.name), info.name, numbers, info.shape[0])
        for info, profile in evidence.matrices
        for numbers in profile.twin_experts
        if profile.stats.min != profile.stats.max
    ]
    equal = [names.natural_sorted(group) for group in groups.values() if len(group) > 1]
    separate = filter(None, map(experts.separate, evidence.tensors if equal else ()))
    totals = Counter((block, role) for block, _, role in separate)
    for group in equal:
        found, repeated = _twins_among(group, totals)
        twins += found
        first, *copies = (name for name in group if name not in repeated)
        if not copies:
            continue
        if len(group) > 2 and len(group) == sizes[names.series_of(first)]:
            message = f"{first} is the same in all {len(group)} layers, as when they share it."
            yield IDENTICAL_WEIGHTS.found(message, first, severity="note", remedy="")
            continue
        # An averaged or teacher copy of the whole model repeats each layer under its own number.
        for name in (name for name in copies if names.counters(name) != names.counters(first)):
            yield IDENTICAL_WEIGHTS.found(f"{name} is identical to {first}.", name)
    yield from _copied_experts(twins)


def _twins_among(equal: Sequence[str], totals: Counter[tuple[str, str]]) -> tuple[list[_Twins], set[str]]:
    """The experts that repeat another of their block, and the names of those repeats."""
    members: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for name in equal:
        if expert := experts.separate(name):
            block, number, role = expert
            members[block, role][number] = name
    twins, repeated = [], set()
    for (block, role), by_number in members.items():
        if copies := list(by_number.values())[1:]:
            twins.append(_Twins(block, copies[0], tuple(by_number), totals[block, role]))
            repeated.update(copies)
    return twins, repeated


def _copied_experts(twins: Sequence[_Twins]) -> Iterator[Finding]:
    """One finding for each block, however many of its roles show the copy."""
    blocks = defaultdict(list)
    for each in twins:
        blocks[each.block].append(each)
    for block, found in blocks.items():
        tensor = found[0].tensor
        if all(len(each.numbers) == each.total > 2 for each in found):
            message = f"All {found[0].total} experts of {block} are equal, as before an upcycled model is trained."
            yield IDENTICAL_WEIGHTS.found(message, tensor, severity="note", remedy="")
            continue
        groups = sorted({each.numbers for each in found})
        copies = "; ".join(f"expert {first} is repeated as {experts.named(rest)}" for first, *rest in groups)
        remedy = "A conversion or an expert-parallel save probably wrote one expert twice. Save or convert it again."
        yield IDENTICAL_WEIGHTS.found(f"In {block}, {copies}.", tensor, remedy=remedy)
