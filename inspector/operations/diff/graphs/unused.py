"""Parts of the original that the graph does not compute: by design, as a pooler, or by accident, as a lost layer."""

import re
from collections import defaultdict
from collections.abc import Collection

from inspector.core import names, words
from inspector.core.findings import Rule, Severity
from inspector.models import anatomy
from inspector.operations.diff.graphs import constants, places
from inspector.operations.diff.graphs.export import Export

UNUSED_PART = Rule(
    "unused-part",
    "note",
    "values",
    "A graph leaves out a whole part of the original, such as a pooler or a head. A warning if the part is unknown.",
    "An exporter keeps only what the chosen outputs need.",
)
UNUSED_WEIGHT = Rule(
    "unused-weight",
    "error",
    "values",
    "A graph stores a weight of the original, and no output depends on it.",
    "Its layer is bypassed.",
    "Export the model again.",
)

_HEAD = re.compile(r"(\w+_)?head|classifier|score|qa_outputs|proj_out|embed_out|fc")
_OPTIONAL = re.compile(
    r"pooler|cls|seq_relationship|predictions|pre_classifier|vocab_\w+|\w+_predictions|aux\w*|mask_token|logit_\w+"
    r"|masked_spec_embed|\w+_projection|(\w+_)?(en|de)coder|(text|vision)_model|vision_tower|visual|(post_)?quant_conv",
    re.IGNORECASE,
)
_ESSENTIAL = re.compile(r"norm|(^|_)(ln|bn)(_|\d|$)|emb|wpe|wte|shared|^(weight|bias)$|cls_token", re.IGNORECASE)
_CROSS_KEYS = re.compile(r"(EncDecAttention\.[kv]|encoder_attn\.[kv]_proj)\.(weight|bias)$")
_POOLING_NORMS = {
    "convnext": ("layernorm", "convnext.layernorm"),
    "convnextv2": ("layernorm", "convnextv2.layernorm"),
    "clip_vision_model": ("post_layernorm", "vision_model.post_layernorm"),
}
"""By model type: a norm that only the pooled output passes."""
_DIGITS = re.compile(r"\d+")


class _Parts:
    def __init__(self, export: Export, live: Collection[str]) -> None:
        self._live = {".".join(name.split(".")[:length]) for name in live for length in range(1, name.count(".") + 2)}
        self._kinds = {_DIGITS.sub("", each) for each in self._live}
        self._has_layers = any(map(names.counters, live))
        self._wiring = export.graph.checkpoint.files.wiring
        self._pooling_norms = _POOLING_NORMS.get(str(export.original.config.get("model_type")), ())
        self._is_pooled = any(_HEAD.fullmatch(each) or each == "visual_projection" for each in self._live)
        self._traced = "".join(f".{module}.\n" for module in self._wiring.modules)

    def of(self, name: str) -> tuple[str, Severity]:
        """The largest module around a tensor of which the graph uses nothing, and how bad it is to lose that."""
        if _CROSS_KEYS.search(name) and any(re.search(r"past.*encoder", each) for each in self._wiring.inputs):
            return "the keys and values of cross-attention, which the graph takes as inputs", "note"
        if name.endswith("EncDecAttention.relative_attention_bias.weight"):
            return "the position bias that old T5 checkpoints have in cross-attention", "note"
        path = name.split(".")
        prefixes = (".".join(path[:length]) for length in range(1, len(path) + 1))
        part = next((each for each in prefixes if each not in self._live), name)
        own = part.rpartition(".")[2]
        if part in self._pooling_norms and not self._is_pooled and "pooler_output" not in self._wiring.outputs:
            return part, "note"
        is_layer = names.counters(part) or _DIGITS.sub("", part) in self._kinds
        if is_layer or not self._live or f".{part}." in self._traced or (names.counters(name) and not self._has_layers):
            return part, "error"
        if constants.RELATIVE.search(name) and constants.RELATIVE.search(part):
            return part, "error"  # Unless it turns out to be precomputed.
        if _HEAD.fullmatch(own):
            return part, "error" if "logits" in self._wiring.outputs and own != "head" else "note"
        if _OPTIONAL.fullmatch(own):
            return part, "note"
        return part, "error" if _ESSENTIAL.search(own) else "warning"


def set_aside(export: Export) -> None:
    """What should not be lost stays unpaired."""
    # A bias of zeros finds a twin among a graph's shared tensors whether or not its module is there.
    pairs = [
        (original, used)
        for number, original, used in export.pairs()
        if not (places.is_optional(used) and export.matches[number].how)
    ]
    live = {original.name for original, used in pairs if export.uses(used)}
    parts = _Parts(export, live)
    unused: dict[tuple[str, Severity], list[str]] = defaultdict(list)
    for key, operand in list(export.original.left.items()):
        if (part := parts.of(operand.name))[1] != "error":
            unused[part].append(export.original.left.pop(key).name)
            export.original.expected.append(operand.name)
    for original, used in pairs:
        if original.name in live or not anatomy.is_float(used.tensor.info) or anatomy.is_buffer(original.name):
            continue
        if (part := parts.of(original.name))[1] != "error":
            unused[part].append(original.name)
        else:
            message = f"{original.name} is in the graph, but no output depends on it."
            export.findings.append(UNUSED_WEIGHT.found(message, original.name))
    for (label, severity), tensors in unused.items():
        first, *others = names.natural_sorted(tensors)
        message = f"The graph does not use {label} ({words.plural(len(tensors), 'tensor')})."
        remedy = "That is right only if none of its outputs needs it." if severity == "warning" else ""
        export.findings.append(UNUSED_PART.found(message, first, severity=severity, remedy=remedy, others=others))
