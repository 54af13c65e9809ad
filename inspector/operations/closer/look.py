"""The closer looks that `show` was asked for, sharing one copy of the tensor."""

from dataclasses import dataclass

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.kept import bytes_to_fetch, kept
from inspector.checkpoint.tensor import Tensor
from inspector.errors import UsageError
from inspector.models.text.token_texts import Token
from inspector.operations.closer import loss, spectrum, tokens
from inspector.operations.closer.single import named
from inspector.operations.closer.tokens import Neighbour, TokenRows

_MOST_TOKENS = 1000


@dataclass(frozen=True)
class Asked:
    spectrum: int | None = None
    loss_along: str | None = None
    token: str | None = None
    nearest: int | None = None
    labels: bool | None = None
    """None labels the rows if they are tokens and the vocabulary can be had."""


@dataclass(frozen=True)
class Closer:
    spectrum: spectrum.Spectrum | None
    quantisation_loss: loss.QuantisationLoss | None
    tokens: tuple[Token, ...] | None
    """Of the first rows that are shown."""
    nearest: tuple[Neighbour, ...] | None


class Look:
    """Made before any value is read, so that a question that cannot be answered costs nothing."""

    def __init__(self, checkpoint: Checkpoint, name: str, part: str, asked: Asked) -> None:
        self._asked, tensor = asked, checkpoint[name]
        self.rows: TokenRows | None = None
        if asked.labels or asked.token is not None or asked.nearest is not None:
            self.rows = tokens.token_rows(checkpoint, tensor)
            tensor = tensor if asked.token is None else tensor[self.rows.find(asked.token).id]
        tensor = tensor[part]
        if asked.spectrum is not None:
            spectrum.split_for(tensor, asked.spectrum)
        if asked.loss_along:
            loss.length_along(tensor, asked.loss_along)
        if asked.nearest is not None and len(tokens.rows_of(tensor)) != 1:
            raise UsageError(f"Nearest tokens are those of one row, and {named(tensor)} is not one. Add --token TEXT.")
        if not self.rows and asked.labels is None:
            self.rows = tokens.token_rows_if_any(checkpoint, tensor)
        self.tensor: Tensor = kept(tensor) if asked.spectrum or asked.loss_along else tensor

    @property
    def bytes_to_fetch(self) -> int:
        """Over a network, for the closer looks. Nothing if they are only labels."""
        if self.rows and self._asked.nearest:
            return bytes_to_fetch(self.rows.tensor)
        return bytes_to_fetch(self.tensor) if self._asked.spectrum or self._asked.loss_along else 0

    def run(self) -> Closer:
        asked, tensor, rows = self._asked, self.tensor, self.rows
        shown = tokens.rows_of(tensor)[:_MOST_TOKENS] if rows else range(0)
        return Closer(
            spectrum.spectrum(tensor, asked.spectrum) if asked.spectrum else None,
            loss.quantisation_loss(tensor, asked.loss_along) if asked.loss_along else None,
            tuple(map(rows.__getitem__, shown)) if rows else None,
            rows.nearest(shown[0], asked.nearest) if rows and asked.nearest is not None else None,
        )
