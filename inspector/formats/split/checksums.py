"""The members of the ranks' archives that hold a split checkpoint's values, for a scan to check."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from inspector.core.bytefile import ByteFile
from inspector.core.manifest import Container, Entry
from inspector.formats.archive import summed_member


class RankMember(NamedTuple):
    """A member of another file than the manifest's own. `tensors` have values in it."""

    file: str
    container: Container
    tensors: tuple[str, ...]
    is_spare: bool = False
    """A replica or a leftover, which reading the tensors does not touch."""

    def open(self, file: ByteFile) -> ByteFile:
        return self.container.open(file)

    def span(self) -> tuple[int, int] | None:
        return self.container.span()


def members_of(
    entries: Sequence[Entry], stored: Mapping[str, Mapping[str, Entry]] | None = None, spare: Iterable[Entry] = ()
) -> tuple[RankMember, ...]:
    """A piece that has become a plain range finds its member through `stored`, the entries of each file by name.

    `spare` may have any of the files' tensors. A rank resumes from its own replicas, although the whole needs only one.
    """
    held: dict[tuple[str, Container], dict[str, None]] = defaultdict(dict)
    for entry in entries:
        for part in entry.ranges:
            original = part if part.container or not stored else stored.get(part.file, {}).get(part.name, part)
            if original.container and not entry.problem and summed_member(original.container):
                held[part.file, original.container][entry.name] = None
    members = {key: RankMember(*key, tuple(names)) for key, names in held.items()}
    listed = {entry.name for entry in entries}
    for each in spare:
        if each.container and each.nbytes and not each.problem and (key := (each.file, each.container)) not in members:
            members[key] = RankMember(*key, (each.name,) if each.name in listed else (), is_spare=True)
    return tuple(members.values())
