"""A zip file may be PyTorch's, Keras' or NumPy's; only its members tell."""

from dataclasses import replace

from inspector.core import words
from inspector.core.manifest import Manifest, Section
from inspector.errors import FormatError
from inspector.formats import numpy, pytorch
from inspector.formats.archive import Archive
from inspector.formats.pytorch import blobs
from inspector.formats.pytorch.contents import ArchiveReader
from inspector.formats.trainers import hdf5
from inspector.sources.header import HeaderReader


def parse(reader: HeaderReader) -> Manifest:
    archive = Archive(reader)
    # zipfile sees only the last of several archives in a row.
    if all(member.header_offset for member in archive.members.values()) and (lone := blobs.parse_lone(reader)):
        return lone
    manifest = _parse(archive, reader)
    return replace(manifest, members=tuple(map(archive.container, archive.members.values())))


def _parse(archive: Archive, reader: HeaderReader) -> Manifest:
    if (root := ArchiveReader.root_of(archive)) is not None:
        return pytorch.parse_archive(archive, root)
    if hdf5.KERAS_MEMBER in archive.members:
        return hdf5.parse_keras(archive)
    if any(name.endswith(".npy") for name in archive.members):
        return numpy.parse_npz(archive)
    if archive.truncated:
        raise FormatError(f"{archive.cut_short()} No tensor can be read. Download it again.")
    held = words.some(list(archive.members)) or "nothing"
    raise FormatError(f"{reader.name} is a zip archive that holds {held}, not a checkpoint. Unpack it first.")


def explain(reader: HeaderReader, manifest: Manifest) -> list[Section]:
    if manifest.format == blobs.LONE_FORMAT:
        return []
    archive = Archive(reader)
    root = ArchiveReader.root_of(archive)
    return [archive.table()] if root is None else pytorch.explain_archive(archive, root)
