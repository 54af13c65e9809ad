"""What an examiner is given: a checkpoint's headers and companions. It reads no tensor, or a few rows at most."""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from inspector.checkpoint.binding import MISSING_SCALE, QUANTISATION
from inspector.checkpoint.checkpoint import Checkpoint, TensorList
from inspector.core.findings import Finding
from inspector.models import anatomy
from inspector.models.adapting import adapters
from inspector.models.authority import Transformers
from inspector.models.training import training_state
from inspector.operations.check.result import Checked

_USUAL_NAME = re.compile(r"(model|pytorch_model|adapter_model|diffusion_pytorch_model|consolidated)[.-].+")
_SIZES_OF_A_TOWER = {"model_type", "hidden_size", "num_hidden_layers"}


class Subject:
    def __init__(self, checkpoint: Checkpoint, listing: TensorList, transformers: Transformers) -> None:
        self.checkpoint = checkpoint
        self.files = checkpoint.files
        self.transformers = transformers
        weights = [info for info in listing.tensors if not training_state.is_state(info.name)]
        self.tensors = {info.name: info for info in weights or listing.tensors}
        """Without the state of a training run, unless that is all there is."""
        self.file_findings = listing.findings
        self.tied: tuple[tuple[str, str], ...] = ()
        """Stored tensors that the loader makes one, once an examiner of loading has found that out."""

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        """The config, or the file's own settings, under transformers' keys."""
        return anatomy.settings(self.checkpoint)

    @property
    def text_settings(self) -> Mapping[str, Any]:
        """The settings, unless they describe several towers, of which a number could mean any."""
        towers = (value for value in self.settings.values() if isinstance(value, dict))
        several = self.settings.get("is_encoder_decoder") or any(tower.keys() & _SIZES_OF_A_TOWER for tower in towers)
        return {} if several else self.settings

    @property
    def file_name(self) -> str:
        """Of the weights, or of their index."""
        return posixpath.basename(self.files.chosen[0])

    @property
    def is_folder(self) -> bool:
        """The user named a folder or repo, not one of its files."""
        return self.files.source.target not in self.files.chosen

    @cached_property
    def has_companions(self) -> bool:
        """A config or tokenizer beside the weights is theirs. Beside `ckpt.pt`, it may be anything's."""
        return self.files.settings is None and (self.is_folder or bool(_USUAL_NAME.fullmatch(self.file_name)))

    def document(self, name: str) -> Mapping[str, Any]:
        """A companion JSON file; empty if it is absent, damaged or not the checkpoint's."""
        return self.files.document(self.files.beside(name)) if self.has_companions else {}

    @cached_property
    def is_adapter(self) -> bool:
        return self.file_name.startswith(("adapter_model.", "adapter_model-")) or adapters.is_adapter(self.tensors)

    @cached_property
    def is_whole_model(self) -> bool:
        """False where tensors may be absent by no fault of the model: one shard of many, an adapter, a lost file."""
        return self.checkpoint.has_all_files and not self.is_adapter

    @cached_property
    def undecoded(self) -> frozenset[str]:
        """Quantised weights whose real shapes and values are unknown."""
        codes = (QUANTISATION.code, MISSING_SCALE.code)
        return frozenset(each.tensor for each in self.file_findings if each.tensor and each.check in codes)


Examiner = Callable[[Subject], Iterable[Finding | Checked]]
"""Yields its findings, and for its aspect what it has `examined`, has `skipped` or finds `absent`."""
