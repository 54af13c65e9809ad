"""The part of the tensor view that unfolds on request: singular values, quantisation loss and tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from inspector.checkpoint import kept
from inspector.checkpoint.tensor import Tensor
from inspector.core import words
from inspector.core.job import Job
from inspector.errors import InspectorError, QuotaError, UsageError
from inspector.operations.closer import loss, spectrum, tokens
from inspector.operations.closer.tokens import TokenRows
from inspector.render import closer, facts
from inspector.render.html import render
from inspector.web.page import BLANK, Page, Step, notice
from inspector.web.runner import Task, Updates
from inspector.web.visitor import Opened, Visitor

_COUNTS, _NEIGHBOURS, _LONGEST_TEXT = (16, 64, 256), 20, 300
_LANE = "closer"


@dataclass(eq=False)
class _Remembered:
    """What outlasts a change of slice: the vocabulary, and the one copy of values that a visitor may have."""

    of: tuple[str, bool]
    rows: TokenRows | None = None
    copy: Tensor | None = None


class CloserLooks:
    def __init__(self, page: Page, take_slice: Callable[[Visitor, str], Step]) -> None:
        self._page, self._take_slice = page, take_slice
        self.panels: list[Any] = []
        page.actions.update(
            {
                "spectrum": self._spectrum,
                "loss": self._loss,
                "find-token": self._find,
                "token-row": lambda visitor, row: take_slice(visitor, str(int(row))),
                "nearest": self._nearest,
            }
        )

    def build_finder(self) -> None:
        self._finder, self._found = self._page.panel("finder"), self._page.panel("found")
        self.panels += [self._finder, self._found]

    def build_offers(self) -> None:
        self._offers, self._answer = self._page.panel("offers"), self._page.panel("closer")
        self.panels += [self._offers, self._answer]

    def cleared(self, visitor: Visitor) -> Updates:
        """Another tensor or slice is about to be shown."""
        visitor.dismiss(_LANE)
        return dict.fromkeys(self.panels, BLANK)

    def offered(self, opened: Opened, tensor: Tensor) -> Updates:
        is_real = tensor.count > 1 and tensor.full.dtype.kind != "complex"
        has_spectrum, has_loss = is_real and tensor.ndim > 1, is_real and tensor.full.dtype.kind == "float"
        if not (has_spectrum or has_loss):
            return {}
        return {self._offers: render("closer", "offers", has_spectrum, has_loss, _cost(opened, tensor))}

    def token_rows(self, opened: Opened, tensor: Tensor) -> TokenRows | None:
        remembered = _remembered(opened, tensor)
        remembered.rows = remembered.rows or tokens.token_rows_if_any(opened.checkpoint.using(tensor.job), tensor)
        return remembered.rows

    def finder(self, opened: Opened, rows: TokenRows, tensor: Tensor) -> Updates:
        shown, labels = tokens.rows_of(tensor), closer.labels_for_the_heatmap(rows, tensor)
        token = rows[shown[0]] if len(shown) == 1 else None
        return {self._finder: render("closer", "finder", labels, token, _cost(opened, rows.tensor))}

    def _spectrum(self, visitor: Visitor, count: Any) -> Task:
        wanted = min(max(int(count), 1), _COUNTS[-1])

        def answer(tensor: Tensor) -> str:
            result = spectrum.spectrum(tensor, wanted)
            counts = sorted({min(each, *result.matrix) for each in _COUNTS})
            return render("closer", "spectrum", closer.chart(result), counts)

        return self._task(visitor, self._answer, "Finding the singular values", answer, "--spectrum", str(wanted))

    def _loss(self, visitor: Visitor, given: Any) -> Task:
        along = "columns" if given == "columns" else "rows"

        def answer(tensor: Tensor) -> str:
            result = loss.quantisation_loss(tensor, along)
            cells = list(map(closer.loss_cells, result.formats))
            return render("closer", "loss", result, closer.LOSS_COLUMNS, cells, loss.has_columns(tensor))

        return self._task(
            visitor, self._answer, "Rounding it in each format", answer, "--quantisation-loss", "--along", along
        )

    def _find(self, visitor: Visitor, typed: Any) -> Step:
        text = str(typed)[:_LONGEST_TEXT]
        found = _rows(visitor).search(text, 40) if text else []
        if len(found) == 1:
            return self._take_slice(visitor, str(found[0].id))
        return {self._found: render("closer", "matches", found, text) if text else BLANK}

    def _nearest(self, visitor: Visitor, row: Any) -> Task:
        rows = _rows(visitor)
        token = rows[int(row)]

        def answer(whole: Tensor) -> str:
            return render("closer", "nearest", token, replace(rows, tensor=whole).nearest(token.id, _NEIGHBOURS))

        options = "--nearest", str(_NEIGHBOURS)
        return self._task(visitor, self._found, "Comparing it with every row", answer, *options, of=rows.tensor)

    def _task(
        self,
        visitor: Visitor,
        where: Any,
        doing: str,
        answer: Callable[[Tensor], str],
        *options: str,
        of: Tensor | None = None,
    ) -> Task:
        opened = visitor.require_opened()
        shown = _shown(opened)
        # The new job takes the lane, and the old one's panel would go on waiting.
        left_waiting = opened.results.get("closer panel") if _LANE in visitor.jobs else None
        opened.results["closer panel"] = where

        def work(job: Job) -> Iterator[Updates]:
            yield ({left_waiting: BLANK} if left_waiting else {}) | {where: render("closer", "waiting", doing)}
            updates = {where: answer(_copied(visitor, (of or shown).using(job)))} | self.offered(opened, shown)
            rows = _remembered(opened, shown).rows
            yield updates | (self.finder(opened, rows, shown) if rows and of else {})

        def failed(error: InspectorError) -> Updates:
            return {where: notice(error)}

        view = facts.view(opened.part, opened.checkpoint.raw)
        return Task(_LANE, work, failed, facts.job_command("show", [opened.typed, opened.name], None, *view, *options))


def _shown(opened: Opened) -> Tensor:
    if not isinstance(tensor := opened.results.get("tensor"), Tensor):
        raise UsageError("Pick a tensor from the list first.")
    return tensor


def _remembered(opened: Opened, tensor: Tensor) -> _Remembered:
    known, of = opened.results.get("closer"), (tensor.name, opened.checkpoint.raw)
    if not isinstance(known, _Remembered) or known.of != of:
        known = opened.results["closer"] = _Remembered(of)
    return known


def _rows(visitor: Visitor) -> TokenRows:
    opened = visitor.require_opened()
    if not (rows := _remembered(opened, _shown(opened)).rows):
        raise UsageError("Pick an embedding or a head from the list first.")
    return rows


def _copy_of(opened: Opened, tensor: Tensor) -> Tensor | None:
    copy = _remembered(opened, tensor).copy
    return copy.using(tensor.job) if copy and copy.selection == tensor.selection else None


def _cost(opened: Opened, tensor: Tensor) -> int:
    return kept.bytes_to_fetch(_copy_of(opened, tensor) or tensor)


def _copied(visitor: Visitor, tensor: Tensor) -> Tensor:
    """On one's own machine a remote tensor's copy serves the next question too. A public server keeps none."""
    opened = visitor.require_opened()
    copy, most = _copy_of(opened, tensor) or kept.kept(tensor), visitor.settings.limits.export_bytes
    if most is not None and (nbytes := kept.bytes_on_disk(copy)) > most:
        raise QuotaError(
            f"That needs a temporary copy of {words.size(nbytes)}, and this server's limit is {words.size(most)}. "
            "Take a slice."
        )
    if kept.is_remote(tensor) and not visitor.settings.public:
        _remembered(opened, tensor).copy = copy
    return copy
