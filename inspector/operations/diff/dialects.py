"""Between transformers', GGUF's and Meta's names, and the changes of value that go with them."""

import re
from collections.abc import Sequence

import numpy as np

from inspector.core.findings import Finding, Rule
from inspector.models import anatomy, families, naming
from inspector.models.family import PERMUTATION, Family
from inspector.operations.diff import fused
from inspector.operations.diff.operand import Operand, Unpermuted
from inspector.operations.diff.side import Side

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
_UNKNOWN_HEADS = UNKNOWN_HEADS.found(
    "No config gives a number of heads that fits, so the Q/K permutation is not undone."
)


def heads_of(key: str, sides: Sequence[Side]) -> int | None:
    """For Q and K only."""

    def number(name: str) -> int | None:
        configs = [config for side in sides for config in (side.config, side.config.get("text_config"))]
        return next(filter(None, (anatomy.number(each, name) for each in configs if isinstance(each, dict))), None)

    if _KEY.search(key):
        return number("num_key_value_heads") or number("num_attention_heads")
    return number("num_attention_heads") if _QUERY.search(key) else None


def translate(sides: Sequence[Side]) -> list[Finding]:
    """Bring both sides to GGUF's names, and to transformers' values."""
    if sides[0].dialect == sides[1].dialect:
        return []
    architecture = next((str(side.config.get("model_type")) for side in sides if side.dialect == "gguf"), "llama")
    family, findings = families.of(architecture), []
    if family.gguf != architecture:
        message = (
            f"The architecture {architecture} is not in the table of known transforms. Its tensors are paired by "
            "name, but whatever the converter does to their values is not undone, and will show as a difference."
        )
        family, findings = Family(), [UNKNOWN_ARCHITECTURE.found(message)]
    namer = naming.gguf_namer(architecture, (key for side in sides for key in side.left))
    for side in sides:
        if side.dialect != "gguf":
            side.rekey(lambda key: None if fused.is_expert(key) else namer(key))
        for key, operand in side.left.items() if any(each.dialect == "transformers" for each in sides) else ():
            if in_line := _in_line(side.dialect, key, operand, family, sides):
                side.left[key] = in_line
            else:
                findings.append(_UNKNOWN_HEADS)
    return findings


def _in_line(dialect: str, key: str, operand: Operand, family: Family, sides: Sequence[Side]) -> Operand | None:
    """None if it needs a number of heads, and none fits."""
    if dialect == "transformers":
        # Adding repeats the converter's rounding exactly; subtracting could not undo it.
        adds_one = family.norms_less_one and key.endswith("norm.weight")
        return operand.changed(lambda values, *_: values + np.float32(1), "norm + 1") if adds_one else operand
    if (role := family.role_of(key)) and role.transposed and len(operand.shape) == 2:
        return operand.transposed("Conv1D transpose")
    if not family.permutes_qk or not (_QUERY.search(key) or _KEY.search(key)) or not operand.count:
        return operand
    if (heads := heads_of(key, sides)) and operand.shape and operand.shape[0] % (2 * heads) == 0:
        return operand.through(Unpermuted(operand.values, heads), PERMUTATION)
    return None
