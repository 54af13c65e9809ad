"""What every format parses into: named byte ranges, and what is wrong with them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from inspector.core.bytefile import ByteFile
from inspector.core.dtypes import DType
from inspector.core.findings import Finding
from inspector.core.job import Job
from inspector.core.wiring import Wiring

Shape = tuple[int, ...]


class Container(Protocol):
    """Bytes that take a step to reach, such as a compressed member of an archive. Hashable."""

    def open(self, file: ByteFile) -> ByteFile: ...

    def span(self) -> tuple[int, int] | None:
        """The range of the file that holds it, if any."""


class Entry(NamedTuple):
    """One stored tensor. A tuple, because a large model has 100,000 and frozen dataclasses are slow to make.

    `offset` counts bytes from the start of `container` if there is one, else of `file`.
    `strides` count elements; None means row-major. With a `problem` it can be listed but not read.
    With `pieces` the bytes are theirs, and `file` only stands for the group of files that they are in.
    """

    name: str
    dtype: DType
    shape: Shape
    file: str
    offset: int
    nbytes: int
    strides: Shape | None = None
    big_endian: bool = False
    container: Container | None = None
    problem: str | None = None
    negated: bool = False
    conjugated: bool = False
    pieces: "tuple[Piece, ...]" = ()

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def ranges(self) -> "Sequence[Entry]":
        """The entries that hold its bytes: itself, or those of its pieces."""
        return [piece.entry for piece in self.pieces] or (self,)


class Locator(Protocol):
    """For a piece with a header of its own, which is read only when its values are wanted. Hashable.

    The bytes before the values must decide all: pieces of one shape that agree in those are located only once.
    """

    @property
    def header_bytes(self) -> int:
        """What locating a piece usually reads."""

    def locate(self, entry: Entry, file: ByteFile, job: Job) -> Entry:
        """`entry` has the piece's dtype and shape, and the range of its header and values together."""


class Piece(NamedTuple):
    """A rectangular part of a tensor, whose first value is at `origin`."""

    origin: Shape
    entry: Entry
    locator: Locator | None = None


@dataclass(frozen=True)
class Scaled:
    """A weight that the file itself declares to be (codes - zero) × scale, along `axis` and in blocks of `block`.

    Without a `scale` it is known to be quantised, but not how. `packing` is MatMulNBits' K, N and bits.
    """

    name: str
    codes: Entry
    scale: Entry | None
    zero: Entry | None
    axis: int = 0
    block: int = 0
    packing: tuple[int, int, int] | None = None

    @property
    def entries(self) -> dict[str, Entry]:
        parts = {"codes": self.codes, "scale": self.scale, "zero": self.zero}
        return {role: entry for role, entry in parts.items() if entry}

    def with_entries(self, change: Callable[[Entry], Entry]) -> "Scaled":
        scale, zero = (entry and change(entry) for entry in (self.scale, self.zero))
        return replace(self, codes=change(self.codes), scale=scale, zero=zero)


class Import(NamedTuple):
    """What a pickle fetches from a module. `name` may be dotted."""

    module: str
    name: str

    @property
    def path(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(frozen=True)
class Pickled:
    """What the pickles of a file ask of a real load."""

    imports: frozenset[Import] = frozenset()
    opcodes: frozenset[str] = frozenset()

    def __or__(self, other: "Pickled") -> "Pickled":
        return Pickled(self.imports | other.imports, self.opcodes | other.opcodes)


class ParameterGroup(NamedTuple):
    """One group of a torch optimiser, whose state for a parameter is named `{owner}state.{number}.…`."""

    owner: str
    numbers: tuple[int, ...]
    names: tuple[str, ...] = ()
    betas: tuple[float, ...] = ()
    is_torchs_own: bool = False
    is_adam: bool = False
    settings: tuple[tuple[str, str], ...] = ()
    """Each key, such as `lr`, with its value as text."""


@dataclass(frozen=True)
class Manifest:
    """One parsed file. `members` are all the parts of an archive, whether they hold tensors or not.

    `format` is a label to show. To learn how the file behaves, ask `formats.of`, which goes by `parser`.
    """

    format: str
    file: str
    size: int
    entries: tuple[Entry, ...]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    scaled: tuple[Scaled, ...] = ()
    members: tuple[Container, ...] = ()
    parser: str = ""
    pickled: Pickled = Pickled()
    wiring: Wiring | None = None
    parameter_groups: tuple[ParameterGroup, ...] = ()
    stored_metadata: Callable[[Job, str], Mapping[str, Any]] | None = None
    """Reads the metadata that lies outside the header, such as a run's step. Opening does not ask for it.

    It may leave out what does not have the given word in its name.
    """
    stored_pickles: Callable[[Job], tuple[Pickled, int]] | None = None
    """The same for what those items' pickles ask, with the number left unread. Only `check` asks for it."""

    def data_files(self) -> Counter[str]:
        """The other files in which its tensors have bytes, and how many tensors each."""
        files = Counter(file for entry in self.entries for file in dict.fromkeys(each.file for each in entry.ranges))
        del files[self.file]
        return files


@dataclass(frozen=True)
class Table:
    """Part of a format's own account of a file. In JSON, `key` names it and `columns` name each row's fields."""

    key: str
    title: str
    columns: tuple[str, ...]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Text:
    key: str
    title: str
    text: str


Section = Table | Text
