"""One side of a comparison, and which of the files around it are its own."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.findings import Aspect, Finding, Rule
from inspector.core.manifest import Manifest
from inspector.errors import FormatError
from inspector.models.adapting import adapters
from inspector.operations.check.result import Checked, absent, skipped
from inspector.sources.documents import parse_object
from inspector.sources.in_memory import MemorySource

ONE_SIDED = Rule(
    "one-sided-companion",
    "warning",
    "files",
    "A config, a tokenizer or a chat template is on one side only.",
    "The two cannot be compared in that respect, and the side without it may not load, or falls back on defaults.",
    "Copy it over, or compare with --weights-only.",
)

CONFIG, PARAMS, ADAPTER_CONFIG = "config.json", "params.json", "adapter_config.json"
_USUAL_NAME = re.compile(r"(model|pytorch_model|adapter_model|diffusion_pytorch_model|consolidated)[._-].+")
_SIGNS_OF_A_MODEL = (CONFIG, PARAMS, ADAPTER_CONFIG, "tokenizer_config.json", "tokenizer.json", "tokenizer.model")


class DamagedCompanionError(FormatError):
    """Its message says on which side."""


class Side:
    def __init__(self, label: str, checkpoint: Checkpoint) -> None:
        self.label, self.checkpoint, self.files = label, checkpoint, checkpoint.files
        self._file_name = posixpath.basename(self.files.chosen[0])

    @cached_property
    def gguf(self) -> Manifest | None:
        """The header that describes the language model, or else the projector."""
        headers = [each for each in self.files.manifests if each.format == "gguf"]
        return min(headers, key=lambda each: each.metadata.get("general.architecture") in ("clip", None), default=None)

    @property
    def is_projector(self) -> bool:
        return self.gguf is not None and self.gguf.metadata.get("general.architecture") == "clip"

    @property
    def is_graph(self) -> bool:
        return any(each.format == "onnx" for each in self.files.manifests)

    @cached_property
    def is_adapter(self) -> bool:
        if self.gguf:
            return self.gguf.metadata.get("general.type") == "adapter"
        return self._file_name.startswith("adapter") or adapters.is_adapter(self.checkpoint.names)

    @cached_property
    def is_bare(self) -> bool:
        """Weights that do not claim to be a whole model. A config beside `ckpt.pt` may be anything's."""
        if self.gguf:
            return False
        is_folder = self.files.source.target not in self.files.chosen
        if is_folder and not (self.is_graph or self.files.is_split):
            return False
        may_own = is_folder or _USUAL_NAME.fullmatch(self._file_name)
        # Where there is no listing, each name would take a request to try.
        signs = _SIGNS_OF_A_MODEL if self.files.source.complete else (CONFIG,)
        return not (may_own and any(self.files.source.has(self.files.beside(n), self.checkpoint.job) for n in signs))

    @property
    def has_folder(self) -> bool:
        """The files beside its weights are its own, and can be listed."""
        return not (self.gguf or self.is_bare) and self.files.source.complete

    @cached_property
    def config_file(self) -> str | None:
        """A repo in both Meta's and transformers' layout has a config for each."""
        order = (PARAMS, CONFIG) if self._file_name.startswith("consolidated") else (CONFIG, PARAMS)
        return next(filter(self.has, order), None)

    @cached_property
    def parts(self) -> list[str]:
        """The folders of a pipeline's models. Empty for a single model."""
        folders = sorted({posixpath.dirname(path) for path in self.files.chosen})
        return [posixpath.basename(folder) for folder in folders] if len(folders) > 1 else []

    def path(self, name: str) -> str:
        return posixpath.join(self.files.source.target, name) if self.parts else self.files.beside(name)

    def has(self, name: str) -> bool:
        may_have = self.has_folder or (name == CONFIG and not (self.gguf or self.is_bare))
        return may_have and self.files.source.has(self.path(name), self.checkpoint.job)

    def read(self, name: str) -> bytes | None:
        return self.files.read(self.path(name)) if self.has(name) else None

    def document(self, name: str | None) -> Mapping[str, Any]:
        """Empty if it is absent."""
        if name is None or (data := self.read(name)) is None:
            return {}
        try:
            return parse_object(name, data)
        except FormatError as error:
            raise DamagedCompanionError(f"In {self.label}: {error}") from None

    @property
    def why_unknown(self) -> str | None:
        """Why nothing follows from its lacking a companion."""
        if self.is_bare:
            return f"{self.label} is a bare weights file"
        if self.is_projector:
            return f"{self.label} is only a projector"
        return None if self.gguf or self.has_folder else f"the files beside {self.label} cannot be listed"


def only_in(side: Side, what: str, consequence: str = "") -> Finding:
    return ONE_SIDED.found(f"Only {side.label} has {what}. {consequence}".rstrip())


def without_a_partner(aspect: Aspect, what: str, a: Side, b: Side, holders: list[Side]) -> Iterator[Finding | Checked]:
    """The `holders`, which are at most one, have `what`."""
    if aspect != "settings" and any(isinstance(side.files.source, MemorySource) for side in (a, b)):
        yield absent(aspect, "a model in memory has none of its own")
        return
    if not holders:
        unlisted = [side for side in (a, b) if side.parts or not (side.gguf or side.is_bare or side.has_folder)]
        why = unlisted and (unlisted[0].why_unknown or "those of a pipeline are not compared")
        yield skipped(aspect, why) if why else absent(aspect, f"neither side has {what}")
        return
    other = b if holders[0] is a else a
    if other.is_adapter:
        yield absent(aspect, "an adapter uses that of its base")
    elif reason := other.why_unknown:
        yield skipped(aspect, reason)
    else:
        yield from (only_in(holders[0], what), skipped(aspect, f"{other.label} has none"))
