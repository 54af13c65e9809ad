"""The extra layers that predict further tokens (MTP). Ordinary generation does not run them."""

import re
from collections.abc import Iterable, Iterator

from inspector.core import names
from inspector.core.findings import Finding, Rule
from inspector.operations.diff.matching.side import Side

MTP_NOT_COMPARED = Rule(
    "mtp-not-compared",
    "warning",
    "values",
    "A GGUF has layers that predict further tokens, and the original has none.",
    "transformers leaves them out on loading. Only speculative decoding runs them.",
    "Compare with the files that the GGUF was converted from.",
    gap="partial",
)

_LAYER = re.compile(r"(?:^|\.)(?:layers|blk)\.(\d{1,6})\.")
_MODULE = re.compile(r"(?:model\.)?mtp\.(?:layers\.(\d{1,6})\.)?(.+)")
_IN_LAYER = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
_IN_LAYER |= {"norm": "shared_head.norm"}


def _layers(keys: Iterable[str]) -> dict[str, int]:
    return {key: int(found[1]) for key in keys if (found := _LAYER.search(key))}


def number(original: Side) -> set[int]:
    """The numbers of its MTP layers. Qwen's `mtp` module is renamed to follow the last layer, as in a GGUF."""
    usual = _layers(key for key in original.left if not _MODULE.fullmatch(key))
    first = 1 + max(usual.values(), default=-1)

    def as_layer(key: str) -> str | None:
        if not (found := _MODULE.fullmatch(key)):
            return None
        if found[1]:
            return f"model.layers.{first + int(found[1])}.{found[2]}"
        module, _, ending = found[2].rpartition(".")
        return f"model.layers.{first}.{_IN_LAYER.get(module, module)}.{ending}"

    original.rekey(as_layer)
    return {layer for key, layer in _layers(original.left).items() if layer >= first or ".eh_proj." in key}


def set_aside(original: Side, converted: Side, extra: set[int], may_drop: bool) -> Iterator[Finding]:
    """Only whole layers: one of which the other side has any part is compared."""
    ours, theirs = (_layers(key for key in side.left if not key.startswith("v.")) for side in (original, converted))
    if may_drop:
        dropped = extra.difference(theirs.values())
        original.set_aside(key for key, layer in ours.items() if layer in dropped)
    added = {layer for key, layer in theirs.items() if ".nextn.eh_proj." in key}.difference(ours.values())
    if added:
        converted.set_aside(key for key, layer in theirs.items() if layer in added)
        message = f"The GGUF's MTP layer {names.spans(added)} was not compared, since the original has none."
        yield MTP_NOT_COMPARED.found(message)
