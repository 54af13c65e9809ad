"""How a text is normalised and cut into words before its tokens are chosen, judged by trial texts."""

import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.models.fit import Refusal, Undecided
from inspector.models.text import token_lists, word_splitting
from inspector.models.text.token_lists import items, member
from inspector.models.text.tokenizer import quoted
from inspector.operations.check.result import Checked, skipped
from inspector.operations.diff.companions import tokenizer_profile
from inspector.operations.diff.companions.side import CONFIG
from inspector.operations.diff.companions.tokenizer_profile import SETTINGS, SWITCHES, Profile

SPLITTING_DIFFERS = Rule(
    "splitting-differs",
    "error",
    "tokenizer",
    "The pre-tokenizer, normaliser or decoder differs, so that a text comes out otherwise. A warning where that could "
    "not be tried, or transformers overrides the difference; a note where it is slight or no trial text shows it.",
    "The model gets sequences that it was not trained on, and answers worse without failing.",
    "Use the original's tokenizer, or correct tokenizer.ggml.pre in the GGUF.",
)

Splitter = Callable[[Mapping[str, str], Sequence[str]], Mapping[str, Any] | Refusal | Undecided]
"""Asks transformers, which takes seconds."""

_PRE = "tokenizer.ggml.pre"
_GGUF_SWITCHES = ("remove_extra_whitespaces", "precompiled_charsmap")
_MATCHING = ("content", "lstrip", "rstrip", "single_word")
_PASSED_FILES = (token_lists.FULL_FILE, "vocab.json", "merges.txt", "vocab.txt")
_CLASS = re.compile(r"[A-Za-z0-9_]{1,60}Tokenizer(Fast)?")
_SAMPLED_TOKENS, _SAMPLED_MARKERS, _LONGEST_TOKEN = 1000, 20, 40


def compare(a: Profile, b: Profile, split: Splitter) -> Iterator[Finding | Checked]:
    if not (a.side.gguf or b.side.gguf or _is_pieces_only(a) or _is_pieces_only(b)):
        yield from _between_folders(a, b, split)
        return
    for habit, first, second in (
        ("puts a space before a text", a.adds_space, b.adds_space),
        ("turns a text into lower case", a.lowercases, b.lowercases),
    ):
        if None not in (first, second) and first != second:
            yield SPLITTING_DIFFERS.found(f"Only {'A' if first else 'B'} {habit}.", remedy="Convert again.")
    for key in (f"tokenizer.ggml.{name}" for name in _GGUF_SWITCHES):
        if (
            a.algorithm == "Unigram"
            and a.metadata
            and b.metadata
            and (a.metadata.get(key) or 0) != (b.metadata.get(key) or 0)
        ):
            yield SPLITTING_DIFFERS.found(f"{key} differs.", remedy="Convert again.")
    if any(each.metadata.get("tokenizer.ggml.model") == "gpt2" for each in (a, b)):
        yield from _pre_tokenizers(a, b)
        steps = [step for each in (a, b) for step in word_splitting.steps_of(each.document.get("normalizer"))]
        # Nearly all text is in NFC already.
        if kinds := [str(step.get("type"))[:40] for step in steps if step.get("type") not in ("NFC", "Lowercase")]:
            yield skipped(
                "tokenizer", f"no GGUF can carry the normaliser {words.some(kinds)}, and the rest was compared"
            )


def _is_pieces_only(profile: Profile) -> bool:
    return profile.tokenizer.origin in token_lists.PIECE_FILES


def _pre_tokenizers(a: Profile, b: Profile) -> Iterator[Finding | Checked]:
    names = [str(each.metadata.get(_PRE) or "default") if each.side.gguf else None for each in (a, b)]
    first, second = (
        word_splitting.named(name) if name else _way_of_folder(each) for name, each in zip(names, (a, b), strict=True)
    )
    if names[0] == names[1] or (first and first == second):
        return
    if first and second and (a.merges or b.merges) is not None:
        fact = f"The pre-tokenizer is {_called(names[0], first)} in A, and {_called(names[1], second)} in B"
        yield _tried(fact, a, b, first, second)
    elif names[0] and names[1]:
        yield SPLITTING_DIFFERS.found(f"The pre-tokenizer is {quoted(names[0])} in A, and {quoted(names[1])} in B.")
    else:
        if "default" in names:
            fact = f"The GGUF names no pre-tokenizer of its own in {_PRE}, so llama.cpp uses a general one."
            yield SPLITTING_DIFFERS.found(fact, severity="warning")
        yield skipped("tokenizer", "the tokens and merges agree, but the pre-tokenizers could not be compared")


def _way_of_folder(profile: Profile) -> str | None:
    if profile.document:
        return word_splitting.filed(profile.document.get("pre_tokenizer"))
    return {"gpt2": "gpt-2", "roberta": "gpt-2", "qwen2": "qwen2"}.get(tokenizer_profile.class_of(profile.side))


def _called(name: str | None, way: str) -> str:
    return quoted(name) if name else f"like {quoted(way)}"


def _tried(fact: str, a: Profile, b: Profile, first: str, second: str) -> Finding:
    ranks = {merge: rank for rank, merge in enumerate(a.merges or b.merges or ())}
    for text in (*word_splitting.TRIALS, *map(word_splitting.plain_text, _sample(a))):
        if example := _example(*(word_splitting.tokens(text, way, ranks) for way in (first, second))):
            break
    else:
        return SPLITTING_DIFFERS.found(f"{fact}.", severity="note", remedy="With these merges, no trial text shows it.")
    ways = {bool(a.side.gguf): first, bool(b.side.gguf): second}
    if ways == {False: "gpt-2", True: "smollm"} and not any(re.search("[0-9]", merge) for merge in ranks):
        remedy = "Only blanks before a digit are affected. transformers 5 drops the splitting of digits when it saves."
        return SPLITTING_DIFFERS.found(f"{fact}: {example}.", severity="note", remedy=remedy)
    return SPLITTING_DIFFERS.found(f"{fact}: {example}.")


