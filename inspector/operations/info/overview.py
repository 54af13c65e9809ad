"""A checkpoint's structure, from its headers alone."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from inspector import formats
from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import TensorInfo
from inspector.core import names
from inspector.core.displayed import Displayed
from inspector.core.findings import Finding
from inspector.core.manifest import Section, Table, Text
from inspector.errors import FormatError
from inspector.operations import show
from inspector.operations.info.headline import Headline, headline, is_parameter

if TYPE_CHECKING:
    from inspector.operations.info.memory import Memory
    from inspector.operations.info.quants import Quant

_EXPLAINED_FILES = 8
_DEEPEST = 12


@dataclass(frozen=True)
class Share:
    name: str
    tensors: int
    parameters: int
    nbytes: int


@dataclass(frozen=True)
class Module:
    """A node of the module tree, in which numbered layers and experts are folded together."""

    name: str
    path: str
    tensors: int
    parameters: int
    nbytes: int
    children: tuple["Module", ...]


@dataclass(frozen=True)
class FileInfo:
    name: str
    format: str
    nbytes: int | None
    tensors: int


@dataclass(frozen=True)
class Tie:
    tensors: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Overview(Displayed):
    source: str
    headline: Headline
    files: tuple[FileInfo, ...]
    metadata: Mapping[str, Any]
    config: Mapping[str, Any]
    dtypes: tuple[Share, ...]
    modules: tuple[Module, ...]
    tied: tuple[Tie, ...]
    sections: tuple[Section, ...]
    tensors: tuple[TensorInfo, ...]
    findings: tuple[Finding, ...]
    memory: "Memory | None" = None
    quants: "tuple[Quant, ...]" = ()
    """With a context: all the GGUFs of a source that holds others than the one that was opened."""

    def __repr__(self) -> str:
        line = self.headline
        return f"<Overview of {self.source!r}: {line.parameters:,} parameters in {line.tensors:,} tensors>"


def overview(checkpoint: Checkpoint) -> Overview:
    files = checkpoint.files
    files.read_headers()
    line, tensors = headline(checkpoint), checkpoint.listing().tensors
    shared, repeats = files.shared_storage(), files.aliases()
    counted = [info for info in tensors if info.name not in repeats]
    by_dtype = defaultdict(list)
    for info in counted:
        by_dtype[info.kind].append(info)
    return Overview(
        source=checkpoint.source,
        headline=line,
        files=tuple(_files(checkpoint)),
        metadata=dict(_metadata(checkpoint)),
        config=checkpoint.config,
        dtypes=tuple(sorted((_share(*item) for item in by_dtype.items()), key=lambda share: -share.nbytes)),
        modules=_modules(counted),
        tied=(*(Tie(group, "the same stored bytes") for group in shared), *_tied_by_config(checkpoint)),
        sections=tuple(_sections(checkpoint)),
        tensors=tensors,
        findings=checkpoint.findings,
    )


def details(checkpoint: Checkpoint, infos: Sequence[TensorInfo]) -> dict[str, show.Detail | str]:
    """For each tensor its statistics and first and last values, or why they cannot be had."""

    def describe(info: TensorInfo) -> show.Detail | str:
        try:
            return show.describe(checkpoint[info.name])
        except FormatError as error:
            return str(error)

    with checkpoint.job.phase("Reading every tensor for the report", sum(info.nbytes for info in infos), whole=True):
        described = checkpoint.job.map(describe, infos, 4 if checkpoint.is_remote else 1)
        return dict(zip((info.name for info in infos), described, strict=True))


def _metadata(checkpoint: Checkpoint) -> Iterable[tuple[str, Any]]:
    for manifest in reversed(checkpoint.files.manifests):
        yield from manifest.metadata.items()
        if manifest.stored_metadata:
            yield from manifest.stored_metadata(checkpoint.job, "").items()


def _share(name: str, infos: Sequence[TensorInfo]) -> Share:
    parameters = sum(info.numel for info in infos if is_parameter(info.name))
    return Share(name, len(infos), parameters, sum(info.nbytes for info in infos))


def _files(checkpoint: Checkpoint) -> Iterable[FileInfo]:
    files = checkpoint.files
    for manifest in files.manifests:
        yield FileInfo(manifest.file, manifest.format, manifest.size, len(manifest.entries))
        kind = "pieces" if any(entry.pieces for entry in manifest.entries) else "external data"
        for path, tensors in manifest.data_files().items():
            yield FileInfo(path, kind, files.source.known_size(path), tensors)
    for path in files.unreadable:
        yield FileInfo(path, "unreadable", files.source.known_size(path), 0)


def _modules(infos: Sequence[TensorInfo]) -> tuple[Module, ...]:
    by_name = {info.name: info for info in infos}
    leaves = []
    for series in names.series(by_name):
        parts = [part.replace("\0", "..") for part in series.label.replace("..", "\0").split(".", _DEEPEST)]
        leaves.append((parts, _share("", [by_name[name] for name in series.members])))
    return _branch(leaves, "")


def _branch(leaves: list[tuple[list[str], Share]], prefix: str) -> tuple[Module, ...]:
    grouped = defaultdict(list)
    for parts, share in leaves:
        if parts:
            grouped[parts[0]].append((parts[1:], share))
    modules = []
    for name, inner in grouped.items():
        children = _branch(inner, f"{prefix}{name}.")
        tensors, parameters, nbytes = (
            sum(getattr(s, key) for _, s in inner) for key in ("tensors", "parameters", "nbytes")
        )
        if len(children) == 1 and children[0].tensors == tensors:
            name, children = f"{name}.{children[0].name}", children[0].children
        modules.append(Module(name, prefix + name, tensors, parameters, nbytes, children))
    return tuple(modules)


def _tied_by_config(checkpoint: Checkpoint) -> list[Tie]:
    from inspector.models import anatomy  # Late, because `ls` imports this module for its types.

    embedding, head = anatomy.embedding_and_head(checkpoint.names)
    implied = checkpoint.files.format.implied_head
    if not embedding or head or not (implied or checkpoint.config.get("tie_word_embeddings")):
        return []
    return [Tie((embedding, implied or "lm_head.weight"), "the output head reuses the embedding")]


def _sections(checkpoint: Checkpoint) -> Iterable[Section]:
    files = checkpoint.files
    manifests = [each for each in files.manifests if formats.of(each).explain][:_EXPLAINED_FILES]
    for manifest in manifests:
        where = f" of {posixpath.basename(manifest.file)}" if len(manifests) > 1 else ""
        for section in formats.explain(files.header(manifest.file), manifest):
            if isinstance(section, Text):
                yield Text(section.key, section.title + where, section.text)
            elif section.rows:
                yield Table(section.key, section.title + where, section.columns, section.rows)
