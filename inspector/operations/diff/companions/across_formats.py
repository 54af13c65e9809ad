"""Settings where at least one side is a GGUF or has a params.json."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from inspector.core import dtypes, words
from inspector.errors import FormatError
from inspector.models import config_defaults, config_settings, families, rope
from inspector.models.llama_cpp import gguf_particulars, gguf_settings
from inspector.models.llama_cpp.gguf_settings import GgufSettings
from inspector.models.text.token_lists import items
from inspector.operations.check.result import Checked, examined, skipped
from inspector.operations.diff.companions import values
from inspector.operations.diff.companions.configs import Completer, Config
from inspector.operations.diff.companions.side import PARAMS, Side
from inspector.operations.diff.companions.values import Outcome, Settings

_SPELLINGS = {
    "norm_eps": "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_epsilon layernorm_epsilon",
    "num_experts_per_tok": "num_experts_per_token top_k_experts moe_k moe_topk",
    "logit_scale": "logits_scaling",
    "rotated_dimensions": "qk_rope_head_dim",
    "num_attention_heads": "n_heads num_heads",
    "hidden_size": "d_model",
    values.CONTEXT: "max_seq_len",
}
_EPSILON_IN_CODE = {"olmo": 1e-5, "distilbert": 1e-12, "dbrx": 1e-5}
_NEEDED = ("rope_theta", "norm_eps", "num_experts_per_tok", "attn_logit_softcapping", "final_logit_softcapping")
"""The settings have not been compared if one side has one of these, and the other's is not known."""
_DERIVED = ("head_dim", "num_key_value_heads", "rotated_dimensions")
_OF_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
_MOST_FACTORS = 4096
_UNLIMITED = 1 << 20
"""The context that the converter gives a model without positions."""
_PLAIN_ARCHITECTURES = ("llama", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "gemma3", "gpt2", "bert")


def between_ggufs(a: Side, b: Side) -> Iterator[Outcome]:
    first, second = _of_gguf(a), _of_gguf(b)
    left, right = _settings(a, first), _settings(b, second)
    keys = left.values.keys() | right.values.keys()
    if first.architecture != second.architecture:
        keys = left.values.keys() & right.values.keys()
    different = values.differing(left, right, keys)
    one_sided = left.values.keys() ^ right.values.keys()
    unknown = [key for key in different if key in one_sided and not key.startswith("rope_scaling.")]
    if "sliding_window" in different:
        different = [key for key in different if key not in one_sided or key != "layer_types"]
    yield from values.report(different, left, right, unknown)
    yield examined("settings", "the metadata agree, defaults included")


def with_gguf(a: Side, b: Side, complete: Completer) -> Iterator[Outcome]:
    converted, original = (a, b) if a.gguf else (b, a)
    stored = _of_gguf(converted)
    theirs = _settings(converted, replace(stored, others={}))
    config = original.document(original.config_file)
    if original.config_file == PARAMS:
        config = config_settings.from_params(config)
    text = config_settings.text_part(config)
    full = config_defaults.completed(text)
    ours = _as_llama_cpp_would(original, text, full, stored)
    is_unsettled = not full and (_gaps(ours, theirs) or set(_differing(ours, theirs)) - stored.built_in)
    if is_unsettled and isinstance(answer := complete(config), Mapping):
        full = {**text, **config_settings.text_part(answer)}
        ours = _as_llama_cpp_would(original, text, full, stored)
    different, gaps = _differing(ours, theirs), _gaps(ours, theirs)
    guessed = [key for key in different if not full and key in _DERIVED and key not in text]
    limits = [key for key in different if key in stored.built_in or (key, ours.values[key]) == ("rope_type", "dynamic")]
    pair = (theirs, ours) if a.gguf else (ours, theirs)
    if limits:
        yield _beyond_any_gguf([f"{key} {values.shown(ours.values[key])}" for key in limits])
    yield from values.report([key for key in different if key not in (*guessed, *limits)], *pair)
    yield from _particulars(converted, ours, is_first=bool(a.gguf))
    if gaps or guessed:
        yield skipped("settings", f"{words.some(gaps + guessed)} could not be compared, and the rest was")
    yield examined(
        "settings",
        f"the {len(ours.values.keys() & theirs.values.keys())} that both formats know agree, defaults included",
    )


