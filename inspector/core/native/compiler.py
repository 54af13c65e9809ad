"""Compiles loops with Numba. Only a loop's first use on a machine imports this."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from types import MappingProxyType
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from inspector.core.native import machine_code
from inspector.core.native.loop import KEEPS_MACHINE_CODE, Kind
from inspector.errors import UsageError

_IN_THE_C_LIBRARY = ("llvm.", "memcpy", "memmove", "memset")
_ONLY_INLINED = MappingProxyType({"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True})
_STATUS, _WORD = ir.IntType(32), ir.IntType(64)
_POINTER = _WORD.as_pointer()
_RETURNED = (0, -2)
"""Numba's statuses for returning a value, and None."""


Function = TypeVar("Function", bound=Callable[..., Any])


def _compiled(function: Function, **options: Any) -> Function:
    """Without Numba's runtime it cannot allocate, and needs nothing of Numba's when it runs."""
    if vars(numba.config)["DISABLE_JIT"]:
        raise UsageError("NUMBA_DISABLE_JIT is set, and large tensors need compiled loops. Unset it.")
    plain: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
    return cast(Function, numba.njit(**plain, **options)(function))


def kernel(function: Function) -> Function:
    """Decorates a function that a `Loop` calls."""
    return _compiled(function, nogil=True, cache=not KEEPS_MACHINE_CODE)


def part(function: Function) -> Function:
    """Decorates a function that only kernels call."""
    return _compiled(function, **_ONLY_INLINED)


def summing_part(function: Function) -> Function:
    """A part that may add in any order, which lets LLVM vectorise its sums."""
    return _compiled(function, **_ONLY_INLINED, fastmath={"reassoc", "contract"})


def object_code(module: str, name: str, kinds: tuple[Kind, ...]) -> bytes:
    """Empty if this version of Numba passes arguments in another way, or the loop calls into its runtime."""
    with global_compiler_lock, _compiling_enabled():
        dispatcher, signature = getattr(import_module(module), name), tuple(map(_numba_type, kinds))
        dispatcher.compile(signature)
        code = llvm.parse_assembly(dispatcher.inspect_llvm(signature))
        inner = code.get_function(dispatcher.overloads[signature].fndesc.mangled_name)
        entry = _entry(inner.name, kinds)
        if _parameters(inner) != _parameters(entry.get_function(inner.name)):
            return b""
        code.link_in(entry)
        machine = machine_code.target_machine()
        _drop_all_but_the_entry(code, machine)
        needed = [each.name for each in (*code.functions, *code.global_variables) if each.is_declaration]
        if not all(each.startswith(_IN_THE_C_LIBRARY) for each in needed):
            return b""
        return bytes(machine.emit_object(code))


@contextmanager
def _compiling_enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is set for the sake of other libraries. These loops cannot run as plain Python."""
    settings = vars(numba.config)
    before, settings["DISABLE_JIT"] = settings["DISABLE_JIT"], 0
    try:
        yield
    finally:
        settings["DISABLE_JIT"] = before


def _numba_type(kind: Kind) -> Any:
    scalar = numba.from_dtype(np.dtype(kind[0]))
    return numba.types.Array(scalar, kind[1], "C") if kind[1] else scalar


def _parameters(function: llvm.ValueRef) -> list[str]:
    return [str(each) for each in function.global_value_type.elements]


def _entry(inner: str, kinds: tuple[Kind, ...]) -> llvm.ModuleRef:
    """Calls in Numba's convention: places for the result and for an exception, and then every argument's fields."""
    module = ir.Module()
    module.triple = llvm.get_process_triple()
    passed = [_POINTER if axes else ir.DoubleType() if character == "d" else _WORD for character, axes in kinds]
    entry = ir.Function(module, ir.FunctionType(_WORD, passed), machine_code.ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    result = builder.alloca(_WORD)
    builder.store(_WORD(0), result)
    fields = [result, builder.alloca(_WORD)]
    for argument, kind in zip(entry.args, kinds, strict=True):
        fields += _array_fields(builder, argument, kind) if kind[1] else [argument]
    called = ir.Function(module, ir.FunctionType(_STATUS, [each.type for each in fields]), inner)
    status = builder.call(called, fields)
    returned = builder.or_(*(builder.icmp_signed("==", status, _STATUS(each)) for each in _RETURNED))
    builder.ret(builder.select(returned, builder.load(result), _WORD(machine_code.FAILED)))
    return llvm.parse_assembly(str(module))


def _array_fields(builder: ir.IRBuilder, array: ir.Value, kind: Kind) -> list[ir.Value]:
    """From NumPy's PyArrayObject, where the object's header is followed by data, nd, dimensions and strides."""

    def word(start: ir.Value, place: int) -> ir.Value:
        return builder.load(builder.gep(start, [_WORD(place)]))

    header = object.__basicsize__ // 8
    data, lengths, steps = (builder.inttoptr(word(array, header + place), _POINTER) for place in (0, 2, 3))
    shape, strides = ([word(start, axis) for axis in range(kind[1])] for start in (lengths, steps))
    nothing = _POINTER(None)
    return [nothing, nothing, reduce(builder.mul, shape), _WORD(np.dtype(kind[0]).itemsize), data, *shape, *strides]


def _drop_all_but_the_entry(code: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """The rest is the wrapper through which Python calls it."""
    for each in (*code.functions, *code.global_variables):
        if not each.is_declaration and each.name != machine_code.ENTRY:
            each.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(code, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
