"""The tokens against the embedding's rows, and the special ones against what each file says of them."""

import re
from collections.abc import Iterator

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.models import anatomy
from inspector.models.text import tokenizer_files
from inspector.models.text.tokenizer import Tokenizer, quoted
from inspector.models.text.vocabulary import Vocabulary
from inspector.operations.check.result import Checked, examined, skipped
from inspector.operations.check.subject import Subject

TOKENS_PAST_ROWS = Rule(
    "tokens-past-rows",
    "warning",
    "tokenizer",
    "Some tokens have no row in the embedding. An error in a GGUF; a note for spare, image and mask tokens.",
    "The model fails on any text that holds one of them, and llama.cpp does not load it at all.",
    "Tokens were probably added without resizing the model. Call resize_token_embeddings and save it again, or "
    "restore the tokenizer that it was trained with.",
)
ROWS_WITHOUT_TOKENS = Rule(
    "rows-without-tokens",
    "error",
    "tokenizer",
    "A GGUF has fewer tokens than its embedding has rows.",
    "llama.cpp does not load it. In a folder, such rows are ordinary padding.",
    "Convert it again, with a converter that pads the list of tokens.",
)
SPECIAL_TOKENS_DISAGREE = Rule(
    "special-tokens-disagree",
    "warning",
    "tokenizer",
    "Two files give a special token different texts or ids. A note where that seldom matters.",
    "Each program goes by another file, so one may end a text with a token at which another does not stop.",
    "One file was probably changed without the others. Make them agree.",
)
UNDEFINED_SPECIAL_TOKEN = Rule(
    "undefined-special-token",
    "warning",
    "tokenizer",
    "The BOS, EOS or padding token is not in the vocabulary.",
    "transformers makes up a new token for it, and llama.cpp takes a default. The model was trained on neither.",
    "Name a token that the vocabulary has.",
)
NO_VOCABULARY = Rule(
    "no-vocabulary",
    "warning",
    "tokenizer",
    "The tokenizer's settings are there, but no file with its vocabulary is.",
    "The tokenizer does not load, or knows only its special tokens.",
    "Copy tokenizer.json from the original model.",
)
NO_MERGES = Rule(
    "no-merges",
    "warning",
    "tokenizer",
    "A BPE tokenizer has a vocabulary of longer pieces, and no merges with which to make them.",
    "Text is split into single characters, on which the model was not trained.",
    "Copy tokenizer.json from the original model.",
)
UNKNOWN_TOKENIZER_PART = Rule(
    "unknown-tokenizer-part",
    "warning",
    "tokenizer",
    "A step in tokenizer.json is of an unknown type.",
    "The tokenizer does not load, unless a newer release of the tokenizers library has that type.",
    "Try the newest tokenizers. If that fails too, copy tokenizer.json from the original model.",
)
WRONG_TOKENIZER_CLASS = Rule(
    "wrong-tokenizer-class",
    "warning",
    "tokenizer",
    "The tokenizer_class is for another algorithm than the one in tokenizer.json.",
    "transformers may build that class around the vocabulary, and then fails or gives other ids than in training.",
    "Name the original model's class, or PreTrainedTokenizerFast, which takes tokenizer.json as it is.",
)

_MAIN_ROLES = ("bos_token", "eos_token", "pad_token")
_PLACEHOLDER = re.compile(r"[<\[].{0,40}(image|img|audio|video|vision|mask).{0,40}[>\]]", re.IGNORECASE)
"""Gemma 3's text models have no row for their image token, nor BART's summariser for its mask."""


def examine(subject: Subject, tokenizer: Tokenizer) -> Iterator[Finding | Checked]:
    yield from _construction(tokenizer)
    yield from _disagreeing_texts(tokenizer)
    if not tokenizer.texts:
        yield skipped("tokenizer", "its vocabulary is absent, or in a form that only its own code reads")
        return
    yield from _undefined(tokenizer)
    yield from _disagreeing_tokens(tokenizer)
    yield from _disagreeing_ids(subject, tokenizer)
    if not (rows := _rows(subject, tokenizer)):
        yield skipped("tokenizer", "no embedding was found to hold its tokens against")
        return
    yield from _against_rows(subject, tokenizer, rows)
    count = words.plural(len(tokenizer.texts), "token")
    yield examined("tokenizer", f"{count} against {words.plural(rows, 'row')}, and the special tokens")


def _construction(tokenizer: Tokenizer) -> Iterator[Finding]:
    origin = tokenizer.origin
    if tokenizer.lacks_vocabulary:
        yield NO_VOCABULARY.found(f"There is a {origin}, but no tokenizer.json or other vocabulary beside it.")
    if tokenizer.lacks_merges:
        yield NO_MERGES.found(f"{origin} has no merges, so it splits text into single characters.")
    if tokenizer.unknown_parts:
        yield UNKNOWN_TOKENIZER_PART.found(f"Unknown in {origin}: {words.some(list(tokenizer.unknown_parts))}.")
    if tokenizer.kind and tokenizer.named_class:
        name, kind = tokenizer.named_class
        if kind != tokenizer.kind:
            fact = f"The tokenizer_class {name} is for {kind}, but the model in {origin} is {quoted(tokenizer.kind)}."
            yield WRONG_TOKENIZER_CLASS.found(fact)


