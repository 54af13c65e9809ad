"""Which stored integers the graph multiplies by which scales."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from inspector.core.manifest import Entry, Scaled
from inspector.formats.onnx.explain import attribute_value
from inspector.formats.onnx.tensors import text

_SUFFIX = re.compile(r"(_quantized|_DQ_Q\d|_Q\d(G\d+)?)$")
_FUSED = {"QLinearMatMul": (3, 4, 5, -1), "QLinearConv": (3, 4, 5, 0), "DynamicQuantizeMatMul": (1, 2, 3, -1)}
_FUSED |= {"MatMulIntegerToFloat": (1, 3, 5, -1), "QAttention": (1, 4, 7, -1)}
"""For operators that take a weight with its scale: the inputs of codes, scale and zero point, and the scale's axis."""
_KEEPS_VALUES = ("Gather", "Transpose", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Expand", "Flatten")
_MOST_MOVES = 16


class ScaleFinder:
    def __init__(self, graph: Any, constants: Mapping[str, Entry]) -> None:
        self._nodes = graph.node
        self._constants = constants
        self._producers = {output: node for node in graph.node for output in node.output}
        self._consumers = defaultdict(list)
        for node in graph.node:
            for value in node.input:
                self._consumers[value].append(node)

    def __iter__(self) -> Iterator[Scaled]:
        for node in self._nodes:
            options = {each.name: value for each in node.attribute if type(value := attribute_value(each)) is int}
            if node.op_type == "DequantizeLinear":
                yield from self._dequantize(node, options)
            elif node.op_type in ("MatMulInteger", "ConvInteger"):
                axis = -1 if node.op_type == "MatMulInteger" else 0
                yield from self._bind(node, 1, self._scale_after(node), 3, axis=axis)
            elif node.op_type == "MatMulNBits":
                packing = (options.get("K", 0), options.get("N", 0), options.get("bits", 4))
                scale = None if any(node.input[4:5]) else self._input(node, 2)
                yield from self._bind(node, 1, scale, 3, block=options.get("block_size", 0), packing=packing)
            elif node.op_type in _FUSED or node.op_type == "QGemm":
                codes, scale_at, zero, axis = _FUSED.get(node.op_type, (3, 4, 5, 0 if options.get("transB") else 1))
                yield from self._bind(node, codes, self._input(node, scale_at), zero, axis=axis)

    def _input(self, node: Any, place: int) -> Entry | None:
        return self._constants.get(text(node.input[place])) if place < len(node.input) else None

    def _bind(self, node: Any, codes: int | Entry, scale: Entry | None, zero_at: int, **how: Any) -> Iterator[Scaled]:
        stored = self._input(node, codes) if isinstance(codes, int) else codes
        if stored:
            zero = self._input(node, zero_at)
            # A zero point that is computed at run time leaves the real values unknown.
            known = zero or not any(node.input[zero_at : zero_at + 1])
            yield Scaled(_SUFFIX.sub("", stored.name) or stored.name, stored, scale if known else None, zero, **how)

    def _dequantize(self, node: Any, options: Mapping[str, int]) -> Iterator[Scaled]:
        codes, scale = self._input(node, 0), self._input(node, 1)
        source = node
        for _ in range(_MOST_MOVES):
            source = self._producers.get(source.input[0]) if source.input and not codes else None
            if source is None or source.op_type not in _KEEPS_VALUES:
                break
            codes = self._input(source, 0)
            # Behind an operator that moves values, only one scale for the whole tensor still means the same.
            scale = scale if scale and (scale.numel == 1 or source.op_type == "Identity") else None
        if codes and (codes.dtype.kind == "int" or codes.dtype.bits <= 8):
            yield from self._bind(
                node, codes, scale, 2, axis=options.get("axis", 1), block=options.get("block_size", 0)
            )

    def _scale_after(self, node: Any) -> Entry | None:
        """The product goes through Cast, and is then multiplied by (input scale × weight scale)."""
        for cast in self._followers(node, "Cast"):
            for product in self._followers(cast, "Mul"):
                for factor in product.input:
                    scales = self._producers.get(factor)
                    if scales is not None and scales.op_type == "Mul":
                        constants = [entry for place in (0, 1) if (entry := self._input(scales, place))]
                        return constants[0] if len(constants) == 1 else None
        return None

    def _followers(self, node: Any, operator: str) -> list[Any]:
        return [each for output in node.output for each in self._consumers[output] if each.op_type == operator]
