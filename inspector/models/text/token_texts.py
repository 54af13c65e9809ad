"""Tokens as people read them: `Ġcat` and `▁cat` are " cat", and `Ã©` is "é"."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from inspector.models.text.tokenizer import Tokenizer
from inspector.models.text.word_splitting import BYTES, SYMBOLS

_ALPHABET = frozenset(BYTES)
_ONE_BYTE = re.compile("<0x([0-9A-F]{2})>")
_LONGEST_LABEL = 40


@dataclass(frozen=True)
class Token:
    id: int
    text: str | None
    """Bytes that are no whole character are spelt as `\\xe2`. None for a row that has no token."""
    piece: str | None
    """As the vocabulary spells it."""

    @property
    def label(self) -> str:
        """In quotes so that spaces show, on one line, and short."""
        if self.text is None:
            return "no token"
        return f'"{_visible(self.text[:_LONGEST_LABEL])}{"…" if len(self.text) > _LONGEST_LABEL else ""}"'


def _visible(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class TokenTexts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def token(self, number: int) -> Token:
        piece = self._tokenizer.texts.get(number)
        return Token(number, None if piece is None else self._readable(number, piece), piece)

    def find(self, text: str) -> int | None:
        for wanted in (text, f" {text}"):
            same = [number for number, each in self._texts.items() if wanted in (each, _visible(each))]
            if same:
                # A vocabulary may have a character twice: as itself, and as the byte that stands in for it.
                return min(same, key=lambda number: (bool(_ONE_BYTE.fullmatch(self._tokenizer.texts[number])), number))
            if wanted in self._tokenizer.ids:
                return self._tokenizer.ids[wanted]
        return None

    def search(self, text: str) -> list[int]:
        wanted, exact = text.strip().casefold() or text, self.find(text)
        found = [number for number, each in self._texts.items() if wanted in each.casefold() and number != exact]
        found.sort(key=lambda number: (len(self._texts[number].strip()), text not in self._texts[number], number))
        return found if exact is None else [exact, *found]

    def gaps(self, rows: int) -> tuple[tuple[int, int], ...]:
        """The start and stop of each run of rows that have no token."""
        runs = (list(run) for known, run in groupby(range(rows), self._tokenizer.texts.__contains__) if not known)
        return tuple((run[0], run[-1] + 1) for run in runs)

    @cached_property
    def _texts(self) -> Mapping[int, str]:
        return {number: self._readable(number, piece) for number, piece in self._tokenizer.texts.items() if number >= 0}

    @cached_property
    def _is_byte_level(self) -> bool:
        """Told from the pieces, because vocab.json does not say."""
        tokenizer = self._tokenizer
        ordinary = [piece for number, piece in tokenizer.texts.items() if number not in tokenizer.markers]
        if tokenizer.kind == "WordPiece" or tokenizer.origin == "vocab.txt":
            return False
        has_spaces = any(piece.startswith(SYMBOLS[ord(" ")]) for piece in ordinary)
        return has_spaces and sum(map(_ALPHABET.issuperset, ordinary)) >= 0.95 * len(ordinary)

    def _readable(self, number: int, piece: str) -> str:
        if not self._is_byte_level:
            if byte := _ONE_BYTE.fullmatch(piece):
                return bytes.fromhex(byte[1]).decode(errors="backslashreplace")
            is_special = number in self._tokenizer.markers and piece.strip("▁")
            return piece if is_special else piece.replace("▁", " ")
        if number in self._tokenizer.markers or not _ALPHABET.issuperset(piece):
            return piece
        return bytes(map(BYTES.__getitem__, piece)).decode(errors="backslashreplace")
