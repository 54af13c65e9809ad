"""Pairs modules with ggml nodes, and measures each step."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import names
from inspector.core.dtypes import Array
from inspector.core.views import as_float64
from inspector.models import families
from inspector.models.family import Family
from inspector.models.llama_cpp.transforms import Pick
from inspector.models.naming import gguf_namer
from inspector.operations.diff.operand import rope_order
from inspector.operations.diff.values.measure import ratio
from inspector.operations.trace.log import Log, Node, corners

HEAD = "output"
_PRINT_ROUNDING = 5e-5
_PART_OF_A_MODULE = ("ssm_norm", "per_layer_token_embd")
"""In transformers, the modules of these weights also gate or scale what the node gives."""
_BY_NODE_NAME = {
    "kqv_out": "attn_output.input",
    "l_out": "layer",
    "ffn_swiglu": "ffn_down.input",
    "ffn_geglu": "ffn_down.input",
}
_LAYER_OUTPUT = re.compile(r"(?:^|\.)(?:layers?|h|blocks)\.(\d+)\.output$")
_ROTATED = re.compile(r"\.(\d+)\.\w+\.([qk])_after_rope$")


@dataclass(frozen=True)
class Step:
    """`name` is the recorded module's, where there is one; `node` is ggml's. `values` is how many were compared.

    `weight` is GGUF's name for the weight that the node takes.
    """

    layer: int | None
    name: str
    node: str | None
    error: float
    values: int
    weight: str | None = None


def recorded_order(activations: Checkpoint) -> list[str]:
    try:
        listed = json.loads(activations.files.manifests[0].metadata["order"])
        return [name for name in listed if isinstance(name, str) and name in activations]
    except (KeyError, ValueError, TypeError):
        return list(activations)


def _layer(name: str) -> int | None:
    return next(iter(names.counters(name)), None)


def _relative(a: Array, b: Array, floor: float = 0, rounding: float = 0) -> float:
    with np.errstate(all="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        apart = np.where(same, 0, np.maximum(np.abs(a - b) - rounding, 0))
        if not np.isfinite(apart).all():
            return math.inf
        return ratio(float((apart**2).sum()), max(float((a[np.isfinite(a)] ** 2).sum()), floor**2 * a.size))


def between_recordings(a: Checkpoint, b: Checkpoint) -> Iterator[Step]:
    for name in recorded_order(a):
        if name in b and a[name].count:
            first, second = as_float64(a[name].numpy()), as_float64(b[name].numpy())
            error = _relative(first, second) if first.shape == second.shape else math.inf
            yield Step(_layer(name), name, None, error, first.size)


def _node_keys(log: Log) -> dict[str, Node]:
    """By the weight that a node takes, since node names change between builds. Adding a bias overrides the product."""
    keyed = {}
    for node in log.nodes:
        kind, _, layer = node.name.rpartition("-")
        if node.weight and node.operation in ("MUL_MAT", "MUL", "ADD", "GET_ROWS"):
            keyed[HEAD if node.weight == "token_embd" and node.operation == "MUL_MAT" else node.weight] = node
        elif node.name == "inp_scaled":
            keyed["token_embd"] = node
        elif node.operation == "ROPE" and kind[:1] in ("Q", "K"):
            keyed[f"blk.{layer}.rope_{kind[0].lower()}"] = node
        if kind in _BY_NODE_NAME and not (kind == "kqv_out" and node.weight):
            keyed[f"blk.{layer}.{_BY_NODE_NAME[kind]}"] = node
    return keyed


def between_logs(a: Log, b: Log) -> Iterator[Step]:
    theirs = _node_keys(b)
    for key, node in _node_keys(a).items():
        if (other := theirs.get(key)) and other.shape == node.shape:
            error = _relative(np.array(node.printed), np.array(other.printed), rounding=2 * _PRINT_ROUNDING)
            if math.isfinite(node.total or 0) != math.isfinite(other.total or 0):
                error = math.inf
            yield Step(_layer(key), key, node.name, error, len(node.printed), key if key == HEAD else node.weight)


def architecture_of(about: Mapping[str, Any]) -> str:
    """GGUF's name for it. Without a record, the usual spelling may still find a table of tensor names."""
    model_type = str(about.get("model_type", "llama"))
    return families.of(model_type).gguf or model_type.removesuffix("_text").replace("_", "")


def family_of(about: Mapping[str, Any]) -> Family:
    """The model's own record comes first, since several families share one GGUF name."""
    own = families.of(about.get("model_type", "llama"))
    return own if own.gguf else families.of(architecture_of(about))


def _module_keys(activations: Checkpoint) -> dict[str, str]:
    about, order = activations.files.manifests[0].metadata, recorded_order(activations)
    namer, keyed = gguf_namer(architecture_of(about), order, family_of(about)), {}
    for name in order:
        module, _, what = name.rpartition(".")
        if layer := _LAYER_OUTPUT.search(name):
            keyed[f"blk.{layer[1]}.layer"] = name
        elif rotated := _ROTATED.search(name):
            keyed[f"blk.{rotated[1]}.rope_{rotated[2]}"] = name
        elif what in ("input", "output") and (weight := namer(f"{module}.weight")):
            keyed.setdefault(weight.removesuffix(".weight") + (".input" if what == "input" else ""), name)
    return keyed


