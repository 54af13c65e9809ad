"""How each side generates unless its caller says otherwise: where it stops, and how it samples."""

from collections.abc import Iterator, Mapping
from typing import Any

from inspector.core.findings import Rule
from inspector.models import config_defaults, config_settings
from inspector.models.text import tokenizer_files
from inspector.models.text.token_lists import items
from inspector.operations.diff.companions import values
from inspector.operations.diff.companions.side import CONFIG, Side, only_in
from inspector.operations.diff.companions.values import Outcome, Settings

GENERATION_DIFFERS = Rule(
    "generation-differs",
    "error",
    "settings",
    "Generation stops at other tokens, or samples in another way. A warning if only an id in config.json differs, "
    "which generation_config.json overrides.",
    "The same prompt gets other answers, or answers that run on.",
    "Copy the original's generation_config.json; if that is intended, accept this finding.",
)

FILE = "generation_config.json"
_IDS = ("bos_token_id", "eos_token_id", "decoder_start_token_id")
_OF_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "typical_p": 1.0, "min_p": None, "top_h": None}
_OF_SAMPLING |= {"epsilon_cutoff": 0.0, "eta_cutoff": 0.0}
_OF_BEAMS = {"length_penalty": 1.0, "early_stopping": False, "num_beam_groups": 1, "diversity_penalty": 0.0}
_DEFAULTS: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_length": 20}
_DEFAULTS |= {"min_length": 0, "repetition_penalty": 1.0, "encoder_repetition_penalty": 1.0, "guidance_scale": 1.0}
_DEFAULTS |= {"no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, **_OF_SAMPLING, **_OF_BEAMS}
_DEFAULTS |= dict.fromkeys((*_IDS, "max_new_tokens", "min_new_tokens", "stop_strings", "penalty_alpha"))
_DEFAULTS |= dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"))
_DEFAULTS |= dict.fromkeys(("bad_words_ids", "sequence_bias", "exponential_decay_length_penalty", "language", "task"))
_SETS = ("eos_token_id", "stop_strings", "suppress_tokens", "begin_suppress_tokens")
_IN_GGUF = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING = "general.sampling."


def compare(a: Side, b: Side) -> Iterator[Outcome]:
    if a.is_adapter or b.is_adapter:
        return
    if a.gguf or b.gguf:
        yield from _with_gguf(a, b)
    elif a.has_folder and b.has_folder:
        yield from _between_folders(a, b)


def _between_folders(a: Side, b: Side) -> Iterator[Outcome]:
    configs = [side.document(CONFIG) for side in (a, b)]
    if not (a.has(FILE) or b.has(FILE) or (all(configs) and any(map(_generates, configs)))):
        return
    left, right = _effective(a), _effective(b)
    different = values.differing(left, right, left.values.keys() & right.values.keys())
    if a.has(FILE) != b.has(FILE):
        # transformers writes the file with every model that it saves.
        if different or a.has(FILE):
            facts = " ".join(values.fact(key, left, right) for key in different[:3])
            yield only_in(a if a.has(FILE) else b, FILE, facts)
        yield from (values.change(key, left, right) for key in different)
        return
    for key in different:
        yield from (GENERATION_DIFFERS.found(values.fact(key, left, right)), values.change(key, left, right))
    left, right = (Settings(side.label, "", _ids(config)) for side, config in zip((a, b), configs, strict=True))
    for key in values.differing(left, right, (left.values.keys() & right.values.keys()) - set(different)):
        remedy = f"transformers goes by {FILE}, where they agree, but converters and other runtimes read this one."
        fact = f"In {CONFIG}: {values.fact(key, left, right)}"
        yield from (GENERATION_DIFFERS.found(fact, severity="warning", remedy=remedy), values.change(key, left, right))


def _generates(config: Mapping[str, Any]) -> bool:
    names = str(config.get("architectures"))
    return tokenizer_files.continues_text(config) or "Generation" in names or "architectures" not in config


def _ids(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are known: written out, or the defaults of a common model type."""
    text = config_settings.text_part(config)
    inner = {**(config_defaults.completed(text) or {}), **text}
    found = {key: inner[key] for key in _IDS if key in inner}
    return _tidied(found | {key: config[key] for key in _IDS if config.get(key) is not None})


def _effective(side: Side) -> Settings:
    written = side.document(FILE if side.has(FILE) else CONFIG)
    given = {key: written[key] for key in _DEFAULTS if written.get(key) is not None}
    found = _DEFAULTS | _tidied(given)
    if not side.has(FILE):
        found = {key: value for key, value in found.items() if key not in _IDS} | _ids(written)
    # What has no effect is left out, and so is not compared.
    unused = [*(() if found["do_sample"] else _OF_SAMPLING), *(_OF_BEAMS if found["num_beams"] == 1 else ())]
    stated = config_settings.text_part(written).keys() | given.keys()
    used = {key: value for key, value in found.items() if key not in unused}
    return Settings(side.label, "transformers", used, used.keys() - stated)


def _tidied(given: Mapping[str, Any]) -> dict[str, Any]:
    """A list of one is that one, and order means nothing."""
    found = dict(given)
    for key in _SETS:
        if isinstance(found.get(key), list):
            members = sorted({repr(each): each for each in items(found[key])}.values(), key=repr)
            found[key] = members if len(members) > 1 else next(iter(members), None)
    return found


def _with_gguf(a: Side, b: Side) -> Iterator[Outcome]:
    """llama.cpp has defaults of its own, and older converters wrote none of these, so only what both give counts."""
    left, right = _sampling(a), _sampling(b)
    for key in values.differing(left, right, left.values.keys() & right.values.keys()):
        remedy = f"Convert again, or correct {_SAMPLING}* in the GGUF."
        yield GENERATION_DIFFERS.found(values.fact(key, left, right), remedy=remedy)
        yield values.change(key, left, right)


def _sampling(side: Side) -> Settings:
    if side.gguf:
        usual = {_SAMPLING + own: key for key, own in _IN_GGUF.items()}
        given = {usual.get(key, key): value for key, value in side.gguf.metadata.items() if key.startswith(_SAMPLING)}
    else:
        given = {key: value for key, value in side.document(FILE).items() if key in _IN_GGUF and value is not None}
    return Settings(side.label, "", given)
