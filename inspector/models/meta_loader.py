"""The child process of `Transformers`: a line of JSON in, a line out.

It loads names and shapes as `from_pretrained` would, with the library's own key conversions, tying and ignored keys,
on the meta device. It also completes configs and tries tokenizers. It is launched by its path, and never runs or
fetches anything that a config names.
"""

import base64
import dataclasses
import inspect
import json
import os
import re
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

_MEMORY_BYTES = 4 << 30
_NEVER_PASSED_ON = ("auto_map", "custom_pipelines", "quantization_config", "configuration_files", "fusion_config")
_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForMaskedLM": "MASKED_LM",
    "ForSequenceClassification": "SEQUENCE_CLASSIFICATION",
    "ForTokenClassification": "TOKEN_CLASSIFICATION",
    "ForQuestionAnswering": "QUESTION_ANSWERING",
    "ForImageClassification": "IMAGE_CLASSIFICATION",
}
_ALWAYS_READ = (
    *("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("rope_parameters", "max_position_embeddings", "sliding_window", "layer_types", "attention_chunk_size"),
    *("is_causal", "tie_word_embeddings", "id2label", "per_layer_config", "bos_token_id", "eos_token_id"),
)
"""By the code that all models share."""
_OUR_LIMITS = (ImportError, MemoryError, OSError, RecursionError)


def _defused(config: Any) -> Any:
    """Without the keys that make transformers load code: a repo's own, kernels from the Hub, or a quantiser's."""
    if not isinstance(config, dict):
        return config
    return {
        key: _defused(value)
        for key, value in config.items()
        if key not in _NEVER_PASSED_ON and not key.startswith("_") and "implementation" not in key
    }


def _model_class(config: Any, base_only: bool) -> Any:
    import transformers

    name = str((config.architectures or [""])[0])
    named: Any = getattr(transformers, name, None)
    is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    if not base_only:
        if is_model and any(type(each) is named.config_class for each in (config, *vars(config).values())):
            return named
        # The Auto classes go by the model type. Of a stale name, only the task still tells.
        for ending, task in _TASKS.items():
            if name.endswith(ending) and type(config) in (
                classes := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")
            ):
                return classes[type(config)]
        if is_model and not (name.endswith("Model") and type(config) in transformers.MODEL_MAPPING):
            return named
    if type(config) not in transformers.MODEL_MAPPING:
        raise ImportError(f"it has no class {(config.architectures or [config.model_type])[0]}")
    base = transformers.MODEL_MAPPING[type(config)]
    return base[0] if isinstance(base, tuple) else base


def _config(settings: dict[str, Any]) -> Any:
    import transformers

    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise ImportError(f"it does not know the model type {settings['model_type']}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_defused(settings)))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _in_use(config: Any, outer_code: str = "") -> dict[str, Any]:
    """The settings that the model's code mentions. The others are left over, or have been turned into these."""
    import transformers

    sources = Path(inspect.getfile(type(config))).parent.glob("modeling_*.py")
    code = outer_code + "".join(path.read_text(encoding="utf-8") for path in sources)
    mentioned = {*re.findall(r"(?:config|cfg)\.(?=(\w+))", code), *re.findall(r'(?:config|cfg), "(\w+)"', code)}
    mentioned |= {config.attribute_map.get(key) for key in (*mentioned, *_ALWAYS_READ)} | set(_ALWAYS_READ)
    # Code may also reach a setting through an argument of its name, or through a property.
    mentioned |= {each.name for each in dataclasses.fields(config) if re.search(rf"\b{each.name}: ", code)}
    getters = (each.fget for each in vars(type(config)).values() if isinstance(each, property) and each.fget)
    mentioned |= {key for getter in getters for key in re.findall(r"self\.(\w+)", inspect.getsource(getter))}
    parts = {key: part for key, part in vars(config).items() if isinstance(part, transformers.PreTrainedConfig)}
    used = {key: value for key, value in config.to_dict().items() if key in mentioned}
    return used | {key: _in_use(part, code) for key, part in parts.items()}


def _tokenize(files: dict[str, str], texts: list[str]) -> dict[str, Any]:
    import transformers

    def split(tokenizer: Any) -> list[list[str]]:
        encoded = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        decoded = [[tokenizer.decode(ids, clean_up_tokenization_spaces=False)] for ids in encoded]
        return [*map(tokenizer.convert_ids_to_tokens, encoded), *decoded]

    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_bytes(base64.b64decode(content))
        loaded = split(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
        if "tokenizer.json" not in files:
            return {"loaded": loaded, "filed": loaded}
        filed = transformers.PreTrainedTokenizerFast(tokenizer_file=str(Path(folder, "tokenizer.json")))
        return {"loaded": loaded, "filed": split(filed)}


def _build(settings: dict[str, Any], base_only: bool, dtype: str = "float32") -> Any:
    import torch

    config = _config(settings)
    kind = _model_class(config, base_only)
    if not isinstance(config, kind.config_class):
        # A text model's class takes its own part of a larger config.
        parts = (value for value in vars(config).values() if isinstance(value, kind.config_class))
        config = next(parts, config)
    with ExitStack() as stack:
        for context in kind.get_init_context(getattr(torch, dtype), False, False, False, config):
            stack.enter_context(context)
        return kind(config)


def _load(model: Any, shapes: dict[str, list[int]]) -> dict[str, Any]:
    import torch
    from transformers import conversion_mapping, core_model_loading, modeling_utils

    wanted = {name: list(value.shape) for name, value in model.state_dict().items()}
    conversions: Any = conversion_mapping.get_model_conversion_mapping(model)
    options = modeling_utils.LoadStateDictConfig(device_map={"": "meta"}, weight_mapping=conversions)
    stored = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    info, _ = core_model_loading.convert_and_load_state_dict_in_model(model, stored, options)
    absent, tied = set(info.missing_keys), dict(model.all_tied_weights_keys)
    model.tie_weights(missing_keys=info.missing_keys, recompute_mapping=False)
    model._adjust_missing_and_unexpected_keys(info)

    renamings = [each for each in conversions if isinstance(each, core_model_loading.WeightRenaming)]
    stored_as = {
        core_model_loading.rename_source_key(name, renamings, [], model.base_model_prefix, wanted)[0]: name
        for name in shapes
        if name not in wanted
    }
    stored_as = {name: source for name, source in stored_as.items() if name in wanted}
    for pair in tied.items():
        for name, source in (pair, pair[::-1]):
            if name in absent and source not in absent:
                stored_as[name] = stored_as.get(source, source)
    return {
        "model": type(model).__name__,
        "wanted": len(wanted),
        "missing": {name: wanted[name] for name in info.missing_keys if name not in info.conversion_errors},
        "unexpected": sorted(info.unexpected_keys),
        "mismatched": {name: [list(found), list(expected)] for name, found, expected in info.mismatched_keys},
        "unconvertible": sorted(info.conversion_errors),
        "tied": [[stored_as.get(name, name) for name in pair] for pair in tied.items()],
        "stored_as": stored_as,
    }


def _kept_in_float32(settings: dict[str, Any], names: list[str], dtype: str) -> dict[str, Any]:
    """Those that the class lists, and those that its code makes in that type."""
    import torch
    from transformers import conversion_mapping, core_model_loading

    model = _build(settings, False, dtype)
    wanted, listed = model.state_dict(), list(model._get_dtype_plan(getattr(torch, dtype)))
    is_listed = core_model_loading.build_glob_alternation(listed)[0].search if listed else lambda name: None
    conversions: Any = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, core_model_loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, core_model_loading.WeightConverter)]

    def is_kept(stored: str) -> bool:
        name = core_model_loading.rename_source_key(stored, renamings, converters, model.base_model_prefix, wanted)[0]
        name = name if name in wanted else stored
        return bool(is_listed(name)) or (name in wanted and wanted[name].dtype == torch.float32)

    return {"names": list(filter(is_kept, names))}


def _parameters(model: Any) -> dict[str, Any]:
    """In the order that an optimiser is given them, with tied ones once."""
    model.tie_weights()
    return {"parameters": [[name, list(value.shape)] for name, value in model.named_parameters()]}


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    def said(error: Exception) -> str:
        if isinstance(error, KeyError):
            return f"it does not know, or does not find, {str(error)[:300]}"
        return " ".join(str(error).split())[:300] or type(error).__name__

    try:
        if "settings_of" in request:
            return {"answer": _in_use(_config(request["settings_of"]))}
        if "tokenizer" in request:
            return {"answer": _tokenize(request["tokenizer"], request["texts"])}
        if "float32_of" in request:
            return {"answer": _kept_in_float32(request["float32_of"], request["names"], request["dtype"])}
        if "parameters_of" in request:
            return {"answer": _parameters(_build(request["parameters_of"], base_only=False))}
        model = _build(request["config"], request["base_only"])
    except Exception as error:  # A config can be wrong in any way at all.
        is_ours = isinstance(error, _OUR_LIMITS) or "allocate memory" in str(error)
        return {"unknown" if is_ours else "refusal": said(error)}
    try:
        return {"answer": _load(model, request["shapes"])}
    except Exception as error:  # These functions may change from one release to the next.
        return {"unknown": said(error)}


def _no_network(*arguments: object) -> None:
    raise OSError("it would need the network")


def main() -> None:
    # The libraries print too, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    socket.socket.connect = _no_network  # type: ignore[method-assign]
    import torch

    torch.set_num_threads(1)
    with suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    for line in sys.stdin:
        print(json.dumps(_answer(json.loads(line)), default=str), file=answers, flush=True)


if __name__ == "__main__":
    main()
