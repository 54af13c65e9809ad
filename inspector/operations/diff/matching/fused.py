"""Tensors that one checkpoint stores joined and the other apart."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from inspector.models.family import Family
from inspector.operations.diff.operand import Operand

TRANSPOSED = "experts stored [in, out]"

_ROLES = {"w1": "gate", "w2": "down", "w3": "up"}
_ONE_EXPERT = re.compile(r"(\d+)\.\w+\.experts\.(\d+)\.(w[123]|gate|up|down)(?:_proj)?\.(weight|bias)$")
_ALL_EXPERTS = re.compile(
    r"(\d+)\.(?:ffn_|(?:\w+\.)?(?:experts|switch_mlp)\.)(gate_up|gate|up|down)_(exps|proj)(?:[._](weight|bias))?$"
)
_GRANITE = re.compile(r"\.(input|output)_linear\.weight$")
_MOST_EXPERTS = 4096
_JOINED = (
    ("attn_qkv", ("attn_q", "attn_k", "attn_v")),
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("W_pack", ("q_proj", "k_proj", "v_proj")),
    ("in_proj_", ("q_proj.", "k_proj.", "v_proj.")),
    ("to_qkv", ("to_q", "to_k", "to_v")),
    ("qkv", ("q", "k", "v")),
    ("qkv", ("query", "key", "value")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("ffn_up", ("ffn_gate", "ffn_up")),
)


def is_expert(name: str) -> bool:
    return bool(_ONE_EXPERT.search(name) or _ALL_EXPERTS.search(_usual(name)))


def _usual(name: str) -> str:
    """Granite's stacks under the names that other models give them."""
    if "shared_mlp" in name or not (match := _GRANITE.search(name)):
        return name
    return f"{name[: match.start()]}.experts.{'gate_up' if match[1] == 'input' else 'down'}_proj"


def has_plain_stacks(operands: Mapping[str, Operand]) -> bool:
    """Whether the shapes prove that stacked experts are [out, in]."""
    for name, gate_up in operands.items():
        if name.endswith(".experts.gate_up_proj") and (down := operands.get(name.replace("gate_up_", "down_"))):
            return len(down.shape) == 3 and gate_up.shape[1:] == (2 * down.shape[2], down.shape[1])
    return False


def experts(name: str, operand: Operand, family: Family) -> Iterator[tuple[str, Operand]]:
    """Each matrix of each expert under one key, however it is stored. Nothing for other tensors."""
    if one := _ONE_EXPERT.search(name):
        yield f"{one[1]}.{one[2]}.{_ROLES.get(one[3], one[3])}.{one[4]}", operand
    elif (stack := _ALL_EXPERTS.search(_usual(name))) and operand.shape[1:] and operand.shape[0] <= _MOST_EXPERTS:
        layer, role, kind, ending = stack.groups()
        # MLX makes a linear module of each stack, [out, in] like any other. Only a bare parameter is [in, out].
        if not ending and len(operand.shape) == 3 and family.experts_transposed:
            operand = operand.transposed(TRANSPOSED)
        half = operand.shape[1] // 2
        halves = {"gate": slice(half), "up": slice(half, None)}
        if family.gate_up_interleaved and kind == "proj":
            halves = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
        for expert in range(operand.shape[0]):
            matrix = operand.sliced(expert, "stacked experts", f"expert {expert}")
            parts = {role: matrix}
            if role == "gate_up":
                parts = {label: matrix.sliced(rows, "fused gate and up", label) for label, rows in halves.items()}
            yield from ((f"{layer}.{expert}.{label}.{ending or 'weight'}", part) for label, part in parts.items())


def split(key: str, operand: Operand, others: Mapping[str, Operand]) -> dict[str, Operand]:
    """`operand` cut into the tensors of `others` that it joins, by their keys. Empty if they do not add up."""
    for joined, pieces in _JOINED:
        keys = [key.replace(joined, piece) for piece in pieces]
        if joined not in key or not all(each in others and others[each].shape for each in keys) or not operand.shape:
            continue
        if sum(others[each].shape[0] for each in keys) == operand.shape[0]:
            parts, start = {}, 0
            for each in keys:
                stop = start + others[each].shape[0]
                piece = operand.sliced(slice(start, stop), "fused tensor split")
                parts[each] = replace(piece, part=f"rows {start}:{stop}")
                start = stop
            return parts
    return {}
