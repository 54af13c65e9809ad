"""The options of `show` that look closer: singular values, quantisation loss and tokens."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.cli.console import warn
from inspector.core import words
from inspector.models import anatomy
from inspector.operations.show import corner
from inspector.render.documents import Document

if TYPE_CHECKING:
    from inspector.operations.closer.tokens import TokenRows

_LARGE_BYTES = 300_000_000

Spectrum = Annotated[
    int | None, typer.Option(metavar="K", min=1, help="Add the K leading singular values and the stable rank.")
]
Loss = Annotated[
    bool, typer.Option("--quantisation-loss", help="Add what it would lose as FP8, int8, int4, FP4, Q8_0 and Q4_0.")
]
Along = Annotated[
    Literal["rows", "columns"] | None, typer.Option(help="Which way the groups of --quantisation-loss run.")
]
Token = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help='Show an embedding\'s row for this token, such as " cat".'),
]
Nearest = Annotated[int | None, typer.Option(metavar="N", min=1, help="Add the N tokens nearest to that row.")]
Tokens = Annotated[
    bool | None,
    typer.Option("--tokens/--no-tokens", help="Label an embedding's rows. On by default, except in JSON."),
]


class Look:
    """Most calls of `show` ask for none of this, and then none of it is imported."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        part: str,
        spectrum: int | None,
        loss: bool,
        token: str | None,
        nearest: int | None,
        labels: bool | None,
        along: str | None = None,
    ) -> None:
        along = along or ("rows" if loss else None)
        may_label = labels is None and anatomy.is_token_table(checkpoint[name].info)
        if not (spectrum or along or token is not None or nearest or labels or may_label):
            self._look, self.tensor = None, checkpoint[name][part]
            return
        from inspector.operations.closer import look

        self._look = look.Look(checkpoint, name, part, look.Asked(spectrum, along, token, nearest, labels))
        self.tensor = self._look.tensor
        if (nbytes := self._look.bytes_to_fetch) > _LARGE_BYTES:
            warn([f"This reads all {words.size(nbytes)} of {self.tensor.name}, unless the answer is cached."])

    @property
    def rows(self) -> "TokenRows | None":
        return self._look.rows if self._look else None

    def run(self) -> tuple[Document, list[str]]:
        """What it adds to the JSON, and to the text."""
        if not self._look:
            return {}, []
        from inspector.render import closer

        result = self._look.run()
        first = corner(self.tensor, 32 if self.tensor.selection else 5, 4) if result.tokens else None
        return closer.document(result), list(closer.lines(result, first))
