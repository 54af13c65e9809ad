"""Many ports keep the original's words and only respell them. That also places tensors which no other layer repeats."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

Words = tuple[str, ...]

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_DIGITS = re.compile(r"\d+")
_LEAVES = dict.fromkeys(("kernel", "scale", "gamma", "embedding", "w"), "weight") | {"beta": "bias", "b": "bias"}


def respelt(partners: Mapping[str, str], ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """The names that have the same words, if that is how most `partners` are related."""
    own, their = _spellings(ours), _spellings(theirs)
    meanings = _meanings(((own[name], their[other]) for name, other in partners.items()), own.values())
    their = {name: tuple(meanings.get(word, word) for word in words) for name, words in their.items()}
    by_words = _unambiguous(their)
    alike = {name: by_words[words] for words, name in _unambiguous(own).items() if words in by_words}
    if 2 * len(alike.items() & partners.items()) <= len(partners):
        return {}
    alike = {name: other for name, other in alike.items() if not _is_renumbered(other, partners.get(name, other))}
    # Misplaced tensors trade places among themselves. A partner elsewhere shows a name that only looks the same.
    sources = {other: name for name, other in partners.items()}
    while True:
        targets = set(alike.values())
        closed = {
            name: other
            for name, other in alike.items()
            if partners.get(name, other) in targets and sources.get(other, name) in alike
        }
        if len(closed) == len(alike):
            return alike
        alike = closed


def _is_renumbered(one: str, two: str) -> bool:
    """A port may count in its own way, as w1, w2 and w3 show."""
    return one != two and _DIGITS.split(one) == _DIGITS.split(two)


def _spellings(all_names: Collection[str]) -> dict[str, Words]:
    """Without the words that all begin with, and with torch's word for a weight or bias."""
    split = {name: [word.lower() for word in _WORD.findall(name)] or [name] for name in all_names}
    columns = enumerate(zip(*split.values(), strict=False))
    start = next((place for place, words in columns if len(set(words)) > 1), 0)
    return {name: (*words[start:-1], _LEAVES.get(words[-1], words[-1])) for name, words in split.items()}


def _meanings(examples: Iterable[tuple[Words, Words]], ours: Iterable[Words]) -> dict[str, str]:
    """Which of our words each word of the port's own stands for, as `blocks` for `layers`."""
    known = {word for words in ours for word in words}
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for own, their in examples:
        for meaning, word in zip(own, their, strict=True) if len(own) == len(their) else ():
            if word not in known and not word.isdecimal():
                votes[word][meaning] += 1
    return {word: each.most_common(1)[0][0] for word, each in votes.items()}


def _unambiguous(spellings: Mapping[str, Words]) -> dict[Words, str]:
    counts = Counter(spellings.values())
    return {words: name for name, words in spellings.items() if counts[words] == 1}
