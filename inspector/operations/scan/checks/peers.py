"""A tensor held against the same role in the other layers."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator

from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.models import adapters, anatomy
from inspector.operations.scan.checks.values import bulk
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
    "Equal matrices in different layers. A note if all layers share it.",
    "Training never makes two layers equal.",
    "A conversion or merge probably wrote one layer twice. Unless layers were duplicated on purpose, convert it again.",
)

_TOO_LARGE, _TOO_SMALL, _FOR_A_VECTOR = 20, 40, 5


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
                cause = "A quantisation scale was probably dropped"
                if size < usual:
                    cause = "A scale may have been applied twice"
                times = words.number(float(f"{factor:.2g}"))
                message = f"{name} is about {times} × {how} than the same tensor in the other layers. {cause}."
                yield OUT_OF_SCALE.found(message, name)


def identical(evidence: Evidence) -> Iterator[Finding]:
    groups = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    for info, profile in evidence.matrices:
        stats = profile.stats
        is_own_layer = names.counters(info.name) and info.name not in evidence.aliases
        if is_own_layer and profile.coverage == 1 and stats.unique not in (1, 2):
            groups[info.shape, stats.mean, stats.std, stats.min, stats.max, profile.fingerprint].append(info.name)
            sizes[names.series_of(info.name)] += 1
    for group in (names.natural_sorted(group) for group in groups.values() if len(group) > 1):
        first, *copies = group
        if len(group) > 2 and len(group) == sizes[names.series_of(first)]:
            message = f"{first} is the same in all {len(group)} layers, as when they share it."
            yield IDENTICAL_WEIGHTS.found(message, first, severity="note", remedy="")
            continue
        # An averaged or teacher copy of the whole model repeats each layer under its own number.
        for name in (name for name in copies if names.counters(name) != names.counters(first)):
            yield IDENTICAL_WEIGHTS.found(f"{name} is identical to {first}.", name)
