"""Checkpoints whose tensors are split over several files. These are found by their files' names."""

from collections.abc import Iterable

from inspector.formats.split.dcp import DCP
from inspector.formats.split.dcp_safetensors import DCP_SAFETENSORS
from inspector.formats.split.group import Group, SplitFormat
from inspector.formats.split.keras_shards import KERAS_SHARDS
from inspector.formats.split.meta import META
from inspector.formats.split.nemo import NEMO
from inspector.formats.split.orbax import ORBAX
from inspector.formats.split.ranks import RANK_FILES
from inspector.formats.split.zero import ZERO

SPLIT_FORMATS: tuple[SplitFormat, ...] = (
    DCP,
    DCP_SAFETENSORS,
    RANK_FILES,
    KERAS_SHARDS,
    META,
    NEMO,
    ORBAX,
    ZERO,
)


def may_be_split(path: str) -> bool:
    """By its name alone, which spares every other file a listing of its folder."""
    return any(each.names.search(path) for each in SPLIT_FORMATS)


def groups(listing: Iterable[str]) -> list[Group]:
    """The split checkpoints among these paths, which are in natural order."""
    paths = list(listing)
    return [
        group for each in SPLIT_FORMATS if (own := list(filter(each.names.search, paths))) for group in each.groups(own)
    ]
