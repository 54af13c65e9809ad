"""Where a model came from, and how its config has changed since."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.errors import LimitError, SourceError
from inspector.models import anatomy
from inspector.operations.diff.result import ConfigChange

_CARD_BASE = re.compile(r"^base_model:\s*(?:-\s*|\[\s*)?[\"']?([\w.-]+(?:/[\w.-]+)?)", re.MULTILINE)
_REPO = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*(?:/[\w.-]+)?)")
_NOISE = ("transformers_version", "_name_or_path", "_commit_hash")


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


def config_changes(a: Checkpoint, b: Checkpoint) -> Iterator[ConfigChange]:
    across_formats = any(each.files.settings is not None for each in (a, b))
    first, second = (dict(_flat(anatomy.settings(each) if across_formats else each.config)) for each in (a, b))
    if not first or not second or ("peft_type" in first) != ("peft_type" in second):
        return
    keys = (first.keys() & second.keys()) - {"model_type"} if across_formats else first.keys() | second.keys()
    for key in sorted(keys):
        if first.get(key) != second.get(key) and not key.endswith(_NOISE):
            yield ConfigChange(key, first.get(key), second.get(key))


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
