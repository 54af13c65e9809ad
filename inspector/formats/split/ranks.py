"""One `torch.save` file for each rank, as FSDP trainers write: `model_world_size_8_rank_3.pt`, `model_rank3.pt`."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import or_

from inspector.core import dtypes, words
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Entry, Manifest, ParameterGroup, Pickled, Piece, Shape
from inspector.errors import InspectorError
from inspector.formats import checks
from inspector.formats.split import checksums, dtensors, items, joining
from inspector.formats.split.dtensors import Lost
from inspector.formats.split.group import Folder, Group, SplitFormat
from inspector.formats.split.rank_file import Local, RankFile, RankFiles, Shards

REPLICAS_DIFFER = Rule(
    "replicas-differ",
    "warning",
    "files",
    "Two ranks hold different values for what they call the same replicated tensor.",
    "The ranks have drifted apart, or the files are from different saves. The lowest rank's values are shown.",
    "Check that all the files are from one save, and that the run reduces this tensor's gradient.",
)

_COUNTED = r"[^/]*world_size_(?P<world>[1-9]\d{0,4})_rank_"
# `lora_rank_8.pt` is a model of its own, and `mp_rank_00` is Megatron's and DeepSpeed's.
_BARE = r"(?:(?:model|checkpoint|ckpt|state_dict|weights|shard|fsdp)[_.-]?)*rank[_-]?"
_NAMES = re.compile(rf"(?P<stem>(?:^|.*/)(?:{_COUNTED}|{_BARE}))(?P<rank>\d{{1,5}})(?P<tail>\.pth?)$")
_MODEL, _OPTIMISER, _EXTRA = "model_world_size_", "optim_world_size_", "extra_state_world_size_"


def _groups(paths: list[str]) -> Iterator[Group]:
    """verl's optimiser and extra state join the model beside them."""
    sets = _by_stem(paths)
    for stem in sorted(sets, key=lambda stem: not _is(stem, _MODEL)):
        if not (own := sets.pop(stem, None)):
            continue
        files = _expected(own)
        for kind in (_OPTIMISER, _EXTRA) if _is(stem, _MODEL) else ():
            folder, name = posixpath.split(stem)
            files += _expected(sets.pop(posixpath.join(folder, name.replace(_MODEL, kind, 1)), []))
        if "world_size" in posixpath.basename(stem) or (len(own) > 1 and len(files) <= 2 * len(own)):
            yield Group(own[0], tuple(files), _assemble)


def _is(path: str, kind: str) -> bool:
    return posixpath.basename(path).startswith(kind)


def _parts(path: str) -> re.Match[str]:
    found = _NAMES.match(path)
    assert found
    return found


def _by_stem(paths: Sequence[str]) -> dict[str, list[str]]:
    sets = defaultdict(list)
    for path in paths:
        sets[_parts(path)["stem"]].append(path)
    return sets


def _expected(paths: Sequence[str]) -> list[str]:
    if not paths:
        return []
    present, first = {int(_parts(path)["rank"]): path for path in paths}, _parts(paths[0])
    width, count = min(len(_parts(path)["rank"]) for path in paths), int(first["world"] or max(present) + 1)
    ranks = sorted({*range(count), *present})
    return [present.get(rank) or f"{first['stem']}{rank:0{width}}{first['tail']}" for rank in ranks]


def _assemble(group: Group, folder: Folder) -> Manifest:
    main, *others = _by_stem(group.files).values()
    entries, findings, files = list[Entry](), list[Finding](), list[RankFile]()
    groups = list[ParameterGroup]()
    for prefix, paths in [("", main), *(("optimizer.", each) for each in others if _is(each[0], _OPTIMISER))]:
        read = folder.read_each(paths, RankFiles().read)
        ranks = _Ranks(read, prefix, group.path)
        if not prefix and not ranks.sound:
            raise next(each for path, each in read.items() if path == group.path and isinstance(each, InspectorError))
        entries += ranks.entries
        groups += ranks.parameter_groups()
        findings += ranks.findings()
        files += ranks.sound.values()
    pickled = reduce(or_, (each.pickled for each in files), Pickled())
    described = partial(items.read, folder, {}, [each[0] for each in (main, *others)])
    manifest = Manifest("pytorch-ranks", group.path, files[0].size, tuple(checks.uniquely_named(entries)))
    members = checksums.members_of(manifest.entries, spare=(entry for each in files for entry in each.entries()))
    return replace(
        manifest,
        findings=tuple(findings),
        members=members,
        parameter_groups=tuple(groups),
        pickled=pickled,
        stored_metadata=described,
    )


