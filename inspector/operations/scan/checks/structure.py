"""Tensors and layers that should be there and are not."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from inspector.checkpoint.shard_index import MISSING_TENSOR
from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Shape
from inspector.models import anatomy
from inspector.operations.scan.checks.shapes import CONFIG_MISMATCH
from inspector.operations.scan.evidence import Evidence

MISSING_LAYER = Rule(
    "missing-layer",
    "error",
    "loading",
    "A gap in the layer numbers, or fewer layers than the config says.",
    "A loader fills the gap with random values.",
    "A loader would fill the gap with random values. Save or convert the model again.",
)
MISSING_HEAD = Rule(
    "missing-head",
    "error",
    "loading",
    "No output head, although the config says that it is untied.",
    "The model's output is noise.",
    "A loader would make a random head. Save the head, or set tie_word_embeddings to true.",
)

_LAYER = re.compile(r"(.*?(?:^|\.))(\d{1,6})\.(.+)")
_ESSENTIAL = re.compile(
    r"(^|\.)([qkvo]_proj|(gate|up|down)_proj|(input|post_attention)_layernorm|c_(attn|proj|fc)|ln_[12]"
    r"|attn_(q|k|v|output)|ffn_(gate|up|down|norm))\.weight$"
)

Stack = dict[int, dict[str, Shape]]
"""For each layer number, the shape of each role."""


def _stacks(evidence: Evidence) -> dict[str, Stack]:
    stacks: dict[str, Stack] = defaultdict(lambda: defaultdict(dict))
    for name, info in evidence.tensors.items():
        if (match := _LAYER.fullmatch(name)) and not anatomy.is_buffer(name) and not names.is_auxiliary(name):
            stacks[match[1]][int(match[2])][match[3]] = info.shape
    return stacks


def missing(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.whole:
        return
    stacks = _stacks(evidence)
    for prefix, stack in stacks.items():
        if not evidence.as_stored:
            yield from _missing_roles(prefix, stack)
        is_only_stack = len(stacks) == 1 or prefix in ("model.layers.", "blk.")
        yield from _missing_layers(
            prefix, stack, anatomy.number(evidence.text_config, "num_hidden_layers") if is_only_stack else None
        )


def _missing_roles(prefix: str, stack: Stack) -> Iterator[Finding]:
    """A layer lacks a tensor if it is a rare, cut-down copy of a kind of layer that is common."""
    layers_by_roles = defaultdict(list)
    for layer, shapes in stack.items():
        layers_by_roles[frozenset(shapes)].append(layer)
    kinds_by_role = defaultdict(list)
    for kind in layers_by_roles:
        for role in kind:
            kinds_by_role[role].append(kind)
    alike_by_kind = {
        kind: max(Counter(frozenset(stack[layer].items()) for layer in layers).values())
        for kind, layers in layers_by_roles.items()
    }
    ends = min(stack), max(stack)
    for roles, layers in layers_by_roles.items():
        # A fuller kind has each of these roles, so it is enough to look among those with the rarest.
        candidates = min((kinds_by_role[role] for role in roles), key=len)
        fuller = [(len(layers_by_roles[kind]), kind) for kind in candidates if roles < kind]
        if not fuller or len(layers) > max(len(stack) // 10, 1):
            continue
        common, kind = max(fuller, key=lambda each: (each[0], -len(each[1])))
        model, alike = stack[layers_by_roles[kind][0]], alike_by_kind[kind]
        for layer in layers:
            at_an_end = layer in ends
            for role in names.natural_sorted(kind - roles):
                # First and last layers often go without a norm or a resampler by design.
                usual = (
                    alike >= 2
                    and len(roles) >= 2
                    and (not at_an_end or (len(model[role]) == 2 and alike >= 3) or role.endswith(".bias"))
                )
                if usual or _ESSENTIAL.search(role):
                    name = f"{prefix}{layer}.{role}"
                    yield MISSING_TENSOR.found(
                        (
                            f"{name} is missing, though {words.plural(common, 'other layer')} with the same parts "
                            f"{'has' if common == 1 else 'have'} it."
                        ),
                        name,
                    )


def _missing_layers(prefix: str, stack: Stack, expected: int | None) -> Iterator[Finding]:
    # A torch Sequential numbers its activations too, so gaps count only between blocks of several modules.
    if min(len({role.rpartition(".")[0] for role in roles}) for roles in stack.values()) < 3:
        return
    expected = expected if expected and expected <= 10 * len(stack) else None
    numbers = range(max(expected or 0, max(stack) + 1))
    gaps, kinds = len(numbers) - len(stack), len({frozenset(roles) for roles in stack.values()})
    if gaps and (expected or (gaps * 3 <= len(stack) and kinds <= 2)):
        absent = [layer for layer in numbers if layer not in stack]
        said = (
            f"the config says {expected} layers, and there are {len(stack)}"
            if expected
            else "the layers around it are there"
        )
        message = f"Layer {names.spans(absent)} is missing ({prefix}{absent[0]}.*): {said}."
        yield MISSING_LAYER.found(message)
    elif expected and len(stack) > expected + (1 if kinds > 1 else 0):
        message = f"The config says {expected} layers, but {prefix}* has {len(stack)}."
        yield CONFIG_MISMATCH.found(message, remedy="A loader ignores the rest; check that the config is this model's.")


def missing_ends(evidence: Evidence) -> Iterator[Finding]:
    config, tensors = evidence.config, evidence.tensors
    # A file with no layers, such as an optimiser's state, may merely lie beside a model's config.
    if (
        not evidence.whole
        or evidence.as_stored
        or (not any(map(_ESSENTIAL.search, tensors)) and not any(map(names.EMBEDDING.search, tensors)))
    ):
        return
    speaks = re.search("CausalLM|LMHead|ConditionalGeneration", str(config.get("architectures")))
    if (
        speaks
        and config.get("tie_word_embeddings") is False
        and not any(names.HEAD.search(name) or re.search(r"head|cls\.", name) for name in tensors)
    ):
        message = (
            "lm_head.weight is missing, although the config says that the output head is not tied to the embedding."
        )
        yield MISSING_HEAD.found(message, "lm_head.weight")
    if config and "model.layers.0.input_layernorm.weight" in tensors:
        has_embedding = any(names.EMBEDDING.search(name) or "embed" in name for name in tensors)
        has_norm = any("norm" in name and not names.counters(name) for name in tensors)
        tied_head = "lm_head.weight" in tensors and config.get("tie_word_embeddings")
        for name, present in (
            ("model.embed_tokens.weight", has_embedding or tied_head),
            ("model.norm.weight", has_norm),
        ):
            if not present:
                yield MISSING_TENSOR.found(f"{name} is missing.", name)
