"""What a checkpoint is made of: its weight files and the companions beside them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inspector import formats
from inspector.checkpoint.catalog import Catalog
from inspector.core.job import Job
from inspector.core.manifest import Manifest
from inspector.core.wiring import Wiring
from inspector.sources.base import Source
from inspector.sources.cache import Cache
from inspector.sources.header import FIRST_READ_BYTES, HeaderReader

CONFIGS = ("config.json", "adapter_config.json", "params.json")
_INSIDE_A_SAVE = re.compile(r"global_step\d+|pytorch_model_fsdp_0")


@dataclass(frozen=True)
class CheckpointFiles:
    """All that the rest of the package may ask of them. Which shard holds which name stays with the catalog."""

    _catalog: Catalog
    _job: Job

    @property
    def source(self) -> Source:
        return self._catalog.source

    @property
    def cache(self) -> Cache:
        return self._catalog.cache

    @property
    def chosen(self) -> list[str]:
        """The files or indexes that were opened, out of all that the source holds."""
        return list(dict.fromkeys(weights.path for weights in self._catalog.sets.values()))

    @property
    def shards(self) -> Collection[str]:
        return self._catalog.sets.keys()

    @property
    def unreadable(self) -> Collection[str]:
        return self._catalog.failures.keys()

    @property
    def all_read(self) -> bool:
        return self._catalog.all_read

    @property
    def manifests(self) -> Sequence[Manifest]:
        """Of the headers read so far."""
        return self._catalog.manifests

    @property
    def format(self) -> formats.Format:
        """Of the first header, which must have been read."""
        return formats.of(self.manifests[0])

    @property
    def settings(self) -> Mapping[str, Any] | None:
        """What the weight files say of the model, under transformers' keys. None if they leave that to a config."""
        return self.format.settings(self.manifests[0]) if self.manifests and self.format.settings else None

    @property
    def wiring(self) -> Wiring:
        """Empty unless the files hold a graph."""
        return Wiring.joined(manifest.wiring for manifest in self.manifests if manifest.wiring)

    def read_headers(self) -> None:
        self._catalog.load(self._catalog.sets, self._job)

    def header(self, file: str, first_read: int = FIRST_READ_BYTES) -> HeaderReader:
        return self._catalog.header(file, self._job, first_read)

    def shared_storage(self) -> list[tuple[str, ...]]:
        """Groups of names for the very same bytes, as tied weights are saved."""
        places = defaultdict(list)
        for manifest in self.manifests:
            for entry in manifest.entries if formats.of(manifest).shares_storage else ():
                if entry.nbytes and not entry.problem:
                    first = entry.pieces[0].entry if entry.pieces else entry
                    places[first.file, first.container, first.offset, entry.nbytes, first.strides].append(entry.name)
        return [tuple(group) for group in places.values() if len(group) > 1]

    def aliases(self) -> frozenset[str]:
        """All but the first name of each such group."""
        return frozenset(name for group in self.shared_storage() for name in group[1:])

    def unread_bytes(self) -> int:
        """Of the files that could not be read. One of unknown size counts as an average shard."""
        usual = sum(manifest.size for manifest in self.manifests) // max(len(self.manifests), 1)
        return sum(max(self.source.known_size(file) or 0, usual) for file in self.unreadable)

    @property
    def is_split(self) -> bool:
        """Its tensors were put together from several files."""
        return any(manifest.parser == formats.SPLIT.name for manifest in self.manifests)

    def beside(self, name: str) -> str:
        """The path of a companion file. Those of a repo's `onnx/` lie a level up, unless it has its own config."""
        weights = next(iter(self._catalog.sets.values()))
        folder = weights.folder
        parent, last = posixpath.split(folder)
        if last == "onnx" and self.source.complete and not self._has(folder, "config.json"):
            folder = parent
        elif weights.group and self.source.complete and not any(self._has(folder, each) for each in CONFIGS):
            folder = next((each for each in self._trainers_folders(folder) if self._has(each, "config.json")), folder)
        return posixpath.join(folder, name)

    def _trainers_folders(self, folder: str) -> Iterator[str]:
        """Where trainers keep the config of a split checkpoint: verl below the ranks' files, others above."""
        yield posixpath.join(folder, "huggingface")
        if (above := self.source.above(folder)) and _INSIDE_A_SAVE.fullmatch(above[0]):
            yield above[1]

    def _has(self, folder: str, name: str) -> bool:
        return self.source.has(posixpath.join(folder, name), self._job)

    def read(self, path: str) -> bytes | None:
        """A small file, whole. None if it is absent."""
        present = self.source.has(path, self._job)
        return self._catalog.content(path, self._job) if present else None

    def document(self, path: str) -> Mapping[str, Any]:
        """A JSON file. One that is absent is empty; one that is damaged is a finding too."""
        return self._catalog.document(path, self._job)
