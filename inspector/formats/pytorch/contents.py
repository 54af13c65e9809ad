"""The tensors and objects of a PyTorch file, in each of its layouts."""

import io
import json
from dataclasses import dataclass, field
from typing import Any

from inspector.core import dtypes, limits, words
from inspector.core.findings import Finding
from inspector.core.manifest import Pickled
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.archive import Archive
from inspector.formats.checks import UNKNOWN_DTYPE
from inspector.formats.cursor import Cursor
from inspector.formats.pytorch import unpickle
from inspector.formats.pytorch.tensors import BY_TORCH_NAME, Found, Place, Storage, TensorReader
from inspector.formats.pytorch.tree import Walk
from inspector.sources.header import HeaderReader

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_PT2_TYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"), 1)),
    **dict(enumerate(("complex64", "complex128", "bool", "bfloat16"), 10)),
    **dict(enumerate(("uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"), 28)),
    **dict(enumerate(("float8_e8m0fnu", "uint32", "uint64"), 33)),
}


@dataclass
class Contents:
    format: str
    found: list[Found] = field(default_factory=list)
    rows: list[tuple[Any, ...]] = field(default_factory=list)
    constant_rows: list[tuple[Any, ...]] = field(default_factory=list)
    pickled: Pickled = field(default_factory=Pickled)
    storages: dict[tuple[str, str], Storage] = field(default_factory=dict)
    subclasses: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    root: Any = field(default=None, repr=False)
    """The main pickle, as inert data."""

    def take(self, pickle: unpickle.Pickle, folder: str = "") -> dict[str, Storage]:
        self.pickled |= pickle.asks
        storages = {storage.key: storage for storage in map(Storage.of, pickle.storages) if storage}
        self.storages.update({(folder, key): storage for key, storage in storages.items()})
        return storages


def read_legacy(reader: HeaderReader, with_rows: bool) -> Contents:
    """Five pickles, then the storages in the order that the last one lists. Or one plain pickle."""
    cursor = Cursor(reader, limit=limits.PICKLE_BYTES)
    contents = Contents("pickle")

    def load() -> unpickle.Pickle:
        pickle = unpickle.load(cursor, reader.name, reader.job)
        contents.pickled |= pickle.asks
        return pickle

    places, main = {}, load()
    if type(main.root) is int and main.root == _LEGACY_MAGIC:
        contents.format = "pytorch-legacy"
        _, _, main, keys = load(), load(), load(), load()
        storages, position = contents.take(main), cursor.position
        for key in keys.root if isinstance(keys.root, list) else ():
            storage = storages.get(key) if isinstance(key, str) else None
            if not storage or storage.dtype.kind == "unknown":
                break
            places[key] = Place(None, position + 8, storage.nbytes)
            position += 8 + storage.nbytes
    lost = Place(problem="its storage cannot be found in the file. Save the file again.")
    walk = Walk(reader.name, TensorReader(reader.name, lambda storage: places.get(storage.key, lost)), with_rows)
    walk.visit("", main.root)
    contents.found, contents.rows, contents.subclasses = walk.found, walk.rows, walk.subclasses
    contents.root = main.root
    return contents


