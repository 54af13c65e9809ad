"""Where an output may go: never into its source, nor over anything that the user would miss."""

import os
import posixpath
import shutil
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path

from inspector import formats
from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.discovery import weight_sets
from inspector.core import words
from inspector.core.atomic import refuse_existing
from inspector.errors import OutputError
from inspector.operations.convert.companions import CONFIG, is_companion, is_read_by_loaders
from inspector.operations.convert.draft import Draft
from inspector.operations.export.origin import refuse_own_file
from inspector.sources.local import LocalFile, LocalSource, list_folder
from inspector.sources.tar.source import MemberFile

_LONGEST_NAME = 255
_SPARE_BYTES = 64 << 10
"""For the folders, the records of finished files, and the last block of each file."""


def resolved(path: str | os.PathLike[str]) -> Path:
    """A link is followed, so that the output is made on the disk that it points to."""
    if not os.fspath(path) or "\0" in os.fspath(path) or "://" in os.fspath(path):
        raise OutputError(f"Cannot write to `{path}`. Name a path on this machine.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def is_one_file(path: Path) -> bool:
    """Raises for the ending of another format, where a folder of that name would be a surprise."""
    suffix, writable = path.suffix.lower(), (".safetensors", ".gguf")
    if suffix not in writable and suffix in formats.suffixes():
        raise OutputError(f"Cannot write a {suffix} file. Name a folder or a .safetensors file, or use `export`.")
    return suffix in writable


def refuse_source(path: Path, *checkpoints: Checkpoint) -> None:
    refuse_own_file(path, *checkpoints)
    for checkpoint in checkpoints:
        for place in _places(checkpoint):
            _refuse_overlap(path, place)


def refuse_given_config(path: Path, config: str | None) -> None:
    if config and os.path.exists(given := os.path.expanduser(config)):
        _refuse_overlap(path, Path(os.path.realpath(given)))


def _refuse_overlap(path: Path, place: Path) -> None:
    if path.is_relative_to(place) or place.is_relative_to(path):
        how = "is" if path == place else "lies in" if path.is_relative_to(place) else "holds"
        raise OutputError(
            f"{path} {how} the source {place}, which not even --force writes into. Choose a place outside it."
        )


def _places(checkpoint: Checkpoint) -> Iterator[Path]:
    source = checkpoint.files.source
    if isinstance(source, LocalSource):
        yield Path(os.path.realpath(source.address(source.target)))
        for name in source.listing(posixpath.dirname(checkpoint.files.beside(CONFIG))):
            if is_read_by_loaders(posixpath.basename(name)):
                yield Path(os.path.realpath(source.address(name)))
    for file in map(source.file, checkpoint.files.shards):
        file = file.archive if isinstance(file, MemberFile) else file
        if isinstance(file, LocalFile):
            # The link and what it points to, which differ in the Hub's cache.
            yield Path(os.path.realpath(file.path.parent), file.path.name)
            yield Path(os.path.realpath(file.path))


def refuse_taken(path: Path, draft: Draft, force: bool) -> None:
    """An empty folder is free. `force` replaces a file, or a folder that holds one model and nothing more."""
    if not draft.is_folder:
        return refuse_existing(path, force)
    if not os.path.lexists(path):
        return None
    if not path.is_dir():
        raise OutputError(f"{path} is a file, and the output is a folder. Choose another name.")
    if os.path.ismount(path) or Path.cwd().is_relative_to(path):
        raise OutputError(f"{path} is in use, and cannot be put in place in one step. Name a new folder inside it.")
    if not (children := sorted(os.listdir(path))):
        return None
    if not force:
        raise OutputError(f"{path} already exists. Choose another name, or pass --force to replace it.")
    return _refuse_foreign(path, children, {file.name for file in draft.files})


def refuse_replacing_weights(path: Path) -> None:
    """For an output of small files only. Whoever names a model means to put them over it, not in its place."""
    if path.is_dir() and weight_sets(list_folder(path, "", deep=True)):
        raise OutputError(
            f"{path} holds weights, and only small files would be written, so not even --force replaces it. "
            "Choose another name, or pass --whole."
        )


def _refuse_foreign(path: Path, children: list[str], written: set[str]) -> None:
    """A script or a note may be the user's own, so it goes only if the new output brings one of that name."""
    listing = list_folder(path, "", deep=True)
    sets = [each for each in weight_sets(listing) if not each.folder or "model_index.json" in listing]
    sets = [each for each in sets if each.plain_name.endswith(("model.safetensors", "consolidated.safetensors"))]
    own = {name for each in sets for name in (each.path, *each.files)}
    own |= {name for name in written if not is_companion(name)}
    held = (Path(folder, name).relative_to(path).as_posix() for folder, _, names in os.walk(path) for name in names)
    has_model = bool(sets) or all(name in own or is_read_by_loaders(name) for name in children)

    def is_of_the_model(name: str) -> bool:
        return name in own or (has_model and (name in written or is_read_by_loaders(name)))

    if foreign := next(filterfalse(is_of_the_model, held), None):
        raise OutputError(
            f"{path} holds {foreign}, which is no part of the new output, so not even --force replaces it. "
            "Choose another name, or delete the folder yourself."
        )


def require_room(path: Path, nbytes: int) -> None:
    folder = next(each for each in path.parents if os.path.exists(each))
    if not folder.is_dir():
        raise OutputError(f"{folder} is a file, so nothing can be made inside it. Choose another name.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise OutputError(f"{folder} cannot be written to. Choose another folder.")
    if any(len(os.fsencode(part)) > _LONGEST_NAME for part in path.relative_to(folder).parts):
        raise OutputError(f"A name in {path} is longer than {_LONGEST_NAME} bytes. Choose a shorter one.")
    if (free := shutil.disk_usage(folder).free) < nbytes + _SPARE_BYTES:
        raise OutputError(
            f"The output needs {words.size(nbytes + _SPARE_BYTES)}, and {folder} has {words.size(free)} free. "
            "Free some space or choose another disk."
        )
