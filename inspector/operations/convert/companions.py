"""The small files that travel with the weights."""

import posixpath
import re

from inspector.checkpoint.checkpoint import Checkpoint

_COMPANION = re.compile(r".+\.(json|jinja|txt|model|tiktoken|md|py|spm|codes)|(LICEN[CS]E|NOTICE|USE_POLICY).*")
_STALE = re.compile(r".+\.index(\..+)?\.json|trainer_state\.json|zero_to_fp32\.py")


def is_companion(path: str) -> bool:
    name = posixpath.basename(path)
    return bool(_COMPANION.fullmatch(name)) and not _STALE.fullmatch(name)


def of(checkpoint: Checkpoint) -> dict[str, bytes]:
    files = checkpoint.files
    paths = filter(is_companion, files.source.listing(posixpath.dirname(files.beside("config.json"))))
    return {posixpath.basename(path): files.read(path) or b"" for path in sorted(paths)}
