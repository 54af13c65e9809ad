"""What a checkpoint's name says of its place in a run."""

import re

from inspector.core import names

_COUNT = r"[-_= ]?(\d{1,15})(?!\d|\.\d)([kK](?![a-zA-Z]))?"
_STEP = re.compile(rf"(?i:steps?|iter(?:ation)?s?|updates?|(?<![a-z])ba(?:tch)?){_COUNT}")
_SAVE = re.compile(rf"(?i:checkpoint|ckpt|chkpt|snapshot){_COUNT}")
_EPOCH = re.compile(rf"(?i:epoch|(?<![a-z])ep){_COUNT}")
_STAGE = re.compile(r"(?i:stage|phase)[-_= ]?(\d{1,9})")
_LAST_INTEGER = re.compile(r"(?<!\d)(?<!\d\.)(\d{1,15})(?!\d|\.\d)()\D*$")
_SUFFIX = re.compile(r"(\.[a-zA-Z][a-zA-Z0-9]*)+$")
_FIGURE = re.compile(r"\d+(\.\d+)?(e-?\d+)?[kKMBT]?|(?<==)(nan|inf)")
_COPY = re.compile(r"(?<![a-z])(last|latest|final|best|main|master)(?![a-z])", re.IGNORECASE)
_STATE = re.compile(r"(?<![a-z])(optim[a-z]*|opt|rng|sched[a-z]*|scaler|training_args)(?![a-z])", re.IGNORECASE)
_ASIDE = re.compile(r"(?<![a-z])(ema|tmp|temp|best)(?![a-z])", re.IGNORECASE)


def _count(pattern: re.Pattern[str], label: str) -> int | None:
    match = pattern.search(label)
    return match and int(match[1]) * (1000 if match[2] else 1)


def marked_number(label: str) -> int | None:
    """A number that the name itself calls a step, a checkpoint or an epoch."""
    counts = (_count(pattern, label) for pattern in (_STEP, _SAVE, _EPOCH))
    bare = re.fullmatch(r"\d{1,15}", _SUFFIX.sub("", label))
    return next((count for count in counts if count is not None), bare and int(bare[0]))


def number(label: str) -> int | None:
    marked = marked_number(label)
    return _count(_LAST_INTEGER, _SUFFIX.sub("", label)) if marked is None else marked


def counts_epochs(label: str) -> bool:
    return bool(_EPOCH.search(label)) and not _STEP.search(label)


def order(label: str) -> tuple[int, int, int, str]:
    stage = _STAGE.search(label)
    return int(stage[1]) if stage else 0, _count(_EPOCH, label) or 0, number(label) or 0, names.natural_key(label)


def template(label: str) -> str:
    """The same for every name of one series."""
    return _FIGURE.sub("#", label)


def is_copy(label: str) -> bool:
    """`last`, `best` and the like: saved again, from a step that the name does not tell."""
    return bool(_COPY.search(label)) and marked_number(label) is None


def is_state(label: str) -> bool:
    return bool(_STATE.search(label))


def is_aside(label: str) -> bool:
    """Saved beside the weights, or not yet finished."""
    return is_state(label) or bool(_ASIDE.search(label))
