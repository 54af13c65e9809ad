"""A base with its adapter merged in, by the code that `diff` judges merges with."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import Tensor
from inspector.core import words
from inspector.errors import UsageError
from inspector.models.adapting import adapted, adapter_strength
from inspector.models.adapting.adapted import Adapted
from inspector.models.adapting.merged_values import MergedTensor
from inspector.operations.convert import companions, first_plan, loader, soundness, steps, ties
from inspector.operations.convert.companions import CONFIG
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Plan, Planned

_CLASS_OF_TASK = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
}
_CLASSIFIER = re.compile(r"(score|classifier(\.out_proj)?)\.weight")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Base(Checkpoint):
    """As it is once loaded: with the config that goes into the output, and a tied table as one tensor."""

    loaded_names: Collection[str]
    loaded_config: Mapping[str, Any]

    @property
    def names(self) -> Collection[str]:
        return self.loaded_names

    @property
    def config(self) -> Mapping[str, Any]:
        return self.loaded_config


def merge(plan: Plan, adapter: Checkpoint, options: Options) -> Plan:
    adapter = adapter.as_stored(False)
    if adapted.is_adapter(plan.source):
        raise UsageError(f"{plan.source.title} is an adapter. Give its base as the source, and it as --adapter.")
    if not adapted.is_adapter(adapter):
        raise UsageError(f"{adapter.title} is no adapter. Give --adapter a LoRA, DoRA or IA3 adapter of the source.")
    soundness.require_whole(adapter)
    config = loader.config_of(plan, plan.components[0])
    copies = ties.tied_copies(plan, config, plan.tensors)
    own = {each.name: getattr(plan.source, each.name) for each in fields(Checkpoint)}
    kept = dict.fromkeys(name for name in plan.source.names if name not in copies)
    merged = Adapted.of(_Base(**own, loaded_names=kept, loaded_config=config), adapter)
    _require_exact(merged)
    if not options.dtype and any(each.part_of in merged.changed for each in plan.tensors.values()):
        raise UsageError(
            f"{plan.source.title} is quantised, and a merge cannot be stored in its codes. "
            "Pass --dtype to write real values, or give the unquantised base."
        )
    for copy in copies.keys() - merged.changed.keys():
        plan = plan.without([copy]).noting("tied", f"Stored {copy} once, as {copies[copy]}, to which it is tied.")
    unused = [name for name, each in plan.tensors.items() if (each.part_of or name) not in merged]
    plan = steps.leaving_out(plan, "merge", unused, "of the base's head, which the adapter's task has no use for")
    tensors = {name: each for name, each in plan.tensors.items() if each.part_of not in merged.changed}
    tensors |= {name: _planned(each, plan.tensors.get(name)) for name, each in merged.changed.items()}
    details = (f"{name}: {_how(each)}" for name, each in merged.changed.items())
    message = f"Merged {adapter.source} into {words.plural(len(merged.changed), 'tensor')}."
    plan = replace(plan, tensors=tensors).noting("merge", message, details)
    for caveat in merged.caveats:
        plan = plan.noting("caveat", caveat.message)
    if updated := _settings(config, merged, kept):
        details = (f"{key}: {json.dumps(value)}" for key, value in updated.items())
        plan = plan.with_document(CONFIG, config | updated)
        plan = plan.noting("settings", f"In {CONFIG}, set {words.listed(list(updated))} to match.", details)
    return companions.with_tokenizer_of(plan, adapter)


def _require_exact(merged: Adapted) -> None:
    faults = [each.message for each in merged.caveats if each.severity == "error" or not merged.is_exact]
    if faults or not merged.is_exact or not merged.changed:
        reasons = "".join(f"\n  {each}" for each in faults or ["It changes no tensor of the base."])
        raise UsageError(
            f"{merged.adapter.title} cannot be merged into {merged.title} exactly as PEFT would merge it. "
            f"Mend it, or merge it with PEFT.{reasons}"
        )


def _planned(tensor: Tensor, before: Planned | None) -> Planned:
    """In the base's dtype, as PEFT leaves it."""
    return Planned(tensor, before.dtype) if before and not before.part_of else first_plan.planned(tensor)


def _how(tensor: Tensor) -> str:
    return "; ".join(tensor.how) if isinstance(tensor, MergedTensor) else "taken whole from the adapter"


def _settings(config: Mapping[str, Any], merged: Adapted, merged_into: Collection[str]) -> dict[str, Any]:
    """Those that the merged model needs otherwise than its base."""
    if not config:
        return {}
    wanted = adapted.reconfigured(config, merged.changed, merged_into)
    ending = _CLASS_OF_TASK.get(str(adapter_strength.config_of(merged.adapter).get("task_type")))
    if ending and isinstance(classes := config.get("architectures"), list):
        wanted["architectures"] = [re.sub(r"(For[A-Z]\w+|(LMHead)?Model)$", ending, str(each)) for each in classes]
    labels = next((each.shape[0] for name, each in merged.changed.items() if _CLASSIFIER.fullmatch(name)), None)
    if labels and labels != len(config.get("id2label") or range(2)):
        wanted["id2label"] = {str(number): f"LABEL_{number}" for number in range(labels)}
        wanted["label2id"] = {f"LABEL_{number}": number for number in range(labels)}
    return {key: value for key, value in wanted.items() if config.get(key) != value}
