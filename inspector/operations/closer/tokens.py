"""The rows of an embedding or a head as tokens: their texts, finding one, and those nearest to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.kept import is_remote, kept
from inspector.checkpoint.tensor import Tensor
from inspector.core import dtypes
from inspector.core.dtypes import Array
from inspector.core.windows import Window
from inspector.errors import FormatError, LimitError, SourceError, UsageError
from inspector.models import anatomy
from inspector.models.text import tokenizer_files
from inspector.models.text.token_texts import Token, TokenTexts
from inspector.operations.closer.single import OfOneTensor, Plain, reduced

_MOST_NEAREST, _PIECE = 1000, 1 << 16


@dataclass(frozen=True)
class Neighbour(Token):
    cosine: float


@dataclass(frozen=True, eq=False)
class TokenRows:
    tensor: Tensor
    """All of it: row numbers are those of the whole tensor."""
    texts: TokenTexts

    def __getitem__(self, row: int) -> Token:
        if not 0 <= row < self.tensor.shape[0]:
            raise UsageError(f"{self.tensor.name} has no row {row}. Use 0 to {self.tensor.shape[0] - 1}.")
        return self.texts.token(row)

    def __repr__(self) -> str:
        return f"<TokenRows of {self.tensor!r}>"

    def search(self, text: str, most: int = 20) -> list[Token]:
        """Tokens that are this text or contain it, closest first."""
        return [self[row] for row in self.texts.search(text) if row < self.tensor.shape[0]][:most]

    def find(self, text: str) -> Token:
        """By its text, as it reads or as the vocabulary spells it; failing that, with a space before it."""
        if (row := self.texts.find(text)) is not None:
            return self[row]
        close = ", ".join(each.label for each in self.search(text, 5))
        hint = f"Did you mean {close}?" if close else "A word may be several tokens: try a part of it."
        raise UsageError(f"No token is {text!r}. {hint}")

    def nearest(self, token: str | int, count: int = 10) -> tuple[Neighbour, ...]:
        """By the cosine between rows. Rows that are zero or not finite, and those with no token, are passed over."""
        chosen = self.find(token) if isinstance(token, str) else self[token]
        if not 1 <= count <= _MOST_NEAREST:
            raise UsageError(f"Cannot list {count} nearest tokens. Ask for 1 to {_MOST_NEAREST:,}.")
        if self.tensor.full.dtype.kind != "float":
            raise UsageError(f"{self.tensor.name} holds {self.tensor.dtype} codes. Nearest tokens need real values.")
        row = self.tensor[chosen.id].numpy()
        if not (np.isfinite(row).all() and row.any()):
            fault = "all zero" if np.isfinite(row).all() else "not finite"
            raise UsageError(f"The row of {chosen.label} is {fault}, so no token is near it. Choose another.")
        # Rows are read across the order of storage if it is transposed, which would fetch its bytes many times.
        tensor = kept(self.tensor) if self.tensor.values.pace().order[0] else self.tensor
        wanted = _Wanted(chosen.id, count, self.texts.gaps(tensor.shape[0]), _directions(row[None])[0])
        found = reduced(_Neighbours, tensor, wanted).found
        return tuple(Neighbour(**vars(self[row]), cosine=cosine) for cosine, row in found)


def token_rows(checkpoint: Checkpoint, tensor: Tensor) -> TokenRows:
    if not anatomy.is_token_table(tensor.info):
        known = [name for name in anatomy.embedding_and_head(checkpoint.names) if name and name != tensor.name]
        hint = f"Choose {' or '.join(known)}." if known else "This checkpoint has neither under a known name."
        raise UsageError(f"The rows of {tensor.name} are not tokens: only an embedding's and a head's are. {hint}")
    tokenizer = tokenizer_files.load(checkpoint.files)
    if not tokenizer or not tokenizer.texts:
        raise UsageError(
            f"{checkpoint.title} has no vocabulary that can be read. Put tokenizer.json, vocab.json, vocab.txt or a "
            "SentencePiece model beside the weights."
        )
    if 2 * (rows := tensor.info.shape[0]) < len(tokenizer.texts):
        raise UsageError(
            f"{tensor.name} has {rows:,} rows and {tokenizer.origin} has {len(tokenizer.texts):,} tokens, "
            "so its rows are not those tokens."
        )
    return TokenRows(replace(tensor, selection=None), TokenTexts(tokenizer))


def of_checkpoint(checkpoint: Checkpoint, name: str | None) -> TokenRows:
    """With no `name`, of its embedding. A remote one is fetched once, however many tokens are asked about."""
    if not (name := name or next(filter(None, anatomy.embedding_and_head(checkpoint.names)), None)):
        raise UsageError(f"{checkpoint.title} has no embedding or head under a known name, so no rows are tokens.")
    tensor = checkpoint[name]
    return token_rows(checkpoint, kept(tensor) if is_remote(tensor) else tensor)


def token_rows_if_any(checkpoint: Checkpoint, tensor: Tensor) -> TokenRows | None:
    """For labels that nobody asked for, whose lack must not keep the values from being shown."""
    try:
        return token_rows(checkpoint, tensor)
    except UsageError:
        return None
    except (FormatError, LimitError, SourceError) as error:
        tensor.job.warn(f"The rows are shown without their tokens. {error}")
        return None


def rows_of(tensor: Tensor) -> range:
    """The rows of the whole tensor that a slice of it holds."""
    rows = next(item for item in tensor.indices.items if item is not None)
    return rows if isinstance(rows, range) else range(rows, rows + 1)


@dataclass(frozen=True)
class _Wanted:
    row: int
    count: int
    gaps: tuple[tuple[int, int], ...]
    """Runs of rows that have no token."""
    direction: Array = field(repr=False)


@dataclass
class _Nearest(Plain):
    count: int = 0
    found: list[tuple[float, int]] = field(default_factory=list)

    def merge(self, other: "_Nearest") -> None:
        self.found = sorted([*self.found, *other.found], key=lambda each: (-each[0], each[1]))[: self.count]


class _Neighbours(OfOneTensor[_Wanted, _Nearest, _Nearest]):
    result = _Nearest
    label = "Reading {size} of {subjects} for the nearest tokens"

    def choose_windows(self) -> Sequence[Window]:
        return self.whole_rows(self.values.shape[1])

    def examine(self, window: Window) -> _Nearest:
        wanted, values, first = self.subject.given, self.values.read(window, self.job), window[0].start
        step = max(_PIECE // values.shape[1], 1)
        pieces = (_directions(values[start : start + step]) for start in range(0, len(values), step))
        cosines = np.concatenate([np.einsum("ij,j->i", piece, wanted.direction) for piece in pieces]).clip(-1, 1)
        for start, stop in (*wanted.gaps, (wanted.row, wanted.row + 1)):
            cosines[max(start - first, 0) : max(stop - first, 0)] = np.nan
        best = np.argsort(-cosines, kind="stable")[: wanted.count].tolist()
        return _Nearest(wanted.count, [(float(cosines[at]), first + at) for at in best if not np.isnan(cosines[at])])

    def finish(self, merged: _Nearest) -> _Nearest:
        return merged


def _directions(rows: Array) -> Array:
    """Each row at length one, or NaN if it has no direction."""
    with np.errstate(all="ignore"):
        wide = dtypes.to_real(rows).astype(np.float64)
        wide /= np.abs(wide).max(axis=1, keepdims=True)
        return np.asarray(wide / np.sqrt(np.einsum("ij,ij->i", wide, wide))[:, None])
