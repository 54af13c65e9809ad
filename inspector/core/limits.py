"""What a file may claim before it is refused. Each limit lies well above what real models need."""

from inspector.errors import LimitError

HEADER_BYTES = 100_000_000
JSON_BYTES = 100_000_000
TENSORS = 1_000_000
RANK = 32
VALUES = 2**48
NESTING = 100
TRACE_BYTES = 200_000_000
METADATA_KEYS = 100_000
ARRAY_ITEMS = 10_000_000
PICKLE_BYTES = 512 << 20
PICKLE_STEPS = 10_000_000
PICKLED_OBJECTS = 3_000_000
DECOMPRESSED_BYTES = 8 << 30


def enforce(file: str, what: str, claimed: int, limit: int) -> None:
    if claimed > limit:
        raise LimitError(
            f"{file} claims {claimed:,} {what}; the limit is {limit:,}. "
            "The file is probably damaged: download or export it again."
        )
