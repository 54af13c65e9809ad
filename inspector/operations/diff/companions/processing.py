"""What is done to images and sound before the model, and to embeddings after it."""

from collections.abc import Iterator, Mapping
from typing import Any

from inspector.errors import FormatError
from inspector.models import config_settings
from inspector.models.text.token_lists import items, member
from inspector.operations.diff.companions import values
from inspector.operations.diff.companions.side import DamagedCompanionError, Side, only_in
from inspector.operations.diff.companions.values import Outcome, Settings
from inspector.sources.documents import parse_object

_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"
_POOLING, _MODULES = "1_Pooling/config.json", "modules.json"
_OF_SENTENCES = {
    "sentence_bert_config.json": ("max_seq_length", "do_lower_case"),
    "config_sentence_transformers.json": ("prompts", "default_prompt_name"),
}
_USUALLY_ON = ("do_normalize", "do_rescale", "do_resize")
_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "weightedmean_tokens": "weightedmean"}
_GGUF_POOLINGS = {0: None, 1: "mean", 2: "cls", 3: "lasttoken"}


def compare(a: Side, b: Side) -> Iterator[Outcome]:
    if a.is_adapter or b.is_adapter or a.is_projector or b.is_projector:
        return
    if a.has_folder and b.has_folder:
        yield from _preprocessors(a, b)
        yield from _sentence_models(a, b)
    elif (a.gguf and b.has_folder) or (b.gguf and a.has_folder):
        yield from _pooling_across(a, b)


def preprocessor(side: Side) -> Mapping[str, Any]:
    nested = map(side.document(_PROCESSOR).get, ("image_processor", "feature_extractor"))
    return next((each for each in nested if isinstance(each, dict)), None) or side.document(_PREPROCESSOR)


def _preprocessors(a: Side, b: Side) -> Iterator[Outcome]:
    first, second = preprocessor(a), preprocessor(b)
    if bool(first) != bool(second):
        yield only_in(a if first else b, _PREPROCESSOR)
        return
    left = _named(a, _PREPROCESSOR, _with_sizes_like(first, second))
    right = _named(b, _PREPROCESSOR, _with_sizes_like(second, first))
    # A newer version writes more keys, so one that is new counts only if it turns a usual step off.
    given = {**left.values, **right.values}
    off = [key for key in left.values.keys() ^ right.values.keys() if key.endswith(_USUALLY_ON) and given[key] is False]
    lost = [key for key in left.values.keys() - right.values.keys() if key.endswith(("_mean", "_std")) and given[key]]
    unknown = sorted(off + lost)
    different = values.differing(left, right, left.values.keys() & right.values.keys())
    yield from values.report(different + unknown, left, right, unknown)


def _with_sizes_like(own: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """A newer version spells a size as an object."""
    found = dict(own)
    for key in ("size", "crop_size"):
        if type(own.get(key)) is int and isinstance(other.get(key), dict):
            found[key] = {edge: own[key] for edge in ("height", "width", "shortest_edge") if edge in other[key]}
    return found


def _named(side: Side, file: str, document: Mapping[str, Any]) -> Settings:
    return Settings(side.label, "", config_settings.flat({file: dict(document)}))


def _sentence_models(a: Side, b: Side) -> Iterator[Outcome]:
    if a.has(_POOLING) != b.has(_POOLING):
        yield only_in(a if a.has(_POOLING) else b, _POOLING)
    elif a.has(_POOLING) and a.has(_MODULES) != b.has(_MODULES):
        yield only_in(a if a.has(_MODULES) else b, _MODULES)
    left, right = (Settings(side.label, "", _of_sentence_model(side)) for side in (a, b))
    yield from values.report(values.differing(left, right, left.values.keys() & right.values.keys()), left, right)


def _of_sentence_model(side: Side) -> dict[str, Any]:
    documents = [(side.document(file), keys) for file, keys in _OF_SENTENCES.items()]
    found = {key: document[key] for document, keys in documents for key in keys if key in document}
    if isinstance(prompts := found.get("prompts"), dict):
        found["prompts"] = sorted(f"{name}: {text}" for name, text in prompts.items() if text)
    if side.has(_POOLING):
        found |= {"pooling": _pooling(side), "include_prompt": side.document(_POOLING).get("include_prompt", True)}
    if side.has(_MODULES):
        found[_MODULES] = [str(member(each, "type")).rpartition(".")[2] for each in _modules(side)]
    return found


def _modules(side: Side) -> list[Any]:
    try:
        return items(parse_object(_MODULES, b'{"modules": %s}' % side.read(_MODULES)).get("modules"))
    except FormatError:
        raise DamagedCompanionError(f"In {side.label}: {_MODULES} is not valid JSON.") from None


def _pooling(side: Side) -> str:
    """Older versions have a switch for each mode."""
    config, prefix = side.document(_POOLING), "pooling_mode_"
    switched = [key.removeprefix(prefix) for key, is_on in config.items() if key.startswith(prefix) and is_on]
    named = config.get("pooling_mode")
    modes = items(named) or ([named] if named else [_MODES.get(each, each) for each in switched])
    return " and ".join(sorted(map(str, modes)))


def _pooling_across(a: Side, b: Side) -> Iterator[Outcome]:
    converted, original = (a, b) if a.gguf else (b, a)
    assert converted.gguf
    metadata = converted.gguf.metadata
    architecture = str(metadata.get("general.architecture"))[:40]
    key = f"{architecture}.pooling_type"
    stored = metadata.get(key, 0)
    # A reranker's type says nothing about embeddings.
    is_known = type(stored) is int and stored in _GGUF_POOLINGS and f"{architecture}.block_count" in metadata
    if not (is_known and original.has(_POOLING) and original.has(_MODULES)):
        return
    ours = Settings(original.label, "", {"pooling": _pooling(original)})
    defaulted = () if key in metadata else ("pooling",)
    theirs = Settings(converted.label, "llama.cpp", {"pooling": _GGUF_POOLINGS[stored]}, defaulted, {"pooling": key})
    left, right = (theirs, ours) if a.gguf else (ours, theirs)
    yield from values.report(values.differing(left, right, ("pooling",)), left, right)
