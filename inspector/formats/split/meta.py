"""Meta's `consolidated.NN.pth`: one file for each rank of a tensor-parallel Llama.

The files do not say how they were cut. That follows from each tensor's name, and is tested against the shapes.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from inspector import formats
from inspector.core import words
from inspector.core.manifest import Entry, Manifest
from inspector.errors import FormatError, InspectorError, is_damage
from inspector.formats import checks
from inspector.formats.archive import summed_member
from inspector.formats.split import checksums, meta_layout, mixing
from inspector.formats.split.group import Folder, Group, SplitFormat
from inspector.formats.split.meta_layout import Cut, Model
from inspector.formats.split.saved_rank import RankReader, SavedRank
from inspector.formats.split.unjoined import UNJOINED, all_pickled, side_by_side, under_its_file
from inspector.sources.documents import parse_object
from inspector.sources.header import HeaderReader

_LABEL = "meta-consolidated"
_NAMES = re.compile(r"(?:^|/)consolidated\.(\d\d)\.pth$")
_SAVED_AS = re.compile(r"consolidated\.(\d\d)")
_SAMPLED_COPIES, _SAMPLE_BYTES = 4, 2048


def _path(folder: str, rank: int) -> str:
    return posixpath.join(folder, f"consolidated.{rank:02}.pth")


def _groups(paths: list[str]) -> Iterator[Group]:
    folders = defaultdict(list)
    for path in paths:
        folders[posixpath.dirname(path)].append(path)
    for folder, files in folders.items():
        ranks = int(files[-1].split(".")[-2]) + 1
        yield Group(files[0], tuple(_path(folder, rank) for rank in range(ranks)), _assemble, may_be_whole=ranks == 1)


def _params(home: str, folder: Folder) -> Mapping[str, Any]:
    """One that is damaged is reported by whoever reads it as the config."""
    path = posixpath.join(home, "params.json")
    try:
        params = parse_object(path, folder.content(path)) if folder.has(path) else {}
    except InspectorError as error:
        if not is_damage(error):
            raise
        return {}
    return params["model"] if isinstance(params.get("model"), dict) else params


def _assemble(group: Group, folder: Folder) -> Manifest:
    home = posixpath.dirname(group.path)
    if group.may_be_whole:
        alone = formats.parse(folder.header(group.path))
        ranks = Model.of({entry.name: entry.shape for entry in alone.entries}, _params(home, folder)).ranks or 1
        if ranks == 1:
            return alone
        # A plain URL cannot name a folder, so there the first file stands for all.
        if folder.source.target == group.path and (folder.source.complete or not folder.has(_path(home, 1))):
            piece = checks.LONE_PIECE.found(f"{group.path} is one of {ranks} pieces, as its shapes show.")
            return replace(alone, findings=(*alone.findings, piece))
    read = partial(_read, RankReader())
    files = folder.read_each(group.files, read)
    sound = [each for each in files.values() if isinstance(each, SavedRank)]
    if not sound:
        raise FormatError(str(files[group.path]))
    layouts = Counter(map(_layout_of, sound))
    first = next(each for each in sound if _layout_of(each) == layouts.most_common(1)[0][0])
    model = Model.of({name: entry.shape for name, entry in first.entries.items()}, _params(home, folder))
    if not model.ranks:
        why = UNJOINED.found("These files are not put together, because their tensors are not those of a Llama.")
        return side_by_side(_LABEL, group.path, folder.parse_each(group.files), why)
    paths = [_path(home, rank) for rank in range(model.ranks)]
    files |= folder.read_each([path for path in paths if path not in files], read)
    spare = [path for path in group.files if path not in paths and folder.has(path)]
    return _Ranks(group.path, model, first, {path: files[path] for path in paths}, spare).manifest()


def _read(ranks: RankReader, reader: HeaderReader) -> SavedRank:
    file = ranks.read(reader)
    reader.save()
    return file


def _layout_of(file: SavedRank) -> frozenset[tuple[object, ...]]:
    return frozenset((entry.name, entry.dtype.name, entry.shape) for entry in file.manifest.entries)


class _Ranks:
    """`first` has the tensors that most files have."""

    def __init__(
        self,
        file: str,
        model: Model,
        first: SavedRank,
        files: Mapping[str, SavedRank | InspectorError],
        spare: list[str],
    ) -> None:
        self._file, self._model, self._first, self._paths = file, model, first, list(files)
        self._files = {path: each for path, each in files.items() if isinstance(each, SavedRank)}
        self._lost = {path: str(each) for path, each in files.items() if isinstance(each, InspectorError)}
        ranks = words.plural(len(files), "rank")
        self._mixed = {path: f"{path} is left over: the shapes are those of {ranks}." for path in spare}
        self._cuts = {name: model.cut(name, entry.shape) for name, entry in first.entries.items()}
        if not model.heads:
            self._cuts |= dict.fromkeys(filter(self._may_be_copied, filter(meta_layout.is_key_or_value, self._cuts)))

    def _may_be_copied(self, name: str) -> bool:
        """Only `params.json` tells whether equal parts are one head or two."""
        entries = (file.entries.get(name) for file in self._files.values())
        sums = [found for entry in entries if entry and (found := _checksum(entry)) is not None]
        return len(set(sums)) < len(sums)

    def manifest(self) -> Manifest:
        self._find_strangers()
        entries = [self._joined(name, cut) for name, cut in self._cuts.items() if cut]
        found = list(mixing.findings(entries, self._lost.values(), self._mixed.values()))
        if unknown := [name for name, cut in self._cuts.items() if not cut]:
            found.append(UNJOINED.found(f"It is not known how {words.some(unknown)} were split over the ranks."))
            held = (each.entries.get(name) for each in self._files.values() for name in unknown)
            entries += map(under_its_file, filter(None, held))
        manifests = {path: each.manifest for path, each in self._files.items()}
        size = manifests[self._file].size if self._file in manifests else 0
        pickled = all_pickled(manifests.values())
        return Manifest(
            _LABEL,
            self._file,
            size,
            tuple(entries),
            {"ranks": len(self._paths)},
            tuple(found),
            members=checksums.members_of(
                entries, spare=(entry for each in manifests.values() for entry in each.entries)
            ),
            pickled=pickled,
        )

    def _find_strangers(self) -> None:
        layout, usual = _layout_of(self._first), self._first.manifest.file
        for path, file in self._files.items():
            if differing := sorted({str(each[0]) for each in layout ^ _layout_of(file)}):
                self._mixed[path] = (
                    f"{path} differs from {usual} in the names, shapes or types of {words.some(differing)}."
                )
            elif (saved := _SAVED_AS.fullmatch(file.saved_as)) and not path.endswith(f"{saved[0]}.pth"):
                self._mixed[path] = f"{path} was written as {saved[0]}.pth, and has been renamed."
        sampled = 0
        # From the end, where the final norm is.
        for name, cut in reversed(self._cuts.items()):
            if cut and cut.copies > 1:
                sampled += self._compare_copies(name, cut.copies, may_read=sampled < _SAMPLED_COPIES)
        for file in self._files.values():
            file.reader.save()

    def _compare_copies(self, name: str, copies: int, may_read: bool) -> bool:
        """By the archives' checksums, which cost nothing, or else by their first bytes. Returns whether it read."""
        files = {path: file for path, file in self._files.items() if path not in self._mixed}
        prints: dict[str, object] = {path: _checksum(file.entries[name]) for path, file in files.items()}
        if reads := None in prints.values():
            if not may_read or self._first.entries[name].strides != (1,):
                return False
            prints = {path: file.first_bytes(file.entries[name], _SAMPLE_BYTES) for path, file in files.items()}
        for start in range(0, len(self._paths), copies):
            paths = [path for path in self._paths[start : start + copies] if prints.get(path) is not None]
            counts = Counter(prints[path] for path in paths)
            for path in paths:
                usual = max(paths, key=lambda each: counts[prints[each]])
                if prints[path] != prints[usual]:
                    self._mixed[path] = f"{path} and {usual} hold different copies of {name}, as two saves would."
        return reads

    def _joined(self, name: str, cut: Cut) -> Entry:
        def part(rank: int) -> Entry:
            """Of the ranks that hold the same, the first that is sound."""
            paths = self._paths[rank : rank + cut.copies]
            for path in paths:
                if path in self._files and path not in self._mixed:
                    return self._files[path].entries[name]
            problem = self._lost.get(paths[0]) or self._mixed[paths[0]]
            return self._first.entries[name]._replace(file=paths[0], container=None, problem=problem)

        return meta_layout.joined(list(map(part, range(0, len(self._paths), cut.copies))), cut, self._file)


def _checksum(entry: Entry) -> int | None:
    """Only where the tensor is all of its member."""
    member = summed_member(entry.container)
    return member.crc if member and not entry.offset and member.size == entry.nbytes else None


META = SplitFormat(_NAMES, _groups)
