"""Every stored tensor of a checkpoint, by name. A shard's header is read only when one of its tensors is wanted."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from inspector import formats
from inspector.checkpoint import shard_index
from inspector.checkpoint.discovery import WeightSet
from inspector.checkpoint.pieced import PiecedValues
from inspector.checkpoint.stored import StoredValues
from inspector.core import limits, words
from inspector.core.bytefile import ByteFile
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.core.manifest import Entry, Manifest
from inspector.errors import FormatError, InspectorError, MissingFileError, OfflineError, is_damage
from inspector.formats import external_data
from inspector.formats.checks import LONE_PIECE, MISSING_SHARD, lone_piece
from inspector.formats.split.group import Folder
from inspector.sources.base import Source
from inspector.sources.cache import Cache
from inspector.sources.documents import parse_object, read_document
from inspector.sources.header import FIRST_READ_BYTES, HeaderReader

UNREADABLE_FILE = Rule(
    "unreadable-file",
    "error",
    "files",
    "A shard is no checkpoint, or is damaged beyond reading. Offline, one that is not cached is a warning.",
    "Its tensors are lost; the other shards still open.",
)
BAD_CONFIG = Rule(
    "bad-config",
    "error",
    "files",
    "A JSON file beside the weights is not valid, plain UTF-8 JSON. A warning where loading goes on without it.",
    "Its loader stops there, and what it says about the model is unknown.",
    fix="Saves it as plain UTF-8 without trailing commas, if nothing else is wrong with it.",
)

_PARALLEL_HEADERS = 48
_KEPT_BYTES = 256 << 10
_HEADER_BYTES_A_TENSOR = 100


@dataclass(frozen=True)
class _Shard:
    manifest: Manifest
    entries: Mapping[str, Entry]


class Catalog:
    """Shared by every view of one checkpoint, from any thread.

    It changes only under its lock, which is never held during a read. What others go through is replaced, not changed.
    """

    def __init__(self, source: Source, sets: Iterable[WeightSet], cache: Cache, job: Job) -> None:
        self.source = source
        self.cache = cache
        self.sets: dict[str, WeightSet] = {}
        """For each weights file, the set that it belongs to."""
        self.documents: dict[str, Mapping[str, Any]] = {}
        self._contents: dict[str, bytes] = {}
        self._homes: dict[str, str] = {}
        self._promised: dict[str, list[str]] = defaultdict(list)
        self._shards: dict[str, _Shard] = {}
        self._entries: dict[str, Entry] = {}
        self._failures: dict[str, InspectorError] = {}
        self._findings: list[Finding] = []
        self.holds_graph = False
        self.headers_read = 0
        """Rises last, so that whatever is cached under it has seen those headers."""
        self._lock = threading.Lock()
        for weights in sets:
            self._add(weights, job)
        self.load([file for file in self.sets if file not in self._promised], job)
        self._require_something_readable()

    @property
    def names(self) -> Collection[str]:
        return self._homes.keys()

    @property
    def all_read(self) -> bool:
        return self.headers_read == len(self.sets)

    @property
    def manifests(self) -> list[Manifest]:
        return [self._shards[file].manifest for file in self.sets if file in self._shards]

    @property
    def failures(self) -> Mapping[str, InspectorError]:
        return dict(self._failures)

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the files read so far."""
        found = [finding for manifest in self.manifests for finding in manifest.findings]
        return [*self._failure_findings(), *self._findings, *found, *self._index_findings()]

    def metadata_of(self, file: str) -> Mapping[str, Any]:
        return self._shards[file].manifest.metadata

    def files_of(self, entries: Iterable[Entry]) -> tuple[ByteFile, ...]:
        return tuple(map(self.source.file, dict.fromkeys(each.file for entry in entries for each in entry.ranges)))

    def values(self, entry: Entry) -> StoredValues | PiecedValues:
        if entry.pieces:
            return PiecedValues(entry, {each.file: self.source.file(each.file) for each in entry.ranges})
        file = self.source.file(entry.file)
        return StoredValues(entry, entry.container.open(file) if entry.container else file)

    def home(self, name: str) -> str:
        return self._homes[name]

    def loaded(self, name: str) -> Entry | None:
        return self._entries.get(name)

    def all_loaded(self, names: Iterable[str]) -> list[Entry]:
        return list(filter(None, map(self._entries.get, names)))

    def entry(self, name: str, job: Job) -> Entry | None:
        """None if no shard holds that name. Raises if the shard that should hold it cannot be read."""
        if entry := self._entries.get(name):
            return entry
        home = self._homes.get(name)
        if home is None:
            return None
        self.load([home], job)
        if not self.loaded(name) and home not in self._failures:
            # The index may name the wrong shard.
            self.load(self.sets, job)
        if not (entry := self.loaded(name)) and (failure := self._failures.get(home)):
            raise type(failure)(f"{name} cannot be read: {failure}")
        return entry

    def load_for(self, names: Iterable[str], job: Job) -> None:
        names = list(names)
        self.load(sorted(set(map(self._homes.__getitem__, names))), job)
        if not all(map(self._entries.__contains__, names)):
            self.load(self.sets, job)

    def load(self, files: Iterable[str], job: Job) -> None:
        with self._lock:
            todo = [file for file in files if file not in self._shards and file not in self._failures]
        if not todo:
            return

        def parse(file: str) -> Manifest | InspectorError:
            try:
                return self._parse(file, job)
            except InspectorError as error:
                # In offline mode a shard that is not cached stays out of reach, and the others should open.
                if not is_damage(error) and not isinstance(error, OfflineError):
                    raise
                return error

        label = f"the header of {todo[0]}" if len(todo) == 1 else f"the headers of {len(todo):,} files"
        with job.phase(f"Reading {label}"):
            for file, outcome in zip(todo, job.map(parse, todo, _PARALLEL_HEADERS), strict=True):
                self._record(file, outcome)
        self._require_something_readable()

    def document(self, path: str, job: Job) -> Mapping[str, Any]:
        """A JSON file beside the weights. One that is absent is empty; one that is damaged is a finding too."""
        if path not in self.documents:
            content, findings = {}, []
            try:
                content = parse_object(path, self.content(path, job)) if self.source.has(path, job) else {}
            except InspectorError as error:
                if not is_damage(error):
                    raise
                findings = [BAD_CONFIG.found(str(error), severity="warning")]
            with self._lock:
                if path not in self.documents:
                    self._findings += findings
                    self.documents = self.documents | {path: content}
        return self.documents[path]

    def content(self, path: str, job: Job) -> bytes:
        """A whole file beside the weights. Small ones are kept, since several parts of a check read the same."""
        if (data := self._contents.get(path)) is None:
            data = read_document(self.source.file(path), self.cache, job)
            if len(data) <= _KEPT_BYTES:
                with self._lock:
                    self._contents[path] = data
        return data

    def _parse(self, file: str, job: Job) -> Manifest:
        if self.source.complete and not self.source.has(file, job):
            raise MissingFileError(f"{file} is missing. Download it, and keep it beside the other files.")
        if group := self.sets[file].group:
            manifest = group.assemble(group, Folder(self.source, self.cache, job))
            return manifest if group.may_be_whole and manifest.parser else replace(manifest, parser=formats.SPLIT.name)
        # Knowing the names tells how long the header is, which saves a second request.
        expected = sum(len(name) + _HEADER_BYTES_A_TENSOR for name in self._promised.get(file, ()))
        manifest = formats.parse(self.header(file, job, max(expected, FIRST_READ_BYTES)))
        if self.sets[file].is_lone_piece and all(each.check != LONE_PIECE.code for each in manifest.findings):
            manifest = replace(manifest, findings=(lone_piece(file), *manifest.findings))
        return external_data.checked(manifest, self.source, job)

    def header(self, file: str, job: Job, first_read: int = FIRST_READ_BYTES) -> HeaderReader:
        return HeaderReader(self.source.file(file), self.cache, job, first_read)

    def _record(self, file: str, outcome: Manifest | InspectorError) -> None:
        with self._lock:
            if file in self._shards or file in self._failures:
                return
            if isinstance(outcome, InspectorError):
                self._failures[file] = outcome
            else:
                self._add_shard(file, _prefixed(outcome, self.sets[file].prefix))
            if self.headers_read + 1 == len(self.sets):
                self._rehome()
            self.headers_read += 1
        limits.enforce(self.source.title, "tensors", len(self._homes), limits.TENSORS)

    def _add_shard(self, file: str, manifest: Manifest) -> None:
        entries = {entry.name: entry for entry in manifest.entries}
        self._shards[file] = _Shard(manifest, entries)
        self.holds_graph |= manifest.wiring is not None
        if entries.keys() - self._promised.get(file, ()):
            self._homes = self._homes | {name: file for name in entries if name not in self._homes}
            entries = {name: entry for name, entry in entries.items() if self._homes[name] == file}
        self._entries.update(entries)

    def _rehome(self) -> None:
        """With every header read, point each name at a shard that really holds it."""
        if lost := self._homes.keys() - self._entries.keys():
            moved = {name: file for file, shard in self._shards.items() for name in lost & shard.entries.keys()}
            self._homes = self._homes | moved
            self._entries.update({name: self._shards[file].entries[name] for name, file in moved.items()})

    def _add(self, weights: WeightSet, job: Job) -> None:
        if weights.index:
            index = shard_index.read(weights, weights.index, self.source, self.cache, job)
            self._findings += index.findings
            if not index.substitute:
                for name, file in index.homes.items():
                    self._promised[file].append(name)
                self._homes.update(index.homes)
                self.sets.update(dict.fromkeys(sorted(set(index.homes.values())), weights))
                return
            weights = replace(weights, files=index.substitute)
        self.sets.update(dict.fromkeys([weights.path] if weights.group else weights.files, weights))

    def _require_something_readable(self) -> None:
        if not self.sets:
            raise FormatError(f"The index of {self.source.title} names no tensors. Download it again.")
        if len(self._failures) == len(self.sets):
            raise next(iter(self._failures.values()))

    def _failure_findings(self) -> Iterable[Finding]:
        for file, error in self.failures.items():
            lost = sum(not self.loaded(name) for name in self._promised.get(file, ()))
            count = f" {words.plural(lost, 'tensor')} cannot be read." if lost else ""
            rule = MISSING_SHARD if isinstance(error, MissingFileError) else UNREADABLE_FILE
            yield rule.found(f"{error}{count}", severity="warning" if isinstance(error, OfflineError) else None)

    def _index_findings(self) -> Iterable[Finding]:
        held = {file: shard.entries.keys() for file, shard in list(self._shards.items())}
        return shard_index.contradictions(
            self.sets,
            self._promised,
            held,
            lambda name: self._homes[name] if self.loaded(name) else None,
            self.all_read,
        )


def _prefixed(manifest: Manifest, prefix: str) -> Manifest:
    if not prefix:
        return manifest
    bare = [entry.name for entry in manifest.entries] == ["tensor"]

    def renamed(name: str) -> str:
        return prefix[:-1] if bare else prefix + name

    return replace(
        manifest,
        entries=tuple(entry._replace(name=renamed(entry.name)) for entry in manifest.entries),
        scaled=tuple(
            replace(each, name=renamed(each.name)).with_entries(lambda entry: entry._replace(name=renamed(entry.name)))
            for each in manifest.scaled
        ),
        findings=tuple(replace(each, tensor=each.tensor and renamed(each.tensor)) for each in manifest.findings),
        parameter_groups=tuple(each._replace(owner=prefix + each.owner) for each in manifest.parameter_groups),
        wiring=manifest.wiring and manifest.wiring.prefixed(prefix),
    )
