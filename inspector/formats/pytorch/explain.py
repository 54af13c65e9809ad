"""The structure of a PyTorch file, for the overview."""

import bisect
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from inspector.core.manifest import Import, Section, Table, Text
from inspector.errors import FormatError, LimitError
from inspector.formats.archive import Archive
from inspector.formats.pytorch import tree
from inspector.formats.pytorch.contents import ArchiveReader, Contents
from inspector.formats.pytorch.imports import is_ordinary
from inspector.formats.pytorch.tensors import Place, TensorReader

_LONGEST_TEXT = 1 << 20
_MOST_TEXTS = 2000


def object_sections(contents: Contents) -> Iterator[Section]:
    devices: Counter[str] = Counter()
    for storage in contents.storages.values():
        devices[storage.device] += storage.nbytes
    yield Table("devices", "Memory by device", ("device", "nbytes"), devices.most_common())
    yield Table("objects", "Object tree", tree.COLUMNS, contents.rows)
    yield Table("constants", "Constants", tree.COLUMNS, contents.constant_rows)
    imports = sorted((each.path, _import_kind(each)) for each in contents.pickled.imports)
    yield Table("imports", "Classes that a real load would import", ("name", "kind"), imports)


def _import_kind(found: Import) -> str:
    if found.path.startswith("__torch__."):
        return "defined by the archive's TorchScript code"
    return "ordinary for tensors" if is_ordinary(found) else "other code: load the file only if you trust it"


def archive_sections(archive: Archive, root: str, reader: ArchiveReader) -> Iterator[Section]:
    names = [name.removeprefix(root) for name in archive.members if name.startswith(root)]
    kinds: Counter[str] = Counter()
    for name in names:
        kinds[_kind(name)] += archive.members[root + name].size
    yield Table("kinds", "Size by kind", ("kind", "nbytes"), kinds.most_common())
    yield archive.table()
    shown = [name for name in names if _kind(name) in ("code", "extra files", "pickles") and "/" in name]
    shown += [
        name
        for name in names
        if "/" not in name and name.endswith(".pkl") and name not in ("data.pkl", "constants.pkl")
    ]
    for name in shown[:_MOST_TEXTS]:
        try:
            yield _text(archive, root, reader, name)
        except (FormatError, LimitError) as error:
            yield Text("files", name, str(error))


def _kind(name: str) -> str:
    if name.endswith(".debug_pkl"):
        return "debug information"
    if name.startswith("code/"):
        return "code"
    if name.endswith(".pkl"):
        return "pickles"
    if name.startswith("extra/") or name.endswith(".json"):
        return "extra files"
    return "tensor data" if name.startswith(("data/", "constants/")) else "other"


def _text(archive: Archive, root: str, reader: ArchiveReader, name: str) -> Text:
    if name.endswith(".pkl"):
        file = archive.reader.name
        walk = tree.Walk(file, TensorReader(file, lambda _: Place()), with_rows=True)
        walk.visit("", reader.pickle(name).root)
        return Text("pickles", name, "\n".join(f"{path}: {kind} = {value}" for path, kind, value, _ in walk.rows))
    data = archive.read(root + name, _LONGEST_TEXT)
    cut = "\n… (cut after 1 MiB)" if archive.members[root + name].size > len(data) else ""
    if name.startswith("code/"):
        debug = f"{name}.debug_pkl"
        ranges = reader.pickle(debug).root if root + debug in archive.members else ()
        return Text("code", name, _with_origins(data, ranges) + cut)
    text = data.decode("utf-8-sig", errors="replace")
    with suppress(ValueError, RecursionError):
        text = json.dumps(json.loads(data), indent=1, ensure_ascii=False)[: 4 * _LONGEST_TEXT]
    return Text("files", name, text + cut)


def _with_origins(code: bytes, ranges: Any) -> str:
    """Each line of code, with the line of Python that it was compiled from as a comment."""
    origins: list[tuple[int, str]] = []
    with suppress(ValueError, TypeError, IndexError, AttributeError, KeyError):
        origins = sorted(_origins(ranges))
    lines, offset, previous = [], 0, ""
    for line in code.split(b"\n"):
        inside = origins[
            bisect.bisect_left(origins, (offset, "")) : bisect.bisect_left(origins, (offset + len(line), ""))
        ]
        origin = inside[0][1] if inside else previous
        lines.append(line.decode(errors="replace") + (f"  # {origin}" if origin != previous else ""))
        offset, previous = offset + len(line) + 1, origin
    return "\n".join(lines)


def _origins(ranges: Any) -> Iterator[tuple[int, str]]:
    strings = None
    if ranges and ranges[0] == "FORMAT_WITH_STRING_TABLE":
        _, strings, ranges = ranges
    texts: dict[int, str] = {}
    for offset, (source, start, _), *_ in ranges[:100_000]:
        text, file, line = source[:3]
        if strings is not None:
            pieces = text if isinstance(text, list | tuple) else text.arguments[0]
            if id(source) not in texts:
                texts[id(source)] = "".join(strings[number][:10_000] for number in pieces[:2000])
            text, file = texts[id(source)], strings[file]
        if file and isinstance(file, str):
            # A traced model's "source" is a stack trace, whose first frame is the place already given.
            inner = 0 if text.startswith(f"{file}({line})") else text.count("\n", 0, start)
            yield int(offset), f"{file[:300]}:{int(line) + inner}"
