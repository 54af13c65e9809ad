"""PyTorch: zip and legacy checkpoints, TorchScript and `.pt2`."""

from dataclasses import replace

from inspector.core.manifest import Manifest, Section
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.archive import Archive
from inspector.formats.pytorch.contents import ArchiveReader, Contents, read_legacy
from inspector.formats.pytorch.explain import archive_sections, object_sections
from inspector.formats.pytorch.imports import dangerous
from inspector.formats.pytorch.optimisers import parameter_groups
from inspector.sources.header import HeaderReader


def is_pickle(head: bytes) -> bool:
    return (head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05") or head.startswith(b"L119547037146038801333356L")


def parse_pickle(reader: HeaderReader) -> Manifest:
    manifest = _manifest(read_legacy(reader, with_rows=False), reader)
    if manifest.format == "pickle" and not manifest.entries and not dangerous(manifest.pickled.imports):
        raise FormatError(f"{reader.name} is a pickle with no tensors or arrays in it. Nothing in it was run.")
    return manifest


def parse_archive(archive: Archive, root: str) -> Manifest:
    manifest = _manifest(ArchiveReader(archive, root, with_rows=False).read(), archive.reader)
    if not archive.truncated:
        return manifest
    lost = {entry.name for entry in manifest.entries if entry.problem and entry.problem.startswith(archive.cut_short())}
    others = (finding for finding in manifest.findings if finding.tensor not in lost)
    return replace(manifest, findings=(*archive.findings(len(lost)), *others))


def _manifest(contents: Contents, reader: HeaderReader) -> Manifest:
    named = checks.uniquely_named([found.entry for found in contents.found])
    entries, truncation = checks.mark_truncated(named, reader.name, reader.size)
    scaled = tuple(
        replace(found.scaled, name=entry.name, codes=entry)
        for found, entry in zip(contents.found, entries, strict=True)
        if found.scaled
    )
    findings = (*truncation, *checks.unreadable(named), *contents.findings)
    return Manifest(
        contents.format,
        reader.name,
        reader.size,
        tuple(entries),
        contents.subclasses,
        findings,
        scaled,
        pickled=contents.pickled,
        parameter_groups=tuple(parameter_groups(contents.root)),
    )


def explain_pickle(reader: HeaderReader, manifest: Manifest) -> list[Section]:
    return list(object_sections(read_legacy(reader, with_rows=True)))


def explain_archive(archive: Archive, root: str) -> list[Section]:
    reader = ArchiveReader(archive, root, with_rows=True)
    return [*object_sections(reader.read()), *archive_sections(archive, root, reader)]
