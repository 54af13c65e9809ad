"""Where a model came from."""

import re
from contextlib import suppress

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.errors import LimitError, SourceError

_CARD_BASE = re.compile(r"^base_model:\s*(?:-\s*|\[\s*)?[\"']?([\w.-]+(?:/[\w.-]+)?)", re.MULTILINE)
_REPO = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*(?:/[\w.-]+)?)")


def suggested_base(checkpoint: Checkpoint) -> str | None:
    """From the adapter's config, the GGUF's metadata or the model card."""
    files = checkpoint.files
    for config in (checkpoint.config, files.settings or {}):
        name = config.get("base_model_name_or_path")
        if isinstance(name, str) and (repo := _REPO.fullmatch(name)):
            return repo[1]
    for path in dict.fromkeys([files.beside("README.md"), "README.md"]) if files.source.complete else ():
        with suppress(SourceError, LimitError):
            card = (files.read(path) or b"")[:100_000]
            if found := _CARD_BASE.search(card.decode("utf-8-sig", errors="replace").partition("\n---")[0]):
                return found[1]
    return None