def _rows(subject: Subject, tokenizer: Tokenizer) -> int | None:
    tables = (info for name, info in subject.tensors.items() if "emb" in name or "wte" in name or "shared" in name)
    stored = [info.shape[0] for info in tables if len(info.shape) == 2 and anatomy.is_embedding(info.name)]
    if stored or tokenizer.sets_rows:
        return max(stored, default=None)
    inner = subject.settings.get("text_config")
    return anatomy.number(inner if isinstance(inner, dict) else subject.settings, "vocab_size")


def _against_rows(subject: Subject, tokenizer: Tokenizer, rows: int) -> Iterator[Finding]:
    past = sorted(token for token in tokenizer.texts if token >= rows)
    fact = f"The tokenizer has {words.plural(len(tokenizer.texts), 'token')}, and the embedding {rows:,} rows"
    if not past:
        if tokenizer.sets_rows and len(tokenizer.texts) < rows:
            yield ROWS_WITHOUT_TOKENS.found(f"{fact}, which {tokenizer.consumer} refuses.")
        return
    fact += f": there is no row for {words.some([tokenizer.label(token) for token in past])}."
    if tokenizer.sets_rows:
        yield TOKENS_PAST_ROWS.found(f"{fact} {tokenizer.consumer} refuses that.", severity="error")
    elif _are_never_embedded(subject, tokenizer, past):
        yield TOKENS_PAST_ROWS.found(fact, severity="note", remedy="Ordinary text does not lead to them.")
    else:
        yield TOKENS_PAST_ROWS.found(fact)


def _are_never_embedded(subject: Subject, tokenizer: Tokenizer, past: list[int]) -> bool:
    # A CTC model only writes tokens, and its tokenizer adds a BOS and an EOS regardless.
    if "ForCTC" in str(subject.settings.get("architectures")):
        return tokenizer.markers.issuperset(past)
    in_use, vocabulary = {tokenizer.id_of(role) for role in _MAIN_ROLES}, Vocabulary(tokenizer.texts)
    return all(
        token not in in_use and (vocabulary.is_spare(token) or _PLACEHOLDER.fullmatch(tokenizer.texts[token]))
        for token in past
    )


def _undefined(tokenizer: Tokenizer) -> Iterator[Finding]:
    for role in _MAIN_ROLES:
        if (text := tokenizer.roles.get(role)) and text not in tokenizer.ids:
            yield UNDEFINED_SPECIAL_TOKEN.found(f"The {role} is {quoted(text)}, which {tokenizer.origin} lacks.")
    # Where the rows may outnumber the tokens, the settings hold these ids against the rows.
    for origin, claims in tokenizer.claimed_ids.items() if tokenizer.sets_rows else ():
        for role, ids in claims.items():
            if outside := [token for token in ids if token not in tokenizer.texts]:
                yield UNDEFINED_SPECIAL_TOKEN.found(f"{origin} gives {role}_id {outside[0]}, past the last token.")


def _disagreeing_texts(tokenizer: Tokenizer) -> Iterator[Finding]:
    for role in _MAIN_ROLES:
        claims = {origin: texts[role] for origin, texts in tokenizer.claimed_texts.items() if role in texts}
        if len(set(claims.values())) > 1:
            said = words.listed([f"{quoted(text)} in {origin}" for origin, text in claims.items()])
            yield SPECIAL_TOKENS_DISAGREE.found(
                f"The {role} is {said}.", severity="note" if role == "pad_token" else None
            )


def _disagreeing_tokens(tokenizer: Tokenizer) -> Iterator[Finding]:
    for origin, claims in tokenizer.claimed_tokens.items():
        differing = [
            (token, text)
            for token, text in claims.items()
            if tokenizer.texts.get(token, text) != text or tokenizer.ids.get(text, token) != token
        ]
        if differing:
            token, text = differing[0]
            theirs = tokenizer.label(tokenizer.ids.get(text, token))
            more = f", and they differ on {len(differing) - 1:,} more" if differing[1:] else ""
            fact = f"{origin} has {quoted(text)} ({token}) where {tokenizer.origin} has {theirs}{more}."
            yield SPECIAL_TOKENS_DISAGREE.found(fact)


def _disagreeing_ids(subject: Subject, tokenizer: Tokenizer) -> Iterator[Finding]:
    if tokenizer.stops is None:
        return  # Only generation reads these ids, and other configs keep stale defaults.
    eos = tokenizer.id_of("eos_token")
    if eos is not None and eos not in tokenizer.stops:
        fact = f"The tokenizer's EOS is {tokenizer.label(eos)}, but {stopping(tokenizer)}."
        # With a template, it is the turn's end that counts.
        matters = not tokenizer.templates and tokenizer_files.continues_text(subject.settings)
        yield SPECIAL_TOKENS_DISAGREE.found(fact, severity="warning" if matters else "note")
    for origin, claims in tokenizer.claimed_ids.items():
        for role in ("bos_token", "eos_token"):
            own, given = tokenizer.id_of(role), [each for each in claims.get(role, ()) if each in tokenizer.texts]
            is_a_stop = role == "eos_token" and tokenizer.stops.issuperset(given)
            if own is not None and given and own not in given and not is_a_stop:
                fact = f"{origin} has {tokenizer.label(given[0])} as {role}, and the tokenizer {tokenizer.label(own)}."
                yield SPECIAL_TOKENS_DISAGREE.found(fact, severity="note", remedy="That seldom matters.")


def stopping(tokenizer: Tokenizer) -> str:
    stops = [tokenizer.label(token) for token in sorted(tokenizer.stops or ())]
    return f"{tokenizer.consumer} stops {f'only at {words.some(stops)}' if stops else 'at no token'}"
