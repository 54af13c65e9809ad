"""Between transformers', GGUF's and Meta's names, and the changes of value that go with them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

from inspector.core.findings import Finding, Rule
from inspector.errors import FormatError
from inspector.models import anatomy, families, naming
from inspector.models.family import PERMUTATION, Family
from inspector.models.text import tokenizer_files
from inspector.operations.diff.matching import converted, fused, mlx, mmproj, mtp_layers
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Operand, Unpermuted

UNKNOWN_ARCHITECTURE = Rule(
    "unknown-architecture",
    "warning",
    "values",
    "What llama.cpp's converter does to this architecture is not known.",
    "Its transforms show as differences.",
)
UNKNOWN_HEADS = Rule(
    "unknown-heads",
    "warning",
    "values",
    "No config gives a number of heads that fits Q and K.",
    "Their permutation is not undone, and shows as a difference.",
    "Put the config beside the weights.",
)

_QUERY, _KEY = re.compile(r"(attn_q|q_proj|wq)\.(weight|bias)$"), re.compile(r"(attn_k|k_proj|wk)\.(weight|bias)$")
_BARE_STACK = re.compile(r"\.experts\.(gate_up|down)_proj$")
_UNKNOWN_HEADS = UNKNOWN_HEADS.found(
    "No config gives a number of heads that fits, so the Q/K permutation is not undone."
)


def heads_of(key: str, sides: Sequence[Side]) -> int | None:
    """For the language model's Q and K only."""

    def number(name: str) -> int | None:
        configs = [config for side in sides for config in (side.config, side.config.get("text_config"))]
        return next(filter(None, (_heads(each, name) for each in configs if isinstance(each, dict))), None)

    if key.startswith("v.blk."):
        return None
    if _KEY.search(key):
        return number("num_key_value_heads") or number("num_attention_heads")
    return number("num_attention_heads") if _QUERY.search(key) else None


def _heads(config: Mapping[str, Any], key: str) -> int | None:
    """A hybrid's GGUF lists them by layer, with zero where there is no attention."""
    if isinstance(listed := config.get(key), list | tuple):
        counts = {each for each in listed if type(each) is int and each > 0}
        return counts.pop() if len(counts) == 1 else None
    return anatomy.number(config, key)


def translate(sides: Sequence[Side]) -> list[Finding]:
    """Bring both sides to GGUF's names, and their values into line."""
    if sides[0].dialect == sides[1].dialect:
        _turn_stacks(sides)
        dropped = [*mmproj.dropped_by_mlx(sides[0], sides[1]), *mmproj.dropped_by_mlx(sides[1], sides[0])]
        mlx.repeat(sides[0], sides[1])
        mlx.repeat(sides[1], sides[0])
        return dropped
    model = next((side for side in sides if side.dialect == "gguf"), None)
    if model is None:
        namer = naming.gguf_namer("llama", (key for side in sides for key in side.left))
        for side in sides:
            _rename(side, namer)
        return list(_align(families.of("llama"), sides))
    original = sides[1] if model is sides[0] else sides[0]
    architecture = str(model.config.get("model_type"))
    sizes = converted.sizes_of(_text_config(original), model.checkpoint.files.manifests[0].metadata, architecture)
    repeater = converted.Repeater(original, model, sizes, cache(partial(_token_ids, original, model)))
    if mmproj.is_understood(model):
        return list(mmproj.pair_alone(mmproj.take_tower(original), repeater))
    tower = {} if architecture == mmproj.ARCHITECTURE else mmproj.take_tower(original)
    findings = list(_language_model(architecture, repeater, sides))
    return findings + list(mmproj.pair_beside(tower, repeater) if tower else ())


def _turn_stacks(sides: Sequence[Side]) -> None:
    """transformers transposes Qwen3-VL's published experts on loading, and keeps their names."""
    for side, other in (sides, sides[::-1]):
        if side.family.experts_transposed and side.family.experts_either_way and fused.has_plain_stacks(other.all):
            for key in filter(_BARE_STACK.search, list(side.left)):
                if len(side.left[key].shape) == 3:
                    side.left[key] = side.left[key].transposed(fused.TRANSPOSED)


def _language_model(architecture: str, repeater: converted.Repeater, sides: Sequence[Side]) -> Iterator[Finding]:
    original, model = repeater.original, repeater.converted
    # Several families may share an architecture, as BERT and RoBERTa do. The original says which it is.
    records = (families.of(_text_config(original).get("model_type")), original.family, model.family)
    family = next((each for each in records if each.gguf == architecture), Family())
    if not family.gguf:
        yield UNKNOWN_ARCHITECTURE.found(
            f"The architecture {architecture} is not in the table of known transforms. Its tensors are paired by "
            "name, but whatever the converter does to their values is not undone, and will show as a difference."
        )
    elif not original.family.model_types:
        original.adopt(family)
    extra_layers = mtp_layers.number(original)
    _rename(original, naming.gguf_namer(architecture, (*original.left, *model.left), family))
    yield from mtp_layers.set_aside(original, model, extra_layers, family.drops_mtp)
    yield from converted.drop(family.drops, original, model)
    if original.dialect == "transformers":
        yield from _align(family, sides)
    yield from repeater.repeat(family.transforms)


def _text_config(side: Side) -> Mapping[str, Any]:
    inner = side.config.get("text_config")
    return {**side.config, **inner} if isinstance(inner, dict) else side.config


def _token_ids(original: Side, model: Side) -> Mapping[str, int]:
    for side in (original, model):
        with suppress(FormatError):
            if (tokenizer := tokenizer_files.load(side.checkpoint.files)) and tokenizer.texts:
                return tokenizer.ids
    return {}


def _rename(side: Side, namer: Callable[[str], str | None]) -> None:
    side.rekey(lambda key: None if fused.is_expert(key) else namer(key))


def _align(family: Family, sides: Sequence[Side]) -> Iterator[Finding]:
    for side in sides:
        for key, operand in side.left.items():
            if in_line := _in_line(side.dialect, key, operand, family, sides):
                side.left[key] = in_line
            else:
                yield _UNKNOWN_HEADS


def _in_line(dialect: str, key: str, operand: Operand, family: Family, sides: Sequence[Side]) -> Operand | None:
    """None if it needs a number of heads, and none fits."""
    if dialect == "transformers":
        # The gated norm of a linear attention holds its gain itself.
        adds_one = family.norms_less_one and key.endswith("norm.weight") and not key.endswith(".ssm_norm.weight")
        return converted.plus_one(operand) if adds_one else operand
    if (role := family.role_of(key)) and role.transposed and len(operand.shape) == 2:
        return operand.transposed("Conv1D transpose")
    if not family.permutes_qk or not (_QUERY.search(key) or _KEY.search(key)) or not operand.count:
        return operand
    if (heads := heads_of(key, sides)) and operand.shape and operand.shape[0] % (2 * heads) == 0:
        return operand.through(Unpermuted(operand.values, heads), PERMUTATION)
    return None