def _particulars(converted: Side, ours: Settings, is_first: bool) -> Iterator[Outcome]:
    assert converted.gguf
    metadata = converted.gguf.metadata
    architecture = str(metadata.get("general.architecture"))[:40]
    different = [
        each for each in gguf_particulars.listed(metadata, ours.values) if not values.same(each.wanted, each.used)
    ]
    if limits := [f"{each.name} {values.shown(each.wanted)}" for each in different if not each.key]:
        yield _beyond_any_gguf(limits)
    keyed = [each for each in different if each.key]
    origins = {each.name: f"{architecture}.{each.key}" for each in keyed}
    absent = [name for name, key in origins.items() if key not in metadata]
    wanted = Settings(ours.label, ours.consumer, {each.name: each.wanted for each in keyed})
    used = Settings(converted.label, "llama.cpp", {each.name: each.used for each in keyed}, absent, origins)
    yield from values.report(list(origins), *((used, wanted) if is_first else (wanted, used)))


def _beyond_any_gguf(wanted: list[str]) -> Checked:
    return skipped(
        "settings", f"no GGUF of this architecture can carry {words.listed(wanted)}, and the rest was compared"
    )


def with_params(a: Side, b: Side, complete: Completer) -> Iterator[Outcome]:
    left, right = (_either_config(side, complete) for side in (a, b))
    keys = (left.values.keys() & right.values.keys()) - {"rope_scaling.attention_factor", "rope_scaling.mscale_all_dim"}
    yield from values.report(values.differing(left, right, keys), left, right)
    gaps = [key for key in _NEEDED if (key in left.values) != (key in right.values)]
    if gaps or not keys:
        yield skipped("settings", f"{words.some(gaps) or 'any setting'} could not be compared with params.json")
    yield examined("settings", "those that params.json gives agree")


def _either_config(side: Side, complete: Completer) -> Settings:
    config = side.document(side.config_file)
    if side.config_file == PARAMS:
        return Settings(side.label, "its own code", _in_common_terms(config_settings.from_params(config)))
    text = config_settings.text_part(config)
    full = config_defaults.completed(text)
    written = _in_common_terms(text)
    if (
        not full
        and not {"rope_theta", "norm_eps"} <= written.keys()
        and isinstance(answer := complete(config), Mapping)
    ):
        full = dict(config_settings.text_part(answer))
    found = _in_common_terms(full or text)
    return Settings(side.label, "transformers", found, found.keys() - written.keys())


def _of_gguf(side: Side) -> GgufSettings:
    def vector(name: str) -> list[float] | None:
        info = side.checkpoint.known_info(name)
        if not info or info.numel > _MOST_FACTORS:
            return None
        try:
            return [float(each) for each in dtypes.to_real(side.checkpoint[name].numpy()).ravel()]
        except FormatError:
            return None  # An unreadable tensor has a finding of its own.

    assert side.gguf
    return gguf_settings.read(side.gguf.metadata, vector)


def _settings(side: Side, stored: GgufSettings) -> Settings:
    found = {**stored.others, **stored.values, "architecture": stored.architecture}
    return Settings(side.label, "llama.cpp", found, stored.defaulted, stored.origins)


