"""A tokenizer as its consumer sees it, whatever format it came in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Tokenizer:
    """A role is named as in transformers: `bos_token`, `eos_token`. An origin is a file or key, for messages."""

    origin: str
    consumer: str
    texts: Mapping[int, str]
    """Empty if the vocabulary is in a form that only its own code can read."""
    unused: frozenset[int] = frozenset()
    markers: frozenset[int] = frozenset()
    """Special and added tokens, which are matched whole before the rest of a text is split."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """The text of each role's token."""
    prefix: tuple[int, ...] = ()
    """What it puts before a plain text."""
    suffix: tuple[int, ...] = ()
    prefixes_chats: bool = False
    """A rendered chat gets the prefix too, unless it starts with it."""
    sets_rows: bool = False
    """The consumer loads only an embedding with exactly one row for each token."""
    stops: frozenset[int] | None = None
    """The tokens that end generation. None if the model does not generate, or does not say."""
    stops_origin: str = ""
    templates: Mapping[str, str] = field(default_factory=dict)
    """For ordinary chats, by origin."""
    named_templates: Mapping[str, str] = field(default_factory=dict)
    """For tools, documents and the like, by origin."""
    kind: str | None = None
    """The algorithm that the vocabulary is for, such as BPE."""
    named_class: tuple[str, str] | None = None
    """The class that reads the vocabulary, and its algorithm, if that is known."""
    unknown_parts: tuple[str, ...] = ()
    lacks_merges: bool = False
    lacks_vocabulary: bool = False
    """It needs a file with a vocabulary, and there is none in any form."""

    # What each origin claims, whether or not the consumer listens to it.
    claimed_texts: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    claimed_ids: Mapping[str, Mapping[str, tuple[int, ...]]] = field(default_factory=dict)
    claimed_tokens: Mapping[str, Mapping[int, str]] = field(default_factory=dict)

    @cached_property
    def ids(self) -> Mapping[str, int]:
        return dict(zip(self.texts.values(), self.texts, strict=True))

    def id_of(self, role: str) -> int | None:
        return self.ids.get(self.roles[role]) if role in self.roles else None

    def markers_in(self, text: str) -> list[int]:
        """In order. Where several start at one place, the longest wins."""
        known = (self.texts.get(token, "") for token in self.markers | (self.stops or frozenset()))
        present = sorted((each for each in known if each.strip() and each in text), key=len, reverse=True)
        return [self.ids[each] for each in re.findall("|".join(map(re.escape, present)), text)] if present else []

    def label(self, token: int) -> str:
        return f"{quoted(self.texts[token])} ({token})" if token in self.texts else f"id {token}"


def quoted(text: str, most: int = 40) -> str:
    return repr(text if len(text) <= most else text[:most] + "…")
