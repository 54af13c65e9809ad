"""Keras' sharded weights: `NAME.weights.json`, which lists `NAME_00000.weights.h5` and so on."""

import re
from collections.abc import Iterator

from inspector.core.findings import Finding
from inspector.core.manifest import Entry, Manifest
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.split import joining
from inspector.formats.split.group import Folder, Group, SplitFormat
from inspector.sources.base import sibling
from inspector.sources.documents import parse_object

_INDEX = ".weights.json"
_SHARD = re.compile(r"(.+)_\d{5}\.weights\.h5")


def _groups(paths: list[str]) -> Iterator[Group]:
    shards = [match for match in map(_SHARD.fullmatch, paths) if match]
    for index in (path for path in paths if path.endswith(_INDEX)):
        if own := [match[0] for match in shards if match[1] + _INDEX == index]:
            yield Group(index, (index, *own), _assemble, is_index=True)


def _listed(index: str, content: bytes) -> list[str]:
    homes = parse_object(index, content).get("weight_map")
    values = homes.values() if isinstance(homes, dict) else ()
    files = [name for value in values for name in (value if isinstance(value, list) else [value])]
    paths = [sibling(index, name) if isinstance(name, str) else None for name in files]
    if not paths or None in paths:
        raise FormatError(f"{index} does not list shards in its own folder, as Keras does. Save the weights again.")
    return sorted(set(filter(None, paths)))


def _assemble(group: Group, folder: Folder) -> Manifest:
    content = folder.content(group.path)
    entries: list[Entry] = []
    findings: list[Finding] = []
    for shard in folder.parse_each(_listed(group.path, content)).values():
        if isinstance(shard, Manifest):
            entries += shard.entries
            findings += shard.findings
        else:
            findings.append(joining.lost_rank(str(shard), ()))
    return Manifest("hdf5", group.path, len(content), tuple(checks.uniquely_named(entries)), findings=tuple(findings))


KERAS_SHARDS = SplitFormat(re.compile(r"(\.weights\.json|_\d{5}\.weights\.h5)$"), _groups)
