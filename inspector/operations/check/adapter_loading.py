"""Would a LoRA adapter load: do its factors fit each other, its config and its base?"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from inspector.checkpoint.shard_index import MISSING_TENSOR
from inspector.core import names, words
from inspector.core.findings import Finding
from inspector.core.manifest import Shape
from inspector.models import anatomy
from inspector.models.adapting import adapters, lora_config
from inspector.models.adapting.adapter_rules import ADAPTER_BASE, ADAPTER_CONFIG, ADAPTER_RANK, ADAPTER_TARGETS, labels
from inspector.models.fit import Refusal, Undecided
from inspector.operations.check import adapter_base
from inspector.operations.check.adapter_base import BaseModel
from inspector.operations.check.result import Checked, examined, skipped
from inspector.operations.check.subject import Subject

_PREFIX = adapters.PEFT_PREFIX
_CONFIG = "adapter_config.json"
_MAGNITUDE = ".lora_magnitude_vector"
_BEYOND_US = ("target_parameters", "layer_replication", "megatron_config", "use_bdlora")
_WITHOUT_HEAD = (None, "FEATURE_EXTRACTION")

Updates = Mapping[str, tuple[Shape, Shape]]
"""For each module, the shapes of its down and up factors."""


def examine(subject: Subject) -> Iterator[Finding | Checked]:
    if not subject.is_adapter or not subject.tensors or subject.files.settings is not None:
        return
    if not subject.checkpoint.has_all_files:
        yield skipped("loading", "not all of its files could be read")
        return
    shapes = {name: info.shape for name, info in subject.tensors.items()}
    is_peft = subject.file_name.startswith("adapter_model")
    config = subject.document(_CONFIG) if is_peft else {}
    if config.get("peft_type", "LORA") != "LORA":
        yield skipped("loading", f"of PEFT's methods only LoRA is checked, and this is {str(config['peft_type'])[:40]}")
        return
    yield from _factors(shapes)
    if config:
        yield from _against_config(subject, config, shapes)
        return
    files = subject.files
    is_listed = is_peft and subject.is_folder and files.source.complete
    if is_listed and not files.source.has(files.beside(_CONFIG), subject.checkpoint.job):
        yield ADAPTER_CONFIG.found(f"{_CONFIG} is missing, and PEFT loads nothing without it.")
    yield skipped("loading", "its factors were checked against each other, but no config names its base")


def _factors(shapes: Mapping[str, Shape]) -> Iterator[Finding]:
    pairs = adapters.pairs(shapes)
    for name in shapes:
        # A factor's bias and DoRA's magnitude can look like factors of an adapter of that name.
        if (factor := adapters.factor(name)) and factor.module not in pairs and len(shapes[name]) > 1:
            lost = "down (A)" if factor.is_up else "up (B)"
            yield MISSING_TENSOR.found(f"{name} has no {lost} factor to go with it.", name)
    for down, up in pairs.values():
        # MLX and loralib, whose names have no `.weight`, arrange the axes in other ways.
        if not down.endswith((".weight", "embedding_A")) or 0 in shapes[down] + shapes[up]:
            continue
        first, second = shapes[down], shapes[up]
        is_grouped = len(second) > 2 and first and first[0] % second[1] == 0
        if min(len(first), len(second)) < 2 or (first[0] != second[1] and not is_grouped):
            fact = f"{down} is {words.shape(first)} and its partner {words.shape(second)}, which share no rank."
            yield ADAPTER_RANK.found(fact, down)
    for module in pairs:
        if math.prod(shape := shapes.get(f"{module}.alpha", ())) != 1:
            yield ADAPTER_RANK.found(f"{module}.alpha is {words.shape(shape)}, not one number.", f"{module}.alpha")


def _against_config(
    subject: Subject, config: Mapping[str, Any], shapes: Mapping[str, Shape]
) -> Iterator[Finding | Checked]:
    if fault := ("it has no peft_type" if "peft_type" not in config else lora_config.fault(config)):
        yield ADAPTER_CONFIG.found(f"PEFT cannot use {_CONFIG}: {fault}.")
        return
    if unusual := [key for key in _BEYOND_US if config.get(key)]:
        yield skipped("loading", f"its config uses {unusual[0]}, which is not checked")
        return
    if not config.get("lora_alpha") and not config.get("alpha_pattern"):
        effect = "is 0, so the adapter does nothing" if "lora_alpha" in config else "is missing, so PEFT takes 8"
        yield ADAPTER_CONFIG.found(f"lora_alpha {effect}.", severity="warning")
    pairs = adapters.pairs(shapes)
    updates = {
        module.removeprefix(_PREFIX): (shapes[down], shapes[up])
        for module, (down, up) in pairs.items()
        if module.startswith(_PREFIX) and adapters.PEFT_FACTOR.fullmatch(down) and adapters.PEFT_FACTOR.fullmatch(up)
    }
    if misnamed := [down for module, (down, _) in pairs.items() if module.removeprefix(_PREFIX) not in updates]:
        fact = f"PEFT ignores {labels(misnamed)}: it looks for {_PREFIX}MODULE.lora_A.weight."
        remedy = "Save the adapter with the PEFT model's save_pretrained, or rename its tensors."
        yield ADAPTER_TARGETS.found(fact, severity="warning" if updates else None, remedy=remedy)
    elif not any(map(adapters.factor, shapes)):
        yield ADAPTER_TARGETS.found("The config describes a LoRA, and no tensor is a factor of one.")
    if not updates:
        yield examined("loading", "its names, against those that PEFT looks for")
        return
    ranks = lora_config.ranks(config, list(updates))
    if isinstance(ranks, Refusal):
        yield ADAPTER_CONFIG.found(f"PEFT cannot use {_CONFIG}: {ranks.cause}.")
        return
    if isinstance(ranks, Undecided):
        yield skipped("loading", ranks.reason)
        return
    yield from _targets_and_ranks(updates, ranks)
    yield from _magnitudes(config, ranks, shapes)
    base = adapter_base.read(subject, config)
    if isinstance(base, Undecided):
        yield skipped("loading", f"it was checked against its config, but {base.reason}")
    else:
        yield from _against_base(subject, config, base, {module: updates[module] for module in ranks}, shapes)


def _targets_and_ranks(updates: Updates, ranks: Mapping[str, int]) -> Iterator[Finding]:
    if ignored := updates.keys() - ranks.keys():
        fact = f"PEFT ignores {labels(ignored)}, which the config does not target."
        yield ADAPTER_TARGETS.found(fact, severity="warning" if ranks else None)
    for module, rank in ranks.items():
        down = updates[module][0]
        if len(down) > 1 and down[0] != rank:
            fact = f"{module} has rank {down[0]}, but the config says {rank}."
            remedy = "Set r or rank_pattern, and check lora_alpha, which is divided by it."
            name = f"{_PREFIX}{module}.lora_A.weight"
            yield ADAPTER_RANK.found(fact, name, remedy=remedy)


def _magnitudes(config: Mapping[str, Any], modules: Collection[str], shapes: Mapping[str, Shape]) -> Iterator[Finding]:
    stored = {name.partition(_MAGNITUDE)[0].removeprefix(_PREFIX) for name in shapes if _MAGNITUDE in name}
    if config.get("use_dora") and (lost := set(modules) - stored):
        fact = f"The config asks for DoRA, but {labels(lost)} has no lora_magnitude_vector."
        yield MISSING_TENSOR.found(fact, remedy="If it is a plain LoRA, set use_dora to false.")
    elif stored and not config.get("use_dora"):
        fact = f"PEFT ignores the DoRA magnitudes of {labels(stored)}."
        yield ADAPTER_TARGETS.found(fact, severity="warning", remedy="Set use_dora to true.")


def _against_base(
    subject: Subject, config: Mapping[str, Any], base: BaseModel, updates: Updates, shapes: Mapping[str, Shape]
) -> Iterator[Finding | Checked]:
    weights = base.weights
    # A head may be tied, or made for the task, so only the layers must be among the base's names.
    in_layers = {module for module in updates if names.counters(module)}
    if in_layers - weights.keys():
        loaded = adapter_base.as_loaded(base, subject)
        if isinstance(loaded, Undecided):
            yield skipped("loading", f"its names are not those stored in {base.name}, and {loaded.reason}")
            return
        weights = _spelling_of(in_layers, config, base, loaded)
    if unknown := in_layers - weights.keys():
        fact = f"PEFT ignores {labels(unknown)}, which {base.name} does not have."
        remedy = "The model was wrapped or of another class in training, or the base is another. Rename or correct it."
        yield ADAPTER_TARGETS.found(fact, severity=None if unknown == in_layers else "warning", remedy=remedy)
    elif updates:
        yield from _untrained(config, weights, shapes)
    yield from _misshapen(base.name, weights, updates, shapes)
    yield from _unsaved(config, weights, shapes)
    yield examined("loading", f"ranks, targets and shapes fit its config and {base.name}")


def _spelling_of(
    modules: set[str], config: Mapping[str, Any], base: BaseModel, loaded: Mapping[str, Shape]
) -> Mapping[str, Shape]:
    """The base's weights under the names of that class of it which has most of the adapter's `modules`."""
    spellings = [base.weights, loaded]
    if config.get("task_type") in _WITHOUT_HEAD:
        spellings.append({name.partition(".")[2]: shape for name, shape in loaded.items()})
    if not base.has_head:
        # It gains one prefix, such as `bert.`, when it is loaded with a head.
        prefix = min(modules).partition(".")[0]
        spellings.append({f"{prefix}.{name}": shape for name, shape in loaded.items()})
    return max(spellings, key=lambda weights: len(modules & weights.keys()))


def _untrained(
    config: Mapping[str, Any], weights: Mapping[str, Shape], shapes: Mapping[str, Shape]
) -> Iterator[Finding]:
    adapted = {factor.module.removeprefix(_PREFIX) for factor in map(adapters.factor, shapes) if factor}
    # transformers joins stored experts into one parameter, which is then no target.
    others = [name for name, shape in weights.items() if len(shape) > 1 and names.counters(name)]
    others = [name for name in others if name not in adapted and "expert" not in name]
    targeted = lora_config.ranks(config, others) if lora_config.names_targets(config) else {}
    if targeted and isinstance(targeted, dict):
        fact = f"The config targets {labels(targeted)}, for which there are no factors. PEFT leaves that untrained."
        yield ADAPTER_TARGETS.found(fact, severity="warning")


def _misshapen(
    base: str, weights: Mapping[str, Shape], updates: Updates, shapes: Mapping[str, Shape]
) -> Iterator[Finding]:
    found = {module: (up[0], down[1]) for module, (down, up) in updates.items() if len(down) == len(up) == 2}
    whole = {name.removeprefix(_PREFIX).replace(".base_layer", ""): shape for name, shape in shapes.items()}
    for module, wanted in weights.items():
        is_table = anatomy.is_embedding(f"{module}.weight") or anatomy.is_head(f"{module}.weight")
        shape = found.get(module) or whole.get(f"{module}.weight")
        # Embeddings and GPT-2's matrices are stored the other way round.
        if not shape or wanted in (shape, shape[::-1]) or not (is_table or names.counters(module)):
            continue
        fact = f"{module} is {words.shape(shape)} in the adapter, and {words.shape(wanted)} in {base}."
        if is_table and wanted[-1:] in (shape[:1], shape[-1:]):
            remedy = "Tokens were added. PEFT refuses it unless the base's embedding is resized first."
            yield ADAPTER_BASE.found(fact, severity="warning", remedy=remedy)
        else:
            name = f"{_PREFIX}{module}.lora_A.weight" if module in found else f"{_PREFIX}{module}.weight"
            yield ADAPTER_BASE.found(fact, name)


def _unsaved(config: Mapping[str, Any], weights: Mapping[str, Shape], shapes: Mapping[str, Shape]) -> Iterator[Finding]:
    """A config may list modules that its base does not have, and that is harmless."""
    is_generative = config.get("task_type") == "CAUSAL_LM"
    modules = [name for name in weights if is_generative or not anatomy.is_head(f"{name}.weight")]
    in_base = {ending for module in modules for ending in lora_config.endings(module)}
    stored = {ending for name in shapes for ending in lora_config.endings(name.rpartition(".")[0])}
    if config.get("ensure_weight_tying"):
        return
    wanted = in_base & set(lora_config.saved_whole(config))
    # Where the adapter holds a module under the base's own name, the same module of other layers must be there too.
    series = {names.series_of(name) for name in modules if name in stored and wanted & set(lora_config.endings(name))}
    in_some_layers = {
        name
        for name in modules
        if name not in stored and names.series_of(name) in series and wanted & set(lora_config.endings(name))
    }
    if lost := (wanted - stored) | in_some_layers:
        yield MISSING_TENSOR.found(f"modules_to_save names {labels(lost)}, which the adapter does not hold.")
