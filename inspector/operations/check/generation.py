"""Settings in generation_config.json at which transformers stops."""

from collections.abc import Iterator, Mapping
from typing import Any

from inspector.core.findings import Rule

CANNOT_GENERATE = Rule(
    "cannot-generate",
    "warning",
    "settings",
    "generation_config.json samples at a temperature of zero, or has text where a token id belongs.",
    "The model loads, and generate() fails unless the caller overrides that setting.",
    "Correct generation_config.json.",
)

_CACHES = (
    *("dynamic", "offloaded", "quantized", "paged", "static", "offloaded_static", "sliding_window"),
    *("hybrid", "hybrid_chunked", "offloaded_hybrid", "offloaded_hybrid_chunked"),
)


def refusals(settings: Mapping[str, Any]) -> Iterator[str]:
    """Why `from_pretrained` would raise."""
    length, answers, beams = (settings.get(key) for key in ("max_new_tokens", "num_return_sequences", "num_beams"))
    if length is not None and not (isinstance(length, int | float) and length > 0):
        yield f"max_new_tokens is {length!r}, and must be a number above 0"
    if settings.get("cache_implementation") not in (None, *_CACHES):
        yield f"there is no cache_implementation called {settings['cache_implementation']!r}"
    if settings.get("early_stopping") not in (None, True, False, "never"):
        yield f"early_stopping is {settings['early_stopping']!r}, and must be true, false or never"
    if isinstance(answers, int) and answers > 1:
        if beams in (None, 1) and not settings.get("do_sample"):
            yield f"num_return_sequences is {answers}, but without do_sample or num_beams there is only one"
        elif isinstance(beams, int) and 1 < beams < answers:
            yield f"num_return_sequences is {answers}, but num_beams is only {beams}"


def failures(settings: Mapping[str, Any]) -> Iterator[str]:
    """Why `generate` would raise."""
    temperature = settings.get("temperature")
    if settings.get("do_sample") and isinstance(temperature, int | float) and temperature <= 0:
        yield f"do_sample is on at a temperature of {temperature}"
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        given = settings.get(key)
        if any(isinstance(each, str) for each in (given if isinstance(given, list) else [given])):
            yield f"{key} is {given!r}, which is not an id"
