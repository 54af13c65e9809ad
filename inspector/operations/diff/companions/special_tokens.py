"""The tokens with a job: those that go around a text, those that end generation, and those matched whole."""

import re
from collections.abc import Collection, Iterator, Mapping

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.formats.gguf.tokenizer import ENDING_TEXTS
from inspector.models.text import vocabulary
from inspector.models.text.token_lists import items
from inspector.models.text.tokenizer import quoted
from inspector.models.text.tokenizer_files import templates_by_name
from inspector.operations.diff.companions.side import Side
from inspector.operations.diff.companions.tokenizer_profile import SETTINGS, Profile, lacks_role, roles_of

BOS_RULE_DIFFERS = Rule(
    "bos-rule-differs",
    "error",
    "tokenizer",
    "Other tokens go before or after a text. A warning where it depends on which of a folder's files is believed.",
    "Every prompt then starts or ends otherwise than in training.",
    "Correct add_bos_token or add_eos_token, or the post-processor in tokenizer.json.",
)
SPECIAL_TOKEN_DIFFERS = Rule(
    "special-token-differs",
    "error",
    "tokenizer",
    "The EOS or BOS is another token, or a special token is ordinary on one side. A warning for the padding token, "
    "and for a further stop token that a GGUF does not carry.",
    "Answers run on or end early, or a chat's markers are split into pieces.",
    "Use the original's tokenizer, or correct the id in the GGUF.",
)

_BRACKETED = re.compile(r"<.+>|\[.+\]")
_CONTROL, _USER_DEFINED = 3, 4
_MINOR_ROLES = ("pad_token",)


def compare(a: Profile, b: Profile) -> Iterator[Finding]:
    yield from _affixes(a, b)
    yield from _markers(a, b)
    if bool(a.side.gguf) != bool(b.side.gguf):
        yield from _stops_across(*((b, a) if a.side.gguf else (a, b)))
        yield from compare_roles(a.roles, b.roles, ("bos_token",) if a.tokenizer.templates else ())
        return
    found = list(compare_roles(a.roles, b.roles, a.roles))
    yield from found
    if a.side.gguf and not found and (first := a.tokenizer.stops or ()) != (second := b.tokenizer.stops or ()):
        yield SPECIAL_TOKEN_DIFFERS.found(
            f"llama.cpp stops at {_named(a, first)} in A, and at {_named(b, second)} in B."
        )


def _named(profile: Profile, tokens: Collection[int]) -> str:
    ordered = tokens if isinstance(tokens, tuple) else sorted(tokens)
    return words.some([profile.tokenizer.label(token) for token in ordered], 5) or "nothing"


def _affixes(a: Profile, b: Profile) -> Iterator[Finding]:
    prefixes = _by_convention(a, b, a.prefix), _by_convention(b, a, b.prefix)
    for role, where, (first, second) in (
        ("bos_token", "The BOS rule differs: before", prefixes),
        ("eos_token", "The EOS rule differs: after", (a.suffix, b.suffix)),
    ):
        if first is None or second is None:
            continue
        claims = _claimed(a, role, first), _claimed(b, role, second)
        follows_the_claim = bool(a.side.gguf or b.side.gguf) and claims[0] == claims[1]
        both_claim = all(f"add_{role}" in each.side.document(SETTINGS) for each in (a, b))
        if first != second and not follows_the_claim:
            yield BOS_RULE_DIFFERS.found(f"{where} a text, A puts {_named(a, first)}, and B puts {_named(b, second)}.")
        elif first != second or (both_claim and claims[0] != claims[1]):
            yield BOS_RULE_DIFFERS.found(
                f"In {'A' if claims[0] != first else 'B'}, add_{role} in {SETTINGS} contradicts tokenizer.json. "
                "transformers 5 goes by tokenizer.json, and llama.cpp's converter by the setting, so the two sides "
                "agree under only one of them.",
                severity="warning",
            )