def _sample(profile: Profile) -> list[str]:
    """Tokens from all over the vocabulary. One that a side can never make shows the difference."""
    step = max(len(profile.texts) // _SAMPLED_TOKENS, 1)
    return [text[:_LONGEST_TOKEN] for text in islice(profile.texts.values(), 0, None, step)]


def _example(first: Sequence[str], second: Sequence[str]) -> str | None:
    place = next((n for n, (a, b) in enumerate(zip_longest(first, second)) if a != b), None)
    if place is None:
        return None
    in_a, in_b = (" ".join(quoted(str(token)) for token in each[place : place + 3]) for each in (first, second))
    return f"where A makes {in_a or 'nothing'}, B makes {in_b or 'nothing'}"


def _between_folders(a: Profile, b: Profile, split: Splitter) -> Iterator[Finding | Checked]:
    first, second = _pipeline(a), _pipeline(b)
    if not (unlike := [part for part in first if first[part] != second[part]]):
        return
    markers = [a.texts[token] for token in sorted(a.tokenizer.markers & a.texts.keys())]
    unevenly_matched = sorted({text for text, *_ in first["added tokens"] ^ second["added tokens"]})
    tried = [text[:_LONGEST_TOKEN] for text in unevenly_matched + markers][:_SAMPLED_MARKERS]
    texts = [
        *word_splitting.TRIALS,
        *(f"a {text} b{text}c" for text in tried),
        *map(word_splitting.plain_text, _sample(a)),
    ]
    left = split(_files(a), texts)
    right = split(_files(b), texts) if isinstance(left, Mapping) else left
    fact = f"The tokenizers differ in their {words.listed(unlike)}"
    if not (isinstance(left, Mapping) and isinstance(right, Mapping)):
        yield SPLITTING_DIFFERS.found(
            f"{fact}.", severity="warning", remedy="Whether that changes any text is not known."
        )
        yield skipped("tokenizer", "the tokens agree, but transformers could not try the two on a text")
    elif example := _first_example(left["loaded"], right["loaded"]):
        yield SPLITTING_DIFFERS.found(f"{fact}: {example}.", remedy="Use the original's tokenizer.")
    elif right["filed"] != right["loaded"] and (example := _first_example(left["filed"], right["filed"])):
        remedy = "transformers overrides that by the tokenizer's class, but other programs read the file as it is."
        yield SPLITTING_DIFFERS.found(f"By tokenizer.json alone, {example}.", severity="warning", remedy=remedy)


def _first_example(first: Sequence[Sequence[str]], second: Sequence[Sequence[str]]) -> str | None:
    return next(filter(None, map(_example, first, second)), None)


def _pipeline(profile: Profile) -> dict[str, Any]:
    """If these are equal, there is no need to try the two."""
    document, settings = profile.document, profile.side.document(SETTINGS)
    decoder = settings.get("added_tokens_decoder")
    listed = list(decoder.values()) if isinstance(decoder, dict) else []
    filed = items(document.get("added_tokens")) or listed
    # transformers lets the settings overrule tokenizer.json, which other programs read as it is.
    loaded = {str(member(each, "content")): each for each in (*filed, *listed)}.values()
    shared = profile.texts.values()
    options = {key: value for key, value in (document.get("model") or {}).items() if key not in ("vocab", "merges")}
    return {
        "normaliser": [_essence(step) for step in word_splitting.steps_of(document.get("normalizer"))],
        "pre-tokenizer": [_essence(step) for step in word_splitting.steps_of(document.get("pre_tokenizer"))],
        "decoder": [step.get("type") for step in word_splitting.steps_of(document.get("decoder"))],
        "options": {key: value for key, value in options.items() if value and key != "type"},
        "settings": {key: settings[key] for key in SWITCHES if settings.get(key) is not None},
        "added tokens": {
            (*(str(member(each, key)) for key in _MATCHING), reading)
            for reading, added in (("filed", filed), ("loaded", loaded))
            for each in added
            if any(member(each, key) for key in _MATCHING[1:]) and member(each, "content") in shared
        },
        "class": tokenizer_profile.class_of(profile.side).replace("tokenizersbackend", "pretrained"),
    }


def _essence(step: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {"use_regex": True} if step.get("type") == "ByteLevel" else {}
    return {key: value for key, value in {**defaults, **step}.items() if key != "trim_offsets"}


def _files(profile: Profile) -> dict[str, str]:
    """Of its settings, only those that name no file and no code."""
    side = profile.side
    given = side.document(SETTINGS)
    settings = {key: given[key] for key in (*SWITCHES, "added_tokens_decoder") if key in given}
    if _CLASS.fullmatch(name := str(given.get("tokenizer_class"))) and not given.get("auto_map"):
        settings["tokenizer_class"] = name
    elif "tokenizer_class" in given:
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    names = _PASSED_FILES[:1] if profile.document else _PASSED_FILES
    files = {name: data for name in names if (data := side.read(name)) is not None}
    files[SETTINGS] = json.dumps(settings | dict(profile.roles)).encode()
    if isinstance(model_type := side.document(CONFIG).get("model_type"), str):
        files[CONFIG] = json.dumps({"model_type": model_type}).encode()
    return {name: base64.b64encode(data).decode() for name, data in files.items()}
