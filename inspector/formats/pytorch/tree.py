"""A walk over an unpickled object that names its tensors and describes everything else."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from inspector.core import limits, words
from inspector.formats.pytorch import sharded, subclasses
from inspector.formats.pytorch.tensors import Found, TensorReader, as_bytes, boxed_objects, numpy_dtype, plain_text
from inspector.formats.pytorch.unpickle import Call, Global, Key, Persistent

COLUMNS = ("path", "type", "value", "requires_grad")
_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")
_SIMPLE = (str, int, float, bytes, type(None), Global)
_MOST_VISITS, _MOST_ROWS, _LONGEST_TEXT = 200, 200_000, 300


def describe(value: Any, depth: int = 0) -> str:
    """A short line of text for any unpickled value."""
    if isinstance(value, Key):
        value = value.value
    if isinstance(value, Global):
        return value.path
    if isinstance(value, str | bytes):
        return repr(value[:_LONGEST_TEXT]) + ("…" if len(value) > _LONGEST_TEXT else "")
    if isinstance(value, _SIMPLE):
        return plain_text(value) if isinstance(value, int) else repr(value)
    if depth > 2 or isinstance(value, Persistent):
        return "…"
    if isinstance(value, Call):
        with suppress(ValueError, TypeError, IndexError, AttributeError, KeyError):
            if value.path.endswith("multiarray.scalar"):
                return str(np.frombuffer(as_bytes(value.arguments[1]) or b"", numpy_dtype(value.arguments[0]))[0])
        return value.path + describe(value.arguments, depth + 1)
    items = [describe(item, depth + 1) for item in islice(value, 12)]
    if isinstance(value, dict):
        items = [f"{key}: {describe(item, depth + 1)}" for key, item in zip(items, value.values(), strict=False)]
    more = f", … {len(value):,} items" if len(value) > len(items) else ""
    opening, closing = "()" if isinstance(value, tuple) else "[]" if isinstance(value, list) else "{}"
    return (opening + ", ".join(items) + more + closing)[: 4 * _LONGEST_TEXT]


def _label(key: Any) -> str:
    return key if isinstance(key, str) else describe(key)


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    """An empty label puts a child's own children under its parent's name."""
    if isinstance(value, dict):
        is_module = "_modules" in value and "_parameters" in value
        for key, item in value.items():
            if is_module and key in _MODULE_FIELDS:
                yield "", item
            elif not (is_module and "hook" in _label(key)):
                yield _label(key), item
    elif isinstance(value, list | tuple):
        if not all(isinstance(item, _SIMPLE) for item in value):
            yield from ((str(number), item) for number, item in enumerate(value))
    elif isinstance(value, Call):
        yield from boxed_objects(value) or _call_children(value)


def _call_children(call: Call) -> Iterator[tuple[str, Any]]:
    arguments = call.arguments if isinstance(call.arguments, tuple) else ()
    if call.path.endswith("multiarray.scalar") or call.path in ("torch.Size", "_codecs.encode", "numpy.dtype"):
        return
    match call.path.rpartition(".")[2], arguments:
        case "OrderedDict", [list(pairs)]:
            yield from (
                (_label(pair[0]), pair[1]) for pair in pairs if isinstance(pair, list | tuple) and len(pair) == 2
            )
        case "_rebuild_sparse_tensor", [_, tuple(parts)]:
            compressed = len(parts) > 3 and isinstance(parts[2], Call) and parts[2].path != "torch.Size"
            labels = ("compressed_indices", "plain_indices", "values") if compressed else ("indices", "values")
            yield from zip((*labels, "size"), parts, strict=False)
        case "_rebuild_from_type_v2", [_, _, _, state]:
            yield "", state
        case function, [first, *_] if call.path.startswith("torch.jit._pickle.") or "_rebuild_parameter" in function:
            yield "", first
        case _:
            yield from _children(arguments)
    yield from _children(call.items)
    yield from _children(call.appended)
    if isinstance(call.state, dict) or (isinstance(call.state, tuple) and len(call.state) != 2):
        # A state dict's `_metadata` holds nothing but a version for each module.
        yield from (child for child in _children(call.state) if child[0] != "_metadata")
    elif isinstance(call.state, tuple) and all(isinstance(part, dict | None) for part in call.state):
        yield from (("", part) for part in call.state if part)
    elif call.state is not None:
        yield "", call.state


class Walk:
    """`rows` describe the objects, if asked for. Placeholders are labelled with the class they stand for."""

    def __init__(self, file: str, tensors: TensorReader, with_rows: bool = False) -> None:
        self.found: list[Found] = []
        self.subclasses: dict[str, str] = {}
        self.sharded: list[str] = []
        self.rows: list[tuple[Any, ...]] = []
        self._file = file
        self._tensors = tensors
        self._with_rows = with_rows
        self._visits: Counter[int] = Counter()
        self._open: set[int] = set()
        self._steps = 0

    def visit(self, path: str, value: Any, shown: bool = True) -> None:
        self._steps += 1 + (len(value) // 16 if isinstance(value, list | tuple) else 0) + len(path) // 64
        limits.enforce(self._file, "or more pickled objects", self._steps, limits.PICKLED_OBJECTS)
        if isinstance(value, _SIMPLE):
            self._row(shown, path, "class" if isinstance(value, Global) else type(value).__name__, value)
        elif found := self._tensors.read(path or "tensor", value):
            self.found.append(found)
            limits.enforce(self._file, "tensors", len(self.found), limits.TENSORS)
            if self._with_rows:
                entry = found.entry
                text = f"{entry.dtype} {words.shape(entry.shape)}" + (f" on {found.device}" if found.device else "")
                self.rows.append((entry.name, "tensor" if found.device else "array", text, found.requires_grad))
        elif id(value) not in self._open and self._visits[id(value)] < _MOST_VISITS:
            self._descend(path, value, shown)

    def _descend(self, path: str, value: Any, shown: bool) -> None:
        limits.enforce(self._file, "levels of nesting", len(self._open), limits.NESTING)
        children = list(_children(value))
        is_object = isinstance(value, Call) and not value.path.startswith("collections.")
        kind = value.path if isinstance(value, Call) else type(value).__name__
        if not children:
            self._row(shown, path, kind, value)
            return
        if self._with_rows and shown and len(self.rows) < _MOST_ROWS:
            summary = "placeholder, not loaded" if is_object else words.plural(len(children), "item")
            self.rows.append((path or "(root)", kind, summary, None))
        if is_object and (said := subclasses.description(value)):
            self.subclasses[path] = said
        if is_object and sharded.is_partial(value):
            self.sharded.append(path or "tensor")
        self._visits[id(value)] += 1
        self._open.add(id(value))
        for label, child in children:
            self.visit(f"{path}.{label}" if path and label else path or label, child, shown=bool(label))
        self._open.remove(id(value))

    def _row(self, shown: bool, path: str, kind: str, value: Any) -> None:
        if self._with_rows and shown and len(self.rows) < _MOST_ROWS:
            self.rows.append((path or "(root)", kind, describe(value), None))
