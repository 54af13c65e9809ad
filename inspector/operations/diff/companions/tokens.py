"""The two vocabularies, id by id, and the merges or scores that choose among their tokens."""

from collections.abc import Iterator
from itertools import pairwise

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.models import anatomy, config_settings
from inspector.models.text import vocabulary, word_splitting
from inspector.models.text.tokenizer import quoted
from inspector.operations.check.result import Checked, skipped
from inspector.operations.diff.companions import values
from inspector.operations.diff.companions.side import CONFIG
from inspector.operations.diff.companions.tokenizer_profile import SPACE, Profile

TOKENS_DIFFER = Rule(
    "tokens-differ",
    "error",
    "tokenizer",
    "An id stands for another token, or a token is on one side only. A note for spare tokens that a GGUF leaves out.",
    "The same text becomes other ids, or the same ids other text.",
    "Use the original's tokenizer, and convert again.",
)
MERGES_DIFFER = Rule(
    "merges-differ",
    "error",
    "tokenizer",
    "The merges, the scores or the algorithm by which tokens are chosen differ.",
    "Words are put together from other tokens than those that the model was trained on.",
    "Use the original's tokenizer, and convert again.",
)

_SHARE_OUT_OF_ORDER = 0.01


def compare(a: Profile, b: Profile) -> Iterator[Finding | Checked]:
    found = list(_lists(a, b))
    yield from found
    if any(each.severity == "error" for each in found):
        return
    if a.algorithm and b.algorithm and a.algorithm != b.algorithm:
        yield MERGES_DIFFER.found(f"Tokens are chosen by {a.algorithm[:40]} in A, and by {b.algorithm[:40]} in B.")
    elif {_spells_bytes(a), _spells_bytes(b)} == {True, False}:
        label = "A" if _spells_bytes(a) else "B"
        yield MERGES_DIFFER.found(f"Only {label} merges bytes, as GPT-2 does; the other is run as SentencePiece.")
    elif a.merges is not None and b.merges is not None:
        yield from _merges(a.merges, b.merges)
    elif a.scores and b.scores:
        yield from _scores(a, b)
    elif (a.merges and b.scores) or (b.merges and a.scores):
        yield from _merges_against_scores(*((a, b) if a.merges else (b, a)))
    elif a.merges or b.merges or a.scores or b.scores:
        yield skipped("tokenizer", "the tokens agree, but only one side says how they are ranked")


def _spells_bytes(profile: Profile) -> bool | None:
    """None where that is not known."""
    if profile.side.gguf:
        return {"gpt2": True, "llama": False}.get(str(profile.metadata.get("tokenizer.ggml.model")))
    steps = word_splitting.steps_of(profile.document.get("pre_tokenizer"))
    return any(step.get("type") == "ByteLevel" for step in steps) or None


def _lists(a: Profile, b: Profile) -> Iterator[Finding]:
    if a.texts == b.texts:
        return
    shared = sorted(a.texts.keys() & b.texts.keys())
    unequal = [token for token in shared if a.texts[token] != b.texts[token] and not _is_respelt(token, a, b)]
    if unequal:
        examples = [
            f"{token} is {quoted(a.texts[token])} in A and {quoted(b.texts[token])} in B" for token in unequal[:3]
        ]
        count = words.plural(len(unequal), "id stands", "ids stand")
        yield TOKENS_DIFFER.found(f"{count} for another token: {'; '.join(examples)}.")
    for holder, other in ((a, b), (b, a)):
        if not (
            extra := [
                token for token in sorted(holder.texts.keys() - other.texts.keys()) if _counts(token, holder, other)
            ]
        ):
            continue
        listed = words.some([f"{quoted(holder.texts[token])} ({token})" for token in extra])
        fact = f"Only {holder.label} has {words.plural(len(extra), 'token')}: {listed}."
        if other.side.gguf and not holder.side.gguf and all(vocabulary.looks_spare(holder.texts[n]) for n in extra):
            yield TOKENS_DIFFER.found(
                fact, severity="note", remedy="They are spare ones, which the converter leaves out."
            )
        else:
            yield TOKENS_DIFFER.found(fact)


def _is_respelt(token: int, a: Profile, b: Profile) -> bool:
    """In a token that is matched whole, the converter writes a space as a space."""
    is_marker = token in a.tokenizer.markers or token in b.tokenizer.markers
    is_across = bool(a.side.gguf) != bool(b.side.gguf)
    return is_across and is_marker and a.texts[token].replace(SPACE, " ") == b.texts[token].replace(SPACE, " ")


def _counts(token: int, holder: Profile, other: Profile) -> bool:
    """Not a filler for a row without a token, nor a token that the converter drops because it has no row."""
    if holder.side.gguf:
        return not (token >= len(other.texts) and vocabulary.looks_spare(holder.texts[token]))
    if not other.side.gguf or token in other.tokenizer.texts:
        return True
    rows = anatomy.number(config_settings.text_part(holder.side.document(CONFIG)), "vocab_size")
    return rows is None or token < rows


def _merges(first: list[str], second: list[str]) -> Iterator[Finding]:
    if first == second:
        return
    # Within the halves of a merge, the converter spells a space as Ġ.
    pairs = enumerate(zip(first, second, strict=False))
    place = next((n for n, (a, b) in pairs if a.replace("Ġ", " ") != b.replace("Ġ", " ")), None)
    if place is not None:
        yield MERGES_DIFFER.found(
            f"Merge {place + 1:,} is {quoted(first[place])} in A, and {quoted(second[place])} in B."
        )
    elif len(first) != len(second):
        yield MERGES_DIFFER.found(f"A has {words.plural(len(first), 'merge')}, and B has {len(second):,}.")


def _scores(a: Profile, b: Profile) -> Iterator[Finding]:
    """Tokens that are matched whole have no use for one."""
    pairs = enumerate(zip(a.scores or (), b.scores or (), strict=False))
    unequal = [(token, pair) for token, pair in pairs if pair[0] != pair[1] and not values.same(*pair)]
    whole = a.tokenizer.markers | b.tokenizer.markers
    if scored := [
        (token, pair) for token, pair in unequal if token not in whole and token in a.texts and token in b.texts
    ]:
        token, (first, second) = scored[0]
        yield MERGES_DIFFER.found(
            f"{words.plural(len(scored), 'token has', 'tokens have')} another score: that of "
            f"{a.tokenizer.label(token)} is {values.shown(first)} in A, and {values.shown(second)} in B."
        )


def _merges_against_scores(merging: Profile, scoring: Profile) -> Iterator[Finding | Checked]:
    """SentencePiece makes the merge with the best score first, so along the merges the scores must fall."""
    score_of = {scoring.texts.get(token): score for token, score in enumerate(scoring.scores or ())}
    made = (score_of.get(merge.replace(" ", "")) for merge in merging.merges or ())
    scores = [score for score in made if isinstance(score, int | float)]
    rises = sum(later > earlier for earlier, later in pairwise(scores))
    if rises > _SHARE_OUT_OF_ORDER * len(scores):
        yield MERGES_DIFFER.found(
            f"The scores in {scoring.label} put {rises:,} of the {len(scores):,} merges of {merging.label} "
            "in another order."
        )
    elif rises or len(set(scores)) < 2:
        yield skipped(
            "tokenizer", f"the tokens agree, but the scores in {scoring.label} do not show the order of the merges"
        )
