"""An adapter against a model, seen as that model with its update applied."""

from collections.abc import Sequence
from dataclasses import replace

from inspector.checkpoint.tensor import Tensor
from inspector.core.findings import Finding
from inspector.models.adapting import adapters, merge
from inspector.models.adapting.merged_values import MergedTensor
from inspector.operations.diff.matching import lora_strengths
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Match, Operand


def apply(sides: Sequence[Side]) -> tuple[list[Match], list[Finding]]:
    """Where one side is an adapter, takes the pairs of the base's tensors and what it makes of them."""
    is_adapter = [adapters.is_adapter(side.left) for side in sides]
    if all(is_adapter):
        return [], lora_strengths.compare(sides)
    if not any(is_adapter):
        return [], []
    which = is_adapter.index(True)
    base, adapter = sides[1 - which], sides[which]
    weights, parts = ({key: operand.tensor for key, operand in side.left.items()} for side in (base, adapter))
    merged = merge.merge(base.checkpoint, weights, adapter.checkpoint, parts)
    if not merged.tensors:
        return [], list(merged.findings)
    kept = {
        *merged.unused,
        *(key for key, part in parts.items() if any(part is each for each in merged.added.values())),
    }
    adapter.left = {key: operand for key, operand in adapter.left.items() if key in kept}
    originals, base.left = base.left, {}
    pairs = ((original, _after(original, merged.tensors.get(key))) for key, original in originals.items())
    return [Match(*(pair if which else pair[::-1])) for pair in pairs], list(merged.findings)


def _after(original: Operand, tensor: Tensor | None) -> Operand:
    if tensor is None:
        return replace(original, transforms=("not in the adapter",))
    if isinstance(tensor, MergedTensor):
        # Of a LoRA's two factors, the up factor names the pair.
        return Operand(tensor.parts_used[:2][-1], tensor.values, transforms=tensor.how, source=tensor)
    return Operand.of(tensor)
