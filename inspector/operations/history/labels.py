"""What a checkpoint's name says of its place in a run."""

import re
from decimal import Decimal

from inspector.core import names

_UNITS = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_UNIT = r"[kKMBT](?![a-zA-Z])"
_AMOUNT = rf"(\d{{1,15}}(?:\.\d{{1,3}}(?={_UNIT}))?)(?!\d|\.\d)({_UNIT}|)"
_COUNT = rf"[-_= ]?{_AMOUNT}"
_STEP = re.compile(rf"(?i:steps?|iter(?:ation)?s?|updates?|(?<![a-z])ba(?:tch)?){_COUNT}")
_SAVE = re.compile(rf"(?i:checkpoint|ckpt|chkpt|snapshot){_COUNT}")
_EPOCH = re.compile(rf"(?i:epoch|(?<![a-z])ep){_COUNT}")
_STAGE = re.compile(r"(?i:stage|phase)[-_= ]?(\d{1,9})")
_LAST_INTEGER = re.compile(rf"(?<!\d)(?<!\d\.){_AMOUNT}\D*$")
_SCORES = re.compile(r"(?<=\d)([-_]+([a-zA-Z_]+[-=]?)?(\d+\.\d+|nan|inf))+$")
"""What follows the epoch in Keras's `weights.07-0.31`."""
_SUFFIX = re.compile(r"(\.[a-zA-Z][a-zA-Z0-9]*)+$")
_FIGURE = re.compile(r"\d+(\.\d+)?(e-?\d+)?[kKMBT]?|(?<=[-_=])(nan|inf)(?![a-z])")
_COPY = re.compile(r"(?<![a-z])(last|latest|final|best|main|master)(?![a-z])", re.IGNORECASE)
_END = re.compile(r"(?<![a-z])(last|latest|final)(?![a-z])", re.IGNORECASE)
_EXPORT = re.compile(r"(adapter_|(diffusion_)?pytorch_)?model(\.[a-z0-9]+)+|model-\d+-of-\d+\.safetensors")
_STATE = re.compile(r"(?<![a-z])(optim[a-z]*|opt|rng|sched[a-z]*|scaler|training_args)(?![a-z])", re.IGNORECASE)
_ASIDE = re.compile(r"(?<![a-z])(ema|tmp|temp|best)(?![a-z])", re.IGNORECASE)


def _count(pattern: re.Pattern[str], label: str) -> int | None:
    match = pattern.search(label)
    return match and int(Decimal(match[1]) * _UNITS[match[2]])


def marked_number(label: str) -> int | None:
    """A number that the name itself calls a step, a checkpoint or an epoch."""
    counts = (_count(pattern, label) for pattern in (_STEP, _SAVE, _EPOCH))
    bare = re.fullmatch(r"\d{1,15}", _SUFFIX.sub("", label))
    return next((count for count in counts if count is not None), bare and int(bare[0]))


def number(label: str) -> int | None:
    marked = marked_number(label)
    return _count(_LAST_INTEGER, _SCORES.sub("", _SUFFIX.sub("", label))) if marked is None else marked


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


def is_end(label: str) -> bool:
    """A copy that trainers save when they stop, or keep up to date: no older than the newest step, as a rule."""
    return bool(_END.search(label) or _EXPORT.fullmatch(label)) and marked_number(label) is None and not is_aside(label)


def is_state(label: str) -> bool:
    return bool(_STATE.search(label))


def is_aside(label: str) -> bool:
    """Saved beside the weights, or not yet finished."""
    return is_state(label) or bool(_ASIDE.search(label))
