"""What the user asked for."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from inspector.core.dtypes import DTYPES, DType
from inspector.engine import budget
from inspector.errors import UsageError
from inspector.models.naming import parse_renames
from inspector.operations.convert.edits import Edit

SHARD_BYTES = 5 * 10**9
_SPELLINGS = {
    "F32": ("float32", "fp32", "f32"),
    "F16": ("float16", "fp16", "f16", "half"),
    "BF16": ("bfloat16", "bf16"),
    "F64": ("float64", "fp64", "f64", "double"),
}


@dataclass(frozen=True)
class Options:
    renames: tuple[tuple[str, str], ...] = ()
    only: tuple[str, ...] = ()
    dtype: DType | None = None
    shard_bytes: int | None = None
    config: str | None = None
    """Where the config, tokenizer and template come from, if not from the source."""
    edits: tuple[Edit, ...] = ()
    fix: bool = False
    whole: bool = False
    """Write the weights too, even where only small files change."""
    force: bool = False
    dry_run: bool = False
    compare: bool = True


def parse_rename(rules: Mapping[str, str] | Iterable[str]) -> tuple[tuple[str, str], ...]:
    return tuple(parse_renames([rules] if isinstance(rules, str) else rules))


def parse_only(patterns: str | Iterable[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def parse_dtype(name: object) -> DType | None:
    """Also takes `torch.float16`, as text or as itself."""
    if name is None:
        return None
    for dtype, spellings in _SPELLINGS.items():
        if str(name).lower().removeprefix("torch.") in spellings:
            return DTYPES[dtype]
    raise UsageError(f"Cannot convert to `{name}`. Choose float32, bfloat16, float16 or float64.")


def parse_shard_size(size: str | int | None) -> int | None:
    if size is None:
        return None
    with suppress(UsageError):
        if nbytes := budget.parse(size):
            return nbytes
    raise UsageError(f"Cannot read the shard size `{size}`. Write a size such as 500MB or 5GB.")
