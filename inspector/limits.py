"""What a file may claim before it is refused. Each limit lies well above what real models need."""

from inspector.errors import LimitError

HEADER_BYTES = 100_000_000
JSON_BYTES = 100_000_000
TENSORS = 1_000_000
RANK = 32
VALUES = 2**48


def enforce(file: str, what: str, claimed: int, limit: int) -> None:
    if claimed > limit:
        raise LimitError(
            f"{file} claims {claimed:,} {what}; the limit is {limit:,}. "
            "The file is probably damaged: download or export it again."
        )
