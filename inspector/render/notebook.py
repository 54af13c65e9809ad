"""The app's views as the output of a notebook's cell: no script, nothing loaded, and no style that leaves the cell."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint, TensorList
from inspector.checkpoint.tensor import Tensor
from inspector.core.manifest import Table
from inspector.errors import BudgetError
from inspector.operations import show
from inspector.operations.channels.result import Channels
from inspector.operations.check.result import Check
from inspector.operations.closer.loss import QuantisationLoss
from inspector.operations.closer.spectrum import Spectrum
from inspector.operations.convert.result import Conversion
from inspector.operations.diff.result import Diff
from inspector.operations.history.result import History
from inspector.operations.info.headline import headline
from inspector.operations.info.memory import Memory
from inspector.operations.info.overview import Overview
from inspector.operations.info.quants import Quants
from inspector.operations.scan.result import Scan
from inspector.operations.trace.comparison import TraceDiff
from inspector.render import closer, frames, profiles
from inspector.render.html import render, static
from inspector.stats.result import Stats

frame = frames.frame

_ROWS = 100
_REMOTE_BYTES, _LOCAL_BYTES = 4 << 20, 256 << 20
"""The largest tensor whose statistics are read unasked."""
_FOR_SCRIPTS = re.compile(r' data-(?:cells|value|action)="[^"<>]*"')


def html(shown: Any) -> str:
    return render("notebook", "cell", _FOR_SCRIPTS.sub("", _view(shown)), _style()).strip()


def _view(shown: Any) -> str:
    match shown:
        case Tensor():
            return _tensor(shown)
        case Stats():
            return render("notebook", "stats", shown)
        case Channels():
            return render("profiles", "alone", shown, profiles.alone(shown))
        case Spectrum():
            return render("closer", "spectrum", closer.chart(shown), ())
        case QuantisationLoss():
            cells = list(map(closer.loss_cells, shown.formats))
            return render("closer", "loss", shown, closer.LOSS_COLUMNS, cells, has_columns=False)
        case Checkpoint():
            return _checkpoint(shown)
        case TensorList():
            rows = [(info.name, info.shape, info.kind, info.nbytes) for info in shown.tensors]
            return render("notebook", "listing", shown.source, None, shown.findings, _tensors(rows), _ROWS)
        case Overview():
            return render("notebook", "info", shown, _ROWS)
        case Memory():
            return render("memory", "card", shown)
        case Quants():
            return render("memory", "quants", shown.quants, shown.context)
        case Check():
            return render("check", "report", shown)
        case Scan():
            return render("notebook", "scan", shown, _ROWS)
        case Diff():
            return render("notebook", "diff", shown, _ROWS)
        case History():
            return render("history", "report", shown)
        case Conversion():
            return render("notebook", "conversion", shown)
        case TraceDiff():
            return render("trace", "report", shown)
    raise TypeError(f"{type(shown).__name__} has no view")


def _tensors(rows: list[Any]) -> Table:
    return Table("tensors", "Tensors", ("name", "shape", "dtype", "nbytes"), rows)


def _checkpoint(checkpoint: Checkpoint) -> str:
    """Of a remote model, only the headers that have been read already."""
    if not checkpoint.is_remote:
        checkpoint.files.read_headers()
    known = ((name, checkpoint.known_info(name)) for name in checkpoint)
    rows = [(name, info.shape, info.kind, info.nbytes) if info else (name, None, None, None) for name, info in known]
    table = _tensors(rows)
    if not checkpoint.files.all_read:
        table = replace(table, title="Tensors (listing() reads the other headers)")
    return render(
        "notebook", "listing", checkpoint.source, headline(checkpoint), checkpoint.known_findings(), table, _ROWS
    )


def _tensor(tensor: Tensor) -> str:
    if tensor.info.problem:
        return render("notebook", "tensor", tensor, None, None)
    most = _REMOTE_BYTES if any(file.link.waits for file in tensor.files) else _LOCAL_BYTES
    corner, survey = None, None
    # A thin slice may lie scattered over far more bytes than its own.
    with suppress(BudgetError), tensor.job.limited(2 * most):
        survey = tensor.cached_survey()
        corner = show.corner(tensor, 10, 10)
        if not survey and tensor.nbytes <= most:
            survey = tensor.survey()
    return render("notebook", "tensor", tensor, corner, survey)


@cache
def _style() -> str:
    """The prefix keeps each rule inside, and outweighs the notebook's own rules for tables and headings."""
    rules = re.sub(r"/\*.*?\*/", "", static("views.css") + static("notebook.css"), flags=re.DOTALL)
    return " ".join(re.sub(r"\.wi(?![\w-])", "div.wi-notebook .wi", rules).split())
