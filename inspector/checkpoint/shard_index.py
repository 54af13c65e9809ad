"""A shard index: what it promises, what stands in for a broken one, and where the shards contradict it."""

import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from inspector.checkpoint.discovery import WeightSet, all_shards, weight_sets
from inspector.core import limits, words
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.core.mends import REINDEX
from inspector.errors import FormatError, SourceError
from inspector.sources.base import Source, sibling
from inspector.sources.cache import Cache
from inspector.sources.documents import parse_object, read_document

_REBUILDS = "Writes the index from the shards' headers, if all shards are whole and no name is in two of them."
BAD_INDEX = Rule(
    "bad-index",
    "error",
    "files",
    "The shard index is not valid JSON, or has no weight map.",
    "Loaders stop at it; here the numbered shards beside it are read.",
    fix=_REBUILDS,
)
INDEX_ENCODING = Rule(
    "index-encoding",
    "warning",
    "files",
    "The shard index starts with a byte-order mark.",
    "transformers reads it as plain UTF-8, and fails.",
    "Save it as plain UTF-8.",
    fix=_REBUILDS,
)
INDEX_MISMATCH = Rule(
    "index-mismatch",
    "warning",
    "files",
    "The index names absent shards, places a tensor in the wrong shard, or leaves one out.",
    "Loaders that follow the index fail, or skip the tensor.",
    "Rebuild the index.",
    fix=_REBUILDS,
)
DUPLICATE_TENSOR = Rule(
    "duplicate-tensor",
    "warning",
    "files",
    "Two shards hold the same name.",
    "Loaders differ in which one they take.",
    "The first is used; remove the other.",
)
MISSING_TENSOR = Rule(
    "missing-tensor",
    "error",
    "loading",
    "The loader wants a tensor that is not there, or the index names one that no shard holds. Where no loader can be "
    "asked: a layer is a cut-down copy of a common kind. A note for a pooler, or a weight that only training uses.",
    "A loader fills the gap with random values.",
    "A loader would fill the gap with random values. Save or convert the model again.",
)
LOST_REMEDY = "Download or save the model again."


@dataclass
class ShardIndex:
    """`homes` gives each tensor's shard, unless the index is of no use and the `substitute` files are the model."""

    homes: dict[str, str] = field(default_factory=dict)
    substitute: tuple[str, ...] = ()
    findings: list[Finding] = field(default_factory=list)


def read(weights: WeightSet, path: str, source: Source, cache: Cache, job: Job) -> ShardIndex:
    try:
        with job.phase(f"Reading the index {path}"):
            data = read_document(source.file(path), cache, job)
        weight_map = parse_object(path, data).get("weight_map")
        if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) - {str}:
            raise FormatError(f"{path} has no valid weight_map. Repair it or download it again.")
    except FormatError as error:
        if not (files := _complete_set_beside(weights, source)):
            raise
        return ShardIndex({}, files, [BAD_INDEX.found(str(error), mend=REINDEX)])
    limits.enforce(path, "tensors", len(weight_map), limits.TENSORS)
    shards = {file: _beside(path, file) for file in dict.fromkeys(weight_map.values())}
    if weights.prefix or any(file != shard for file, shard in shards.items()):
        weight_map = {weights.prefix + name: shards[file] for name, file in weight_map.items()}
    index = ShardIndex(weight_map)
    if not data.lstrip().startswith(b"{") or b"\0" in data[:2]:
        message = f"{path} starts with a byte-order mark (BOM), which transformers refuses."
        index.findings.append(INDEX_ENCODING.found(message, mend=REINDEX))
    # A stale index often outlives a re-sharding; the files that exist are then the model.
    absent = [shard for shard in shards.values() if source.complete and not source.has(shard, job)]
    if absent or not shards:
        index.substitute = _complete_set_beside(weights, source)
    if absent and index.substitute:
        message = (
            f"{path} names shards that the folder lacks ({words.some(absent, 1)}); "
            f"{words.some(index.substitute, 1)} was read instead."
        )
        remedy = "Loaders that follow the index fail: rebuild it."
        index.findings.append(INDEX_MISMATCH.found(message, remedy=remedy, mend=REINDEX))
    return index


def _beside(index: str, file: str) -> str:
    if (path := sibling(index, file)) is None:
        raise SourceError(f"{index} points outside its folder, to {file}. Shards must lie beside their index.")
    return path


def _complete_set_beside(weights: WeightSet, source: Source) -> tuple[str, ...]:
    listing = source.listing(weights.folder)
    indexed = [each.plain_name for each in weight_sets([str(weights.index)])]
    for other in weight_sets(path for path in listing if not path.endswith(".json")):
        if other.plain_name in indexed and all(file in listing for file in all_shards(other.path)):
            return other.files
    return ()


def contradictions(
    sets: Mapping[str, WeightSet],
    promised: Mapping[str, Collection[str]],
    held: Mapping[str, Collection[str]],
    home: Callable[[str], str | None],
    all_read: bool,
) -> Iterator[Finding]:
    """Between the names that each shard was `promised` to hold and those `held`. `home` is where a name was found."""
    irregular = {file: names for file, names in held.items() if set(promised.get(file, ())) != names}
    listed = {name for names in promised.values() for name in names} if irregular else set()
    for file, names in irregular.items():
        index = posixpath.basename(sets[file].index or "")
        for name in (name for name in promised.get(file, ()) if name not in names):
            if found := home(name):
                message = f"{index} places {name} in {file}, but it is in {found}."
                yield INDEX_MISMATCH.found(message, name, mend=REINDEX)
            elif all_read:
                message = f"{index} names {name}, but no shard holds it."
                yield MISSING_TENSOR.found(message, name, remedy=LOST_REMEDY)
        for name in names:
            if (found := home(name)) and found != file:
                message = f"{name} is in both {found} and {file}."
                yield DUPLICATE_TENSOR.found(message, name)
            elif file in promised and name not in listed:
                message = f"{file} holds {name}, which {index} does not list."
                yield INDEX_MISMATCH.found(message, name, mend=REINDEX)
