"""What a split checkpoint holds besides tensors, such as the step and the learning rate. Opening reads none of it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import islice
from operator import or_
from typing import Any

from inspector.core import names, words
from inspector.core.job import Job
from inspector.core.manifest import Pickled
from inspector.errors import FormatError
from inspector.formats import pytorch
from inspector.formats.archive import Archive
from inspector.formats.pytorch import blobs
from inspector.formats.pytorch.contents import ArchiveReader
from inspector.formats.pytorch.tree import describe
from inspector.formats.split.dcp_metadata import Stored
from inspector.formats.split.group import Folder

_MOST_ITEMS, _MOST_OF_A_KIND, _LARGEST_ITEM = 500, 8, 64 << 10
_MOST_CHECKED_BYTES = 32 << 20
_PARALLEL_READS = 16


def read(folder: Folder, objects: Mapping[str, Stored], files: Sequence[str], job: Job, word: str) -> dict[str, Any]:
    """`objects` each have an archive of their own inside a file; `files` are whole `torch.save` files."""
    folder = replace(folder, job=job)
    chosen = _spread(objects)

    shown: dict[str, Any] = {}
    files_of_items = defaultdict(list)
    for name in chosen:
        file, _, length = objects[name]
        shown[name] = f"({words.size(length)}, not read)" if length > _LARGEST_ITEM else f"(lost with {file})"
        if length <= _LARGEST_ITEM and folder.has(file):
            files_of_items[file].append(name)

    def of_file(file: str) -> dict[str, Any]:
        """Read as a header, so that they are cached."""
        values, own = {}, sorted(files_of_items[file], key=objects.__getitem__)
        reader = folder.header(file, max(sum(objects[name].length for name in own), 1))
        for name in own:
            with suppress(FormatError):
                data = reader.read(objects[name].offset, objects[name].length)
                values[name] = _plain(blobs.pickle_in(data, file, job).root)
        reader.save()
        return values

    for values in job.map(of_file, files_of_items, _PARALLEL_READS if folder.source.remote else 1):
        shown.update(values)
    if len(objects) > len(chosen):
        shown["(not shown)"] = words.plural(len(objects) - len(chosen), "more item")
    for file in filter(folder.has, files):
        shown.update(islice(_rows(folder, file, word), _MOST_ITEMS))
    return shown


def pickled(folder: Folder, objects: Mapping[str, Stored], job: Job) -> tuple[Pickled, int]:
    """What loading the objects would ask for, and how many of them were left unread."""
    folder, files, room = replace(folder, job=job), defaultdict(list), 0 if job.is_limited else _MOST_CHECKED_BYTES
    for place in sorted(objects.values(), key=lambda place: place.length):
        if (room := room - place.length) >= 0:
            files[place.file].append(place)

    def of_file(file: str) -> list[Pickled]:
        found, places = list[Pickled](), sorted(files[file])
        if not folder.has(file):
            return found
        # A rank writes its objects first, side by side.
        reader = folder.header(file, max(sum(place.length for place in places), 1))
        for place in places:
            with suppress(FormatError):
                found.append(blobs.pickle_in(reader.read(place.offset, place.length), file, job).asks)
        reader.save()
        return found

    found = [each for own in job.map(of_file, files, _PARALLEL_READS if folder.source.remote else 1) for each in own]
    return reduce(or_, set(found), Pickled()), len(objects) - len(found)


def _spread(objects: Mapping[str, Stored]) -> list[str]:
    """A flattened optimiser repeats its settings for every parameter, and they must not crowd out the step."""
    kinds = defaultdict(list)
    for name in names.natural_sorted(objects):
        kinds[name.partition(".")[0], name.partition("/")[0].rpartition(".")[2]].append(name)
    return names.natural_sorted([name for own in kinds.values() for name in own[:_MOST_OF_A_KIND]][:_MOST_ITEMS])


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return value[:1000]
    is_number = isinstance(value, float | int) and abs(value) < 2**63
    return value if is_number or value is None else describe(value)


def _rows(folder: Folder, file: str, word: str) -> Iterator[tuple[str, str]]:
    with suppress(FormatError):
        reader = folder.header(file)
        if pytorch.is_pickle(reader.read(0, 32)):
            return
        archive = Archive(reader)
        root = ArchiveReader.root_of(archive)
        pickle = f"{root}data.pkl"
        is_silent = word and pickle in archive.members and word.encode() not in archive.read(pickle)
        if root is not None and not is_silent:
            inside: tuple[str, ...] = ()
            for path, kind, text, _ in ArchiveReader(archive, root, with_rows=True).read().rows:
                # What lies under a DTensor describes its mesh, not the run.
                if path.startswith(inside):
                    continue
                if kind.endswith("_rebuild_from_type_v2"):
                    inside = (f"{path}.",)
                elif kind in ("int", "float", "str", "bool") or (kind in ("tuple", "list") and text[0] in "(["):
                    yield path, text