class ArchiveReader:
    """`torch.save`, TorchScript and `.pt2` all keep their members under one folder, whose name varies."""

    def __init__(self, archive: Archive, root: str, with_rows: bool) -> None:
        self._archive = archive
        self._root = root
        self._with_rows = with_rows
        self._file = archive.reader.name

    @staticmethod
    def root_of(archive: Archive) -> str | None:
        for marker in ("archive_format", "data.pkl"):
            if roots := [name.removesuffix(marker) for name in archive.members if name.rpartition("/")[2] == marker]:
                return min(roots, key=len)
        return None

    def read(self) -> Contents:
        if self._has("archive_format"):
            return self._read_pt2()
        contents = Contents("torchscript" if self._has("constants.pkl") else "pytorch-zip")
        main = self.pickle("data.pkl")
        storages = contents.take(main, "data")
        if self._archive.truncated:
            sizes = {f"{self._root}data/{key}": storage.nbytes for key, storage in storages.items()}
            self._archive.salvage(sizes.get)
        walk = Walk(self._file, self.tensors("data"), self._with_rows)
        walk.visit("", main.root)
        contents.found, contents.rows, contents.subclasses = walk.found, walk.rows, walk.subclasses
        contents.root = main.root
        if walk.sharded:
            detail = f"It holds only parts of {words.some(walk.sharded)}."
            contents.findings.append(checks.lone_piece(self._file, detail))
        if self._has("constants.pkl"):
            constants, walk = (
                self.pickle("constants.pkl"),
                Walk(self._file, self.tensors("constants"), self._with_rows),
            )
            contents.take(constants, "constants")
            for number, value in enumerate(constants.root if isinstance(constants.root, tuple) else ()):
                walk.visit(f"CONSTANTS.c{number}", value)
            contents.found += walk.found
            contents.constant_rows = walk.rows
        return contents

    def pickle(self, name: str) -> unpickle.Pickle:
        return unpickle.load(io.BytesIO(self._archive.read(self._root + name)), self._file, self._archive.reader.job)

    def _has(self, name: str) -> bool:
        return self._root + name in self._archive.members

    def tensors(self, folder: str) -> TensorReader:
        def locate(storage: Storage) -> Place:
            if member := self._archive.members.get(f"{self._root}{folder}/{storage.key}"):
                return Place(self._archive.container(member), 0, member.size, member.problem)
            if self._archive.truncated:
                return Place(problem=f"{self._archive.cut_short()} Download it again.")
            return Place(problem="its storage is missing from the archive. Save the file again.")

        big_endian = self._has("byteorder") and self._archive.read(self._root + "byteorder", 16).strip() == b"big"
        return TensorReader(self._file, locate, big_endian)

    def _read_pt2(self) -> Contents:
        contents = Contents("pt2")
        paths = [
            name.removeprefix(self._root) for name in self._archive.members if name.startswith(self._root + "data/")
        ]
        for path in (path for path in paths if path.endswith(("_weights_config.json", "_constants_config.json"))):
            folder, _, name = path.rpartition("/")
            model, tensors = name.rsplit("_", 2)[0], self.tensors(folder)
            try:
                for key, payload in json.loads(self._archive.read(self._root + path))["config"].items():
                    self._add_pt2(contents, tensors, folder, key if model == "model" else f"{model}.{key}", payload)
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                raise FormatError(f"{self._file} has a malformed {path}. Export the model again.") from None
        if not contents.found and any(path.startswith("data/weights/") and path.endswith(".pt") for path in paths):
            raise FormatError(f"{self._file} nests its weights as early .pt2 did. Unzip it and open data/weights/*.pt.")
        contents.rows = [
            (each.entry.name, "tensor", each.entry.dtype.name, each.requires_grad) for each in contents.found
        ]
        return contents

    def _add_pt2(self, contents: Contents, tensors: TensorReader, folder: str, name: str, payload: Any) -> None:
        meta = payload["tensor_meta"]
        if payload["use_pickle"] or not meta:
            message = f"{name} is a pickled object inside {self._file}, not a plain tensor, and is not listed."
            contents.findings.append(UNKNOWN_DTYPE.found(message))
            return
        dtype = BY_TORCH_NAME.get(_PT2_TYPES.get(meta["dtype"], "")) or dtypes.unknown(f"type {meta['dtype']}")
        shape, strides = ([number["as_int"] for number in meta[key]] for key in ("sizes", "strides"))
        storage = Storage(str(payload["path_name"]), dtype, str(meta["device"]["type"]), 0)
        entry = tensors.strided(name, storage, dtype, meta["storage_offset"]["as_int"], shape, strides)
        contents.storages[folder, storage.key] = Storage(storage.key, dtype, storage.device, checks.extent(entry))
        contents.found.append(Found(entry, storage.device, meta["requires_grad"] is True))
