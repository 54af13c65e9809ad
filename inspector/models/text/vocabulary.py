"""The text of each token that is in use, for naming rows."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.errors import FormatError, LimitError
from inspector.models.text import tokenizer_files

_SPARE = re.compile(
    r"[<\[].*(unused|reserved|extra_|placeholder|dummy|pad|special_?\d|control_\d).*[>\]]|madeupword\d+", re.IGNORECASE
)


@dataclass(frozen=True)
class Vocabulary:
    texts: Mapping[int, str]

    def is_spare(self, token: int) -> bool:
        """Padding past the last token, or a slot that the tokenizer itself marks as unused."""
        return token not in self.texts or looks_spare(self.texts[token])


def looks_spare(text: str) -> bool:
    return bool(_SPARE.fullmatch(text[:100]))


def load(checkpoint: Checkpoint) -> Vocabulary | None:
    """None too if it is damaged or past the budget, which `check` reports."""
    try:
        tokenizer = tokenizer_files.load(checkpoint.files)
    except (FormatError, LimitError):
        return None
    if not tokenizer or not tokenizer.texts:
        return None
    return Vocabulary({token: text for token, text in tokenizer.texts.items() if token not in tokenizer.unused})
