"""Tensors and layers that seem to be missing, going by the checkpoint's own regularity."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from inspector.checkpoint.shard_index import MISSING_TENSOR
from inspector.core import names, words
from inspector.core.findings import Finding
from inspector.core.manifest import Shape
from inspector.models import anatomy, families
from inspector.operations.check import wrappers
from inspector.operations.check.misfits import CONFIG_MISMATCH, MISSING_HEAD, MISSING_LAYER, WRAPPER_PREFIX
from inspector.operations.check.subject import Subject

_LAYER = re.compile(r"(.*?(?:^|\.))(\d{1,6})\.(.+)")

Stack = dict[int, dict[str, Shape]]
"""For each layer number, the shape of each role."""


def _essential() -> re.Pattern[str]:
    """Matches what any family calls a weight of a layer."""
    known = (name for family in families.FAMILIES for role in family.roles for name in (role.name, role.gguf))
    modules = sorted({re.escape(name.rpartition(".")[2]) for name in known if "*" in name})
    return re.compile(rf"(^|\.)({'|'.join(modules)})\.weight$")


def _stacks(subject: Subject) -> dict[str, Stack]:
    stacks: dict[str, Stack] = defaultdict(lambda: defaultdict(dict))
    for name, info in subject.tensors.items():
        if (match := _LAYER.fullmatch(name)) and not anatomy.is_buffer(name) and not names.is_auxiliary(name):
            stacks[match[1]][int(match[2])][match[3]] = info.shape
    return stacks


def wrapped(subject: Subject) -> Iterator[Finding]:
    pieces = Counter(match[0] for match in map(wrappers.WRAPPERS.search, subject.tensors) if match)
    for piece, count in pieces.most_common(1):
        if 2 * count > len(subject.tensors) or piece != "module.":
            fact = f"{count:,} of {len(subject.tensors):,} names carry `{piece}`, which the plain model does not know."
            yield WRAPPER_PREFIX.found(fact, severity="warning", mend=wrappers.mend(subject.tensors))


def missing(subject: Subject) -> Iterator[Finding]:
    if not subject.is_whole_model:
        return
    stacks, essential = _stacks(subject), _essential()
    for prefix, stack in stacks.items():
        if not subject.undecoded:
            yield from _missing_roles(prefix, stack, essential)
        is_main_stack = len(stacks) == 1 or prefix in ("model.layers.", "blk.")
        # ALBERT and its kin run a few stored layers many times.
        counted = "num_hidden_groups" if "num_hidden_groups" in subject.text_settings else "num_hidden_layers"
        expected = anatomy.number(subject.text_settings, counted) if is_main_stack else None
        yield from _missing_layers(prefix, stack, expected)


def _missing_roles(prefix: str, stack: Stack, essential: re.Pattern[str]) -> Iterator[Finding]:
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
                if usual or essential.search(role):
                    name, verb = f"{prefix}{layer}.{role}", "has" if common == 1 else "have"
                    others = f"{words.plural(common, 'other layer')} with the same parts {verb} it"
                    yield MISSING_TENSOR.found(f"{name} is missing, though {others}.", name)


def _missing_layers(prefix: str, stack: Stack, expected: int | None) -> Iterator[Finding]:
    # A torch Sequential numbers its activations too, so gaps count only between blocks of several modules.
    if min(len({role.rpartition(".")[0] for role in roles}) for roles in stack.values()) < 3:
        return
    expected = expected if expected and expected <= 10 * len(stack) else None
    numbers = range(max(expected or 0, max(stack) + 1))
    gaps, kinds = len(numbers) - len(stack), len({frozenset(roles) for roles in stack.values()})
    if gaps and (expected or (gaps * 3 <= len(stack) and kinds <= 2)):
        absent = [layer for layer in numbers if layer not in stack]
        said = "the layers around it are there"
        if expected:
            said = f"the config says {expected} layers, and there are {len(stack)}"
        yield MISSING_LAYER.found(f"Layer {names.spans(absent)} is missing ({prefix}{absent[0]}.*): {said}.")
    elif expected and len(stack) > expected + (1 if kinds > 1 else 0):
        message = f"The config says {expected} layers, but {prefix}* has {len(stack)}."
        yield CONFIG_MISMATCH.found(
            message, severity="warning", remedy="A loader ignores the rest; check that the config is this model's."
        )


def missing_ends(subject: Subject) -> Iterator[Finding]:
    config, tensors = subject.settings, subject.tensors
    # A file with no layers, such as an optimiser's state, may merely lie beside a model's config.
    is_model = any(map(_essential().search, tensors)) or any(map(anatomy.is_embedding, tensors))
    if not subject.is_whole_model or subject.undecoded or not is_model:
        return
    speaks = re.search("CausalLM|LMHead|ConditionalGeneration", str(config.get("architectures")))
    heads = (name for name in tensors if anatomy.is_head(name) or re.search(r"head|cls\.", name))
    if speaks and config.get("tie_word_embeddings") is False and not any(heads):
        message = (
            "lm_head.weight is missing, although the config says that the output head is not tied to the embedding."
        )
        yield MISSING_HEAD.found(message, "lm_head.weight")
    if config and "model.layers.0.input_layernorm.weight" in tensors:
        has_embedding = any(anatomy.is_embedding(name) or "embed" in name for name in tensors)
        has_norm = any("norm" in name and not names.counters(name) for name in tensors)
        tied_head = "lm_head.weight" in tensors and config.get("tie_word_embeddings")
        if not has_embedding and not tied_head:
            yield MISSING_TENSOR.found("model.embed_tokens.weight is missing.", "model.embed_tokens.weight")
        if not has_norm:
            yield MISSING_TENSOR.found("model.norm.weight is missing.", "model.norm.weight")
