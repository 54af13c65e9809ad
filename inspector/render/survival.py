"""How much of a fine-tune survived: by layer in words, as a map, and as JSON."""

from collections import defaultdict

from inspector.core import names
from inspector.core.manifest import Table
from inspector.operations.diff.result import Diff, Pair
from inspector.operations.diff.survival.result import WORDS, Carried, LayerSurvival, figure, label
from inspector.render import maps
from inspector.render.documents import Document, plain

_COLOURS: dict[Carried, str] = {
    "all": "rgb(22 163 74 / 55%)",
    "undecided": "rgb(128 134 150 / 35%)",
    "part": "rgb(245 158 11 / 80%)",
    "more": "rgb(56 152 236 / 70%)",
    "twice": "rgb(124 58 237 / 75%)",
    "opposite": "rgb(224 40 235 / 75%)",
    "none": "rgb(220 38 38 / 85%)",
}


def table(result: Diff) -> Table:
    """One row for the layers of a series that come to the same word."""
    groups: dict[tuple[str, Carried], list[LayerSurvival]] = defaultdict(list)
    for each in result.fine_tune.layers if result.fine_tune else ():
        groups[names.series_of(f"{each.layer}."), each.carried].append(each)
    rows = [
        (label([each.layer for each in found], 40), WORDS[word], _range(found)) for (_, word), found in groups.items()
    ]
    return Table("survival", "How much of the fine-tune B carries", ("layers", "carries", "share"), rows)


def _range(layers: list[LayerSurvival]) -> str:
    low, high = (figure(pick(each.survival for each in layers), 0) for pick in (min, max))
    margin = max(each.margin for each in layers)
    return figure(layers[0].survival, margin) if low == high else f"{low} to {figure(float(high), margin)}"


def of_pair(pair: Pair) -> str:
    if pair.survival is None or pair.carried is None:
        return ""
    return f"{WORDS[pair.carried]} ({figure(pair.survival, pair.survival_margin or 0)})"


def tone(carried: str) -> str:
    return {WORDS["all"]: "good", WORDS["undecided"]: "note"}.get(carried, "error")


def layer_map(result: Diff) -> maps.LayerMap | None:
    """Of the parts of one tensor, the worst."""
    order = list(_COLOURS)
    pairs = sorted((order.index(p.carried), p.a, WORDS[p.carried]) for p in result.pairs if p.carried)
    colours = {WORDS[word]: colour for word, colour in _COLOURS.items()}
    return maps.of_kinds({name: word for _, name, word in pairs}, colours)


def fields(result: Diff) -> Document:
    """All are null, or empty, without a base."""
    found = result.fine_tune
    return {
        "survival": plain(result.survival),
        "survival_margin": plain(found.margin) if found else None,
        "carried": found.carried if found else None,
        "survival_by_layer": plain(found.layers) if found else [],
    }
