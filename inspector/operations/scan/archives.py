"""Holds the members of zip archives to the checksums that they were saved with."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass

from inspector.checkpoint.checkpoint import Checkpoint, link_for
from inspector.core import words
from inspector.core.bytefile import ByteFile
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.core.manifest import Container, Manifest
from inspector.core.names import natural_sorted
from inspector.errors import BudgetError, FormatError
from inspector.formats.archive import Member, summed_member
from inspector.formats.split.checksums import RankMember
from inspector.operations.check.result import Checked, skipped
from inspector.operations.scan import crc
from inspector.operations.scan.profile import Profile
from inspector.sources.header import HeaderReader

CHECKSUM = Rule(
    "checksum",
    "error",
    "files",
    "A member of a zip archive, or a piece in a `.distcp` file, fails its CRC. "
    "A note says if the budget left some unchecked.",
    "Its bytes have changed since it was saved.",
    "Download or copy it again.",
)

_SMALL_MEMBER, _READ_AHEAD = 16 << 20, 1024
_LOCAL_HEADER_BYTES = 30


class _Header(ByteFile):
    """A file through its header's reader, which has most of the members that are no tensors in the cache."""

    def __init__(self, reader: HeaderReader) -> None:
        self.name = reader.name
        self._reader = reader
        self._lock = threading.Lock()

    def size(self, job: Job) -> int:
        return self._reader.size

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        with self._lock:
            data = self._reader.read(offset, len(buffer), _READ_AHEAD)
        buffer[: len(data)] = data
        return len(data)


@dataclass(frozen=True)
class _Unsettled:
    """A member that the tensors' own reads did not show to be sound."""

    member: Member
    content: ByteFile
    tensors: list[str]
    known: tuple[crc.Stretch, ...]
    archive: ByteFile | None = None
    known_in_archive: tuple[crc.Stretch, ...] = ()
    """What was read of pieces, which counts from the start of the file."""

    def _known(self, job: Job) -> Iterator[crc.Stretch]:
        yield from self.known
        if self.archive and self.known_in_archive:
            header = self.archive.read(self.member.header_offset, _LOCAL_HEADER_BYTES, job)
            first = self.member.data_offset(header, self.archive.name)
            for start, stop, checksum in self.known_in_archive:
                if first <= start and stop <= first + self.member.size:
                    yield crc.Stretch(start - first, stop - first, checksum)

    def finding(self, job: Job) -> Finding | None:
        where, tensor = f"{self.member.name} in {self.content.name}", next(iter(self.tensors), None)
        try:
            if crc.of_whole(self.content, self.member.size, self._known(job), job) == self.member.crc:
                return None
        except BudgetError:
            return _over_budget(self.content.name)
        except FormatError:
            pass  # What cannot be unpacked does not match either.
        holds = f" It holds {words.some(self.tensors)}." if self.tensors else ""
        message = f"{where} fails its CRC: its bytes have changed since it was saved.{holds}"
        return CHECKSUM.found(message, tensor)


def _over_budget(file: str) -> Finding:
    return CHECKSUM.found(
        f"The budget left some checksums of {file} unchecked.", severity="note", remedy="Raise the budget."
    )


def left_unverified(findings: Iterable[Finding]) -> Iterator[Checked]:
    if any(each.check == CHECKSUM.code and each.severity == "note" for each in findings):
        yield skipped("files", "the budget left some checksums unchecked")


def _spoilt_pieces(profiles: Mapping[str, Profile]) -> Iterator[Finding]:
    held = defaultdict(list)
    for name, profile in profiles.items():
        for file in profile.spoilt_files:
            held[file].append(name)
    for file, tensors in sorted(held.items()):
        first, *others = tensors = natural_sorted(tensors)
        fact = f"{file} has changed since it was saved: its part of {words.some(tensors)} fails its CRC."
        yield CHECKSUM.found(fact, first, others=others)


def failed_checksums(
    checkpoint: Checkpoint, profiles: Mapping[str, Profile], examined: Set[str], everything: bool
) -> list[Finding]:
    """Of every member, or only of those whose stored tensors were all `examined` in full."""
    job, found, todo = checkpoint.job, list(_spoilt_pieces(profiles)), list[_Unsettled]()
    for manifest in checkpoint.files.manifests:
        try:
            todo += _unsettled(checkpoint, manifest, profiles, None if everything else examined)
        except BudgetError:
            found.append(_over_budget(manifest.file))
    if todo:
        with job.phase("Checking the archive's checksums"):
            found += filter(None, job.map(lambda each: each.finding(job), todo, link_for(checkpoint).workers))
    return found


def _unsettled(
    checkpoint: Checkpoint, manifest: Manifest, profiles: Mapping[str, Profile], only: Set[str] | None
) -> Iterator[_Unsettled]:
    files = checkpoint.files
    if of_ranks := [each for each in manifest.members if isinstance(each, RankMember)]:
        wanted = (each for each in of_ranks if only is None or (each.tensors and only >= set(each.tensors)))
        yield from _unsettled_in_ranks(checkpoint, wanted, profiles)
    if of_ranks or not manifest.members:
        return
    held: dict[Container | None, list[str]] = defaultdict(list)
    renamed = checkpoint.graph_names.listed
    for entry in manifest.entries:
        held[entry.container].append(renamed.get(entry.name, entry.name))
    file = files.source.file(manifest.file)
    header = _Header(files.header(manifest.file, _READ_AHEAD)) if only is None else file
    for container in manifest.members:
        member, names = summed_member(container), held[container]
        if not member or (only is not None and not (names and only >= set(names))):
            continue
        known = crc.joined(stretch for name in names if name in profiles for stretch in profiles[name].stretches)
        if known != (crc.Stretch(0, member.size, member.crc or 0),):
            # An unpacked copy outlives this job, so it must not be tied to this job's reader.
            through = file if names or member.method or member.size > _SMALL_MEMBER else header
            yield _Unsettled(member, container.open(through), names, known)


def _proves(stretches: Iterable[crc.Stretch], member: Member) -> bool:
    return any(checksum == member.crc and stop - start == member.size for start, stop, checksum in stretches)


def _unsettled_in_ranks(
    checkpoint: Checkpoint, members: Iterable[RankMember], profiles: Mapping[str, Profile]
) -> Iterator[_Unsettled]:
    by_file = {name: dict(profile.piece_stretches) for name, profile in profiles.items()}
    for each in members:
        if not (member := summed_member(each.container)):
            continue
        names = [name for name in each.tensors if name in profiles and not each.is_spare]
        # The usual case among tens of thousands: it was read whole, as one piece of one tensor.
        if names and not member.method and _proves(by_file[names[0]].get(each.file, ()), member):
            continue
        known = crc.joined(stretch for name in names for stretch in profiles[name].stretches)
        in_file = crc.joined(part for name in names for part in by_file[name].get(each.file, ()) if not member.method)
        if not _proves((*known, *in_file), member):
            file = checkpoint.files.source.file(each.file)
            yield _Unsettled(member, each.open(file), list(each.tensors), known, file, in_file)
