"""Which tensors are the state of a training run rather than weights, as far as their names tell."""

import re
from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    FIRST_MOMENT = "first moment"
    SECOND_MOMENT = "second moment"
    FACTOR = "factor of a second moment"
    MOMENTUM = "momentum"
    SQUARES = "sum or mean of squares"
    STEP = "step count"
    OTHER = "other optimiser state"
    PROGRESS = "progress of the run"


class State(NamedTuple):
    """`parameter` is a name, a number where the file has no more, or None for what belongs to the whole run.

    `key` is the optimiser's own word, such as `exp_avg`. `owner` is the prefix that one optimiser's tensors share.
    """

    kind: Kind
    parameter: str | None = None
    key: str = ""
    owner: str = ""


_TORCH_KEYS = {
    "exp_avg": Kind.FIRST_MOMENT,
    "exp_avg_sq": Kind.SECOND_MOMENT,
    "momentum_buffer": Kind.MOMENTUM,
    "step": Kind.STEP,
    **dict.fromkeys(("exp_avg_sq_row", "exp_avg_sq_col", "row_var", "col_var"), Kind.FACTOR),
    **dict.fromkeys(("max_exp_avg_sq", "square_avg", "acc_delta", "exp_inf", "sum", "variance"), Kind.SQUARES),
    **dict.fromkeys(("grad_avg", "mu_product", "RMS", "ax", "eta", "mu", "prev", "step_size"), Kind.OTHER),
    # bitsandbytes
    **dict.fromkeys(("state1", "state2", "qmap1", "qmap2", "absmax1", "absmax2"), Kind.OTHER),
}
_OPTAX_KEYS = {
    "mu": Kind.FIRST_MOMENT,
    "nu": Kind.SECOND_MOMENT,
    "trace": Kind.MOMENTUM,
    **dict.fromkeys(("v_row", "v_col"), Kind.FACTOR),
    **dict.fromkeys(("v", "nu_max", "sum_of_squares"), Kind.SQUARES),
    **dict.fromkeys(("acc_grads", "ema"), Kind.OTHER),
}
_KERAS_KEYS = {"momentum": Kind.MOMENTUM, "m": Kind.MOMENTUM, "velocity": Kind.SQUARES, "v": Kind.SQUARES}
_KERAS_ADAM_KEYS = {key: Kind.FIRST_MOMENT if key.startswith("m") else Kind.SECOND_MOMENT for key in _KERAS_KEYS}

_OPTIMISER = r"(?:\w*_)?(?:optimi[sz]ers?|optims?|opt)(?:_\w+|\d+|[DG])?"
# `opt` alone also names a model, so short words count only before `state`.
_INSIDE = re.compile(rf"(?:^|\.)(?:\w*optimi[sz]er\w*|opt_state|{_OPTIMISER}(?:\.\d+)?\.(?:state|param_groups))\.")
_TORCH = re.compile(
    r"(?P<owner>(?:.*?\.)??)state\.(?!optim)(?P<parameter>.+?)(?:\.__bnb_\w+)?"
    r"\.(?P<key>(?:\w*exp_avg\w*\.)?\w+)"
)
_OPTAX = re.compile(rf"(?P<owner>.*?opt_state\.(?:.*?\.)??)(?P<key>{'|'.join(_OPTAX_KEYS)})\.(?P<parameter>.+)")
_KERAS = re.compile(rf"(?P<owner>optimizer_weights\.[^.]+\.)(?P<parameter>.+)[._](?P<key>{'|'.join(_KERAS_KEYS)})")
_KERAS_SCALARS = {
    "iteration": re.compile(r"optimizer\.vars\.0|optimizer_weights\.(?:[^.]+\.)?iter(?:ations?)?"),
    "learning_rate": re.compile(r"optimizer\.vars\.1|optimizer_weights\.(?:[^.]+\.)?learning_rate"),
}
_COUNTERS = ("step", "count", "iter", "iteration", "iterations")
_PROGRESS = re.compile(
    r"(?:(?:app|state|train_state|trainer)\.)?(?:"
    r"(?:\w+_)?(?:rngs?|rng_states?|random_states?|schedulers?|scheduler_state(?:_dict)?)(?:\..+)?"
    r"|(?:grad_|amp_|loss_)scaler\..+|(?:callbacks|loops|dataloader|train_state)\.(?!params\.|model\.).+"
    r"|(?:.+\.)?(?:\w*metrics|seed_generator)\.(?:.+\.)?vars\.\d+"
    r"|.+\.rngs\.(?:\w+\.)?(?:count|key)(?:\.value)?"
    r"|(?:global_)?steps?|epoch|iter_num|iteration|(?:best_)?(?:val_|train_)?loss|param_groups\..+)"
)
_MAY_BE_STATE = re.compile(
    r"opt|state|rng|sched|scaler|callbacks|loops|dataloader|step|epoch|iter|loss|param_groups|vars"
)


def of(name: str) -> State | None:
    """None for a weight or a buffer of the model."""
    if not _MAY_BE_STATE.search(name):
        return None
    inside = bool(_INSIDE.search(name))
    if match := _OPTAX.fullmatch(name):
        return State(_OPTAX_KEYS[match["key"]], match["parameter"], match["key"], match["owner"])
    if (match := _TORCH.fullmatch(name)) and (inside or _is_bare_optimiser(match)):
        return State(_TORCH_KEYS.get(match["key"], Kind.OTHER), match["parameter"], match["key"], match["owner"])
    if match := _KERAS.fullmatch(name):
        kinds = _KERAS_ADAM_KEYS if "adam" in match["owner"].lower() else _KERAS_KEYS
        return State(kinds[match["key"]], match["parameter"], match["key"], match["owner"])
    if inside:
        owner, _, key = name.removesuffix(".value").rpartition(".")
        return State(Kind.STEP if key in _COUNTERS else Kind.OTHER, None, key, owner + ".")
    if _PROGRESS.fullmatch(name) and not name.endswith((".weight", ".bias", ".kernel")):
        return State(Kind.PROGRESS)
    return None


def is_state(name: str) -> bool:
    return of(name) is not None


def keras_scalar(name: str) -> str | None:
    """What a Keras optimiser's tensor is, given that it has no axes. Keras 3 only numbers these, in a fixed order."""
    return next((meaning for meaning, pattern in _KERAS_SCALARS.items() if pattern.fullmatch(name)), None)


def _is_bare_optimiser(match: re.Match[str]) -> bool:
    """Whether `state.….key` is an optimiser's, though nothing before it says so, as in a Trainer's `optimizer.pt`."""
    key, parameter = match["key"].partition(".")[0], match["parameter"]
    if parameter.endswith((".weight", ".bias")) or (parameter.isdecimal() and not match["owner"]):
        return key not in ("weight", "bias") and not key.startswith(("running_", "num_batches"))
    return key in _TORCH_KEYS and (parameter.isdecimal() or key not in ("variance", "mu", "sum", "eta"))
