"""Keeps each compiled loop as an object file, and links it into the process with llvmlite alone."""

import ctypes
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from inspector.core.atomic import atomic_write
from inspector.core.native.loop import Argument, Kind
from inspector.errors import OutputError

ENTRY, FAILED = "loop", -(1 << 63)
_DIGEST_BYTES = hashlib.sha256().digest_size
_NUMBERS = {"d": ctypes.c_double, "q": ctypes.c_int64}


class Linked:
    """Called with the arrays themselves, and without the interpreter's lock."""

    def __init__(self, code: bytes, kinds: tuple[Kind, ...]) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        passed: list[Any] = [ctypes.py_object if axes else _NUMBERS[character] for character, axes in kinds]
        self._function = ctypes.CFUNCTYPE(ctypes.c_int64, *passed)(self._engine.get_function_address(ENTRY))

    def __call__(self, *arguments: Argument) -> int:
        result: int = self._function(*arguments)
        if result == FAILED:
            raise RuntimeError("A compiled loop failed")
        return result


def target_machine() -> llvm.TargetMachine:
    """As Numba sets up its own."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, name, features = _processor()
    target = llvm.Target.from_triple(triple)
    reloc = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, opt=3, reloc=reloc, codemodel="jitdefault", jit=True)


def _processor() -> tuple[str, str, str]:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def linked(module: str, name: str, kinds: tuple[Kind, ...]) -> Linked | None:
    """None if the loop cannot stand without Numba."""
    key = hashlib.sha256(repr((_version(module), name, kinds)).encode())
    paths = [folder / f"{name}-{key.hexdigest()[:24]}.o" for folder in _folders()]
    for path in paths:
        with suppress(OSError):
            kept = path.read_bytes()
            # LLVM ends the process over a damaged object.
            if hashlib.sha256(code := kept[_DIGEST_BYTES:]).digest() == kept[:_DIGEST_BYTES]:
                return Linked(code, kinds)
    from inspector.core.native import compiler

    if not (code := compiler.object_code(module, name, kinds)):
        return None
    for path in paths:
        with suppress(OutputError), atomic_write(path, force=True) as file:
            file.write(hashlib.sha256(code).digest() + code)
        if os.path.exists(path):
            break
    return Linked(code, kinds)


@cache
def _version(module: str) -> str:
    """All that the code depends on. A `kernels` module therefore calls nothing of ours outside this folder."""
    spec = find_spec(module)
    assert spec and spec.origin, module
    digest = hashlib.sha256(repr((llvmlite.__version__, np.__version__, object.__basicsize__, _processor())).encode())
    for source in (Path(spec.origin), *sorted(Path(__file__).parent.glob("*.py"))):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _folders() -> Iterator[Path]:
    """Where Numba would cache: the folder that it is told, else beside the bytecode, else the user's cache."""
    if told := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(told, "weight-inspector")
    yield Path(__file__).with_name("__pycache__")
    if os.path.isabs(home := os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")):
        yield Path(home, "weight-inspector", "loops")
