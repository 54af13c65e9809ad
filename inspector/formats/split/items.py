"""What a split checkpoint holds besides tensors, such as the step and the learning rate. Read only to be shown."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from inspector.core import names, words
from inspector.core.job import Job
from inspector.errors import FormatError
from inspector.formats import pytorch
from inspector.formats.archive import Archive
from inspector.formats.pytorch import blobs
from inspector.formats.pytorch.contents import ArchiveReader
from inspector.formats.pytorch.tree import describe
from inspector.formats.split.dcp_metadata import Stored
from inspector.formats.split.group import Folder

_MOST_ITEMS, _MOST_OF_A_KIND, _LARGEST_ITEM = 500, 8, 64 << 10
_PARALLEL_READS = 16


def read(folder: Folder, objects: Mapping[str, Stored], files: Sequence[str], job: Job) -> dict[str, Any]:
    """`objects` each have an archive of their own inside a file; `files` are whole `torch.save` files."""
    folder = replace(folder, job=job)
    chosen = _spread(objects)

    def value(name: str) -> Any:
        file, offset, length = objects[name]
        if length > _LARGEST_ITEM:
            return f"({words.size(length)}, not read)"
        with suppress(FormatError):
            if folder.has(file):
                return _plain(blobs.object_in(folder.source.file(file).read(offset, length, job), file, job))
        return f"(lost with {file})"

    shown = dict(zip(chosen, job.map(value, chosen, _PARALLEL_READS if folder.source.remote else 1), strict=True))
    if len(objects) > len(chosen):
        shown["(not shown)"] = words.plural(len(objects) - len(chosen), "more item")
    for file in filter(folder.has, files):
        shown.update(islice(_rows(folder, file), _MOST_ITEMS))
    return shown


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


def _rows(folder: Folder, file: str) -> Iterator[tuple[str, str]]:
    with suppress(FormatError):
        reader = folder.header(file)
        if pytorch.is_pickle(reader.read(0, 32)):
            return
        archive = Archive(reader)
        if (root := ArchiveReader.root_of(archive)) is not None:
            for path, kind, text, _ in ArchiveReader(archive, root, with_rows=True).read().rows:
                if kind in ("int", "float", "str", "bool") or (kind in ("tuple", "list") and text[0] in "(["):
                    yield path, text
