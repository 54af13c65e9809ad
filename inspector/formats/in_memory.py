"""Arrays in memory, which have no header to parse."""

from inspector.core.findings import Rule
from inspector.core.manifest import Manifest
from inspector.sources.header import HeaderReader
from inspector.sources.in_memory import ArrayFile

NO_VALUES = Rule(
    "no-values-in-memory",
    "error",
    "files",
    "A tensor of a live model has no values that can be read, such as one on the meta device.",
    "It was never loaded, is offloaded or sharded, or is of a kind that cannot be read in place.",
)


def parse(reader: HeaderReader) -> Manifest:
    assert isinstance(reader.file, ArrayFile)
    entries = tuple(reader.file.entries)
    found = (
        NO_VALUES.found(f"{each.name} cannot be read: {each.problem}", each.name) for each in entries if each.problem
    )
    return Manifest("in memory", reader.name, reader.size, entries, findings=tuple(found))
