"""What llama.cpp's converter does to each architecture's values, beyond renaming them."""

import re
from dataclasses import dataclass
from types import MappingProxyType

PERMUTATION = "Q/K permutation"


@dataclass(frozen=True)
class Conversion:
    """The patterns match GGUF names."""

    permutes_qk: bool = False
    plus_one: re.Pattern[str] | None = None
    transposed: re.Pattern[str] | None = None


_PERMUTED = Conversion(permutes_qk=True)
_PLUS_ONE = Conversion(plus_one=re.compile(r"norm\.weight$"))
CONVERSIONS = MappingProxyType(
    {
        **dict.fromkeys(
            ("llama", "mistral3", "granite", "granitemoe", "smollm3", "arcee", "olmo", "deepseek"), _PERMUTED
        ),
        **dict.fromkeys(("qwen2", "qwen2moe", "qwen3", "qwen3moe", "phi3", "olmo2", "olmoe", "bert"), Conversion()),
        **dict.fromkeys(
            ("command-r", "ernie4_5", "exaone4", "phi2", "seed_oss", "stablelm", "starcoder2"), Conversion()
        ),
        **dict.fromkeys(("gemma", "gemma2", "gemma3", "nemotron"), _PLUS_ONE),
        "gpt2": Conversion(transposed=re.compile(r"\.(attn_qkv|attn_output|ffn_up|ffn_down)\.weight$")),
    }
)
"""By GGUF's `general.architecture`, in which `llama` stands for Mistral and Mixtral too."""
