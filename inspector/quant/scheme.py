"""How a weight was quantised. Decisions go by the fields; the label is only for people."""

from dataclasses import dataclass, field
from typing import Literal

from inspector.core.manifest import Shape

Method = Literal["GPTQ", "AWQ", "MLX", "MatMulNBits", "bitsandbytes", "compressed-tensors", "GGUF"]
Block = Shape | Literal["tensor", "expert", "channel"]


@dataclass(frozen=True)
class Scheme:
    """`kind` is the type of a code, such as U4, F8_E4M3 or NF4, and `block` is what shares one scale.

    Equal schemes round alike. A `version` changes only how the result is written down.
    """

    kind: str
    bits: int
    block: Block
    method: Method | None = None
    version: int | None = field(default=None, compare=False)
    act_order: bool = False
    nested_scales: bool = False

    @property
    def calibrated(self) -> bool:
        """GPTQ and its kin move weights off the nearest level on purpose, to keep the layer's output."""
        return self.method in ("GPTQ", "AWQ", "compressed-tensors")

    @property
    def label(self) -> str:
        label = f"{self._code_words()}, {self._block_words()}"
        if self.act_order:
            return f"{label}, act-order"
        return f"{label}, double quantisation" if self.nested_scales else label

    def _code_words(self) -> str:
        name = self.kind.replace("F8_", "FP8 ").replace("I", "INT")
        unsigned = name.startswith("U")
        if self.method in (None, "GGUF"):
            return f"UINT{self.bits}" if unsigned else name
        if self.method == "compressed-tensors":
            return f"{name} packed"
        return f"{self.method} {self.bits}-bit" if unsigned else f"{self.method} {name}"

    def _block_words(self) -> str:
        if self.method == "GGUF":
            return "with a scale"
        if isinstance(self.block, str):
            return "one scale" if self.block == "tensor" else f"a scale for each {self.block}"
        if len(self.block) > 1:
            return " × ".join(map(str, self.block)) + " blocks"
        return f"{'blocks' if self.method == 'bitsandbytes' else 'groups'} of {self.block[0]}"
