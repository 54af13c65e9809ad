"""What a conversion means to write. Each step takes a plan and returns another; none writes anything."""

import json
import posixpath
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import Tensor
from inspector.core import words
from inspector.core.dtypes import DType
from inspector.core.findings import Finding
from inspector.errors import UsageError
from inspector.models.authority import Transformers
from inspector.operations.convert.options import Options
from inspector.sources.documents import parse_object


@dataclass(frozen=True)
class Change:
    """One way in which the output differs from the source. `details` has a line for each tensor or key."""

    kind: str
    message: str
    details: tuple[str, ...] = ()


@dataclass(frozen=True)
class Planned:
    """One tensor of the output: where its values come from, and the type that they are written in."""

    tensor: Tensor
    dtype: DType
    part_of: str | None = None
    """The source's name for the quantised weight that this is a stored part of."""

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.tensor.count)


@dataclass(frozen=True)
class Component:
    """One model of the output. A pipeline has several, each with a `prefix` that its files leave out of the names."""

    stem: str = "model"
    folder: str = ""
    prefix: str = ""

    def path(self, name: str) -> str:
        return posixpath.join(self.folder, name)


@dataclass(frozen=True)
class Plan:
    source: Checkpoint
    tensors: Mapping[str, Planned]
    """Under their new names."""
    files: Mapping[str, bytes]
    """The small files beside the weights, by their paths in the output. The index is made from `tensors`."""
    changes: tuple[Change, ...] = ()
    components: tuple[Component, ...] = (Component(),)
    metadata: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For the headers of the shards, by their component's prefix."""
    to_mend: tuple[Finding, ...] = ()
    """What --fix found, and only new weights can mend."""
    transformers: Transformers = field(default_factory=Transformers)
    """One for all steps and the closing check, since each takes seconds to start."""

    def tensors_of(self, component: Component) -> dict[str, Planned]:
        prefix = component.prefix
        return {name.removeprefix(prefix): each for name, each in self.tensors.items() if name.startswith(prefix)}

    def noting(self, kind: str, message: str, details: Iterable[str] = ()) -> "Plan":
        return replace(self, changes=(*self.changes, Change(kind, message, tuple(details))))

    def without(self, names: Iterable[str]) -> "Plan":
        gone = set(names)
        return replace(self, tensors={name: each for name, each in self.tensors.items() if name not in gone})

    def renamed(self, new_names: Mapping[str, str]) -> "Plan":
        tensors: dict[str, Planned] = {}
        for name, each in self.tensors.items():
            if (new := new_names.get(name, name)) in tensors:
                both = words.listed([tensors[new].tensor.name, each.tensor.name])
                raise UsageError(f"{both} would both be named {new}. Change --rename, or choose one with --only.")
            tensors[new] = each
        return replace(self, tensors=tensors)

    def document(self, path: str) -> dict[str, Any]:
        """A copy of a JSON file's content, to edit. Empty if there is no such file."""
        return parse_object(path, self.files[path]) if path in self.files else {}

    def with_document(self, path: str, content: Mapping[str, Any]) -> "Plan":
        return replace(self, files={**self.files, path: json_bytes(content)})


Step = Callable[[Plan, Options], Plan]


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
