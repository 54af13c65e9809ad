"""Binds each quantised weight to its parts, layer by layer and only when asked."""

import posixpath
import re
import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from inspector import formats
from inspector.checkpoint.catalog import Catalog
from inspector.core import names, windows
from inspector.core.dtypes import Array
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.core.manifest import Entry, Scaled
from inspector.errors import FormatError, MissingFileError
from inspector.quant import described, grouping
from inspector.quant.config import quantisation_config
from inspector.quant.grouping import Grouping, PartGroup
from inspector.quant.layouts import declared
from inspector.quant.parts import ContradictionError, Layout, MismatchError, Parts
from inspector.quant.weight import Weight

QUANTISATION = Rule(
    "quantisation",
    "warning",
    "values",
    "A quantised weight's parts do not fit each other or the config.",
    "Only its stored codes can be shown.",
    "Check the config and the other parts.",
)
MISSING_SCALE = Rule(
    "missing-scale",
    "warning",
    "values",
    "A weight holds codes, and has no scale or an unknown layout.",
    "Only its stored codes can be shown.",
    "Check the config and the other parts.",
)
RESCALED_MODEL = Rule(
    "rescaled-model",
    "note",
    "values",
    "The quantiser rescaled or rotated the model's inputs.",
    "Its weights differ from the original's by design.",
)

_PACKED = re.compile(r"\.(qweight|weight_packed|W_q|trellis|q_weight|codes|_data)$|_blocks$")
_OF_TORCHAO = re.compile(r"\._\w+_qdata$|\.qdata$")
_NOT_CODES = re.compile(r"(scale|zero)\w*$")
_RESCALING = (".pre_quant_scale", "act_pre_scale")
_PEEK_BYTES = 4096


@dataclass(frozen=True)
class Bound:
    """A weight with its parts, or in `finding` the reason that its stored values are shown instead."""

    group: PartGroup
    entries: tuple[Entry, ...]
    weight: Weight | None
    finding: Finding | None = None
    contradiction: str | None = None
    """That reason, where it is the config that the parts rule out."""


