"""What it says when only some of a model's tensors have changed."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.models import anatomy
from inspector.operations.diff.result import CHANGED, Pair
from inspector.operations.diff.values.judgements import Judgements

IDENTICAL_SHARDS = Rule(
    "identical-shards",
    "warning",
    "values",
    "The identical tensors are exactly those of some shards.",
    "Training does not stop at the end of a file, so the shards probably come from two checkpoints.",
    "Unless just those tensors were frozen, save or upload the checkpoint again.",
)
PARTLY_CHANGED = Rule(
    "partly-changed",
    "note",
    "values",
    "Most pairs agree, and those that changed are whole roles or whole layers.",
    "A LoRA merge or a fine-tune with frozen parts does this. In a conversion, it is a transform that is missing.",
)

_SAME = ("identical", "rounded")
_LEAST_SERIES = 2


def findings(judged: Judgements) -> list[Finding]:
    if any(match.a.source or match.b.source for match in judged.matches):
        return []
    if not any(pair.verdict == "changed" for pair in judged.pairs):
        return []
    shards = _identical_shards(judged, side=1) or _identical_shards(judged, side=0)
    return [shards] if shards else list(_few_changed(judged.pairs))


def _identical_shards(judged: Judgements, side: int) -> Finding | None:
    identical: Counter[str] = Counter()
    others: set[str] = set()
    for match, pair in zip(judged.matches, judged.pairs, strict=True):
        tensor = match.tensors[side]
        if pair.verdict is None or anatomy.is_buffer(tensor.name) or not anatomy.is_float(tensor.info):
            continue
        if pair.verdict in _SAME:
            identical[tensor.file] += 1
        else:
            others.add(tensor.file)
    if not identical or not others or not others.isdisjoint(identical):
        return None
    rounded = any(pair.verdict == "rounded" for pair in judged.pairs)
    return IDENTICAL_SHARDS.found(
        f"The {words.plural(identical.total(), 'tensor')} that {'agree' if rounded else 'are identical'} are exactly "
        f"those in {'AB'[side]}'s {words.some(names.natural_sorted(identical))}; every other tensor differs. "
        "The shards may come from two checkpoints."
    )


def _few_changed(pairs: Sequence[Pair]) -> Iterator[Finding]:
    agreeing = sum(pair.verdict in _SAME for pair in pairs)
    if 2 * agreeing <= len(pairs):
        return
    changed = [pair for pair in pairs if pair.verdict == "changed"]
    roles, layers = _wholly_changed(pairs)
    others = f"{agreeing:,} of the {len(pairs):,} pairs agree"
    # Training a part of a model often trains its embedding, last norm or head too.
    lone = [pair for pair in changed if names.series_of(pair.a) not in roles and _layer(pair.a) not in layers]
    if roles or layers:
        lone = [pair for pair in lone if names.counters(pair.a)]
        parts = [*names.natural_sorted(roles), *names.natural_sorted(filter(None, layers))]
        yield PARTLY_CHANGED.found(
            f"{others}, and all of {words.some(parts, 4)} changed. A LoRA merge or a fine-tune with frozen parts does "
            "this; a conversion should not."
        )
    for pair in lone:
        place = f", most at {words.shape(pair.max_abs_at)}" if pair.max_abs_at else ""
        tied = f" (B's {pair.b})" if "tied weights" in (pair.transform or "") else ""
        amount = "from all zeros" if pair.rel_error == math.inf else f"by {words.number(pair.rel_error, 3)} of its norm"
        yield CHANGED.found(
            f"{pair.label}{tied} has changed {amount}, in "
            f"{words.percent(pair.changed)} of its values{place}, while {others}. Unless it was trained or edited on "
            "purpose, it was damaged or taken from another checkpoint.",
            pair.a,
        )


def _layer(name: str) -> str | None:
    """`model.layers.3` for any tensor in it."""
    stem, star, _ = names.series_of(name).partition("*")
    return f"{stem}{names.counters(name)[0]}" if star and names.counters(name) else None


def _wholly_changed(pairs: Sequence[Pair]) -> tuple[set[str], set[str]]:
    """The series, and the layers, of which every pair changed. A layer's norms and biases may be frozen."""
    roles: dict[str, list[bool]] = {}
    layers: dict[str, list[bool]] = {}
    for pair in pairs:
        if pair.verdict in (*_SAME, "changed") and (layer := _layer(pair.a)):
            is_changed = pair.verdict == "changed"
            roles.setdefault(names.series_of(pair.a), []).append(is_changed)
            if is_changed or not ("norm" in pair.a.lower() or ".ln" in pair.a or pair.a.endswith("bias")):
                layers.setdefault(layer, []).append(is_changed)
    whole = [
        {key for key, each in groups.items() if len(each) >= _LEAST_SERIES and all(each)} for groups in (roles, layers)
    ]
    return whole[0], whole[1]
