"""Repeats on the original's tensors what a family's record says that llama.cpp's converter does."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from inspector.core import words
from inspector.core.dtypes import Array
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.core.views import as_float32
from inspector.core.windows import Values, Window
from inspector.errors import SliceError
from inspector.models.llama_cpp import transforms
from inspector.models.llama_cpp.transforms import Drop, Sizes, Step, Transform
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Operand
from inspector.operations.diff.values.rearranged import Grouped, Picked

TRANSFORM_NOT_REPEATED = Rule(
    "transform-not-repeated",
    "warning",
    "values",
    "A transform of llama.cpp's converter needs a size or a token that is not known, or does not fit.",
    "The tensors show as different, whether or not they are.",
    "Put the config and the tokenizer beside the original's weights.",
)
DROPPED_IN_USE = Rule(
    "dropped-in-use",
    "warning",
    "values",
    "llama.cpp's converter always leaves out a tensor that this model uses.",
    "The GGUF holds what the converter writes, but that head's output is not the original's.",
    "Compare that output in both runtimes before relying on it.",
)

_GGUF_KEYS = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "head_dim": "attention.key_length",
    "rotary_dim": "rope.dimension_count",
    "v_head_dim": "attention.value_length_mla",
    "n_groups": "ssm.group_count",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
}
_LAST_BITS = 4 * float(np.finfo(np.float32).eps)


def sizes_of(config: Mapping[str, Any], metadata: Mapping[str, Any], prefix: str) -> Sizes:
    """The original's config decides, so that a GGUF cannot vouch for its own layout. Its keys only fill the gaps."""
    stated = {key: metadata.get(f"{prefix}.{theirs}") for key, theirs in _GGUF_KEYS.items()}
    given = (*stated.items(), ("n_groups", config.get("mamba_n_groups")), *config.items())
    return {key: value for key, value in given if type(value) is int and value >= 0}


@dataclass(frozen=True)
class Repeater:
    """Both sides already have GGUF's names."""

    original: Side
    converted: Side
    sizes: Sizes
    token_ids: Callable[[], Mapping[str, int]]

    def repeat(self, listed: Sequence[Transform]) -> Iterator[Finding]:
        failures: dict[str, list[str]] = {}
        left, theirs = self.original.left, self.converted.left
        for transform in (each for each in listed if not each.target):
            for key in filter(re.compile(transform.source).search, list(left)):
                left[key] = self._tried(transform, left[key], key, failures) or left[key]
        cuts = [(each, re.compile(each.source)) for each in listed if each.target]
        for key, operand in list(left.items()):
            targets = {source.sub(each.target, key): each for each, source in cuts if source.search(key)}
            if all(target == key or target not in theirs or target in left for target in targets):
                continue
            # A piece that the GGUF lacks is made too, and is then missed. Where two names are possible, one is enough.
            found = [each.steps for target, each in targets.items() if target in theirs]
            targets = {target: each for target, each in targets.items() if target in theirs or each.steps not in found}
            pieces = {target: self._tried(each, operand, target, failures) for target, each in targets.items()}
            if all(pieces.values()):
                if key not in theirs and not any(each.kept for each in targets.values()):
                    del left[key]
                left.update((target, _as_part(piece, target, operand)) for target, piece in pieces.items() if piece)
        for why, stored in failures.items():
            yield TRANSFORM_NOT_REPEATED.found(f"{why}, for {words.some(list(dict.fromkeys(stored)))}.")

    def _tried(
        self, transform: Transform, operand: Operand, key: str, failures: dict[str, list[str]]
    ) -> Operand | None:
        try:
            for step in transform.steps:
                operand = self._stepped(operand, step, key, transform.label)
        except KeyError as error:
            why = f"{error.args[0]} is not known"
        except ValueError as error:
            why = str(error)
        else:
            return operand
        failures.setdefault(f"The converter's “{transform.label}” was not repeated: {why}", []).append(operand.name)
        return None

    def _stepped(self, operand: Operand, step: Step, key: str, label: str) -> Operand:
        if not operand.count or not operand.shape:
            raise ValueError("the tensor has no rows")
        match step:
            case transforms.Pick(order, axis) if axis < len(operand.shape):
                return _picked(operand, axis, order(operand.shape[axis], self.sizes), label)
            case transforms.Part(number, parts):
                width = transforms.divided(operand.shape[0], parts)
                return operand.sliced(slice(number * width, (number + 1) * width), label)
            case transforms.Tokens(texts):
                rows = [self.token_ids()[text] for text in texts]
                return _picked(operand, 0, [range(row, row + 1) for row in rows], label)
            case transforms.Group(size):
                transforms.divided(operand.shape[0], self.sizes[size])
                return operand.through(Grouped(operand.values, self.sizes[size]), label)
            case transforms.Index(index):
                try:
                    return operand.sliced(index, label)
                except SliceError:
                    pass
            case transforms.Transpose() if len(operand.shape) > 1:
                return operand.transposed(label)
            case transforms.AddOne():
                return plus_one(operand)
            case transforms.NegatedExp():
                return operand.changed(partial(_negated_exp, _shaped_as(self.converted.left.get(key), operand)), label)
        raise ValueError(f"it does not fit the shape {words.shape(operand.shape)}")


def plus_one(operand: Operand) -> Operand:
    """Adding repeats the converter's rounding exactly; subtracting could not undo it."""
    return operand.changed(lambda values, *_: values + np.float32(1), "norm + 1")


def _as_part(piece: Operand, target: str, whole: Operand) -> Operand:
    return piece if piece is whole else replace(piece, part=f"as {target}")


def _picked(operand: Operand, axis: int, runs: list[range], label: str) -> Operand:
    if not all(run and run[0] >= 0 and run[-1] < operand.shape[axis] for run in runs):
        raise ValueError(f"it does not fit the shape {words.shape(operand.shape)}")
    if len(runs) > 1:
        return operand.through(Picked(operand.values, axis, tuple(runs)), label)
    return operand.sliced((*[slice(None)] * axis, slice(runs[0].start, runs[0].stop, runs[0].step)), label)


def _shaped_as(partner: Operand | None, operand: Operand) -> Values | None:
    if partner and partner.shape == (*operand.shape, 1):
        partner = partner.sliced((..., 0))
    return partner.values if partner and partner.shape == operand.shape else None


def _negated_exp(partner: Values | None, values: Array, window: Window, job: Job) -> Array:
    """No two libraries round exp alike, so a stored value that differs only in its last bits is taken as the result."""
    with np.errstate(all="ignore"):
        exact = as_float32(-np.exp(values.astype(np.float64)))
        if partner is None:
            return exact
        stored = as_float32(partner.read(window, job))
        return np.where(np.isclose(stored, exact, rtol=_LAST_BITS, atol=0), stored, exact)


def drop(listed: Sequence[Drop], original: Side, converted: Side) -> Iterator[Finding]:
    """What the GGUF holds after all is still compared."""
    for each in listed:
        absent = (key for key in original.left if key not in converted.left)
        dropped = original.set_aside(key for key in absent if re.search(each.names, original.left[key].name))
        if dropped and each.used_by and (users := [name for name in original.all if re.search(each.used_by, name)]):
            message = f"The converter leaves out {each.label}, through which the original feeds {words.some(users)}."
            yield DROPPED_IN_USE.found(message, dropped[0])