def _in_common_terms(config: Config) -> dict[str, Any]:
    found = config_settings.flat(config)
    if (by_layer := items(found.get("moe_topk"))) and by_layer.count(by_layer[0]) == len(by_layer):
        found["moe_topk"] = by_layer[0]
    for usual, spellings in _SPELLINGS.items():
        given = [found[key] for key in (usual, *spellings.split()) if rope.is_positive(found.get(key))]
        found |= {usual: given[0]} if given else {}
    if (model_type := str(found.get("model_type"))) in _EPSILON_IN_CODE:
        found["norm_eps"] = _EPSILON_IN_CODE[model_type]
    width, share = found.get("head_dim"), found.get("partial_rotary_factor")
    if rope.is_positive(width) and rope.is_positive(share) and share <= 1:
        found.setdefault("rotated_dimensions", int(width * share))
    if found.get("rope_type") == "llama3" and "model_type" not in found:
        # Meta's code, and not its params.json, has the numbers.
        found = {key: value for key, value in found.items() if not key.startswith("rope_scaling.")}
    found.pop("rms_norm_eps", None)
    return {key: value for key, value in found.items() if value is not None or not key.endswith("rope_theta")}


def _as_llama_cpp_would(side: Side, written: Config, full: Config | None, stored: GgufSettings) -> Settings:
    """What a sound conversion of that config would hold."""
    found = _in_common_terms(full or written)
    defaulted = found.keys() - _in_common_terms(written).keys()
    model_type, kind = str(found.get("model_type")), found.get("rope_type")
    if kind == "llama3":
        found["rope_type"] = "default"
        if divisors := rope.llama3_divisors(found, found.get("rotated_dimensions")):
            found["rope_freqs"] = None if set(divisors) == {1} else divisors
        else:
            found["rope_freqs"] = stored.values.get("rope_freqs") or "those of Llama 3"
    elif kind == "proportional":
        del found["rope_type"]
        found.pop("rotated_dimensions", None)
    elif kind:
        found["rope_freqs"] = None
    if kind:
        found.setdefault("rope_scaling.attention_factor", 1.0)
    if "rope_scaling.long_mscale" in found:
        found.pop("rope_scaling.attention_factor", None)
    if sections := items(found.get("rope_scaling.mrope_section")):
        found["rope_scaling.mrope_section"] = [*sections, 0, 0, 0][:4]
    if "kv_lora_rank" in found:
        # The converter describes latent attention as one wide head.
        found = {key: value for key, value in found.items() if key not in ("head_dim", "num_key_value_heads")}
    length, padding = found.get(values.CONTEXT), found.get("pad_token_id")
    if re.search("roberta|camembert", model_type) and type(length) is int and type(padding) is int:
        found[values.CONTEXT] = length - padding - 1
    if "attention.key_length_swa" in stored.others:
        # The config's width is that of the sliding layers, and the file's that of the others.
        found.pop("head_dim", None)
    named = next(filter(None, map(found.get, ("hidden_act", "activation_function", "activation"))), None)
    if named and gguf_particulars.activation(stored.architecture):
        found["hidden_act"] = "gelu" if named == "gelu_pytorch_tanh" else named
    if rope.is_positive(window := found.get("local_attention")):
        found["sliding_window"] = None if rope.is_positive(length) and window >= length else window
    if stored.architecture == "falcon":
        found.pop(values.CONTEXT, None)  # The converter writes a constant.
    if stored.architecture == "bert":
        found["is_causal"] = bool(found.get("is_decoder"))
    if found.get("use_bidirectional_attention") is True:
        found["is_causal"] = False
    is_plain = model_type in config_defaults.DEFAULTS and stored.architecture in _PLAIN_ARCHITECTURES
    if is_plain and (architecture := families.of(model_type).gguf):
        found["architecture"] = architecture
    return Settings(side.label, "transformers", found, defaulted)


def _differing(ours: Settings, theirs: Settings) -> list[str]:
    keys = ours.values.keys() & theirs.values.keys()
    if theirs.values.get(values.CONTEXT) == _UNLIMITED:
        keys -= {values.CONTEXT}
    # A hybrid has a count for each layer, with zeros where a layer has no attention.
    keys -= {key for key in _OF_HEADS if not all(rope.is_positive(each.values.get(key)) for each in (ours, theirs))}
    return values.differing(ours, theirs, keys)


def _gaps(ours: Settings, theirs: Settings) -> list[str]:
    return [key for key in (*_NEEDED, "sliding_window") if theirs.values.get(key) and key not in ours.values]
