"""A tokenizer in the terms that its formats have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from inspector.errors import FormatError
from inspector.formats.gguf import tokenizer as gguf_tokenizer
from inspector.models.text import sentence_pieces, token_lists, tokenizer_files, word_splitting
from inspector.models.text.token_lists import TokenList, items, member
from inspector.models.text.tokenizer import Tokenizer
from inspector.operations.diff.companions.side import CONFIG, DamagedCompanionError, Side

SETTINGS = "tokenizer_config.json"
SWITCHES = (
    *("do_lower_case", "add_prefix_space", "legacy", "strip_accents", "tokenize_chinese_chars"),
    *("split_special_tokens", "fix_mistral_regex"),
)
"""The settings by which a class splits a text."""
SPACE = "▁"
_KEY = "tokenizer.ggml."
_ALGORITHMS = {"gpt2": "BPE", "llama": "BPE", "gemma4": "BPE", "t5": "Unigram", "bert": "WordPiece"}
_ENCLOSED = {"bos_token": "<s>", "eos_token": "</s>"}
_BY_CLASS: Mapping[str, tuple[dict[str, str], str | None, str | None]] = {
    **dict.fromkeys(("bert", "distilbert", "electra"), ({}, "[CLS]", "[SEP]")),
    **dict.fromkeys(("roberta", "bart", "xlmroberta"), (_ENCLOSED, "<s>", "</s>")),
    "gpt2": (dict.fromkeys(_ENCLOSED, "<|endoftext|>"), None, None),
    "qwen2": ({"eos_token": "<|endoftext|>"}, None, None),
    "t5": ({"eos_token": "</s>"}, None, "</s>"),
    "llama": (_ENCLOSED, None, None),
    "gemma": ({"bos_token": "<bos>", "eos_token": "<eos>"}, None, None),
}
"""The roles that a class has unless it is told otherwise, and what it puts before and after a text."""


@dataclass(frozen=True)
class Profile:
    """None stands for what its files do not tell. `document` is tokenizer.json, and `metadata` that of a GGUF."""

    side: Side
    tokenizer: Tokenizer
    texts: Mapping[int, str]
    """In transformers' spelling, without the padding of a GGUF."""
    markers: frozenset[int] | None
    roles: Mapping[str, str]
    prefix: tuple[int, ...] | None
    suffix: tuple[int, ...] | None
    algorithm: str | None = None
    merges: list[str] | None = None
    scores: list[Any] | None = None
    adds_space: bool | None = None
    lowercases: bool | None = None
    document: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.side.label


def of_gguf(side: Side) -> Profile | None:
    assert side.gguf
    arrays = [_KEY + name for name in ("tokens", "token_type", "merges", "scores", "precompiled_charsmap")]
    metadata = gguf_tokenizer.unfolded(side.files.header(side.gguf.file), arrays)
    if not (fields := gguf_tokenizer.described(metadata)):
        return None
    tokenizer, model = Tokenizer(**fields), str(metadata.get(_KEY + "model"))
    texts = dict(tokenizer.texts)
    for token in tokenizer.unused:
        if texts.get(token, "").lstrip(SPACE).startswith("[PAD"):
            del texts[token]
    if model == "bert":
        controls = {token for token, kind in enumerate(items(metadata.get(_KEY + "token_type"))) if kind == 3}
        texts = {token: text if token in controls else _word_piece(text) for token, text in texts.items()}
    has_scores = model in ("llama", "t5")
    return Profile(
        side,
        tokenizer,
        texts,
        tokenizer.markers if _KEY + "token_type" in metadata else None,
        {role: text for role, text in tokenizer.roles.items() if text},
        tokenizer.prefix,
        tokenizer.suffix,
        algorithm=_ALGORITHMS.get(model),
        merges=list(map(str, items(metadata.get(_KEY + "merges")))) if model in ("gpt2", "gemma4") else None,
        scores=(items(metadata.get(_KEY + "scores")) or [0.0] * len(tokenizer.texts)) if has_scores else None,
        adds_space=bool(metadata.get(_KEY + "add_space_prefix", model == "llama")) if has_scores else None,
        lowercases=model == "bert" and bool(metadata.get(_KEY + "normalizer.lowercase", True)),
        metadata=metadata,
    )


def _word_piece(text: str) -> str:
    """llama.cpp marks the pieces that start a word, and BERT those that go on with one."""
    if text.startswith(SPACE):
        return text[1:]
    return text if text.startswith("[") and text.endswith("]") else f"##{text}"


def class_of(side: Side) -> str:
    """`gpt2` for GPT2TokenizerFast. Without a class, the model type chooses one."""
    name = side.document(SETTINGS).get("tokenizer_class") or side.document(CONFIG).get("model_type")
    return str(name).removesuffix("Fast").removesuffix("Tokenizer").replace("-", "").lower()