class _Ranks:
    """The files of one state dict."""

    def __init__(self, read: Mapping[str, RankFile | InspectorError], prefix: str, file: str) -> None:
        self.sound = {path: each for path, each in read.items() if isinstance(each, RankFile)}
        failed = [(path, str(each)) for path, each in read.items() if not isinstance(each, RankFile)]
        more = f" {words.plural(len(failed) - 3, 'more file')} cannot be read either." if len(failed) > 3 else ""
        self._lost = Lost(failed[0][0], " ".join(cause for _, cause in failed[:3]) + more) if failed else None
        self._file, self._prefix = file, prefix
        self._differing: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._unreduced: set[str] = set()
        held = defaultdict(list)
        for each in self.sound.values():
            for name, tensor in each.tensors.items():
                held[name].append(tensor)
        self._is_distributed = not all(isinstance(tensors[0], Entry) for tensors in held.values())
        self.entries = [entry for name, tensors in held.items() for entry in self._whole(name, tensors)]

    def parameter_groups(self) -> list[ParameterGroup]:
        """None unless the ranks agree: in a pipeline, each stage numbers its own parameters."""
        said = list(dict.fromkeys(each.parameter_groups for each in self.sound.values()))
        if len({tuple(each._replace(settings=()) for each in groups) for groups in said}) != 1:
            return []
        # A setting on which they disagree is kept with each of its values.
        return [
            copies[0]._replace(
                owner=self._prefix + copies[0].owner,
                settings=tuple(dict.fromkeys(setting for each in copies for setting in each.settings)),
            )
            for copies in zip(*said, strict=True)
        ]

    def findings(self) -> Iterator[Finding]:
        yield from joining.findings([each for each in self.entries if each.name not in self._unreduced])
        yield from checks.unreadable(each for each in self.entries if each.name in self._unreduced)
        causes = {piece.entry.problem for entry in self.entries if entry.problem for piece in entry.pieces}
        if self._lost and self._lost.cause not in causes:
            yield joining.lost_rank(self._lost.cause, [entry.name for entry in self.entries if entry.problem])
        for (one, other), names in self._differing.items():
            fact = f"{one} and {other} hold different values for {words.some(names)}."
            yield REPLICAS_DIFFER.found(fact, names[0], others=names[1:])

    def _whole(self, bare: str, tensors: Sequence[Local | Shards | Entry]) -> Iterator[Entry]:
        name = self._prefix + bare
        if spread := [each for each in tensors if isinstance(each, Local)]:
            entry, differing = dtensors.joined(name, spread, self._lost, self._file)
            if spread[0].layout.problem:
                self._unreduced.add(name)
            if differing:
                self._differing[differing].append(name)
            yield entry
        if shards := [each for each in tensors if isinstance(each, Shards)]:
            yield from self._of_shards(name, shards)
        plain = [each for each in tensors if isinstance(each, Entry)]
        if plain and self._is_distributed and all(dtensors.are_equal(plain[0], each) for each in plain[1:]):
            yield plain[0]._replace(name=name)
        else:
            # Nothing says how these fit together, so each keeps its file's name, as in any folder of `.pt` files.
            for each in plain:
                yield each._replace(name=f"{self._prefix}{posixpath.splitext(posixpath.basename(each.file))[0]}.{bare}")

    def _of_shards(self, name: str, shards: Sequence[Shards]) -> Iterator[Entry]:
        pieces: dict[tuple[Shape, str], Piece] = {}
        for piece in (piece for each in shards for piece in each.pieces):
            twin = pieces.setdefault((piece.origin, ""), piece)
            if twin is not piece and dtensors.are_equal(twin.entry, piece.entry) is False:
                pieces[piece.origin, piece.entry.file] = piece
        dtype = next((piece.entry.dtype for piece in pieces.values()), dtypes.unknown("?"))
        yield joining.joined(name, dtype, shards[0].shape, pieces.values(), self._file)


RANK_FILES = SplitFormat(_NAMES, _groups)
