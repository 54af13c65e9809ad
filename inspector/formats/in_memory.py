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
UNFILLED_BUFFER = Rule(
    "unfilled-buffer",
    "error",
    "files",
    "A live model's buffer that no checkpoint holds is on the meta device, holds NaN, or has impossible frequencies.",
    "Loading does not fill it, so after `to_empty()` or `assign=True` the model fails or gives wrong answers.",
    "Load with `from_pretrained`, or build the buffer's module again on a real device.",
)


def parse(reader: HeaderReader) -> Manifest:
    assert isinstance(reader.file, ArrayFile)
    entries = tuple(reader.file.entries)
    found = [
        NO_VALUES.found(f"{each.name} cannot be read: {each.problem}", each.name) for each in entries if each.problem
    ]
    found += (
        UNFILLED_BUFFER.found(f"The buffer {name} {fault}. No state_dict holds it, so loading does not fill it.")
        for name, fault in reader.file.unfilled.items()
    )
    return Manifest("in memory", reader.name, reader.size, entries, findings=tuple(found))
