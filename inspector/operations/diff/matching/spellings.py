"""Differences of name and shape that pairing overlooks, and a loader may not."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Match

WRAPPER_IN_NAMES = Rule(
    "wrapper-in-names",
    "error",
    "values",
    "B has a config for transformers, and its names carry a wrapper's prefix that A's lack.",
    "transformers would not load those tensors.",
    "Save the model from inside its wrapper.",
)
EXTRA_AXES = Rule(
    "extra-axes",
    "warning",
    "values",
    "Two tensors of the same name differ in axes of length one. Their values were compared without those.",
    "A loader that expects one shape refuses the other.",
)

AXES_DROPPED = "axes of length 1 dropped"
_WRAPPER = re.compile(
    r"^(module|(model_)?state_dict|base_model\.model)\.|(?<![^.])(_orig_mod|_(fsdp|checkpoint)_wrapped_module|base_layer)\."
)
_LOADED_BY_TRANSFORMERS = re.compile(r"(^|/)(pytorch_)?model[^/]*\.(safetensors|bin)$")


def squeezed(match: Match) -> Match:
    """Without axes of length one, where only those keep the shapes apart."""
    a, b = match.a, match.b
    if a.shape == b.shape or [each for each in a.shape if each != 1] != [each for each in b.shape if each != 1]:
        return match
    a, b = (
        each.sliced(tuple(0 if length == 1 else slice(None) for length in each.shape), AXES_DROPPED) for each in (a, b)
    )
    return replace(match, a=a, b=b)


def with_prefix_noted(match: Match) -> Match:
    shorter, longer = sorted((match.a.name, match.b.name), key=len)
    if match.how or not longer.endswith(f".{shorter}"):
        return match
    return replace(match, how=f"prefix `{longer.removesuffix(shorter)}` ignored")


def findings(matches: Sequence[Match], a: Side, b: Side) -> Iterator[Finding]:
    if a.dialect != b.dialect or a.format.holds_graph or b.format.holds_graph:
        return
    for match in matches:
        if AXES_DROPPED in match.a.transforms and match.a.name == match.b.name:
            shapes = [words.shape(each.tensor.shape) for each in (match.a, match.b)]
            yield EXTRA_AXES.found(f"{match.a.name} has shape {shapes[0]} in A, but {shapes[1]} in B.", match.a.name)
    wrapped = [
        match.b
        for match in matches
        if _WRAPPER.search(match.b.name) and not _WRAPPER.search(match.a.name) and match.b.name in b.all
    ]
    if b.config.get("model_type") and wrapped and _LOADED_BY_TRANSFORMERS.search(wrapped[0].tensor.file):
        prefix = next(_WRAPPER.finditer(wrapped[0].name))[0]
        message = (
            f"In B, the names of {words.plural(len(wrapped), 'tensor')} carry `{prefix}`, as {wrapped[0].name} does."
        )
        yield WRAPPER_IN_NAMES.found(f"{message} transformers would not load them.")
