"""Files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from inspector.errors import OutputError

PARTIAL_SUFFIX = ".partial"


def refuse_existing(path: Path, force: bool) -> None:
    if os.path.isdir(path):
        raise OutputError(f"{path} is a folder. Name a file inside it.")
    if not force and os.path.lexists(path):
        raise OutputError(f"{path} already exists. Choose another name, or pass --force to replace it.")


@contextmanager
def atomic_write(path: Path, *, force: bool = False) -> Iterator[BinaryIO]:
    refuse_existing(path, force)
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                yield file
            # Someone else may have taken the name during a long write.
            refuse_existing(path, force)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(
            f"Cannot write {path.name}: {error.strerror or error}. Free some space or choose another folder."
        ) from error
