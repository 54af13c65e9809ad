"""Which of a source's files make up the checkpoint. Decided from the listing, because mirrors cannot be probed."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from inspector import formats
from inspector.core import words
from inspector.core.job import Job
from inspector.core.names import natural_sorted
from inspector.errors import AmbiguousSourceError, NotFoundError, NoWeightsError
from inspector.formats import split
from inspector.formats.split.group import Group
from inspector.sources.base import Listing, Source, sibling

_INDEX = re.compile(r"(?P<stem>.+)\.(?P<kind>safetensors|bin)(?:\.(?P<old>[^.]+))?\.index(?:\.(?P<new>[^.]+))?\.json")
_SHARD = re.compile(
    # Short numbers count only in the formats that are sharded so: `fold-1-of-5.pt` is a model of its own.
    r"(?P<stem>.+)-(?=\d{3,}-of-\d{3,}\.|.*\.(?:safetensors|gguf|bin)$)"
    r"(?P<number>\d{1,6})-of-(?P<total>\d{1,6})(?P<tail>\..+)"
)
_GGUF_COMPANION = re.compile("mmproj|imatrix", re.IGNORECASE)
_TRAINING_STATE = re.compile(
    r"(training_args|optimizer|scheduler|rng_state|scaler|random_states|pytorch-.*\.bin|llamacpp-.*\.bin)[\w.-]*"
)
_LONGEST_TAG = 256
_SECOND_CHOICE = (".h5", ".hdf5", ".keras", ".msgpack")
"""Beside other weights these are usually ports of them, or data."""
_LOADED_BY_DEFAULT = (
    "model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "consolidated.safetensors",
    "model.onnx",
)


@dataclass(frozen=True)
class WeightSet:
    """One file, or the shards of one model. `plain_name` is what it would be called unsharded."""

    path: str
    plain_name: str
    files: tuple[str, ...]
    index: str | None = None
    prefix: str = ""
    group: Group | None = None
    is_lone_piece: bool = False

    @classmethod
    def of_group(cls, group: Group) -> "WeightSet":
        folder, name = posixpath.split(group.path)
        # Accelerate keeps the optimiser in a folder beside the model's.
        is_state = re.fullmatch(r"optimizer(_\d+)?", posixpath.basename(folder))
        return cls(group.path, posixpath.basename(folder) if is_state else name, group.files, group=group)

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def opener(self) -> str:
        """What a user names to open it."""
        return self.folder if self.group and not (self.group.is_index or self.group.may_be_whole) else self.path


@dataclass(frozen=True)
class Alternative:
    source: str
    path: str
    size: int | None


@dataclass(frozen=True)
class Choice:
    sets: tuple[WeightSet, ...]
    others: tuple[Alternative, ...] = ()


def choose(source: Source, job: Job) -> Choice:
    target = source.target
    if target and source.has(target, job):
        return _choose_file(source, target)
    listing = source.listing(target, deep=True)
    found = weight_sets(listing)
    if source.quant:
        found = _tagged(found, source.quant, source)
        if len(found) == 1:
            source.target = found[0].path
    if not found:
        if source.outage:
            raise source.outage
        beside = f" It has {words.some(natural_sorted(listing), 5)}." if listing else ""
        raise NoWeightsError(
            f"{source.address(target)} holds no weights in a format that can be read.{beside} "
            "Name a repo or folder with a checkpoint, or the file itself."
        )
    chosen = _pipeline(found, listing, target) or _natural(_at_latest(found, listing, source, job), target)
    others = _alternatives(source, listing, (other for other in found if other.path not in {s.path for s in chosen}))
    if not chosen and not others:
        raise NoWeightsError(
            f"{source.address(target)} holds no weights, only a trainer's state: "
            f"{words.some([each.path for each in found], 5)}. Name a folder with the model, or one of those files."
        )
    if not chosen:
        lines = "".join(f"\n  {other.source}  ({words.size(other.size)})" for other in others[:50])
        more = f"\n  and {len(others) - 50:,} more" if len(others) > 50 else ""
        raise AmbiguousSourceError(
            f"{source.title} holds {len(others):,} checkpoints, with no natural choice. Open one:{lines}{more}",
            tuple((other.source, other.size) for other in others),
        )
    return Choice(chosen, others)


def _tagged(found: list[WeightSet], quant: str, source: Source) -> list[WeightSet]:
    """The GGUFs that llama.cpp and Ollama mean by `owner/name:Q4_K_M`."""
    models = _without_companions([each for each in found if each.path.lower().endswith(".gguf")])
    tag = re.compile(rf"(?:^|[-._/])(?P<dynamic>UD-)?{re.escape(quant)}(?:[-./]|$)", re.IGNORECASE)
    matches = [(each, match) for each in models if (match := tag.search(each.path))]
    if not matches:
        others = f"It has {words.some([each.plain_name for each in models], 30)}." if models else "It has no GGUF."
        raise source.outage or NotFoundError(f"{source.title} has no {quant}. {others} Change or leave out the tag.")
    return [each for each, match in matches if not match["dynamic"]] or [each for each, _ in matches]


def is_companion(weights: WeightSet) -> bool:
    return bool(_GGUF_COMPANION.search(weights.plain_name))


def _without_companions(found: list[WeightSet]) -> list[WeightSet]:
    """A vision projector or an importance matrix is the model only where there is nothing else."""
    return [each for each in found if not is_companion(each)] or found


def _choose_file(source: Source, path: str) -> Choice:
    name = posixpath.basename(path)
    if _INDEX.fullmatch(name) or name.endswith(".index.json"):
        return Choice((WeightSet(path, name, (), index=path),))
    if split.may_be_split(path):
        for group in split.groups(natural_sorted({path, *source.listing(posixpath.dirname(path))})):
            # A plain URL cannot name a folder, so there the first file stands for all that its name implies.
            if path == group.path and (
                group.is_index or (not source.complete and group.files[0] == path and group.files[1:])
            ):
                return Choice((WeightSet.of_group(group),))
            if path in group.files and group.may_be_whole:
                return Choice((WeightSet.of_group(group),))
            if path in group.files:
                return Choice(
                    (WeightSet(path, name, (path,), is_lone_piece=len(group.files) > 1 or group.always_pieces),)
                )
    # The parts of a split GGUF mean nothing alone: only the first has the model's metadata.
    if name.lower().endswith(".gguf") and _SHARD.fullmatch(name):
        # Whether `10-of-12` follows `9` or `09` shows only in the names beside it.
        beside = [each.files for each in weight_sets(source.listing(posixpath.dirname(path))) if path in each.files]
        return Choice((WeightSet(path, name, beside[0] if beside else all_shards(path)),))
    return Choice((WeightSet(path, name, (path,)),))


def all_shards(path: str) -> tuple[str, ...]:
    """Every file of the numbered set that `path` belongs to, whether it exists or not."""
    shard = _SHARD.fullmatch(path)
    if not shard or not 0 < int(shard["number"]) <= int(shard["total"]) <= 9999:
        return (path,)
    width = len(shard["number"])
    return tuple(
        f"{shard['stem']}-{number:0{width}}-of-{shard['total']}{shard['tail']}"
        for number in range(1, int(shard["total"]) + 1)
    )


def weight_sets(listing: Iterable[str]) -> list[WeightSet]:
    """Group files into checkpoints. A single file comes before the shards of the same name, as in transformers."""
    singles, indexes, suffixes = [], {}, formats.suffixes()
    shards: dict[tuple[str, str], list[str]] = defaultdict(list)
    paths = natural_sorted(listing)
    # An index with no piece beside it is some other program's hidden file.
    groups = [each for each in split.groups(paths) if each.files[1:] or not each.is_index]
    pieces = {path for group in groups for path in group.files}
    for path in (path for path in paths if path not in pieces):
        if index := _INDEX.fullmatch(path):
            variant = index["old"] or index["new"]
            indexes[".".join(filter(None, (index["stem"], variant, index["kind"])))] = path
        elif not path.lower().endswith(suffixes):
            continue
        elif shard := _SHARD.fullmatch(path):
            shards[shard["stem"].removesuffix(shard["tail"]) + shard["tail"], shard["total"]].append(path)
        else:
            singles.append(WeightSet(path, posixpath.basename(path), (path,)))
    sharded = []
    for plain, index_path in indexes.items():
        files = [path for key in list(shards) if key[0] == plain for path in shards.pop(key)]
        sharded.append(WeightSet(index_path, posixpath.basename(plain), tuple(files), index_path))
    for (plain, _), files in shards.items():
        # Some writers count from zero; then the names say nothing about what is missing.
        expected = all_shards(files[0])
        sharded.append(WeightSet(files[0], posixpath.basename(plain), tuple(dict.fromkeys([*expected, *files]))))
    return singles + sharded + list(map(WeightSet.of_group, groups))


def _pipeline(found: list[WeightSet], listing: Listing, folder: str) -> tuple[WeightSet, ...]:
    if posixpath.join(folder, "model_index.json") not in listing:
        return ()
    components = dict.fromkeys(
        each.folder for each in found if each.folder and posixpath.dirname(each.folder) == folder
    )
    chosen = [
        replace(each, prefix=f"{posixpath.basename(component)}.{each.prefix}")
        for component in components
        for each in _best([each for each in found if each.folder == component], variants=True)
        if not each.path.endswith(".onnx") or not any(_rank(other) < 4 for other in found)
    ]
    return tuple(chosen)


def _at_latest(found: list[WeightSet], listing: Listing, source: Source, job: Job) -> list[WeightSet]:
    """DeepSpeed names its newest save in a file `latest`. Weights beside that file come first."""
    path = posixpath.join(source.target, "latest")
    here = (each for each in found if each.folder == source.target)
    if path not in listing or any(not _TRAINING_STATE.fullmatch(each.plain_name) for each in here):
        return found
    tag = source.file(path).read(0, _LONGEST_TAG, job).decode(errors="replace").strip()
    if saved := [each for each in found if each.folder == sibling(path, tag)]:
        return saved
    if any(each.group for each in found):
        folders = list(dict.fromkeys(source.address(each.folder) for each in found if each.folder != source.target))
        raise NotFoundError(
            f"{source.address(path)} names the save {tag!r}, which is not there. Open another: {words.some(folders)}."
        )
    return found


def _natural(found: list[WeightSet], folder: str) -> tuple[WeightSet, ...]:
    models = _without_companions([each for each in found if not _TRAINING_STATE.fullmatch(each.plain_name)] or found)
    models = [each for each in models if not each.plain_name.endswith(_SECOND_CHOICE)] or models
    if here := [each for each in models if each.folder == folder]:
        return _best(here)
    return _best(models) if len({each.folder for each in models}) == 1 else ()


def _rank(candidate: WeightSet, variants: bool = False) -> int:
    parts = candidate.plain_name.split(".")
    name = f"{parts[0]}.{parts[-1]}" if variants else candidate.plain_name
    return _LOADED_BY_DEFAULT.index(name) if name in _LOADED_BY_DEFAULT else len(_LOADED_BY_DEFAULT)


def _best(candidates: list[WeightSet], variants: bool = False) -> tuple[WeightSet, ...]:
    """The natural choice among the checkpoints of one folder, if there is one."""
    best = min(candidates, key=_rank)
    if _rank(best) == len(_LOADED_BY_DEFAULT) and variants:
        best = min(candidates, key=lambda each: _rank(each, variants=True))
    if _rank(best, variants) < len(_LOADED_BY_DEFAULT) or len(candidates) == 1:
        return (best,)
    if groups := [each for each in candidates if each.group and not each.group.may_be_whole]:
        return (groups[0],) if len(groups) == 1 else ()
    names = [each.plain_name for each in candidates]
    if all(name.endswith((".pt", ".pth")) for name in names) or all(name.endswith(".npy") for name in names):
        return tuple(replace(each, prefix=posixpath.splitext(each.plain_name)[0] + ".") for each in candidates)
    # The same weights in two formats leave no real doubt.
    stems = {posixpath.splitext(name)[0] for name in names}
    if len(stems) == 1 and (safe := [each for each in candidates if each.plain_name.endswith(".safetensors")]):
        return (safe[0],)
    return ()


def _alternatives(source: Source, listing: Listing, sets: Iterable[WeightSet]) -> tuple[Alternative, ...]:
    def total(files: tuple[str, ...]) -> int | None:
        sizes = [listing.get(path) for path in files]
        return sum(size or 0 for size in sizes) if sizes and None not in sizes else None

    return tuple(
        Alternative(source.address(each.opener), each.opener, total(each.files))
        for each in sets
        if not _TRAINING_STATE.fullmatch(each.plain_name)
    )