def roles_of(side: Side) -> dict[str, str]:
    """The text of each role's token. A folder's vocabulary is not read for that."""
    if side.gguf:
        described = gguf_tokenizer.describe(side.files.header(side.gguf.file))
        return {role: text for role, text in described["roles"].items() if text} if described else {}
    try:
        tokenizer = tokenizer_files.around(None, side.files)
    except FormatError as error:
        raise DamagedCompanionError(f"In {side.label}: {error}") from None
    usual, settings = _BY_CLASS.get(class_of(side), ({}, None, None))[0], side.document(SETTINGS)
    given = tokenizer.roles if tokenizer else {}
    return {**{role: text for role, text in usual.items() if role not in settings}, **given}


def lacks_role(side: Side, role: str) -> bool:
    """For certain: its settings say so, or it has no class that could supply a default."""
    if side.gguf or role in roles_of(side):
        return False
    return role in side.document(SETTINGS) or class_of(side) in ("pretrained", "tokenizersbackend")


def of_folder(side: Side, listed: TokenList | None, wants_scores: bool) -> Profile | None:
    """With `wants_scores`, a SentencePiece model beside tokenizer.json is read too."""
    if not (tokenizer := tokenizer_files.around(listed, side.files)):
        return None
    settings, document = side.document(SETTINGS), listed.document if listed else {}
    texts = tokenizer.texts
    roles = {role: text for role, text in roles_of(side).items() if role in tokenizer.roles or text in texts.values()}
    prefix, suffix = (listed.prefix, listed.suffix) if listed and document else _by_class(side, tokenizer, roles)
    pieces = _pieces(side) if wants_scores or not document else None
    scores = [each[1] for each in items(member(document, "model", "vocab")) if len(items(each)) > 1] or None
    algorithm, adds_space = tokenizer.kind, _adds_space(document)
    if pieces and not document:
        algorithm = "Unigram" if pieces.is_unigram else "BPE"
        # Gemma's class never adds one, and only T5's kin end a text with a token unasked.
        adds_space = pieces.adds_space and not class_of(side).startswith("gemma")
        suffix = suffix if pieces.is_unigram else suffix or ()
    if isinstance(settings.get("add_prefix_space"), bool) and class_of(side) == "llama":
        adds_space = settings["add_prefix_space"]
    return Profile(
        side,
        tokenizer,
        texts,
        tokenizer.markers if document or pieces else None,
        roles,
        prefix,
        suffix,
        algorithm,
        _merges(side, document),
        scores or (pieces.scores if pieces else None),
        adds_space,
        _lowercases(document, settings) if document or algorithm == "BPE" else settings.get("do_lower_case"),
        document,
    )


def _by_class(
    side: Side, tokenizer: Tokenizer, roles: Mapping[str, str]
) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
    """Without tokenizer.json, the class and its settings decide what goes around a text."""
    settings, usual = side.document(SETTINGS), _BY_CLASS.get(class_of(side))

    def affix(role: str, by_default: str | None) -> tuple[int, ...] | None:
        if by_default is None and not usual and f"add_{role}" not in settings:
            return None
        text = by_default or (roles.get(role) if settings.get(f"add_{role}") else None)
        return (tokenizer.ids[text],) if text and text in tokenizer.ids else ()

    return affix("bos_token", usual and usual[1]), affix("eos_token", usual and usual[2])


def _pieces(side: Side) -> sentence_pieces.SentencePieces | None:
    name = next(filter(side.has, token_lists.PIECE_FILES), None)
    return sentence_pieces.parse(name, side.read(name) or b"") if name else None


def _merges(side: Side, document: Mapping[str, Any]) -> list[str] | None:
    if document:
        if not isinstance(merges := member(document, "model", "merges"), list):
            return None
        if merges and not isinstance(merges[0], str):
            return [" ".join(map(str, items(pair))) for pair in merges]
    elif data := side.read("merges.txt"):
        merges = list(filter(None, data.decode(errors="replace").replace("\r", "").split("\n")))
    else:
        return None
    return merges[1:] if merges and merges[0].startswith("#version") else merges


def _adds_space(document: Mapping[str, Any]) -> bool | None:
    """None if it does not mark spaces as SentencePiece does."""
    steps = [step for stage in ("normalizer", "pre_tokenizer") for step in word_splitting.steps_of(document.get(stage))]
    if any(step.get("prepend") == SPACE for step in steps):
        return True
    if marking := [step for step in steps if step.get("type") == "Metaspace"]:
        return marking[0].get("prepend_scheme") != "never" and marking[0].get("add_prefix_space") is not False
    return False if any(step.get("content") == SPACE for step in steps) else None


def _lowercases(document: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    steps = word_splitting.steps_of(document.get("normalizer"))
    if any(step.get("type") == "BertNormalizer" for step in steps) and "do_lower_case" in settings:
        return bool(settings["do_lower_case"])
    return any(step.get("type") == "Lowercase" or step.get("lowercase") for step in steps)
