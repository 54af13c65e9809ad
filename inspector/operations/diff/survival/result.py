"""How much of A's change from the base B carries: ⟨B - base, A - base⟩ / ‖A - base‖²."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from inspector.core import names, words

Carried = Literal["all", "none", "part", "twice", "more", "opposite", "uneven", "undecided"]
WORDS: dict[Carried, str] = {
    "all": "all of it",
    "none": "none",
    "part": "part of it",
    "twice": "twice",
    "more": "more than all",
    "opposite": "the opposite",
    "uneven": "uneven",
    "undecided": "cannot tell",
}
_SENTENCES: dict[Carried, str] = {
    "all": "The fine-tune survived: B carries all of it",
    "none": "The fine-tune is lost: B carries none of it",
    "part": "B carries only part of the fine-tune",
    "twice": "B carries the fine-tune twice",
    "more": "B carries more than the whole fine-tune",
    "opposite": "B carries the opposite of the fine-tune",
    "uneven": "The fine-tune did not survive everywhere",
    "undecided": "Whether the fine-tune survived cannot be told",
}


def figure(share: float, margin: float) -> str:
    """`0.98 ± 0.03`, or the share alone where the margin would show as zero."""
    shown = f"{round(share, 2) + 0.0:.2f}"
    return shown if margin < 0.005 else f"{shown} ± {margin:.2f}"


def label(found: Sequence[str], most: int = 3) -> str:
    """Layers or tensors, with the numbers of each series folded."""
    return words.some([series.label.removesuffix(".") for series in names.series(f"{each}." for each in found)], most)


@dataclass(frozen=True)
class LayerSurvival:
    """A numbered layer, or a module outside them. `pairs` counts those that A has changed."""

    layer: str
    pairs: int
    survival: float
    margin: float
    carried: Carried


@dataclass(frozen=True)
class Survival:
    """`carried` is `uneven` where layers or tensors disagree, whatever the overall `share` is."""

    share: float | None
    margin: float | None
    carried: Carried
    layers: tuple[LayerSurvival, ...] = ()

    @property
    def sentence(self) -> str:
        measured = "" if self.share is None else f" (survival {figure(self.share, self.margin or 0)})"
        return f"{_SENTENCES[self.carried]}{measured}."
