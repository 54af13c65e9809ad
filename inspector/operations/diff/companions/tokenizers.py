"""One tokenizer against another, in whichever form each is stored."""

import posixpath
from collections.abc import Iterator

from inspector.core.findings import Finding
from inspector.errors import FormatError
from inspector.formats.gguf.fields import Metadata
from inspector.models.llama_cpp import gguf_keys
from inspector.models.text import token_lists, tokenizer_files
from inspector.models.text.token_lists import TokenList, items, member
from inspector.operations.check.result import Checked, examined, skipped
from inspector.operations.check.tokenizer import BAD_TOKENIZER
from inspector.operations.diff.companions import batching, special_tokens, splitting, tokenizer_profile, tokens
from inspector.operations.diff.companions.side import Side, without_a_partner
from inspector.operations.diff.companions.splitting import Splitter
from inspector.operations.diff.companions.tokenizer_profile import SETTINGS, SWITCHES, Profile

_SMALL_FILES = (SETTINGS, "special_tokens_map.json", "added_tokens.json")
_EXTRA_TOKENS = ("extra_special_tokens", "additional_special_tokens")
_IN_GGUF = "tokenizer.ggml."


def has_tokenizer(side: Side) -> bool:
    return gguf_keys.TOKENS in side.gguf.metadata if side.gguf else bool(_vocabulary_files(side))


def compare(a: Side, b: Side, split: Splitter) -> Iterator[Finding | Checked]:
    holders = [side for side in (a, b) if has_tokenizer(side)]
    if len(holders) < 2:
        yield from without_a_partner("tokenizer", "a tokenizer", a, b, holders)
        return
    for side in (a, b):
        for name in _SMALL_FILES:
            side.document(name)  # Raises if it is damaged.
    if not (a.gguf or b.gguf):
        yield from special_tokens.lost_roles(a, b)
        yield from batching.compare(a, b)
    same_list = not (a.gguf or b.gguf) and _hold_the_same(a, b, {*_vocabulary_files(a), *_vocabulary_files(b)})
    if same_list and _beyond_roles(a) == _beyond_roles(b):
        roles = tokenizer_profile.roles_of(a)
        yield from special_tokens.compare_roles(roles, tokenizer_profile.roles_of(b), roles)
        yield examined("tokenizer", "the vocabulary's files are the same, and the special tokens agree")
        return
    if a.gguf and b.gguf and _stored_bytes(a) == _stored_bytes(b):
        yield examined("tokenizer", "it is stored byte for byte the same")
        return
    profiles: list[Profile | None] = []
    listed: TokenList | None = None
    for side, other in ((a, b), (b, a)):
        try:
            if not side.gguf and not (same_list and listed):
                # Against a GGUF, damaged merges show as other merges.
                listed = token_lists.read(side.files, verify_merges=not other.gguf)
            profiles.append(_profile(side, listed, other))
        except FormatError as error:
            yield BAD_TOKENIZER.found(f"In {side.label}: {error}")
            return
    first, second = profiles
    if not (first and second) or not (same_list or (first.texts and second.texts)):
        yield skipped("tokenizer", "a vocabulary is in a form that only its own code can read")
        return
    of_the_list = list(tokens.compare(first, second))
    yield from of_the_list
    yield from special_tokens.compare(first, second)
    if not any(isinstance(each, Finding) and each.severity == "error" for each in of_the_list):
        yield from splitting.compare(first, second, split)
    yield examined("tokenizer", f"{len(first.texts):,} tokens, the special ones and the splitting of text agree")


def _beyond_roles(side: Side) -> list[object]:
    """All else by which the small files could change what the vocabulary does."""
    settings, older, added = map(side.document, _SMALL_FILES)
    decoder = settings.get("added_tokens_decoder")
    listed = {str(member(each, "content")) for each in decoder.values()} if isinstance(decoder, dict) else set()
    extras = [each for found in (settings, older) for key in _EXTRA_TOKENS for each in items(found.get(key))]
    special = {str(member(each, "content") or each) for each in (*extras, *tokenizer_profile.roles_of(side).values())}
    switches = [settings.get(key) for key in (*SWITCHES, "add_bos_token", "add_eos_token", "auto_map")]
    return [tokenizer_profile.class_of(side), switches, decoder, added, special - listed]


def _stored_bytes(side: Side) -> dict[str, bytes]:
    assert side.gguf and isinstance(side.gguf.metadata, Metadata)
    header, spans = side.files.header(side.gguf.file), side.gguf.metadata.spans
    return {key: header.read(start, stop - start) for key, (start, stop) in spans.items() if key.startswith(_IN_GGUF)}


def _profile(side: Side, listed: TokenList | None, other: Side) -> Profile | None:
    if side.gguf:
        return tokenizer_profile.of_gguf(side)
    return tokenizer_profile.of_folder(side, listed, wants_scores=not other.has(token_lists.FULL_FILE))


def _vocabulary_files(side: Side) -> list[str]:
    """Those that transformers reads. Beside tokenizer.json, the older forms count for nothing."""
    if not side.has_folder or side.parts:
        return []
    if side.has(token_lists.FULL_FILE):
        return [token_lists.FULL_FILE]
    names = map(posixpath.basename, side.files.source.listing(posixpath.dirname(side.path(SETTINGS))))
    return [name for name in names if tokenizer_files.is_vocabulary(name) or name == "merges.txt"]


def _hold_the_same(a: Side, b: Side, names: set[str]) -> bool:
    def is_same(name: str) -> bool:
        first, second = (side.files.source.digest(side.path(name)) for side in (a, b))
        return first == second if first and second else a.read(name) == b.read(name)

    return all(a.has(name) and b.has(name) for name in names) and all(map(is_same, names))
