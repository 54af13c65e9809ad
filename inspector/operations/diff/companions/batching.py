"""How a tokenizer pads and cuts the texts of a batch."""

from collections.abc import Iterator

from inspector.core.findings import Finding, Rule
from inspector.operations.diff.companions import values
from inspector.operations.diff.companions.side import Side
from inspector.operations.diff.companions.tokenizer_profile import SETTINGS, class_of

BATCHING_DIFFERS = Rule(
    "batching-differs",
    "warning",
    "tokenizer",
    "The tokenizers pad or cut a text at another end, or cut it at another length.",
    "Short single texts run alike, but batches and long texts do not.",
    f"Correct it in {SETTINGS}, unless that is intended.",
)

_PAD_ON_THE_RIGHT = ("pretrained", "tokenizersbackend", "gpt2", "qwen2", "bert", "distilbert", "roberta", "t5")
_UNLIMITED = 1e20
"""transformers writes 1e30 for no limit, and cuts nothing above this."""


def compare(a: Side, b: Side) -> Iterator[Finding]:
    first, second = _habits(a), _habits(b)
    for key, value in first.items():
        if key in second and value != second[key]:
            yield BATCHING_DIFFERS.found(f"{key} is {values.shown(value)} in A, and {values.shown(second[key])} in B.")


def _habits(side: Side) -> dict[str, object]:
    """Without those that are left to a class whose default is not known."""
    settings = side.document(SETTINGS)
    found: dict[str, object] = {"truncation_side": "right"}
    if class_of(side) in _PAD_ON_THE_RIGHT:
        found["padding_side"] = "right"
    found |= {key: settings[key] for key in ("padding_side", "truncation_side") if isinstance(settings.get(key), str)}
    if isinstance(length := settings.get("model_max_length"), int | float):
        found["model_max_length"] = length if length <= _UNLIMITED else None
    return found
