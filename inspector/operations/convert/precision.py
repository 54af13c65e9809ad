"""The floats that a cast to 16 bits must spare, since the model would run differently."""

import re

from inspector.core.dtypes import DTYPES, DType
from inspector.models import families
from inspector.operations.convert import loader
from inspector.operations.convert.plan import Component, Plan

_FLOAT32 = DTYPES["F32"]
_ROUTER_BIAS = re.compile(r"(e_score_correction_bias|expert_bias)$")
"""Rounding these sends tokens to other experts. They are known without asking transformers."""


def spared(plan: Plan, dtype: DType) -> dict[str, DType]:
    """Each with the type that it gets instead."""
    if dtype.bits > 16:
        return {}
    cast = {name: each for name, each in plan.tensors.items() if each.dtype.kind == "float" and each.dtype != dtype}
    # bfloat16 cannot count past 256.
    types = {name: each.dtype for name, each in cast.items() if name.endswith("_ids")}
    for component in plan.components:
        own = [name.removeprefix(component.prefix) for name in cast if name.startswith(component.prefix)]
        types |= {component.prefix + name: _FLOAT32 for name in _loaded_as_float32(plan, component, own, dtype)}
    return types


def _loaded_as_float32(plan: Plan, component: Component, names: list[str], dtype: DType) -> list[str]:
    config, known = loader.config_of(plan, component), list(filter(_ROUTER_BIAS.search, names))
    if not names or not isinstance(kind := config.get("model_type"), str):
        return known
    # Asking takes seconds, and of the classes that we have a record of, only those with such a router spare any.
    if kind in families.of(kind).blueprints and not known:
        return []
    source = plan.source
    answer = plan.transformers.kept_in_float32(config, names, str(dtype.torch), source.files.cache, source.job)
    return known if answer is None else answer
