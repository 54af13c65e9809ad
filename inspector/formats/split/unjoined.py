"""Files of ranks that are shown side by side, because how their pieces go together is not known."""

import posixpath
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import or_

from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Entry, Manifest, Pickled
from inspector.errors import InspectorError
from inspector.formats.split import checksums
from inspector.formats.split.joining import lost_rank

UNJOINED = Rule(
    "unjoined-pieces",
    "warning",
    "files",
    "A checkpoint is split in a way that is not put together here, such as by pipeline stage.",
    "Its pieces are listed under the names of their files, so nothing can be said of the model as a whole.",
    "Consolidate it with its trainer's own tool, and open the result.",
    gap="undecided",
)


def under_its_file(entry: Entry) -> Entry:
    return entry._replace(name=f"{posixpath.splitext(posixpath.basename(entry.file))[0]}.{entry.name}")


def all_pickled(manifests: Iterable[Manifest]) -> Pickled:
    return reduce(or_, (each.pickled for each in manifests), Pickled())


def side_by_side(label: str, file: str, parsed: Mapping[str, Manifest | InspectorError], why: Finding) -> Manifest:
    """`file` stands for the group."""
    manifests = {path: each for path, each in parsed.items() if isinstance(each, Manifest)}
    failures = [each for each in parsed.values() if isinstance(each, InspectorError)]
    if not manifests:
        raise failures[0]
    entries = [entry for each in manifests.values() for entry in each.entries]
    entries = list(map(under_its_file, entries)) if len(parsed) > 1 else entries
    damage = [finding for each in manifests.values() for finding in each.findings if finding.severity == "error"]
    return Manifest(
        label,
        file,
        manifests[file].size if file in manifests else 0,
        tuple(entries),
        findings=tuple(dict.fromkeys([why, *(lost_rank(str(each), ()) for each in failures), *damage])),
        members=checksums.members_of(entries),
        pickled=all_pickled(manifests.values()),
    )
