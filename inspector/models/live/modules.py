"""A live module or a mapping of arrays as a source."""

import re
import sys
from collections.abc import Collection, Iterator, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

from inspector.core.job import Job
from inspector.errors import NoWeightsError
from inspector.models.adapting import adapters
from inspector.models.live import arrays, buffers, saved_names
from inspector.sources.in_memory import ArrayFile, LiveArray, MemorySource

_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_PEFT_WRAPPING = re.compile(rf"^{re.escape(adapters.PEFT_PREFIX)}|(?<=\.)(base_layer|original_module)\.")


class _Form(NamedTuple):
    """One way in which the model could be saved."""

    file: str
    tensors: Mapping[str, LiveArray]
    documents: Mapping[str, Mapping[str, Any]]


def source_of(given: Any, job: Job, like: Collection[str] = ()) -> MemorySource:
    """Tensors are named as in its `state_dict`, unless they are saved under names that are more `like` these."""
    unfilled = {}
    if isinstance(given, Mapping):
        title = "mapping"
        form = _Form(title, {name: arrays.described(each) for name, each in arrays.by_name(given).items()}, {})
    else:
        module = _unwrapped(given)
        title, forms = type(module).__name__, _forms(module, like)
        form = max(forms, key=lambda each: _likeness(each, like)) if like else next(forms)
        unfilled = dict(buffers.unfilled(module))
    if not form.tensors:
        raise NoWeightsError(f"The {title} holds no arrays. Pass a module with parameters, or its state_dict().")
    source = MemorySource(f"{title} in memory", ArrayFile(form.file, form.tensors, unfilled), form.documents, job)
    if "config.json" in form.documents:
        source.never_loaded = tuple(_never_loaded(module))
    return source


def _never_loaded(model: Any) -> Iterator[str]:
    yield from getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    # A class lists the layers that predict further tokens only by their numbers in its maker's own models.
    layers, ahead = (getattr(model.config, key, None) for key in ("num_hidden_layers", "num_nextn_predict_layers"))
    if type(layers) is int and type(ahead) is int:
        yield from (rf"^(model\.)?layers\.{number}\." for number in range(layers, layers + min(ahead, layers)))


def _likeness(form: _Form, like: Collection[str]) -> float:
    """A base model and one with a head differ by a prefix, so names count with it and without."""
    ours, theirs = ({*names, *(name.partition(".")[2] for name in names)} for names in (form.tensors, like))
    return len(ours & theirs) / len(ours | theirs)


def _unwrapped(module: Any) -> Any:
    import torch

    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(module._modules["_orig_mod"]) if "_orig_mod" in module._modules else module


def _forms(module: Any, like: Collection[str]) -> Iterator[_Form]:
    held = arrays.by_name(module.state_dict(keep_vars=True))
    tensors = {_COMPILED.sub("", name): tensor for name, tensor in held.items()}
    live = {}
    for name, tensor in held.items():
        # A hook may put a tensor into the state_dict that is no attribute of the module.
        current = partial(_attribute, module, name)
        live[_COMPILED.sub("", name)] = arrays.described(tensor, current if current() is tensor else None)
    is_peft = isinstance(getattr(module, "peft_config", None), Mapping)
    model = _unwrapped(module.get_base_model()) if is_peft and hasattr(module, "get_base_model") else module
    documents = {"config.json": config} if (config := _config(model)) else {}
    file = "model.live" if documents else "module"
    yield _Form("module", live, {}) if is_peft else _Form(file, live, documents)
    if is_peft:
        yield from _adapter_forms(module, live, like)
        live, tensors = ({_PEFT_WRAPPING.sub("", name): each[name] for name in each} for each in (live, tensors))
        yield _Form(file, live, documents)
    if documents:
        yield _Form(file, saved_names.as_saved(model, tensors, live), documents)


def _attribute(module: Any, name: str) -> Any:
    return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)


def _config(model: Any) -> dict[str, Any] | None:
    modeling = sys.modules.get("transformers.modeling_utils")
    if not modeling or not isinstance(model, modeling.PreTrainedModel):
        return None
    return {**model.config.to_diff_dict(), "architectures": [type(model).__name__]}


def _adapter_forms(module: Any, live: Mapping[str, LiveArray], like: Collection[str]) -> Iterator[_Form]:
    """The active adapter as PEFT saves it: without its own name, and with any of the base's tables that were saved."""
    active = module.active_adapters
    for adapter in (active() if callable(active) else active)[:1]:
        own = re.compile(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)")
        prefixed = {adapters.PEFT_PREFIX + name.removeprefix(adapters.PEFT_PREFIX): each for name, each in live.items()}
        tensors = {name: each for name, each in prefixed.items() if name in like and not own.search(name)}
        for name, each in prefixed.items():
            if own.search(name):
                tensors[own.sub("", name).replace("magnitude_vector.weight", "magnitude_vector")] = each
        yield _Form("adapter_model.live", tensors, {"adapter_config.json": module.peft_config[adapter].to_dict()})
