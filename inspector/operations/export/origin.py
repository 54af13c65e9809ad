"""No output may take the place of a file that it is made from."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.discovery import all_shards
from inspector.checkpoint.tensor import Tensor
from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.errors import InspectorError, OutputError, SourceError
from inspector.sources.access import Access
from inspector.sources.local import LocalFile, OpenedFile
from inspector.sources.tar.source import MemberFile

_SETTINGS = re.compile(
    r"(\w*config|params|model_index|tokenizer|vocab|added_tokens|special_tokens_map)\.json|(vocab|merges)\.txt"
)


def refuse_own_file(path: Path, *checkpoints: Checkpoint) -> None:
    """Their weights, indexes, external data, settings and tokenizer, by any path or link."""
    if os.path.exists(path):
        _refuse(path, (file for checkpoint in checkpoints for file in _files_of(checkpoint)))


def refuse_origin(path: Path, tensors: Sequence[Tensor]) -> None:
    """The same, for the checkpoints that these tensors are from."""
    if not os.path.exists(path):
        return
    files = {file for tensor in tensors for file in tensor.files}
    _refuse(path, files)
    folders: dict[Path, set[tuple[str, str]]] = {}
    stored = {(entry.name, entry.file) for tensor in tensors for entry in tensor.entries}
    for file in files:
        if isinstance(file, LocalFile):
            folder = file.path.parents[file.name.count("/")]
            _refuse(path, (LocalFile(shard, folder / shard) for shard in all_shards(file.name)))
            folders.setdefault(folder, set()).update(stored)
    # A tensor knows only its own files. The rest are those of its folder's checkpoint, if that lists it.
    for folder, homes in folders.items():
        try:
            checkpoint = Checkpoint.open(folder, Access(), Job())
        except InspectorError:
            continue
        if any((info.name, info.file) in homes for info in checkpoint.as_stored().listing().tensors):
            refuse_own_file(path, checkpoint)


def _files_of(checkpoint: Checkpoint) -> Iterator[ByteFile]:
    files, source = checkpoint.files, checkpoint.files.source
    names = {*files.shards, *files.chosen}
    names |= {file for manifest in files.manifests for file in manifest.data_files()}
    for folder in {source.target, *map(posixpath.dirname, names)}:
        names |= {name for name in source.listing(folder) if _SETTINGS.fullmatch(posixpath.basename(name))}
    for name in names:
        with suppress(SourceError):
            yield source.file(name)


def _refuse(path: Path, files: Iterable[ByteFile]) -> None:
    for file in files:
        if _is_at(path, file):
            raise OutputError(
                f"{path} is the source's own {file.name}, which not even --force replaces. Choose another name."
            )


def _is_at(path: Path, file: ByteFile) -> bool:
    if isinstance(file, MemberFile):
        file = file.archive
    # The file may be gone, or be a stream with no descriptor.
    with suppress(OSError, ValueError, AttributeError):
        if isinstance(file, LocalFile):
            return path.samefile(file.path)
        if isinstance(file, OpenedFile):
            return os.path.samestat(path.stat(), file.status())
    return False
