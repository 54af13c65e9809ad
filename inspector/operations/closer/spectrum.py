"""A tensor's leading singular values, and its stable rank."""

import json
from dataclasses import dataclass

from inspector.checkpoint.kept import fill, kept
from inspector.checkpoint.tensor import Tensor
from inspector.core import words
from inspector.core.displayed import Displayed
from inspector.errors import UsageError
from inspector.models import anatomy
from inspector.operations.closer.single import named, require_real_values
from inspector.operations.closer.size import Size, finite_size_of, size_of
from inspector.stats import singular

_MOST_APPROXIMATE = 256


@dataclass(frozen=True)
class Spectrum(Displayed):
    singular_values: tuple[float, ...]
    stable_rank: float
    """The squared Frobenius norm over the square of the largest singular value. Zero if every value is."""
    approximate: bool
    matrix: tuple[int, int]
    """The rows and columns that the tensor was read as."""
    energy: float | None
    """The share of the squared norm that these singular values hold."""


def spectrum(tensor: Tensor, count: int = 16) -> Spectrum:
    split = split_for(tensor, count)
    shape = singular.Matrix(tensor.values, split, 1).shape
    tensor = kept(tensor)
    size = finite_size_of(tensor, "singular values")
    slot = tensor.cache.slot(repr(("singular values", split, count, tensor.recipe)), tensor.files, tensor.job)
    if data := slot.get():
        values = tuple(json.loads(data))
    else:
        values = _leading(tensor, split, size, count)
        slot.put(json.dumps(values).encode())
    if not size.largest:
        return Spectrum(values, 0.0, False, shape, None)
    energy = min(sum((value / size.l2) ** 2 for value in values), 1.0)
    return Spectrum(values, max((size.l2 / values[0]) ** 2, 1.0), not singular.is_exact(shape, count), shape, energy)


def of_finite_values(tensor: Tensor, count: int) -> tuple[float, ...]:
    """With the first axis running down whatever the tensor is, and NaN and Inf taken as zero."""
    tensor = kept(tensor)
    return _leading(tensor, 1, size_of(tensor), count)


def _leading(tensor: Tensor, split: int, size: Size, count: int) -> tuple[float, ...]:
    matrix = singular.Matrix(tensor.values, split, size.largest, not size.not_finite)
    if not size.largest:
        return (0.0,) * min(count, *matrix.shape)
    fill(tensor)
    with tensor.job.phase(f"Finding the singular values of {tensor.name}"):
        values = singular.leading(matrix, count, tensor.job)
    tensor.forget()
    return tuple(values.tolist())


def split_for(tensor: Tensor, count: int) -> int:
    """How many of its axes run down. Raises if that matrix cannot give `count` singular values."""
    split = _split(tensor)
    shape = singular.Matrix(tensor.values, split, 1).shape
    if count < 1:
        raise UsageError(f"Cannot give {count} singular values. Ask for 1 or more.")
    if count > _MOST_APPROXIMATE and not singular.is_exact(shape, 1):
        raise UsageError(
            f"A matrix of {shape[0]:,} × {shape[1]:,} gives at most {_MOST_APPROXIMATE} singular values. "
            "Ask for fewer, or take a slice."
        )
    return split


def _split(tensor: Tensor) -> int:
    """A convolution is its output channels against all the rest."""
    require_real_values(tensor, "singular values")
    shape = tensor.shape
    if len(shape) < 2:
        raise UsageError(
            f"Singular values need a matrix, and {named(tensor)} has the shape {words.shape(shape)}. "
            "Choose a tensor or a slice with two axes."
        )
    if anatomy.has_stacked_experts(tensor.info) and len(shape) == 3 and shape[0] > 1:
        raise UsageError(
            f"{named(tensor)} stacks {shape[0]:,} experts, each its own matrix. Choose one with a slice, such as 0."
        )
    if len(shape) > 2 and tensor.name.endswith(("kernel", "kernel.value")):
        return len(shape) - 1  # Flax and Keras put the output channels last.
    return next((axis for axis, length in enumerate(shape[:-1]) if length > 1), 0) + 1
