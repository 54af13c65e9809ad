"""A base plus an adapter, as a checkpoint of lazy tensors under the base's names."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.files import CheckpointFiles
from inspector.checkpoint.tensor import Tensor, TensorInfo
from inspector.core.findings import Finding
from inspector.errors import FormatError, MissingFileError
from inspector.models import anatomy
from inspector.models.adapting import adapter_rules, adapter_strength, adapters, merge
from inspector.models.adapting.merged_values import MergedTensor

_WITHOUT_THE_BASES_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")
_PRETRAINING_HEAD = re.compile(
    r"(cls|lm_head|vocab_(transform|layer_norm|projector)|(lm|mask|discriminator)_predictions)\."
)


def is_adapter(checkpoint: Checkpoint) -> bool:
    """PEFT's files of any method, and other makers' LoRAs."""
    is_pefts = checkpoint.files.chosen[0].rpartition("/")[2].startswith("adapter_model")
    return adapters.is_adapter(checkpoint.names) or (is_pefts and "peft_type" in adapter_strength.config_of(checkpoint))


def _readable(checkpoint: Checkpoint) -> dict[str, Tensor]:
    tensors = {}
    for info in checkpoint.listing().tensors:
        with suppress(FormatError, MissingFileError):
            tensors[info.name] = checkpoint[info.name]
    return tensors


def _ready(tensor: Tensor, name: str) -> Tensor:
    tensor = tensor.in_float32() if isinstance(tensor, MergedTensor) else tensor
    return replace(tensor, info=tensor.info._replace(name=name))


def reconfigured(before: Mapping[str, Any], changed: Mapping[str, Tensor], stored: Collection[str]) -> dict[str, Any]:
    """The config of a base that has the `stored` names, once an adapter has `changed` or added these tensors."""
    config = dict(before)
    embedding, head = anatomy.embedding_and_head(changed)
    if head and head not in stored and config:
        config["tie_word_embeddings"] = False
    if embedding and "vocab_size" in config:
        config["vocab_size"] = changed[embedding].shape[0]
    elif embedding and isinstance(text := config.get("text_config"), dict):
        config["text_config"] = text | {"vocab_size": changed[embedding].shape[0]}
    return config


@dataclass(frozen=True)
class _Reconfigured(CheckpointFiles):
    config: Mapping[str, Any]

    def read(self, path: str) -> bytes | None:
        return json.dumps(self.config).encode() if path == self.beside("config.json") else super().read(path)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Adapted(Checkpoint):
    """Its files, config and tokenizer are the base's. `changed` holds the tensors that are not.

    `caveats` say what PEFT would ignore or refuse. Unless `is_exact`, PEFT would come to other values.
    """

    adapter: Checkpoint
    changed: Mapping[str, Tensor]
    all_names: Collection[str]
    caveats: tuple[Finding, ...]
    is_exact: bool

    @classmethod
    def of(cls, base: Checkpoint, adapter: Checkpoint, untie: bool = False) -> Self:
        """With `untie`, a head that the base ties to its embedding is first made a tensor of its own."""
        merged = merge.merge(base, _readable(base), adapter, _readable(adapter), untie)
        changed = {name: _ready(tensor, name) for name, tensor in {**merged.tensors, **merged.added}.items()}
        kept = list(base.names)
        if adapter_strength.config_of(adapter).get("task_type") in _WITHOUT_THE_BASES_HEAD:
            kept = [name for name in kept if not anatomy.is_head(name) and not _PRETRAINING_HEAD.match(name)]
        caveats = merged.findings
        if merged.unused and merged.is_exact:
            fact = f"{adapter_rules.labels(merged.unused)} of the adapter fits no tensor of {base.title}."
            remedy = "Give the base that it was trained on, in the format that it was trained in."
            caveats += (adapter_rules.ADAPTER_BASE.found(fact, remedy=remedy),)
        return cls(
            **{each.name: getattr(base, each.name) for each in fields(Checkpoint)},
            adapter=adapter,
            changed=changed,
            all_names=dict.fromkeys([*kept, *changed]),
            caveats=caveats,
            is_exact=merged.is_exact,
        )

    @property
    def names(self) -> Collection[str]:
        return self.all_names

    @property
    def config(self) -> Mapping[str, Any]:
        """With what saving the merged model would change in it."""
        return reconfigured(super().config, self.changed, self.catalog.names)

    @property
    def files(self) -> CheckpointFiles:
        config = self.config
        return super().files if config == super().config else _Reconfigured(self.catalog, self.job, config)

    def known_info(self, name: str) -> TensorInfo | None:
        return self.changed[name].info if name in self.changed else super().known_info(name)

    def _load_matches(self, pattern: str | None) -> None:
        """All headers have been read."""

    def __getitem__(self, name: str) -> Tensor:
        return self.changed[name] if name in self.changed else super().__getitem__(name)
