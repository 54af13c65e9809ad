"""Calls a compiled loop without loading the compiler, which takes half a second and 60 MiB."""

import os
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np

from inspector.core.dtypes import Array

KEEPS_MACHINE_CODE = sys.platform == "linux" and os.uname().machine == "x86_64" and sys.maxsize > 1 << 32
"""Elsewhere the loops are called through Numba, which has a cache of its own."""

Argument = Array | int | float
Kind = tuple[str, int]
"""A NumPy type's name and a number of axes, which is 0 for a plain number."""


class Loop(NamedTuple):
    """A function of a `kernels` module. It takes C-contiguous arrays and numbers, and may return an integer."""

    module: str
    name: str

    def __call__(self, *arguments: Argument) -> int:
        kinds = []
        for each in arguments:
            if not isinstance(each, np.ndarray):
                kinds.append(("d" if isinstance(each, float) else "q", 0))
            elif each.flags.c_contiguous and each.ndim:
                kinds.append((each.dtype.char, each.ndim))
            else:
                raise ValueError(f"{self.name} takes only contiguous arrays with an axis")
        return _callable(self, tuple(kinds))(*arguments)


def are_loaded() -> bool:
    """Loading the first loop takes 40 ms. After that, as on a server, the loops win at nearly any size."""
    return "llvmlite.binding" in sys.modules


@cache
def _callable(loop: Loop, kinds: tuple[Kind, ...]) -> Callable[..., int]:
    if KEEPS_MACHINE_CODE:
        from inspector.core.native import machine_code

        if linked := machine_code.linked(*loop, kinds):
            return linked
    through_numba: Callable[..., int] = getattr(import_module(loop.module), loop.name)
    return through_numba
