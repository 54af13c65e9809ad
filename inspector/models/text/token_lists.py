"""The files that list a vocabulary: tokenizer.json, vocab.json, vocab.txt and SentencePiece models."""

import json
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, filterfalse
from typing import Any

from inspector.checkpoint.files import CheckpointFiles
from inspector.errors import FormatError
from inspector.models.text import sentence_pieces
from inspector.models.text.tokenizer import quoted

FULL_FILE = "tokenizer.json"
PIECE_FILES = ("tokenizer.model", "spiece.model")
_FILES = (FULL_FILE, "vocab.json", "vocab.txt", *PIECE_FILES)
# For each stage of tokenizer.json: the key of a Sequence's steps, and the types that tokenizers 0.23 has.
_STAGES = {
    "model": ("", "BPE Unigram WordLevel WordPiece"),
    "normalizer": (
        "normalizers",
        "Bert BertNormalizer ByteLevel Lowercase NFC NFD NFKC NFKD Nmt Precompiled Prepend Replace Strip StripAccents",
    ),
    "pre_tokenizer": (
        "pretokenizers",
        "BertPreTokenizer ByteLevel CharDelimiterSplit Digits FixedLength Metaspace Punctuation Split UnicodeScripts "
        "Whitespace WhitespaceSplit",
    ),
    "post_processor": ("processors", "BertProcessing ByteLevel RobertaProcessing TemplateProcessing"),
    "decoder": ("decoders", "BPEDecoder ByteFallback ByteLevel CTC Fuse Metaspace Replace Strip WordPiece"),
}


@dataclass(frozen=True)
class TokenList:
    file: str
    texts: Mapping[int, str]
    markers: frozenset[int] = frozenset()
    prefix: tuple[int, ...] | None = None
    """None where tokenizer_config.json decides."""
    kind: str | None = None
    unknown_parts: tuple[str, ...] = ()
    lacks_merges: bool = False
    suffix: tuple[int, ...] | None = None
    document: Mapping[str, Any] = field(default_factory=dict)
    """All of tokenizer.json."""


def read(files: CheckpointFiles, verify_merges: bool = True) -> TokenList | None:
    """From the file that transformers prefers. Raises `FormatError` if that one is damaged."""
    for name in _FILES:
        if (data := files.read(files.beside(name))) is None:
            continue
        if data.startswith(b"version https://git-lfs"):
            raise FormatError(f"{name} is a Git LFS pointer, not the file itself.")
        if not data:
            raise FormatError(f"{name} is empty.")
        if name == FULL_FILE:
            return _full(_json_object(name, data), verify_merges)
        if name == "vocab.json":
            return TokenList(name, by_id(_json_object(name, data)))
        if name == "vocab.txt":
            lines = data.decode("utf-8-sig", errors="replace").split("\n")
            return TokenList(name, {token: line.rstrip("\r") for token, line in enumerate(lines) if line})
        return _sentence_pieces(name, data)
    return None


def by_id(ids: Mapping[str, Any]) -> dict[int, str]:
    return {token: text for text, token in ids.items() if type(token) is int}


def member(value: Any, *keys: str) -> Any:
    """`value[key][key]…`, or None where the JSON has another shape."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _json_object(name: str, data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(data.decode())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise FormatError(f"{name} does not hold a JSON object.")
    return document


def _full(document: dict[str, Any], verify_merges: bool) -> TokenList:
    vocabulary = member(document, "model", "vocab")
    if isinstance(vocabulary, dict):
        texts = by_id(vocabulary)
    elif isinstance(vocabulary, list):
        texts = {token: str(entry[0]) for token, entry in enumerate(vocabulary) if items(entry)}
    else:
        raise FormatError(f"{FULL_FILE} holds no vocabulary.")
    listed = ((member(each, "id"), member(each, "content")) for each in items(document.get("added_tokens")))
    added = {token: text for token, text in listed if type(token) is int and isinstance(text, str)}
    model = document["model"]
    kind = _kind(model)
    is_bpe = kind == "BPE" and isinstance(vocabulary, dict)
    if is_bpe and verify_merges:
        _verify_merges(model)
    prefix, suffix = _affixes(document.get("post_processor"))
    return TokenList(
        FULL_FILE,
        texts | added,
        frozenset(added),
        prefix,
        suffix=suffix,
        document=document,
        kind=kind,
        unknown_parts=tuple(_unknown_parts(document)),
        lacks_merges=is_bpe and not model.get("merges") and _needs_merges(texts, added),
    )


def _kind(model: dict[str, Any]) -> str | None:
    if isinstance(named := model.get("type"), str):
        return named
    # Older files name no type.
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "BPE" if "merges" in model else "WordPiece" if "max_input_chars_per_word" in model else None


def _verify_merges(model: dict[str, Any]) -> None:
    """Both halves of each merge, and what they make, must be tokens. There are many, so the loops stay in C."""
    if not (merges := items(model.get("merges"))):
        return
    try:
        if isinstance(merges[0], str):
            merges = merges[1:] if merges[0].startswith("#version") else merges
            halves = " ".join(merges).split(" ") if merges else []
        else:
            halves = list(chain.from_iterable(merges))
        rights = halves[1::2]
        if prefix := model.get("continuing_subword_prefix"):
            rights = [right[len(prefix) :] for right in rights]
        needed = chain(set(halves), map(operator.add, halves[::2], rights))
        outside = min(filterfalse(model["vocab"].__contains__, needed), default=None)
        are_pairs = len(halves) == 2 * len(merges)
    except (TypeError, KeyError):
        outside, are_pairs = None, False
    if not are_pairs:
        raise FormatError(f"{FULL_FILE} has a merge that is not a pair of tokens.")
    if outside is not None:
        raise FormatError(f"A merge in {FULL_FILE} needs {quoted(str(outside))}, which its vocabulary lacks.")


def _needs_merges(texts: Mapping[int, str], added: Mapping[int, str]) -> bool:
    """A vocabulary of characters, or of bytes such as <0x0A>, has none by design."""
    longer = sum(len(text) > 1 and text[0] not in "<[" for token, text in texts.items() if token not in added)
    return longer > len(texts) / 2


def _unknown_parts(document: dict[str, Any]) -> Iterator[str]:
    for stage, (key, known) in _STAGES.items():
        steps = [document.get(stage)]
        while steps:
            step = steps.pop()
            if (kind := member(step, "type")) == "Sequence" and key:
                steps += items(step.get(key) if step else None)
            elif isinstance(kind, str) and kind not in known.split():
                yield f"the {stage} {quoted(kind)}"


def _affixes(post_processor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The tokens that go before a text, and after it."""
    prefix: list[Any] = []
    suffix: list[Any] = []
    for step in items(member(post_processor, "processors")) or [post_processor]:
        prefix += items(member(step, "cls"))[1:]
        suffix += items(member(step, "sep"))[1:]
        side = prefix
        for piece in items(member(step, "single")):
            if isinstance(name := member(piece, "SpecialToken", "id"), str):
                side.extend(items(member(step, "special_tokens", name, "ids")))
            else:
                side = suffix
    return tuple(token for token in prefix if type(token) is int), tuple(each for each in suffix if type(each) is int)


def _sentence_pieces(name: str, data: bytes) -> TokenList:
    model = sentence_pieces.parse(name, data)
    return TokenList(name, dict(enumerate(model.texts)), model.markers) if model else TokenList(name, {})
