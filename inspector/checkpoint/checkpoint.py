"""A checkpoint: shards and config bound together as a read-only mapping of lazy tensors."""

import posixpath
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from inspector.checkpoint import rank_names
from inspector.checkpoint.binding import Binder, Bound
from inspector.checkpoint.catalog import Catalog
from inspector.checkpoint.discovery import Alternative, all_shards, choose
from inspector.checkpoint.files import CONFIGS, CheckpointFiles
from inspector.checkpoint.graph_names import GraphNames, Stored, by_tensor
from inspector.checkpoint.shard_index import MISSING_TENSOR
from inspector.checkpoint.tensor import Tensor, TensorInfo
from inspector.core import names, words
from inspector.core.bytefile import LOCAL_LINK, REMOTE_LINK, Link
from inspector.core.displayed import Displayed
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.core.manifest import Entry
from inspector.errors import TensorNotFoundError
from inspector.formats.checks import LONE_PIECE, TRUNCATED
from inspector.formats.split.joining import LOST_RANK
from inspector.formats.split.mixing import MIXED_SAVES
from inspector.formats.split.unjoined import UNJOINED
from inspector.quant.weight import Weight
from inspector.sources import SourceLike, open_source
from inspector.sources.access import Access

ALIAS = Rule(
    "alias",
    "note",
    "files",
    "A tensor was asked for by its name in transformers, and is stored under another.",
    "Tied heads, prefixes and old spellings are resolved on loading.",
)

_NO_GRAPH = GraphNames()
_INCOMPLETE = {rule.code for rule in (TRUNCATED, LOST_RANK, LONE_PIECE, MIXED_SAVES, UNJOINED)}


