"""The commonest ways in which byte-level tokenizers cut a text into words, by their names in llama.cpp.

They are written for Python's `re`, whose classes of letters and digits are near enough for the texts tried here.
No pattern from a file is ever run.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from inspector.models.text.token_lists import items, member

TRIALS = (
    "The quick brown fox jumps over the lazy dog.",
    "In 2024, 1234567 people paid $19.99 (or 3.14159%) on   10 days.",
    "I'M sure they'RE right: it's Bob's, and we'll see. HELLO camelCaseName",
    "def f(x):\n    return x_1 +  2  # note\n\n\n\tprint('a/b');\r\n}\n",
    " one  two   three \n four\n\n  5 ...?! a+b=c <tag> e-mail@host.org ",
    "Naïve CAFÉ, cafe\u0301, ﬁne ½ Straße: привет, 你好世界。 こんにちは 🙂",
)
_LETTER, _OTHER, _LEAD = r"[^\W\d_]", r"(?:[^\s\w]|_)", r"(?:[^\r\n\w]|_)?"
_ENDINGS, _BLANKS = "'(?:s|t|re|ve|m|ll|d)", r"\s+(?!\S)|\s+"
_GPT2 = rf"{_ENDINGS}| ?{_LETTER}+| ?\d+| ?{_OTHER}+|{_BLANKS}"
_CASED = rf"{_LEAD}(?:[A-Z]*[^\W\d_A-Z]+|[A-Z]+)"


def _modern(word: str, digits: int, after_signs: str = "") -> tuple[str]:
    return (rf"{word}|\d{{1,{digits}}}| ?{_OTHER}+[\r\n{after_signs}]*|\s*[\r\n]+|{_BLANKS}",)


_STEPS: Mapping[str, tuple[str, ...]] = {
    "gpt-2": (_GPT2,),
    "smollm": (r"\d", _GPT2),
    "llama-bpe": _modern(f"(?i:{_ENDINGS})|{_LEAD}{_LETTER}+", 3),
    "qwen2": _modern(f"(?i:{_ENDINGS})|{_LEAD}{_LETTER}+", 1),
    "gpt-4o": _modern(f"{_CASED}(?i:{_ENDINGS})?", 3, "/"),
    "tekken": _modern(_CASED, 1, "/"),
    "default": (r"[!-/:-@\[-_{-~]+", _GPT2, r"\d+", r"\d{3}"),
    "falcon": (r"[!-/:-@\[-`{-~]+", _GPT2, r"\d{3}"),
    "deepseek-coder": (r"[\r\n]", rf"\s?{_LETTER}+", r"\s?[!-#%-*,-/:;?@\[-\]_{}]+", r"\d"),
    "bloom": (r" ?[^(\s|.,!?…。)]+",),
}
_ALSO_CALLED = {
    "gpt-2": "phi-2 jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe gigachat a.x-4.0 mellum "
    "modern-bert exaone4 mpt olmo jais trillion granite-docling",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b mellum2",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano dbrx smaug-bpe glm4 chatglm-bpe",
    "qwen2": "deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2",
    "gpt-4o": "llama4 kanana2 minimax-m2",
    "bloom": "poro-chat gpt3-finnish",
}
_FILED_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_FILED_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _filed_cased(ending: str, digits: str) -> str:
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{upper}{_LOWER}{lower}{ending}|" for upper, lower in ("*+", "+*"))
    return "".join(words) + digits + _FILED_REST.replace(r"+[\r\n]*", r"+[\r\n/]*")


_AS_FILED = {
    ("words",): "gpt-2",
    ("each digit", "words"): "smollm",
    (_FILED_WORDS + r"\p{N}{1,3}" + _FILED_REST,): "llama-bpe",
    (_FILED_WORDS + r"\p{N}" + _FILED_REST,): "qwen2",
    (_filed_cased("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),): "gpt-4o",
    (_filed_cased("", r"\p{N}"),): "tekken",
}
_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTED = [byte for byte in range(256) if byte not in _PRINTED]
SYMBOLS = {byte: chr(byte) for byte in _PRINTED} | {byte: chr(256 + n) for n, byte in enumerate(_UNPRINTED)}
BYTES = {symbol: byte for byte, symbol in SYMBOLS.items()}


def named(name: str) -> str | None:
    """The first name of the way that llama.cpp calls so. None if it is not one of those here."""
    return name if name in _STEPS else next((way for way, also in _ALSO_CALLED.items() if name in also.split()), None)


def steps_of(stage: Any) -> list[Mapping[str, Any]]:
    """Of a normaliser, pre-tokenizer or decoder in tokenizer.json, with its sequences spread out."""
    found: list[Mapping[str, Any]] = []
    todo = [stage]
    while todo:
        step = todo.pop()
        if member(step, "type") == "Sequence":
            todo += reversed(
                [each for key in ("pretokenizers", "normalizers", "decoders") for each in items(step.get(key))]
            )
        elif isinstance(step, dict):
            found.append(step)
    return found


def filed(pre_tokenizer: Any) -> str | None:
    """The way of a tokenizer.json. None if it is not one of those here."""
    steps = []
    for step in steps_of(pre_tokenizer):
        if step.get("type") == "ByteLevel":
            steps += ["words"] if step.get("use_regex", True) else []
        elif step.get("type") == "Digits" and step.get("individual_digits"):
            steps.append("each digit")
        else:
            steps.append(str(member(step, "pattern", "Regex")).replace("\r", r"\r").replace("\n", r"\n"))
    return _AS_FILED.get(tuple(steps))


def plain_text(token: str) -> str:
    return bytes(BYTES[symbol] for symbol in token if symbol in BYTES).decode(errors="ignore")


def tokens(text: str, way: str, ranks: Mapping[str, int]) -> list[str]:
    """`ranks` has the place of each merge, spelt as its halves with a space between."""
    words: Sequence[str] = [text]
    for pattern in _STEPS[way]:
        words = [part for word in words for part in re.split(f"({pattern})", word) if part]
    return [token for word in words for token in _merged([SYMBOLS[byte] for byte in word.encode()], ranks)]


def _merged(parts: list[str], ranks: Mapping[str, int]) -> list[str]:
    while known := [(ranks[pair], n) for n, pair in enumerate(map(" ".join, pairwise(parts))) if pair in ranks]:
        place = min(known)[1]
        parts[place : place + 2] = [parts[place] + parts[place + 1]]
    return parts