def keys_of(trace: Log | Checkpoint | None) -> list[str]:
    """The steps that it could be compared on, under names that logs and recordings share."""
    if isinstance(trace, Checkpoint):
        return list(_module_keys(trace))
    return list(_node_keys(trace)) if trace else []


def against_log(activations: Checkpoint, log: Log, logits: Array | None = None) -> list[Step]:
    """The `logits` are the recording's. They show what follows the head, and what a pattern left out."""
    about = activations.files.manifests[0].metadata
    modules, family, found = _module_keys(activations), family_of(about), []
    for key, node in _node_keys(log).items():
        name = modules.get(key)
        if not name or key.endswith(_PART_OF_A_MODULE) or _has_reordered_outputs(key, family):
            continue
        if key.endswith("ffn_gate_inp") and family.gguf == "llama4" and f"{name}_1" in activations:
            name += "_1"  # Its router returns the scores first, and then the product.
        errors = []
        for rows in _by_token(as_float64(activations[name].numpy()), node):
            if family.permutes_qk and key.endswith(("attn_q", "attn_k", "rope_q", "rope_k")):
                rows = _permuted(rows, key, about)
            errors.append(max(_of_corners(rows, node), _of_sum(rows, node, key == HEAD)))
        if errors:
            weight = key if key == HEAD else node.weight
            found.append(Step(_layer(key), name, node.name, min(errors), len(node.printed), weight))
    last = next((node for node in log.nodes if node.name == "result_output"), None)
    if logits is not None and last and all(step.node != last.name for step in found):
        for rows in _by_token(logits.reshape(1, -1), last):
            error = max(_of_corners(rows, last), _of_sum(rows, last, are_logits=True))
            found.append(Step(None, "logits", last.name, error, len(last.printed), HEAD))
    return found


def last_weight(log: Log) -> str | None:
    return next((key for key, node in reversed(_node_keys(log).items()) if node.weight), None)


def _by_token(values: Array, node: Node) -> Iterator[Array]:
    """A row for each token, in each way that fits the node. Some models put the heads before the tokens."""
    if values.ndim < 2 or not values.size:
        return
    layouts = [values]
    if values.ndim == 4:
        both = (values, values.swapaxes(1, 2))
        layouts = [each for each in both if each.shape == node.shape]
        layouts = layouts or [each for each in both if each.shape[1] == node.shape[2]]
    for each in layouts:
        rows = each.reshape(each.shape[1] if each.ndim > 2 else len(each), -1)
        # In the last layer llama.cpp drops every token but the last.
        rows = rows[-1:] if rows.shape[1] == math.prod(node.shape) else rows
        if rows.size == math.prod(node.shape):
            yield rows


def _permuted(rows: Array, key: str, about: Mapping[str, Any]) -> Array:
    heads = str((key.endswith("_k") and about.get("num_key_value_heads")) or about.get("num_attention_heads"))
    if heads.isdecimal() and int(heads) and rows.shape[1] % (2 * int(heads)) == 0:
        return rows[:, np.argsort(rope_order(rows.shape[1], int(heads)))]
    return rows


def _has_reordered_outputs(key: str, family: Family) -> bool:
    """The converter moved this module's rows, so the log has its outputs in another order."""
    weight = f"{key.replace('.rope_', '.attn_')}.weight"
    applied = (each for each in family.transforms if re.search(each.source, weight))
    return any(isinstance(step, Pick) and step.axis == 0 for each in applied for step in each.steps)


def _of_corners(rows: Array, node: Node) -> float:
    # A handful of corner values can all be small by chance, so the error is held against a usual value at least.
    usual = float(np.median(np.abs(rows)))
    return _relative(corners(rows.reshape(node.shape)), np.array(node.printed), usual, _PRINT_ROUNDING)


def _of_sum(rows: Array, node: Node, are_logits: bool) -> float:
    """The relative error that it takes to move the sum so far."""
    if not np.isfinite(rows).all():
        return 0
    if not math.isfinite(logged := node.total or 0):
        return math.inf
    # Older builds sum only what they print.
    off = min(abs(float(total) - logged) for total in (rows.sum(), corners(rows.reshape(node.shape)).sum()))
    squares = float((rows**2).sum())
    if are_logits:
        # The rows of a head share a large mean, so the least error in its input shifts every logit the same way.
        return ratio(off**2, rows.size * squares + 1e-6)
    # Errors add up by chance over the values, in step over the tokens, and in step for what a row's values share.
    return ratio(off**2, len(rows) * (25 * squares + float((rows.sum(axis=1) ** 2).sum())) + 1e-6)