@dataclass(frozen=True)
class TensorList(Displayed):
    source: str
    tensors: tuple[TensorInfo, ...]
    findings: tuple[Finding, ...]
    alternatives: tuple[Alternative, ...]
    stored_as: Mapping[str, Stored] = field(default_factory=dict)
    """For weights that are named after the nodes that use them, and state that is named after its parameter."""


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Mapping[str, Tensor], Displayed):
    """With `raw`, tensors are as stored; without, a quantised weight has its real values."""

    catalog: Catalog
    binder: Binder
    alternatives: tuple[Alternative, ...]
    access: Access
    job: Job
    raw: bool = False
    state_names: GraphNames = _NO_GRAPH
    """An optimiser's numbered state under its parameters' names, once `models.state_names` has found them."""
    state_findings: tuple[Finding, ...] = ()

    @classmethod
    def open(cls, given: SourceLike, access: Access, job: Job, *, raw: bool = False) -> "Checkpoint":
        source = open_source(given, access, job)
        choice = choose(source, job)
        if choice.others:
            taken = words.some([weights.path for weights in choice.sets])
            job.log(f"Chose {taken}; the source also holds {words.some([other.path for other in choice.others])}")
        catalog = Catalog(source, choice.sets, access.cache, job)
        return cls(catalog, Binder(catalog), choice.others, access, job, raw)

    @property
    def source(self) -> str:
        """A source string that opens exactly these bytes again."""
        return self.catalog.source.address(self.catalog.source.target)

    @property
    def title(self) -> str:
        return self.catalog.source.title

    @property
    def files(self) -> CheckpointFiles:
        return CheckpointFiles(self.catalog, self.job)

    @property
    def is_remote(self) -> bool:
        return self.catalog.source.remote

    @property
    def has_quantised_weights(self) -> bool:
        return self.binder.has_groups

    @property
    def bytes_read(self) -> int:
        return self.job.bytes_read

    @property
    def findings(self) -> tuple[Finding, ...]:
        """What is wrong with the structure of the files. Reads every header."""
        return self.listing().findings

    @property
    def config(self) -> Mapping[str, Any]:
        sets = set(self.catalog.sets.values())
        if len({weights.folder for weights in sets}) > 1:
            return self.catalog.document(posixpath.join(self.catalog.source.target, "model_index.json"), self.job)
        weights = sets.pop()
        for name in CONFIGS[1:] if weights.plain_name.startswith("adapter_") else CONFIGS:
            path = self.files.beside(name) if weights.group else posixpath.join(weights.folder, name)
            if config := self.catalog.document(path, self.job):
                return config
        return {}

    @property
    def names(self) -> Collection[str]:
        """In the order of the index or header; iterating over the checkpoint sorts them."""
        if self.raw:
            return self.catalog.names
        return self.graph_names.names if self._has_new_names else self.binder.names(self.job)

    @property
    def graph_names(self) -> GraphNames:
        """Empty unless the files hold a graph or an optimiser. As stored, no tensor has a new name."""
        if self.catalog.holds_graph:
            return self._graph_names
        return _NO_GRAPH if self.raw else self.state_names

    @property
    def _has_new_names(self) -> bool:
        return self.catalog.holds_graph or bool(self.state_names.stored)

    @cached_property
    def _graph_names(self) -> GraphNames:
        self.files.read_headers()
        listed = self.catalog.names if self.raw else self.binder.names(self.job)
        scaled = (each for manifest in self.files.manifests for each in manifest.scaled)
        weights = {each.codes.name: each.name for each in scaled if each.name not in self.catalog.names}
        uses = by_tensor(self.files.wiring.uses, {codes: name for codes, name in weights.items() if name in listed})
        return GraphNames(listed, uses=uses) if self.raw else GraphNames.of(uses, listed, self._stored_info)

    def using(self, job: Job) -> "Checkpoint":
        """The same checkpoint, reporting to another job."""
        return replace(self, job=job)

    def as_stored(self, raw: bool = True) -> "Checkpoint":
        return replace(self, raw=raw)

    def counterpart(self, name: str) -> str:
        """What a name from the other view, real or stored, is called in this one."""
        if name in self.names:
            return name
        graph = self.as_stored(False).graph_names
        if self.raw:
            name = graph.stored[name].name if name in graph.stored else name
            return group.roles["codes"] if (group := self.binder.group(name)) else name
        name = group.name if (group := self.binder.owner(name)) else name
        return graph.listed.get(name, name)

    def listing(self, pattern: str | None = None) -> TensorList:
        """Reads the headers of the shards that hold a match."""
        if pattern and (rank := self._rank_named(pattern)):
            return rank.listing(pattern)
        self._load_matches(pattern)
        chosen = names.natural_sorted(self._matching(pattern))
        # A subclass, such as a base with its adapter, has tensors that the catalog does not know.
        if type(self) is not Checkpoint or self.graph_names.stored or (not self.raw and self.binder.all_bound()):
            infos = tuple(filter(None, map(self.known_info, chosen)))
        else:
            infos = tuple(map(_describe, self.catalog.all_loaded(chosen)))
        return TensorList(self.source, infos, self.known_findings(), self.alternatives, self.graph_names.stored)

    @property
    def has_all_files(self) -> bool:
        """False for one shard of many, and where a file, or a tensor that the index names, could not be read."""
        return self.opened_all_files and all(each.check != MISSING_TENSOR.code for each in self.catalog.findings)

    @property
    def opened_all_files(self) -> bool:
        catalog = self.catalog
        lone_shard = any(len(all_shards(file)) > len(catalog.sets) for file in catalog.sets)
        lost = any(finding.check in _INCOMPLETE for finding in catalog.findings)
        return not (catalog.failures or lone_shard or lost)

    def known_info(self, name: str) -> TensorInfo | None:
        """What the headers read so far say about a tensor."""
        if stored := self.graph_names.stored.get(name):
            info = self._stored_info(stored.name)
            return info and stored.describe(info, name)
        return self._stored_info(name)

    def _stored_info(self, name: str) -> TensorInfo | None:
        if not self.raw and (bound := self.binder.known(name)) and bound.weight:
            return _describe_weight(bound, bound.weight)
        entry = self.catalog.loaded(name)
        return _describe(entry) if entry else None

    def known_findings(self) -> tuple[Finding, ...]:
        """What is wrong with the headers read so far."""
        return (*self.catalog.findings, *(() if self.raw else (*self.binder.findings(self.job), *self.state_findings)))

    def _matching(self, pattern: str | None) -> list[str]:
        """Failing the listed names, those under which a graph stores its weights."""
        return names.matching(self.names, pattern) or names.matching(self.graph_names.listed, pattern)

    def _load_matches(self, pattern: str | None) -> None:
        matches = names.matching(self.names, pattern) if pattern else []
        if not matches or self._has_new_names:
            self.catalog.load(self.catalog.sets, self.job)
            return
        wanted: list[str] = []
        for name in matches:
            group = None if self.raw else self.binder.group(name)
            wanted += group.roles.values() if group else [name]
        self.catalog.load_for(wanted, self.job)

    def select(self, pattern: str) -> list[Tensor]:
        """One tensor by its name, or all that match a glob."""
        if not names.is_glob(pattern) or pattern in self.catalog.names or pattern in self.names:
            return [self[pattern]]
        if rank := self._rank_named(pattern):
            return rank.select(pattern)
        self._load_matches(pattern)
        if not (chosen := names.natural_sorted(self._matching(pattern))):
            raise TensorNotFoundError(f"No tensor of {self.title} matches `{pattern}`. List the names with `ls`.")
        return [self[name] for name in chosen]

    def keep_offline(self, tensor: Tensor) -> None:
        """Download the tensor's shards into the Hub's cache, with the index and config that lead to them."""
        tensor.keep_offline()
        _ = self.config
        indexes = {weights.index for weights in self.catalog.sets.values() if weights.index}
        for path in indexes | {path for path, document in self.catalog.documents.items() if document}:
            self.catalog.source.file(path).keep_offline(self.job)

    def __getitem__(self, name: str) -> Tensor:
        catalog, caveat = self.catalog, None
        if in_graph := self.graph_names.stored.get(name):
            return self._named_by_node(name, in_graph)
        if not self.raw and isinstance(name, str) and (group := self.binder.group(name)):
            bound = self.binder.bind(group, self.job)
            if weight := bound.weight:
                files = catalog.files_of(bound.entries)
                info, parts = _describe_weight(bound, weight), tuple(map(_describe, bound.entries))
                return Tensor(
                    info, weight.values(), bound.entries, files, catalog.cache, self.job, weight=weight, parts=parts
                )
            name, caveat = group.roles["codes"] if bound.finding else name, bound.finding
        if not (entry := catalog.entry(name, self.job)):
            if not isinstance(name, str) or not (stored := self._stored_as(name)):
                if isinstance(name, str) and not catalog.all_read:
                    # A shard may hold what the index leaves out.
                    catalog.load(catalog.sets, self.job)
                    return self[name]
                if isinstance(name, str) and (rank := self._rank_named(name)):
                    return rank[name]
                raise self._not_found(name)
            tensor = self[stored]
            return replace(tensor, caveat=tensor.caveat or ALIAS.found(f"{name} is stored as {stored}.", stored))
        if not self.raw and not caveat:
            caveat = self.binder.caveat(entry, self.job)
        files = catalog.files_of([entry]) if entry.pieces else (catalog.source.file(entry.file),)
        return Tensor(_describe(entry), catalog.values(entry), (entry,), files, catalog.cache, self.job, caveat=caveat)

    def _rank_named(self, pattern: str) -> "Checkpoint | None":
        """One file of a split checkpoint, if the pattern begins with its stem and means nothing in the whole."""
        if not any(weights.group for weights in self.catalog.sets.values()) or self._matching(pattern):
            return None
        catalog = rank_names.catalog_for(pattern, self.catalog, self.job)
        return Checkpoint(catalog, Binder(catalog), (), self.access, self.job, self.raw) if catalog else None

    def _named_by_node(self, name: str, stored: Stored) -> Tensor:
        tensor = self[stored.name]
        tensor = replace(tensor, info=stored.describe(tensor.info, name))
        if not stored.transposed:
            return tensor
        if tensor.weight:
            weight = replace(tensor.weight, transposed=not tensor.weight.transposed)
            return replace(tensor, full=weight.values(), weight=weight)
        entry = tensor.entries[0]._replace(shape=tensor.shape, strides=(1, tensor.shape[0]))
        return replace(tensor, full=self.catalog.values(entry), entries=(entry,))

    def _stored_as(self, name: str) -> str | None:
        """The stored tensor that transformers would load under `name`: a tied head, another prefix, an old spelling."""
        if name in self.names:
            return None
        no_head = names.HEAD.search(name) and name != "output.weight" and not any(map(names.HEAD.search, self.names))
        if no_head and self.config.get("tie_word_embeddings", bool(self.config)):
            return next(filter(names.EMBEDDING.search, self.names), None)
        prefixes = ("model.", "transformer.", f"{self.config.get('model_type')}.")
        spellings = [name, name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")]
        spellings += [
            form for each in spellings for prefix in prefixes for form in (prefix + each, each.removeprefix(prefix))
        ]
        return next((each for each in spellings if each in self.names), None)

    def _not_found(self, name: object) -> TensorNotFoundError:
        if name in self.names:
            return TensorNotFoundError(f"The index names {name}, but no shard holds it. Download the model again.")
        close = names.nearest(str(name), self.names)
        hint = f"Did you mean {', '.join(close)}?" if close else "List the names with `ls`."
        return TensorNotFoundError(f"{self.title} has no tensor named {name}. {hint}")

    def __contains__(self, name: object) -> bool:
        return name in self.names or name in self.graph_names.listed

    def __iter__(self) -> Iterator[str]:
        return iter(names.natural_sorted(self.names))

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"<Checkpoint {words.printable(self.source)}: {words.plural(len(self), 'tensor')}>"

    def close(self) -> None:
        self.catalog.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def link_for(*checkpoints: Checkpoint) -> Link:
    """How to read them together."""
    return REMOTE_LINK if any(each.is_remote for each in checkpoints) else LOCAL_LINK


def _describe(entry: Entry) -> TensorInfo:
    return TensorInfo(entry.name, entry.shape, entry.dtype.name, entry.nbytes, entry.file, entry.problem)


def _describe_weight(bound: Bound, weight: Weight) -> TensorInfo:
    entries = bound.entries
    problem = next((entry.problem for entry in entries if entry.problem), None)
    nbytes, parts = sum(entry.nbytes for entry in entries), tuple(dict.fromkeys(entry.name for entry in entries))
    return TensorInfo(
        bound.group.name, weight.values().shape, "F32", nbytes, entries[0].file, problem, weight.encoding.label, parts
    )
