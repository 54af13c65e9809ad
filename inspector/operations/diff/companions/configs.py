"""One config.json against another, by what transformers would run."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from inspector.models import anatomy, config_defaults, config_settings
from inspector.models.fit import Refusal, Undecided
from inspector.operations.check.result import examined
from inspector.operations.diff.companions import values
from inspector.operations.diff.companions.side import Side
from inspector.operations.diff.companions.values import SETTING_DIFFERS, Outcome, Settings

Config = Mapping[str, Any]
Completer = Callable[[Config], Config | Refusal | Undecided]
"""Asks transformers, which takes seconds."""

_OF_GENERATION = ("bos_token_id", "eos_token_id", "decoder_start_token_id")
_SURELY_READ = ("rope_theta", "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "num_experts_per_tok")
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", values.CONTEXT)
_OFF_IF_ABSENT = ("sliding_window", "layer_types", "id2label", "is_causal", "rope_type")
_TWINS = {"llama", "mistral"}


def compare(a: Side, b: Side, first: Config, second: Config, complete: Completer) -> Iterator[Outcome]:
    if config_settings.without_noise(first) == config_settings.without_noise(second):
        yield examined("settings", "the configs say the same")
        return
    written = [config_settings.flat(each) for each in (first, second)]
    answers = _completed(first, second, complete)
    refusals = [(side, each) for side, each in zip((a, b), answers, strict=True) if isinstance(each, Refusal)]
    if len(refusals) == 1:
        side, refusal = refusals[0]
        yield SETTING_DIFFERS.found(f"transformers refuses the config of {side.label}: {refusal.cause}")
    full = [config_settings.flat(each) for each in answers if isinstance(each, Mapping)]
    effective = full if len(full) == 2 else written
    left, right = (
        Settings(side.label, "transformers", found, {key for key in found if key not in given})
        for side, found, given in zip((a, b), effective, written, strict=True)
    )
    keys = left.values.keys() | right.values.keys()
    if ("text_config" in first) != ("text_config" in second) and first.get("model_type") != second.get("model_type"):
        # One is the other's language model. The tensors tell of the missing towers.
        keys = left.values.keys() & right.values.keys()
    different = [key for key in values.differing(left, right, keys) if _matters(key, a, b, left, right, first)]
    unknown = [key for key in different if _has_unknown_default(key, left, right)]
    yield from values.report(different, left, right, unknown)
    yield examined("settings", "the configs agree, defaults included")


def _completed(first: Config, second: Config, complete: Completer) -> list[Config | Refusal | Undecided]:
    known = [config_defaults.completed(each) for each in (first, second)]
    if known[0] and known[1]:
        return [known[0], known[1]]
    if _differ_plainly(config_settings.without_noise(first), config_settings.without_noise(second)):
        return [first, second]
    answer = complete(first)
    return [answer, answer if isinstance(answer, Undecided) else complete(second)]


def _differ_plainly(first: Config, second: Config) -> bool:
    """Only in values that both give, and that need no interpreting."""

    def is_plain(key: str) -> bool:
        a, b = first[key], second[key]
        if isinstance(a, dict) and isinstance(b, dict):
            return _differ_plainly(a, b)
        return a == b or (key in (*_SURELY_READ, *_SIZES, *_OF_GENERATION) and None not in (a, b))

    return first.keys() == second.keys() and all(map(is_plain, first))


def _has_unknown_default(key: str, a: Settings, b: Settings) -> bool:
    return not (key in a.values and key in b.values) and not key.endswith(_OFF_IF_ABSENT)


def _matters(key: str, a: Side, b: Side, left: Settings, right: Settings, config: Config) -> bool:
    first, second = left.values.get(key), right.values.get(key)
    if key == "model_type":
        return not {str(first), str(second)} <= _TWINS
    if key in ("attention_bias", "mlp_bias"):
        return bool(first) != bool(second)
    if key.endswith("is_causal"):
        return first is False or second is False
    if key.endswith("pad_token_id"):
        # Positions start after it, or the last token before it is the one classified.
        return "roberta" in str(config.get("model_type")) or "SequenceClass" in str(config.get("architectures"))
    if key == "vocab_size":
        # Rows that were added or cut are judged with the tensors.
        return _rows(a) == _rows(b)
    if key == "tie_word_embeddings":
        untied = b if first else a
        return not any(map(anatomy.is_head, untied.checkpoint.names))
    return not key.endswith(_OF_GENERATION)


def _rows(side: Side) -> int | None:
    name = next(filter(anatomy.is_embedding, side.checkpoint.names), None)
    info = side.checkpoint.known_info(name) if name else None
    return info.shape[0] if info and info.shape else None