def _by_convention(profile: Profile, other: Profile, prefix: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """Where nothing says otherwise, a SentencePiece model is run as Llama's own code runs it: with its BOS."""
    is_silent = not (profile.side.gguf or profile.document or "add_bos_token" in profile.side.document(SETTINGS))
    bos = profile.tokenizer.ids.get(profile.roles.get("bos_token", "<s>")) if is_silent and other.side.gguf else None
    return (bos,) if bos is not None and profile.scores and profile.algorithm == "BPE" else prefix


def _claimed(profile: Profile, role: str, actual: tuple[int, ...] | None) -> tuple[int, ...] | None:
    claim = profile.side.document(SETTINGS).get(f"add_{role}")
    if not isinstance(claim, bool) or claim == bool(actual):
        return actual
    token = profile.tokenizer.ids.get(profile.roles.get(role, ""))
    return (token,) if claim and token is not None else ()


def compare_roles(a: Mapping[str, str], b: Mapping[str, str], roles: Collection[str]) -> Iterator[Finding]:
    for role in sorted(roles):
        first, second = a.get(role), b.get(role)
        # A class may have a role by default, which saving then writes out.
        if first and second and first != second:
            fact = f"The {role[:40]} is {quoted(first)} in A, and {quoted(second)} in B."
            yield SPECIAL_TOKEN_DIFFERS.found(fact, severity="warning" if role in _MINOR_ROLES else None)


def lost_roles(a: Side, b: Side) -> Iterator[Finding]:
    """Between two folders. A BOS matters only through the BOS rule or a template, but an EOS ends generation."""
    for holder, other in ((a, b), (b, a)):
        for role in ("bos_token", "eos_token"):
            if lacks_role(other, role) and (text := roles_of(holder).get(role)):
                is_used = role == "eos_token" or any(role in each for each in templates_by_name(other.files).values())
                fact = f"The {role} is {quoted(text)} in {holder.label}, and {other.label} has none."
                yield SPECIAL_TOKEN_DIFFERS.found(
                    fact, severity=None if is_used else "warning", remedy=f"Correct it in {SETTINGS}."
                )


def _stops_across(folder: Profile, gguf: Profile) -> Iterator[Finding]:
    """A GGUF has room for fewer stop tokens than a config, and llama.cpp adds some by their text."""
    wanted, actual = folder.tokenizer.stops or frozenset(), gguf.tokenizer.stops or frozenset()
    own_eos = folder.tokenizer.ids.get(folder.roles.get("eos_token", ""))
    in_configs = (token for ids in folder.tokenizer.claimed_ids.values() for token in ids.get("eos_token", ()))
    known = {*wanted, *in_configs, *(() if own_eos is None else (own_eos,))}
    eos, lost = gguf.tokenizer.id_of("eos_token"), wanted - actual
    if not known or gguf.algorithm == "WordPiece":
        return
    if eos not in known and not (eos is not None and (eos,) == folder.suffix):
        yield SPECIAL_TOKEN_DIFFERS.found(
            f"The EOS is {_named(folder, known)} in {folder.label}, and "
            f"{_named(gguf, () if eos is None else (eos,))} in {gguf.label} (tokenizer.ggml.eos_token_id)."
        )
    elif lost:
        fact = f"{folder.label} stops at {_named(folder, lost)}, and llama.cpp would go on with {gguf.label}."
        is_further = lost != wanted and own_eos in (eos, None)
        remedy = "If the model ends its answers so, set tokenizer.ggml.eot_token_id to it."
        yield SPECIAL_TOKEN_DIFFERS.found(fact, severity="warning" if is_further else None, remedy=remedy)
    if ordinary := {token for token in actual - known - {eos} if not _BRACKETED.search(gguf.texts.get(token, "<?>"))}:
        yield SPECIAL_TOKEN_DIFFERS.found(
            f"Only {gguf.label} stops at {_named(gguf, ordinary)}, which is ordinary text."
        )
    expected = ENDING_TEXTS.union(folder.roles.values())
    claimed = {token for ids in gguf.tokenizer.claimed_ids.values() for token in ids.get("eot_token", ())}
    if further := {token for token in (claimed & actual) - known - ordinary if gguf.texts.get(token) not in expected}:
        fact = f"Only {gguf.label} stops at {_named(gguf, further)} (tokenizer.ggml.eot_token_id)."
        yield SPECIAL_TOKEN_DIFFERS.found(fact, severity="warning")


def _markers(a: Profile, b: Profile) -> Iterator[Finding]:
    if a.markers is None or b.markers is None:
        return
    is_one_format = a.tokenizer.origin == b.tokenizer.origin
    yield from _kinds(a, b)
    for holder, other, only in ((a, b, a.markers - b.markers), (b, a, b.markers - a.markers)):
        # Each consumer matches some tokens whole, whatever their kind.
        always_whole = ENDING_TEXTS if other.side.gguf else set(other.roles.values())
        texts = {token: holder.texts[token] for token in only if token in holder.texts and token in other.texts}
        split = [
            token
            for token, text in texts.items()
            if text not in always_whole and (is_one_format or _is_a_marker_anywhere(text, holder, other))
        ]
        if split:
            yield SPECIAL_TOKEN_DIFFERS.found(
                f"{holder.label} matches {_named(holder, split)} whole, and {other.label} splits that like any text.",
                remedy="Use the original's tokenizer, or correct tokenizer.ggml.token_type in the GGUF.",
            )


def _kinds(a: Profile, b: Profile) -> Iterator[Finding]:
    first, second = (items(each.metadata.get("tokenizer.ggml.token_type")) for each in (a, b))
    if first == second:
        return
    pairs = enumerate(zip(first, second, strict=False))
    if unlike := [token for token, pair in pairs if pair in ((_CONTROL, _USER_DEFINED), (_USER_DEFINED, _CONTROL))]:
        fact = f"On one side only, llama.cpp hides {_named(a, unlike)} in what it prints (tokenizer.ggml.token_type)."
        yield SPECIAL_TOKEN_DIFFERS.found(fact, severity="warning")


def _is_a_marker_anywhere(text: str, holder: Profile, other: Profile) -> bool:
    """Formats disagree on spare tokens and runs of blanks, and a SentencePiece model's own go unlisted elsewhere."""
    if holder.metadata.get("tokenizer.ggml.model") == "gpt2" and other.document and not _BRACKETED.search(text):
        return bool(text.strip())
    is_listed = bool(holder.document) or holder.scores is None
    return is_listed and bool(_BRACKETED.fullmatch(text)) and not vocabulary.looks_spare(text)
