"""Takes the model out of a training checkpoint, which keeps it under a key such as `state_dict`, and in wrappers."""

import posixpath
import re
from collections import Counter
from collections.abc import Mapping

from inspector.core import words
from inspector.errors import UsageError
from inspector.models import anatomy
from inspector.operations.check.wrappers import WRAPPERS, unwrapped
from inspector.operations.convert import loader, steps
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Plan, Planned

_CONTAINERS = re.compile(r"((state_dict|model_state(_dict)?|module|app|state|net|network|model(?=\.\w*model))\.)*")
_USUAL_KEYS = re.compile(r"((state_dict|model_state(_dict)?|module|app|state|net|network|model)\.)*")
_SAVED_BY_A_LIBRARY = re.compile(r"(model|pytorch_model)([.-].*)?\.(safetensors|bin|json)")
_DEEPEST = 4
_MOST_TRIED = 12


def unnest(plan: Plan, options: Options) -> Plan:
    if plan.components[0].stem != "model" or plan.components[0].folder or not _is_from_training(plan):
        return plan
    bare = {name: unwrapped(name) for name in plan.tensors}
    if len(set(bare.values())) < len(bare):
        return plan
    tensors = {bare[name]: each for name, each in plan.tensors.items()}
    prefix = _by_the_loader(plan, tensors, _candidates(tensors))
    prefix = _by_the_names(tensors) if prefix is None else prefix
    outside = [name for name in plan.tensors if not bare[name].startswith(prefix)]
    plan = steps.leaving_out(plan, "outside", outside, f"outside `{prefix}`, where the model is")
    how = words.listed([*([f"`{prefix}`"] if prefix else []), *_wrappers(plan)])
    return steps.renaming(
        plan, "unnest", {name: bare[name].removeprefix(prefix) for name in plan.tensors}, f"took off {how}"
    )


def _is_from_training(plan: Plan) -> bool:
    """A wrapper in the weights that a library saved for loading is a fault, which only --fix mends."""
    files = plan.source.files
    if any(change.kind == "training-state" for change in plan.changes):
        return True
    if files.format.name == "safetensors":
        return any(each.data_files() for each in files.manifests)
    if _SAVED_BY_A_LIBRARY.fullmatch(posixpath.basename(files.chosen[0])):
        return len({name.partition(".")[0] for name in plan.tensors}) == 1
    return not files.format.holds_graph


def _wrappers(plan: Plan) -> list[str]:
    return sorted({f"`{match[0]}`" for name in plan.tensors for match in WRAPPERS.finditer(name)})


def _is_the_sources(prefix: str, tensors: Mapping[str, Planned]) -> bool:
    """A prefix that the user has just put on stays."""
    return all(prefix in unwrapped(each.tensor.name) for name, each in tensors.items() if name.startswith(prefix))


def _candidates(tensors: Mapping[str, Planned]) -> list[str]:
    """The prefixes of a good part of the names, shortest first."""
    counts: Counter[str] = Counter()
    for name in tensors:
        parts = name.split(".")[:-1][:_DEEPEST]
        counts.update("".join(f"{part}." for part in parts[:depth]) for depth in range(len(parts) + 1))
    common = (each for each, count in counts.items() if count >= len(tensors) / 5 and _is_the_sources(each, tensors))
    return sorted(common, key=lambda prefix: (prefix.count("."), not _USUAL_KEYS.fullmatch(prefix)))[:_MOST_TRIED]


def _by_the_loader(plan: Plan, tensors: Mapping[str, Planned], candidates: list[str]) -> str | None:
    """The prefix under which it misses the fewest tensors. None if it knows the names under none."""
    config, missed = loader.config_of(plan, plan.components[0]), dict[str, int]()
    for prefix in candidates:
        if any(prefix.startswith(shorter) and not count for shorter, count in missed.items()):
            continue
        inner = {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}
        if not (fit := loader.fit(plan, config, inner)):
            return None
        # One stray name, such as a head's, may fit by chance.
        if len(inner) - len(fit.unexpected) > 1:
            missed[prefix] = len(fit.missing)
    best = [prefix for prefix, count in missed.items() if count == min(missed.values())]
    apart = [prefix for prefix in best if not any(prefix != other and prefix.startswith(other) for other in best)]
    chosen = [prefix for prefix in apart if _USUAL_KEYS.fullmatch(prefix)] or apart
    if len(chosen) > 1:
        raise UsageError(
            f"{plan.source.title} holds the model under {words.listed([f'`{each}`' for each in chosen])}. "
            f"Choose one, as with --only '{chosen[0]}*'."
        )
    return chosen[0] if chosen else None


def _by_the_names(tensors: Mapping[str, Planned]) -> str:
    """Only what all names share. `model.` is often the model's own, but then its head lies outside it."""
    shared = posixpath.commonprefix(list(tensors))
    match = _CONTAINERS.match(shared)
    prefix = match[0] if match else ""
    is_container = any(anatomy.is_head(name) or name.startswith(f"{prefix}model.transformer.") for name in tensors)
    if is_container and shared.startswith(f"{prefix}model."):
        prefix += "model."
    return prefix if _is_the_sources(prefix, tensors) else ""
