"""From the names and shapes that do not fit a model to a few findings, each with the cause that the evidence shows."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from inspector.checkpoint.shard_index import MISSING_TENSOR
from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Shape
from inspector.core.mends import Mend
from inspector.models import anatomy
from inspector.models.fit import Fit
from inspector.operations.check import wrappers

WRAPPER_PREFIX = Rule(
    "wrapper-prefix",
    "error",
    "loading",
    "Names carry a wrapper's prefix, such as `_orig_mod.` or `module.`. A warning if no config says what loads them.",
    "The loader recognises none of those tensors, and leaves the model random.",
    "Take it out of the names, or save the unwrapped model.",
    fix="Takes it out of the names, unless two tensors would then have one name, or another prefix fits as well.",
)
MISSING_LAYER = Rule(
    "missing-layer",
    "error",
    "loading",
    "A gap in the layer numbers, or fewer layers than the config says.",
    "A loader fills the gap with random values.",
    MISSING_TENSOR.remedy,
)
MISSING_HEAD = Rule(
    "missing-head",
    "error",
    "loading",
    "No output head, although the config says that it is untied.",
    "The model's output is noise.",
    "A loader would make a random head. Save the head, or set tie_word_embeddings to true.",
)
MISSING_EXPERTS = Rule(
    "missing-experts",
    "error",
    "loading",
    "A layer holds fewer experts than its config and router have.",
    "The router would send tokens to experts that are not there.",
    "One rank of an expert-parallel run saves that. Gather the experts of all ranks, then save again.",
)
CONFIG_MISMATCH = Rule(
    "config-mismatch",
    "error",
    "loading",
    "A shape that contradicts the config. A warning for more layers than it says, or where no loader could be asked.",
    "The loader refuses the tensor.",
    "Loading will fail: check that the config belongs to these weights.",
)
UNEXPECTED_TENSOR = Rule(
    "unexpected-tensor",
    "warning",
    "loading",
    "The loader ignores a tensor inside the model's layers. A note outside them, as for the head of another task.",
    "The model was trained with it, and runs without it.",
    "Check that the config describes this model.",
)

_LAYER = re.compile(r"(.*?(?:^|\.))(\d{1,6})\.(.+)")
_EXPERT = re.compile(r"(.*experts\.)(\d+)\..+")
_NEVER_USED = re.compile(r"(^|\.)(pooler\.dense\.(weight|bias)|masked_spec_embed|mask_token|num_batches_tracked)$")
"""Working models go without these: they serve only training, or an output that few ask for."""
_POOLS = re.compile(r"For(SequenceClassification|MultipleChoice|NextSentencePrediction|PreTraining)$")
_LISTED = 3


def findings(fit: Fit, stored: Mapping[str, Shape], config: Mapping[str, object]) -> Iterator[Finding]:
    if wrapper := wrapper_of(fit):
        wrapped = sum(wrapper in name for name in stored)
        how_many = "Every name carries" if wrapped == len(stored) else f"{wrapped:,} of {len(stored):,} names carry"
        outcome = "nothing loads" if len(fit.unexpected) == len(stored) else "those tensors do not load"
        fact = f"{how_many} `{wrapper}`, which {fit.model} does not know, so {outcome}."
        yield WRAPPER_PREFIX.found(fact, mend=_unwrapping(fit, stored, wrapper))
        return
    if fit.unexpected and len(fit.unexpected) == len(stored):
        wanted = words.some(names.natural_sorted(fit.missing), 1)
        fact = (
            f"No tensor loads: {fit.model} wants {wanted}, and there are {words.some(names.natural_sorted(stored), 1)}."
        )
        yield MISSING_TENSOR.found(fact, remedy="Check that the config belongs to these weights, or convert them.")
        return
    yield from _missing(fit, stored)
    yield from _misshapen(fit)
    for series in names.series(names.natural_sorted(fit.unconvertible)):
        fact = f"{series.label} cannot be put together: some of its stored parts are missing, or of other shapes."
        yield MISSING_TENSOR.found(fact)
    yield from _unexpected(fit, stored, config)


def wrapper_of(fit: Fit) -> str | None:
    """A piece of the unexpected names without which most of them are the missing ones."""
    if not fit.unexpected or not fit.missing:
        return None
    tails = {*fit.missing, *(name.partition(".")[2] for name in fit.missing)}

    def is_wanted(parts: list[str]) -> bool:
        """With or without the base model's prefix."""
        return ".".join(parts) in tails or ".".join(parts[1:]) in fit.missing

    sample = fit.unexpected[:: max(len(fit.unexpected) // 200, 1)]
    pieces: Counter[str] = Counter()
    for name in sample:
        parts = name.split(".")
        spans = ((start, stop) for start in range(len(parts) - 1) for stop in range(start + 1, len(parts)))
        shortest = min(
            (each for each in spans if is_wanted(parts[: each[0]] + parts[each[1] :])),
            key=lambda each: each[1] - each[0],
            default=None,
        )
        if shortest:
            pieces[".".join(parts[slice(*shortest)]) + "."] += 1
        elif (known := wrappers.WRAPPERS.search(name)) and is_wanted(wrappers.unwrapped(name).split(".")):
            # Compiling, sharding and checkpointing activations each leave a piece, in different places.
            pieces[known[0]] += 1
    return next((piece for piece, count in pieces.most_common(1) if count >= max(len(sample) / 3, 3)), None)


def _unwrapping(fit: Fit, stored: Mapping[str, Shape], piece: str) -> Mend | None:
    """A piece of no known wrapper may be one of several, as in `student.` and `teacher.`, or belong in some names."""
    if not any(f".{piece}" in f".{wrappers.unwrapped(name)}" for name in stored):
        return wrappers.mend(stored)
    carrying = {name for name in stored if f".{piece}" in f".{name}" and not anatomy.is_buffer(name)}
    ignored = {name for name in fit.unexpected if not anatomy.is_buffer(name)}
    return wrappers.mend(stored, piece) if carrying == ignored else None


def _block(name: str) -> tuple[str, int] | None:
    """A name's stack and its layer in it. The first part of a stack's name is left out, as loaders add or drop it."""
    match = _LAYER.fullmatch(name)
    return (match[1].partition(".")[2] or match[1], int(match[2])) if match else None


def _missing(fit: Fit, stored: Mapping[str, Shape]) -> Iterator[Finding]:
    pools = bool(_POOLS.search(fit.model))
    left = names.natural_sorted(
        name for name in fit.missing if not _NEVER_USED.search(name) or (pools and "pooler" in name)
    )
    if harmless := names.natural_sorted(fit.missing.keys() - set(left)):
        fact = f"{words.some(harmless)} would be made at random, which ordinary use of the model never notices."
        yield MISSING_TENSOR.found(fact, severity="note", remedy="")
    if not left:
        return
    present = {*stored, *fit.stored_as} - set(fit.unexpected)
    layers = set(filter(None, map(_block, present)))
    stacks = {stack for stack, _ in layers}
    experts = {match.groups() for match in map(_EXPERT.fullmatch, present) if match}
    lost_layers: dict[str, set[int]] = {}
    lost_experts: dict[str, set[int]] = {}
    others = []
    for name in left:
        block, layer, expert = _block(name), _LAYER.fullmatch(name), _EXPERT.fullmatch(name)
        if layer and block and block[0] in stacks and block not in layers:
            lost_layers.setdefault(layer[1], set()).add(block[1])
        elif expert and expert.groups() not in experts:
            lost_experts.setdefault(expert[1], set()).add(int(expert[2]))
        else:
            others.append(name)
    for prefix, numbers in lost_layers.items():
        has = sum(stack == (prefix.partition(".")[2] or prefix) for stack, _ in layers)
        said = f"the config says {has + len(numbers)} layers, and there are {has}"
        yield MISSING_LAYER.found(f"Layer {names.spans(numbers)} is missing ({prefix}{min(numbers)}.*): {said}.")
    for series in names.series(lost_experts):
        lost = names.spans(number for prefix in series.members for number in lost_experts[prefix])
        yield MISSING_EXPERTS.found(f"Expert {lost} is missing from {series.label}*.")
    yield from _missing_tensors(others, fit.model)


def _missing_tensors(missing: Sequence[str], model: str) -> Iterator[Finding]:
    all_series = names.series(missing)
    if len(all_series) > 2 * _LISTED:
        towers = Counter(".".join(name.split(".")[:2]) for name in missing)
        where = words.some([f"{count:,} under {tower}" for tower, count in towers.most_common()])
        fact = f"{len(missing):,} tensors of {model} are missing: {where}."
        yield MISSING_TENSOR.found(fact, missing[0], others=missing[1:])
        return
    for series in all_series:
        first = series.members[0]
        if first.endswith("lm_head.weight"):
            fact = f"{first} is missing, although the config says that the output head is not tied to the embedding."
            yield MISSING_HEAD.found(fact, first)
        elif len(series.members) > _LISTED:
            fact = f"{series.label} is missing, {len(series.members):,} tensors in all."
            yield MISSING_TENSOR.found(fact, first, others=series.members[1:])
        else:
            yield from (MISSING_TENSOR.found(f"{name} is missing.", name) for name in series.members)


def _misshapen(fit: Fit) -> Iterator[Finding]:
    # An empty tensor has a rule of its own.
    wrong = {fit.stored_as.get(name, name): shapes for name, shapes in fit.mismatched.items() if 0 not in shapes[0]}
    for series in names.series(names.natural_sorted(wrong)):
        name, more = series.members[0], len(series.members) - 1
        found, expected = wrong[name]
        if len(found) == 3 and found[1:] == expected[1:] and found[0] < expected[0] and "expert" in name:
            yield MISSING_EXPERTS.found(f"{series.label} holds {found[0]} of {expected[0]} experts.")
            continue
        fact = f"{name} has shape {words.shape(found)}, but the config implies {words.shape(expected)}."
        fact += f" So do {more:,} more of {series.label}." if more else ""
        yield CONFIG_MISMATCH.found(fact, name, remedy=_cause(found, expected), others=series.members[1:])


def _cause(found: Shape, expected: Shape) -> str | None:
    if len(found) > 1 and found == (*expected[:-2], *expected[:-3:-1]):
        return "Loading will fail: it is transposed."
    if len(found) == 1 < len(expected):
        whole = found[0] == math.prod(expected)
        what = "it was saved flat" if whole else "it looks like one rank's flat piece"
        return f"Loading will fail: {what}. Gather the full state dict before saving."
    return None


def _unexpected(fit: Fit, stored: Mapping[str, Shape], config: Mapping[str, object]) -> Iterator[Finding]:
    ignored = [name for name in fit.unexpected if not anatomy.is_buffer(name) and not names.is_auxiliary(name)]
    if not ignored:
        return
    layers = set(filter(None, map(_block, stored.keys() - set(fit.unexpected))))
    counts = Counter(stack for stack, _ in layers)
    predicting = anatomy.number(config, "num_nextn_predict_layers") or 0
    inside, outside, beyond = [], [], dict[str, set[int]]()
    for name in names.natural_sorted(ignored):
        block, layer = _block(name), _LAYER.fullmatch(name)
        if block in layers:
            inside.append(name)
        elif layer and block and block[0] in counts and block[1] >= counts[block[0]] + predicting:
            beyond.setdefault(layer[1], set()).add(block[1])
        else:
            outside.append(name)
    for prefix, numbers in beyond.items():
        said = counts[prefix.partition(".")[2] or prefix]
        fact = f"The config says {said} layers, but {prefix}* has {said + len(numbers)}."
        remedy = "A loader ignores the rest; check that the config is this model's."
        yield CONFIG_MISMATCH.found(fact, severity="warning", remedy=remedy)
    for series in names.series(inside)[: _LISTED * 2]:
        yield UNEXPECTED_TENSOR.found(
            f"{fit.model} has no place for {series.label}, and ignores it.",
            series.members[0],
            others=series.members[1:],
        )
    if outside:
        labels = [series.label for series in names.series(outside)]
        yield UNEXPECTED_TENSOR.found(f"{fit.model} does not use {words.some(labels)}.", severity="note", remedy="")
