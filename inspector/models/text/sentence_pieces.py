"""A SentencePiece model, read without the library."""

import struct
from dataclasses import dataclass
from typing import Any

from inspector.errors import FormatError

# The numbers of fields in its protocol buffer.
_PIECE, _TRAINER, _NORMALISER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _ADDS_SPACE = 3, 3
_UNIGRAM, _MARKER_KINDS = 1, (2, 3, 4)


@dataclass(frozen=True)
class SentencePieces:
    texts: list[str]
    scores: list[float]
    markers: frozenset[int]
    is_unigram: bool
    adds_space: bool


def parse(name: str, data: bytes) -> SentencePieces | None:
    """None for tiktoken's lists, which go by the same file name."""
    if not data.startswith(b"\n"):
        return None
    from google.protobuf import empty_pb2, message, unknown_fields

    def fields(encoded: bytes) -> list[tuple[int, Any]]:
        found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(encoded))
        return [(field.field_number, field.data) for field in found]

    try:
        parts = fields(data)
        pieces = [dict(fields(piece)) for number, piece in parts if number == _PIECE]
        trainer, normaliser = (dict(fields(dict(parts).get(number, b""))) for number in (_TRAINER, _NORMALISER))
        score_bits = struct.pack(f"<{len(pieces)}I", *(piece.get(_SCORE, 0) for piece in pieces))
        return SentencePieces(
            texts=[piece[_TEXT].decode(errors="replace") for piece in pieces],
            scores=list(struct.unpack(f"<{len(pieces)}f", score_bits)),
            markers=frozenset(token for token, piece in enumerate(pieces) if piece.get(_KIND) in _MARKER_KINDS),
            is_unigram=trainer.get(_ALGORITHM, _UNIGRAM) == _UNIGRAM,
            adds_space=bool(normaliser.get(_ADDS_SPACE, True)),
        )
    except (message.DecodeError, struct.error, TypeError, KeyError, AttributeError):
        raise FormatError(f"{name} is cut short, or is not a SentencePiece model.") from None