class Binder:
    """Threads may work out the same thing at once. They read without the lock, and keep the result under it."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._bound: dict[str, Bound] = {}
        self._configs: dict[str, Mapping[str, Any]] = {}
        self._peeked: dict[tuple[str, int], bytes] = {}
        self._declared: tuple[int, dict[str, PartGroup]] = (-1, {})
        self._grouping: Grouping | None = None
        self._names: tuple[int, Collection[str]] = (-1, ())
        self._lock = threading.Lock()

    def names(self, job: Job) -> Collection[str]:
        """The checkpoint's names, with each quantised weight as one. Names alone decide until a header is read."""
        if self._names[0] != (read := self._catalog.headers_read):
            self.bind_loaded(job)
            listed = self._groups().listed(partial(self._is_one_weight, job))
            with self._lock:
                if read > self._names[0]:
                    self._names = (read, listed)
        return self._names[1]

    @property
    def has_groups(self) -> bool:
        return bool(self._groups())

    def owner(self, stored_name: str) -> PartGroup | None:
        name = self._groups().owners.get(stored_name)
        return None if name is None else self._groups().group(name)

    def known(self, name: str) -> Bound | None:
        return self._bound.get(name)

    def all_bound(self) -> list[Bound]:
        """The quantised weights among the headers read so far, whether or not they can be decoded."""
        return [bound for bound in list(self._bound.values()) if bound.weight or bound.finding]

    def group(self, name: str) -> PartGroup | None:
        if bound := self._bound.get(name):
            return bound.group
        declared = self._declared_groups()
        return declared.get(name) or grouping.find(name, self._catalog.names, declared)

    def bind(self, group: PartGroup, job: Job) -> Bound:
        if group.name not in self._bound:
            bound = self._bind(group, job)
            with self._lock:
                self._bound.setdefault(group.name, bound)
        return self._bound[group.name]

    def bind_loaded(self, job: Job) -> None:
        catalog = self._catalog
        if not catalog.headers_read:
            return
        groups, loaded = self._groups(), (lambda name: True) if catalog.all_read else catalog.loaded
        started = (groups.group(name) for name, codes in groups.codes() if name not in self._bound and loaded(codes))
        todo = [group for group in started if group and all(map(loaded, group.roles.values()))]
        # A few layouts read some bytes to learn their shape, which takes a request each.
        slow = [
            group for group in todo if catalog.source.remote and group.roles.keys() & {"state", "description", "format"}
        ]
        for _ in job.map(partial(self.bind, job=job), slow, 16):
            pass
        for group in todo:
            self.bind(group, job)

    def findings(self, job: Job) -> Iterator[Finding]:
        """Of the headers read so far."""
        listed = self.names(job)
        yield from (bound.finding for bound in list(self._bound.values()) if bound.finding)
        for entry in filter(None, map(self._catalog.loaded, listed)):
            if entry.name not in self._groups().owners and (finding := self._orphan(entry, job)):
                yield finding
        for config in list(self._configs.values()):
            if config.get("transform_config") or any(name.endswith(_RESCALING) for name in listed):
                message = (
                    "This model rescales or rotates its inputs, so its weights differ from the original's by design."
                )
                yield RESCALED_MODEL.found(message)
                return

    def caveat(self, entry: Entry, job: Job) -> Finding | None:
        """A finding if this stored tensor holds codes whose real values cannot be shown."""
        if entry.dtype.kind == "float" and entry.dtype.bits > 8:
            return None
        group = self.owner(entry.name)
        return self.bind(group, job).finding if group else self._orphan(entry, job)

    def _orphan(self, entry: Entry, job: Job) -> Finding | None:
        dtype, name = entry.dtype, entry.name
        if dtype.kind == "float" and dtype.bits > 8:
            return None
        if cause := self._of_a_subclass(name):
            return _stored_instead(MISSING_SCALE, name, cause)
        packed = dtype.kind == "int" and _PACKED.search(name)
        narrow = dtype.bits <= 8 and dtype.kind in ("int", "float") and not dtype.is_block_quantised
        if len(entry.shape) < 2 or not (packed or narrow or dtype.name == "U32") or names.is_auxiliary(name):
            return None
        if not packed and not (name.endswith(("weight", "_proj")) and (self.config(entry.file, job) or self._groups())):
            return None
        method = self.config(entry.file, job).get("quant_method")
        cause = "its scale is missing" + (
            f", or the layout of `{method}` is unknown" if method and dtype.kind == "int" else ""
        )
        return _stored_instead(MISSING_SCALE, name, cause)

    def _of_a_subclass(self, name: str) -> str | None:
        """Why no layout took these codes of a tensor subclass. They may have any name and shape."""
        if _OF_TORCHAO.search(name):
            return "its scale is missing, or this layout of torchao is unknown"
        catalog = self._catalog
        home = catalog.home(name)
        holder = described.holder(catalog.metadata_of(home), name.removeprefix(catalog.sets[home].prefix))
        if holder and not _NOT_CODES.search(name):
            return f"it is part of the quantised tensor class {holder.kind}, which cannot be decoded"
        return None

    def config(self, file: str, job: Job) -> Mapping[str, Any]:
        folder = posixpath.dirname(file)
        if folder not in self._configs:
            catalog = self._catalog
            config: Mapping[str, Any] = {}
            if not any(formats.of(manifest).declares_quantisation for manifest in catalog.manifests):
                config = quantisation_config(lambda name: catalog.document(posixpath.join(folder, name), job))
            with self._lock:
                self._configs.setdefault(folder, config)
        return self._configs[folder]

    def _declared_groups(self) -> dict[str, PartGroup]:
        catalog = self._catalog
        if self._declared[0] != (read := catalog.headers_read):
            with self._lock:
                weights = (each for manifest in catalog.manifests for each in manifest.scaled)
                self._declared = (read, grouping.declared(weights, catalog.names))
                if self._declared[1]:
                    self._grouping = None
        return self._declared[1]

    def _groups(self) -> Grouping:
        if (groups := self._grouping) is None or groups.stored_count != len(self._catalog.names):
            self._declared_groups()
            with self._lock:
                groups = self._grouping = Grouping(self._catalog.names, self._declared[1])
        return groups

    def _is_one_weight(self, job: Job, name: str, codes: str, how: Layout | Scaled) -> bool:
        if bound := self._bound.get(name):
            return bound.weight is not None
        return not (isinstance(how, Layout) and how.uncertain) or bool(self.config(self._catalog.home(codes), job))

    def _bind(self, group: PartGroup, job: Job) -> Bound:
        try:
            entries = self._entries(group, job)
            weight = self._weight(group, entries, job)
        except (MismatchError, FormatError, MissingFileError) as error:
            cause = str(error) if isinstance(error, MismatchError) else f"a part cannot be read ({error})"
            finding = _stored_instead(QUANTISATION, group.roles["codes"], cause)
            return Bound(group, (), None, finding, cause if isinstance(error, ContradictionError) else None)
        return Bound(group, (entries["codes"], *(entry for role, entry in entries.items() if role != "codes")), weight)

    def _entries(self, group: PartGroup, job: Job) -> dict[str, Entry]:
        if isinstance(group.how, Scaled):
            return group.how.entries
        entries = {}
        for role, name in group.roles.items():
            if not (entry := self._catalog.loaded(name) or self._catalog.entry(name, job)):
                raise MismatchError(f"{name} is in the index but in no shard")
            entries[role] = entry
        return entries

    def _weight(self, group: PartGroup, entries: Mapping[str, Entry], job: Job) -> Weight | None:
        catalog, codes = self._catalog, entries["codes"]
        if unusable := [entry for entry in entries.values() if entry.dtype.kind in ("unknown", "complex")]:
            raise MismatchError(f"{unusable[0].name} has the dtype {unusable[0].dtype}")
        home = catalog.home(codes.name)
        name = group.name.removeprefix(catalog.sets[home].prefix)
        module = name.removesuffix(".weight")
        metadata, peek = catalog.metadata_of(home), partial(self._peek, job=job)
        if isinstance(group.how, Scaled):
            return declared.bind(group.how, Parts(module, entries, {}, metadata, catalog.values, peek))
        config = self.config(home, job)
        # Finding the config has read that file already.
        model = catalog.documents.get(home[: home.rfind("/") + 1] + "config.json", {})
        beside = partial(self._beside, group.name, job)
        return group.how.bind(Parts(module, entries, config, metadata, catalog.values, peek, model, name, beside))

    def _beside(self, weight: str, job: Job, parameter: str) -> Entry | None:
        name = weight.removesuffix("weight") + parameter
        return self._catalog.entry(name, job) if name in self._catalog.names else None

    def _peek(self, entry: Entry, job: Job) -> Array:
        """Shapes of packed weights lie side by side in a file, so one small read serves hundreds."""
        page, inside = divmod(entry.offset, _PEEK_BYTES)
        is_plain = not entry.container and not entry.pieces and not entry.problem and entry.strides is None
        if is_plain and inside + entry.nbytes <= _PEEK_BYTES:
            if (entry.file, page) not in self._peeked:
                data = self._catalog.source.file(entry.file).peek(page * _PEEK_BYTES, _PEEK_BYTES, job)
                with self._lock:
                    self._peeked[entry.file, page] = data
            data = self._peeked[entry.file, page][inside : inside + entry.nbytes]
            if len(data) == entry.nbytes and not entry.dtype.unpack:
                return np.frombuffer(data, entry.dtype.numpy).reshape(entry.shape)
        return self._catalog.values(entry).read(windows.whole(entry.shape), job)


def _stored_instead(rule: Rule, name: str, cause: str) -> Finding:
    return rule.found(f"{name} is shown as stored, not with its real values, because {cause}.", name)
