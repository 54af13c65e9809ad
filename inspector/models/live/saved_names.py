"""A transformers model's tensors as `save_pretrained` would write them: renamed, and with fused ones taken apart."""

import re
import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from inspector.core.dtypes import Array
from inspector.models.live import arrays
from inspector.sources.in_memory import LiveArray

_LAYER = re.compile(r".*?\.\d+\.|")


def as_saved(model: Any, tensors: Mapping[str, Any], live: Mapping[str, LiveArray]) -> dict[str, LiveArray]:
    """The conversion runs on the meta device for names and shapes, and on real values a layer at a time."""
    import torch
    from transformers.core_model_loading import revert_weight_conversion

    blanks = {name: torch.empty(live[name].shape, dtype=each.dtype, device="meta") for name, each in tensors.items()}
    origins = {id(blank): name for name, blank in blanks.items()}
    reverted = revert_weight_conversion(model, dict(blanks))
    saved = {name: live[origins[id(blank)]] for name, blank in reverted.items() if id(blank) in origins}
    only_renamed = set(map(id, reverted.values()))
    layers = defaultdict(list)
    for name, blank in blanks.items():
        if id(blank) not in only_renamed:
            layers["".join(_LAYER.findall(name)[:1])].append(name)
    lock = threading.Lock()

    # Threads may be on either side of the border between two layers.
    @lru_cache(maxsize=2)
    def converted(layer: str) -> dict[str, Any]:
        return dict(revert_weight_conversion(model, {name: tensors[name].detach() for name in layers[layer]}))

    def read(layer: str, name: str, key: tuple[slice, ...]) -> Array:
        with lock:
            tensor = converted(layer)[name]
        return arrays.described(tensor).read(key)

    def is_unchanged(layer: str) -> bool:
        return all(live[name].is_unchanged() for name in layers[layer])

    for layer, inputs in layers.items():
        problem = next(filter(None, (live[name].problem for name in inputs)), None)
        for name, blank in revert_weight_conversion(model, {name: blanks[name] for name in inputs}).items():
            saved[name] = replace(
                arrays.described(blank),
                place=name,
                read=partial(read, layer, name),
                is_unchanged=partial(is_unchanged, layer),
                problem=problem,
            )
    return saved
