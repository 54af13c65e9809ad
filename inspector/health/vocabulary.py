"""The text of each token. Read only once a check has found rows that it needs to name."""

import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from inspector.checkpoint import Checkpoint
from inspector.errors import BudgetError, FormatError, LimitError, SourceError
from inspector.formats import gguf
from inspector.sources.documents import parse_object, read_document

_SPARE = re.compile(
    r"[<\[].*(unused|reserved|extra_|placeholder|dummy|pad|special_?\d|control_\d).*[>\]]|madeupword\d+", re.IGNORECASE
)
_GGUF_UNUSED = 5


@dataclass(frozen=True)
class Vocabulary:
    texts: Mapping[int, str]
    unused: frozenset[int] = frozenset()

    def is_spare(self, token: int) -> bool:
        """Padding past the last token, or a slot that the tokenizer itself marks as unused."""
        return token not in self.texts or token in self.unused or bool(_SPARE.fullmatch(self.texts[token][:100]))


def load(checkpoint: Checkpoint) -> Vocabulary | None:
    with suppress(
        SourceError, FormatError, LimitError, BudgetError, TypeError, KeyError, ValueError, AttributeError, IndexError
    ):
        found = _from_gguf(checkpoint) if checkpoint.catalog.manifests[0].format == "gguf" else _from_files(checkpoint)
        return found if found.texts else None
    return None


def _from_gguf(checkpoint: Checkpoint) -> Vocabulary:
    keys = ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")
    found = gguf.arrays(checkpoint.catalog.header(checkpoint.catalog.manifests[0].file, checkpoint.job), keys)
    unused = frozenset(token for token, kind in enumerate(found.get(keys[1], ())) if kind == _GGUF_UNUSED)
    return Vocabulary(dict(enumerate(map(str, found[keys[0]]))), unused)


def _from_files(checkpoint: Checkpoint) -> Vocabulary:
    catalog, job = checkpoint.catalog, checkpoint.job
    folder = posixpath.dirname(catalog.manifests[0].file)

    def read(name: str) -> bytes:
        path = posixpath.join(folder, name)
        return read_document(catalog.source.file(path), catalog.cache, job) if catalog.source.has(path, job) else b""

    listed: Any
    if data := read("tokenizer.json"):
        tokenizer = parse_object("tokenizer.json", data)
        listed = tokenizer["model"]["vocab"]
        added = {token["id"]: token["content"] for token in tokenizer.get("added_tokens") or ()}
    else:
        data = read("vocab.json")
        lines = [] if data else read("vocab.txt").decode("utf-8-sig", errors="replace").split("\n")
        listed = parse_object("vocab.json", data) if data else [[line.rstrip("\r")] for line in lines if line]
        if not listed:
            return Vocabulary({})
        extra = (
            parse_object("tokenizer_config.json", read("tokenizer_config.json") or b"{}").get("added_tokens_decoder")
            or {}
        )
        added = {int(token): fields["content"] for token, fields in extra.items()}
    texts = (
        {token: text for text, token in listed.items()}
        if isinstance(listed, dict)
        else dict(enumerate(each[0] for each in listed))
    )
    return Vocabulary({token: str(text) for token, text in (texts | added).items()})
