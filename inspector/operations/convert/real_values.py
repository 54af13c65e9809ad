"""`--dtype`: every float in one type, quantised weights as their real values, and a config that says so."""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from inspector.checkpoint.binding import MISSING_SCALE, QUANTISATION, RESCALED_MODEL
from inspector.checkpoint.tensor import Tensor
from inspector.core import names, words
from inspector.core.dtypes import DType
from inspector.core.windows import Transposed
from inspector.errors import UsageError
from inspector.models import families
from inspector.operations.convert import loader, precision, steps
from inspector.operations.convert.companions import CONFIG
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Plan, Planned
from inspector.quant import described

_CLAIMS = ("quantization_config", "compression_config", "quantization")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_SIDE_CONFIGS = ("quantize_config.json", "quant_config.json", "hf_quant_config.json", "quanto_qmap.json")
_DESCRIPTIONS = ("tensor_names", "_quantization_metadata", "quantization_format", "quantization_map_base64")


def dequantise(plan: Plan, options: Options) -> Plan:
    """Comes before any rename, while the parts still have the names that bind them."""
    if not options.dtype:
        return plan
    _require_decodable(plan)
    family = families.of(loader.config_of(plan, plan.components[0]).get("model_type"))
    tensors: dict[str, Planned] = {}
    for name, each in plan.tensors.items():
        if not each.part_of:
            tensors[name] = each
        elif each.part_of not in tensors:
            role, real = family.role_of(each.part_of), plan.source[each.part_of]
            tensors[real.name] = Planned(_turned(real) if role and role.transposed else real, real.full.dtype)
    decoded = [f"{name}: {each.tensor.info.kind}" for name, each in tensors.items() if each.tensor.weight]
    if decoded:
        message = f"Wrote the real values of {words.plural(len(decoded), 'quantised weight')}."
        plan = replace(plan, tensors=tensors).noting("dequantise", message, decoded)
    if not plan.source.has_quantised_weights:
        return plan
    plan = replace(plan, metadata={prefix: _undescribed(each) for prefix, each in plan.metadata.items()})
    helpers = [name for name in plan.tensors if names.is_auxiliary(name)]
    return steps.leaving_out(plan, "dequantise", helpers, "that served only the quantisation, such as scales of inputs")


def _require_decodable(plan: Plan) -> None:
    used = {each.tensor.name for each in plan.tensors.values()}
    for finding in plan.source.findings:
        if finding.check in (QUANTISATION.code, MISSING_SCALE.code) and finding.tensor in used:
            raise UsageError(f"--dtype needs real values, and {finding.message} Without --dtype it is copied as it is.")
        if finding.check == RESCALED_MODEL.code:
            raise UsageError(
                f"{plan.source.title} rescales or rotates its inputs, so its real values alone are another model. "
                "Leave out --dtype, to keep it as it is stored."
            )


def _turned(tensor: Tensor) -> Tensor:
    """Quantisers store GPT-2's Conv1D as a Linear, which is its transpose."""
    return replace(tensor, full=Transposed(tensor.full), info=tensor.info._replace(shape=tensor.shape[::-1]))


def _undescribed(metadata: Mapping[str, str]) -> dict[str, str]:
    kept = {
        key: text for key, text in metadata.items() if key not in _DESCRIPTIONS and not described.find(metadata, key)
    }
    return kept | {"format": "pt"}


def cast(plan: Plan, options: Options) -> Plan:
    """Integers and masks keep their types, as with torch's `to`."""
    if not (dtype := options.dtype):
        return plan
    if spared := precision.spared(plan, dtype):
        tensors = {name: replace(each, dtype=spared.get(name, each.dtype)) for name, each in plan.tensors.items()}
        message = f"Spared {words.plural(len(spared), 'tensor')} that the model needs in more precision: "
        details = (f"{name}: {each}" for name, each in spared.items())
        plan = replace(plan, tensors=tensors).noting("spared", f"{message}{words.some(list(spared), 2)}.", details)
    floats = {name: each for name, each in plan.tensors.items() if each.dtype.kind == "float" and name not in spared}
    if changed := {name: each for name, each in floats.items() if each.dtype != dtype}:
        tensors = {**plan.tensors, **{name: replace(each, dtype=dtype) for name, each in changed.items()}}
        details = (f"{name}: {each.dtype} → {dtype}" for name, each in changed.items())
        message = f"Cast {words.plural(len(changed), 'tensor')} to {dtype.torch}."
        plan = replace(plan, tensors=tensors).noting("dtype", message, details)
    for component in plan.components:
        if before := loader.config_of(plan, component):
            after, path = _for_real_values(before, dtype), component.path(CONFIG)
            if "model_type" in after and not after.keys() & _DTYPE_KEYS:
                after["dtype"] = dtype.torch
            if edits := list(_edits(before, after)):
                plan = plan.with_document(path, after).noting("settings", f"In {path}, {words.listed(edits)}.")
    for path in [path for path in plan.files if posixpath.basename(path) in _SIDE_CONFIGS]:
        files = {name: data for name, data in plan.files.items() if name != path}
        plan = replace(plan, files=files).noting("files", f"Left behind {path}, which describes the quantisation.")
    return plan


def name_stored_type(plan: Plan, options: Options) -> Plan:
    """A given config is another model's, and transformers would round these weights to the type that it names."""
    is_chosen = options.dtype or any(edit.key in _DTYPE_KEYS for edit in options.edits)
    before = loader.config_of(plan, plan.components[0])
    stored = {each.dtype for each in plan.tensors.values() if each.dtype.kind == "float"}
    is_plain = len(stored) == 1 and not plan.source.has_quantised_weights and not before.keys() & _CLAIMS
    if not options.config or is_chosen or not is_plain or (dtype := stored.pop()).bits < 16:
        return plan
    after = _for_real_values(before, dtype)
    if edits := list(_edits(before, after)):
        plan = plan.with_document(CONFIG, after).noting("settings", f"In {CONFIG}, {words.listed(edits)} to match.")
    return plan


def _for_real_values(config: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """The configs of a model's towers too."""

    def edited(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _for_real_values(value, dtype)
        return dtype.torch if key in _DTYPE_KEYS and isinstance(value, str) else value

    return {
        key: edited(key, value) for key, value in config.items() if not (key in _CLAIMS and isinstance(value, dict))
    }


def _edits(before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in {**before, **after}:
        if key not in after:
            yield f"took out {prefix}{key}"
        elif isinstance(after[key], dict):
            yield from _edits(before[key], after[key], f"{prefix}{key}.")
        elif key in _DTYPE_KEYS and before.get(key) != after[key]:
            yield f"set {prefix}{key} to {after[key]}"
