"""One step's files, opened no further than is needed: a step that is cached costs not even its headers."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import ml_dtypes

from inspector.checkpoint import discovery
from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import Tensor
from inspector.core import names
from inspector.core.job import Job
from inspector.errors import FormatError
from inspector.models import anatomy
from inspector.models.training import training_state
from inspector.operations.check.refusals import FLAWS
from inspector.operations.history import identity
from inspector.operations.history.snapshot import Weight
from inspector.operations.history.steps import Step
from inspector.sources import open_source
from inspector.sources.access import Access
from inspector.sources.documents import parse_object, read_document

_QUANTISED_ROUNDING = 2**-3
_CONFIG_OF = {
    **dict.fromkeys(("model", "pytorch_model", "diffusion_pytorch_model"), "config.json"),
    "adapter_model": "adapter_config.json",
}
_LOADED_ENDINGS = (".safetensors", ".bin")
_FURTHER_MODEL = re.compile(r"(pytorch_)?model(_fsdp)?_[1-9]\d?[./]")


class Config(NamedTuple):
    name: str
    is_there: bool
    is_damaged: bool = False


class Saved:
    def __init__(self, step: Step, pattern: str | None, access: Access, job: Job) -> None:
        self._pattern, self._access, self._job = pattern, access, job
        self.source = open_source(step.source, access, job)

    @cached_property
    def _discovered(self) -> discovery.Choice:
        """From the listing alone."""
        return discovery.choose(self.source, self._job)

    @property
    def choice(self) -> tuple[discovery.WeightSet, ...]:
        return self._discovered.sets

    @property
    def further_models(self) -> tuple[str, ...]:
        """Accelerate numbers the models that are trained with the first, such as a critic or a text encoder."""
        paths = (self._inner(each.path) for each in self._discovered.others)
        return tuple(path for path in paths if _FURTHER_MODEL.match(path))

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """Raises if any of its files is damaged: half a step says nothing of a trend."""
        checkpoint = Checkpoint.open(self.source, self._access, self._job)
        checkpoint.files.read_headers()
        if checkpoint.files.unreadable and self.source.outage:
            raise self.source.outage
        for finding in checkpoint.known_findings():
            if finding.severity == "error" and finding.aspect == "files":
                raise FormatError(finding.message)
        return checkpoint

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """The float tensors of the model, each once."""
        checkpoint, aliases = self.checkpoint, self.checkpoint.files.aliases()
        infos = {info.name: info for info in checkpoint.listing().tensors}
        return {
            name: checkpoint[name]
            for name in names.matching(infos, self._pattern)
            if name not in aliases and infos[name].numel and not training_state.is_state(name)
            if anatomy.is_float(infos[name]) or infos[name].problem
        }

    @property
    def flaws(self) -> tuple[str, ...]:
        """What a loader stops at, although every value can be read."""
        codes = {rule.code for rule in FLAWS}
        found = [each.message for each in self.checkpoint.known_findings() if each.check in codes and not each.tensor]
        for each in self.choice:
            if len(each.files) > 1 and not (each.index or each.group) and each.path.endswith(_LOADED_ENDINGS):
                found.append("The shards have no index, by which a loader finds them.")
        return tuple(dict.fromkeys(found))

    @property
    def config(self) -> Config | None:
        """None if its loader needs none, or if it would take a request to tell whether it is there."""
        name = _CONFIG_OF.get(self.choice[0].plain_name.partition(".")[0])
        if not (name and self.source.complete and self.choice[0].plain_name.endswith(_LOADED_ENDINGS)):
            return None
        if not self.source.has(path := posixpath.join(self.folder, name), self._job):
            return Config(name, is_there=False)
        try:
            parse_object(name, read_document(self.source.file(path), self._access.cache, self._job))
        except FormatError:
            return Config(name, is_there=True, is_damaged=True)
        return Config(name, is_there=True)

    @property
    def empty(self) -> tuple[str, ...]:
        return tuple(info.name for info in self.checkpoint.listing().tensors if not info.numel)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(Weight(name, each.shape, each.nbytes, _rounding(each)) for name, each in self.tensors.items())

    @property
    def folder(self) -> str:
        target = self.source.target
        return posixpath.dirname(target) if target and self.source.has(target, self._job) else target

    @property
    def layout(self) -> list[tuple[str, list[str]]]:
        """Which of its files were chosen, and as what."""
        return [(each.prefix, [self._inner(path) for path in (each.path, *each.files)]) for each in self.choice]

    def files_read(self) -> dict[str, str | None]:
        """The identities of all that its values depend on."""
        files = self.checkpoint.files
        paths = {*files.shards, *files.chosen, *(file for each in files.manifests for file in each.data_files())}
        paths |= {file for each in self.choice for file in each.files}
        if self.checkpoint.has_quantised_weights:
            paths |= {files.beside(name) for name in ("config.json", "quantize_config.json", "hf_quant_config.json")}
        return self.identities(map(self._inner, sorted(paths)))

    def identities(self, inner_paths: Iterable[str]) -> dict[str, str | None]:
        paths = {inner: posixpath.join(self.folder, inner) if inner else self.source.target for inner in inner_paths}
        return {inner: identity.of(self.source, path, self._job) for inner, path in paths.items()}

    def holds(self, files: Mapping[str, str | None]) -> bool:
        """Whether its files are those. A true answer lets earlier results out, so it also proves access."""
        if not all(files.values()) or self.identities(files) != files:
            return False
        for path in self.choice[0].files[:1]:
            self.source.file(path).prove_access(self._job)
        return True

    def paths_of(self, tensor: Tensor) -> list[str]:
        return [self._inner(file.name) for file in tensor.files]

    def _inner(self, path: str) -> str:
        """A path that does not tell which step it is of."""
        return "" if path == self.source.target else path.removeprefix(self.folder).lstrip("/")

    def close(self) -> None:
        self.source.close()


def _rounding(tensor: Tensor) -> float:
    dtype = tensor.entries[0].dtype
    if tensor.weight or dtype.is_block_quantised or dtype.kind != "float":
        return _QUANTISED_ROUNDING
    return float(ml_dtypes.finfo(dtype.numpy).eps)
