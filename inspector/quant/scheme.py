"""How a weight was quantised. Decisions go by the fields; the label is only for people."""

from dataclasses import dataclass, field
from typing import Literal

from inspector.core.dtypes import DTYPES
from inspector.core.manifest import Shape

Method = Literal["GPTQ", "AWQ", "MLX", "MatMulNBits", "bitsandbytes", "compressed-tensors", "GGUF"]
Block = Shape | Literal["tensor", "expert", "channel"]
_TYPE_WORDS = {name: name.replace("F8_", "FP8 ").replace("I", "INT") for name in DTYPES}
_TYPE_WORDS |= {name: f"UINT{name[1:]}" for name in DTYPES if name.startswith("U")}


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
        codes = _TYPE_WORDS.get(self.kind, self.kind)
        if self.method == "GGUF":
            return f"{codes}, with a scale"
        if self.method == "compressed-tensors":
            codes = f"INT{self.bits} packed"
        elif self.method:
            codes = f"{self.method} {self.bits}-bit" if self.kind == f"U{self.bits}" else f"{self.method} {codes}"
        if isinstance(self.block, str):
            block = "one scale" if self.block == "tensor" else f"a scale for each {self.block}"
        elif len(self.block) > 1:
            block = " × ".join(map(str, self.block)) + " blocks"
        else:
            block = f"{'blocks' if self.method == 'bitsandbytes' else 'groups'} of {self.block[0]}"
        detail = ", act-order" if self.act_order else ", double quantisation" if self.nested_scales else ""
        return f"{codes}, {block}{detail}"
