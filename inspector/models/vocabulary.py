"""The text of each token. Read only once a check has found rows that it needs to name."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.errors import BudgetError, FormatError, LimitError
from inspector.sources.documents import parse_object

_SPARE = re.compile(
    r"[<\[].*(unused|reserved|extra_|placeholder|dummy|pad|special_?\d|control_\d).*[>\]]|madeupword\d+", re.IGNORECASE
)


@dataclass(frozen=True)
class Vocabulary:
    texts: Mapping[int, str]

    def is_spare(self, token: int) -> bool:
        """Padding past the last token, or a slot that the tokenizer itself marks as unused."""
        return token not in self.texts or bool(_SPARE.fullmatch(self.texts[token][:100]))


def load(checkpoint: Checkpoint) -> Vocabulary | None:
    with suppress(FormatError, LimitError, BudgetError, TypeError, KeyError, ValueError, AttributeError, IndexError):
        files = checkpoint.files
        read_tokens = files.format.tokens
        texts = read_tokens(files.header(files.manifests[0].file)) if read_tokens else _from_files(checkpoint)
        return Vocabulary(texts) if texts else None
    return None


def _from_files(checkpoint: Checkpoint) -> dict[int, str]:
    def read(name: str) -> bytes:
        return checkpoint.files.read(checkpoint.files.beside(name)) or b""

    if data := read("tokenizer.json"):
        tokenizer = parse_object("tokenizer.json", data)
        texts = _by_id(tokenizer["model"]["vocab"])
        return texts | {each["id"]: str(each["content"]) for each in tokenizer.get("added_tokens") or ()}
    if data := read("vocab.json"):
        texts = _by_id(parse_object("vocab.json", data))
    elif data := read("vocab.txt"):
        lines = data.decode("utf-8-sig", errors="replace").split("\n")
        texts = dict(enumerate(line.rstrip("\r") for line in lines if line))
    elif not (texts := _sentence_pieces(read("tokenizer.model") or read("spiece.model"))):
        return {}
    settings = parse_object("tokenizer_config.json", read("tokenizer_config.json") or b"{}")
    added = settings.get("added_tokens_decoder") or {}
    texts |= _by_id(parse_object("added_tokens.json", read("added_tokens.json") or b"{}"))
    return texts | {int(token): str(fields["content"]) for token, fields in added.items()}


def _by_id(listed: Any) -> dict[int, str]:
    if isinstance(listed, dict):
        return {token: text for text, token in listed.items()}
    return dict(enumerate(str(each[0]) for each in listed))


def _sentence_pieces(data: bytes) -> dict[int, str]:
    """Field 1 of a SentencePiece model is each piece, and field 1 of a piece is its text."""
    from google.protobuf import empty_pb2, message, unknown_fields

    def first_fields(encoded: bytes) -> list[bytes]:
        fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(encoded))
        return [field.data for field in fields if field.field_number == 1]

    try:
        return dict(enumerate(first_fields(piece)[0].decode(errors="replace") for piece in first_fields(data)))
    except message.DecodeError:
        return {}
