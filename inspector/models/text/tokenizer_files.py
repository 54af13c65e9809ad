"""A checkpoint's tokenizer: from its own header, or from the files beside it as transformers reads them."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any

from inspector.checkpoint.files import CheckpointFiles
from inspector.errors import FormatError
from inspector.models.text import token_lists
from inspector.models.text.token_lists import TokenList, items, member
from inspector.models.text.tokenizer import Tokenizer, quoted

_SETTINGS, _ROLES, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_CONFIG, _GENERATION = "config.json", "generation_config.json"
_TEMPLATE, _PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"
_TEMPLATE_FOLDER, _MOST_TEMPLATES = "additional_chat_templates", 16
_DECODER_ONLY = re.compile("CausalLM|LMHead")
_MAIN_ROLES = ("bos_token", "eos_token", "pad_token")
_ANY_VOCABULARY = re.compile(r"vocab|tiktoken|tekken|\.(model|spm|tokenizer)$|^tokenizer\.", re.IGNORECASE)
_NEEDS_NO_VOCABULARY = re.compile("ByT5|Canine|Perceiver|Dia|Esmc|Rag")
_CLASSES = {
    "BPE": "Bart CLIP CodeGen CodeLlama Cohere Deberta GPT2 GPTNeoX Gemma Llama Nllb Qwen2 Qwen3_5 Roberta Whisper",
    "Unigram": "Albert BigBird Camembert DebertaV2 MBart MBart50 Pegasus RemBert T5 XGLM XLMRoberta XLNet",
    "WordPiece": "Bert DistilBert Electra Funnel MPNet MobileBert",
}
"""These build their own algorithm around the vocabulary, whichever tokenizer.json names."""


def load(files: CheckpointFiles) -> Tokenizer | None:
    """Raises `FormatError` where the consumer could not load it either."""
    if describe := files.format.tokenizer:
        fields = describe(files.header(files.manifests[0].file))
        return Tokenizer(**fields) if fields else None
    return around(token_lists.read(files), files)


def around(listed: TokenList | None, files: CheckpointFiles) -> Tokenizer | None:
    """What the other files make of that vocabulary."""
    settings = _document(files, _SETTINGS)
    usual, named = templates(files)
    if not (listed or settings or usual or named):
        return None
    lacks_vocabulary = not listed and _lacks_vocabulary(files, settings)
    is_full = listed and listed.file == token_lists.FULL_FILE
    # A repo's own class may add tokens to a bare list, or renumber it.
    if not listed or (settings.get("auto_map") and not is_full):
        listed = TokenList(_SETTINGS, {})

    claimed_texts = {name: _role_texts(_document(files, name)) for name in (_SETTINGS, _ROLES)}
    claimed_tokens = {_SETTINGS: _decoder(settings), _ADDED: token_lists.by_id(_document(files, _ADDED))}
    # transformers reads the two older files only if the newer one lists no added tokens.
    is_modern = "added_tokens_decoder" in settings
    roles = claimed_texts[_SETTINGS] | ({} if is_modern else claimed_texts[_ROLES])
    added = claimed_tokens[_SETTINGS if is_modern else _ADDED]
    texts = {**added, **listed.texts} if is_full else {**listed.texts, **added} if listed.texts else {}
    appended = _appended(texts, roles, [settings] if is_modern else [settings, _document(files, _ROLES)])
    if listed.file == "spiece.model":
        appended = _with_sentinels_reversed(appended)
    texts |= appended
    role_texts = set(roles.values())
    role_ids = {text: token for token, text in texts.items() if text in role_texts}
    bos = role_ids.get(roles.get("bos_token", ""))
    by_settings = (bos,) if bos is not None and settings.get("add_bos_token") else ()
    claimed_ids = {name: _role_ids(_document(files, name)) for name in (_CONFIG, _GENERATION)}
    stops_file = _GENERATION if _document(files, _GENERATION) else _CONFIG
    return Tokenizer(
        origin=listed.file,
        consumer="transformers",
        texts=texts,
        markers=listed.markers.union(added, appended, role_ids.values()),
        roles=roles,
        prefix=by_settings if listed.prefix is None else listed.prefix,
        suffix=listed.suffix or (),
        stops=_stops(files, claimed_ids[stops_file].get("eos_token", ()), texts),
        stops_origin=f"eos_token_id in {stops_file}",
        templates=usual,
        named_templates=named,
        kind=listed.kind,
        named_class=_named_class(settings, _document(files, _CONFIG)),
        unknown_parts=listed.unknown_parts,
        lacks_merges=listed.lacks_merges,
        lacks_vocabulary=lacks_vocabulary,
        claimed_texts=claimed_texts,
        claimed_ids=claimed_ids,
        claimed_tokens=claimed_tokens if is_full else {},
    )


def templates(files: CheckpointFiles) -> tuple[dict[str, str], dict[str, str]]:
    """Those beside the weights, by origin: the ones for ordinary chats, and the named ones."""
    named = _template_files(files)
    own_file = _text(files, files.beside(_TEMPLATE))
    usual = {} if own_file is None else {_TEMPLATE: own_file}
    # Files of their own replace the templates in the tokenizer's settings, but not the processor's.
    for file in (_PROCESSOR_TEMPLATE,) if usual or named else (_SETTINGS, _PROCESSOR_TEMPLATE):
        for name, source in _by_name(_document(files, file).get("chat_template"))[:_MOST_TEMPLATES]:
            if name != "default":
                named[f"{quoted(name)} of {file}"] = source
            elif source not in usual.values():
                usual[file] = source
    return usual, named


def templates_by_name(files: CheckpointFiles) -> dict[str, str]:
    """The one for ordinary chats is called `default`."""
    usual, _ = templates(files)
    named = {name.removesuffix(".jinja"): source for name, source in _template_files(files).items()}
    if not named and _TEMPLATE not in usual:
        named = dict(_by_name(_document(files, _SETTINGS).get("chat_template"))[:_MOST_TEMPLATES])
    return named | {"default": next(iter(usual.values()))} if usual else named


def _template_files(files: CheckpointFiles) -> dict[str, str]:
    paths = sorted(path for path in files.source.listing(files.beside(_TEMPLATE_FOLDER)) if path.endswith(".jinja"))
    return {posixpath.basename(path): _text(files, path) or "" for path in paths[:_MOST_TEMPLATES]}


def is_vocabulary(file_name: str) -> bool:
    return bool(_ANY_VOCABULARY.search(file_name))


def continues_text(config: Mapping[str, Any]) -> bool:
    """Other generators may answer in tokens of their own, such as those of sound."""
    return bool(_DECODER_ONLY.search(str(config.get("architectures"))))


def _lacks_vocabulary(files: CheckpointFiles, settings: Mapping[str, Any]) -> bool:
    if not settings or settings.get("auto_map") or _NEEDS_NO_VOCABULARY.match(str(settings.get("tokenizer_class"))):
        return False
    paths = files.source.listing(posixpath.dirname(files.beside(_SETTINGS)))
    return not any(is_vocabulary(posixpath.basename(path)) for path in paths)


def _named_class(settings: Mapping[str, Any], config: Mapping[str, Any]) -> tuple[str, str] | None:
    if settings.get("auto_map"):
        return None
    name = str(settings.get("tokenizer_class") or config.get("tokenizer_class"))
    stem = name.removesuffix("Fast").removesuffix("Tokenizer")
    return next(((name, kind) for kind, stems in _CLASSES.items() if stem in stems.split()), None)


def _appended(texts: Mapping[int, str], roles: Mapping[str, str], documents: list[Mapping[str, Any]]) -> dict[int, str]:
    """transformers gives the next free ids to special tokens that the vocabulary lacks."""
    keys = ("extra_special_tokens", "additional_special_tokens")
    listed = [member(each, "content") or each for found in documents for key in keys for each in items(found.get(key))]
    wanted = [text for text in (*roles.values(), *listed) if isinstance(text, str) and text]
    # A main role without a token is a fault of its own.
    absent = set(wanted).difference(map(roles.get, _MAIN_ROLES), texts.values())
    if not (texts and absent):
        return {}
    return dict(enumerate((text for text in dict.fromkeys(wanted) if text in absent), max(texts) + 1))


def _with_sentinels_reversed(appended: Mapping[int, str]) -> dict[int, str]:
    """T5 numbers them from the end of the vocabulary."""
    sentinels = [token for token, text in appended.items() if text.startswith("<extra_id_")]
    return {**appended, **{token: f"<extra_id_{number}>" for number, token in enumerate(reversed(sentinels))}}


def _document(files: CheckpointFiles, name: str) -> Mapping[str, Any]:
    return files.document(files.beside(name))


def _text(files: CheckpointFiles, path: str) -> str | None:
    data = files.read(path)
    try:
        return None if data is None else data.decode()
    except UnicodeDecodeError:
        raise FormatError(f"{posixpath.basename(path)} is not saved as UTF-8.") from None


def _by_name(given: Any) -> list[tuple[str, str]]:
    listed = [(member(each, "name"), member(each, "template")) for each in items(given)]
    pairs = given.items() if isinstance(given, dict) else listed or [("default", given)]
    return [(str(name), source) for name, source in pairs if isinstance(source, str) and source]


def _role_texts(document: Mapping[str, Any]) -> dict[str, str]:
    extra = document.get("extra_special_tokens")
    given = {**document, **(extra if isinstance(extra, dict) else {})}
    texts = {role: member(value, "content") or value for role, value in given.items() if role.endswith("_token")}
    return {role: text for role, text in texts.items() if isinstance(text, str) and text}


def _role_ids(document: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    found = {}
    for role in ("bos_token", "eos_token"):
        places = (document, *map(document.get, ("decoder", "generator", "text_config")))
        given = next((value for place in places if (value := member(place, f"{role}_id")) is not None), None)
        found[role] = tuple(token for token in items(given) or [given] if type(token) is int)
    return found


def _decoder(settings: Mapping[str, Any]) -> dict[int, str]:
    given = settings.get("added_tokens_decoder")
    texts = {key: member(value, "content") for key, value in given.items()} if isinstance(given, dict) else {}
    return {int(key): text for key, text in texts.items() if re.fullmatch(r"\d{1,9}", key) and isinstance(text, str)}


def _stops(files: CheckpointFiles, given: tuple[int, ...], texts: Mapping[int, str]) -> frozenset[int] | None:
    config, generation = _document(files, _CONFIG), _document(files, _GENERATION)
    generates = generation or "ConditionalGeneration" in str(config.get("architectures"))
    if not (continues_text(config) or (given and generates)):
        return None
    strings = generation.get("stop_strings")
    wanted = {each for each in items(strings) or [strings] if isinstance(each, str)}
    return frozenset(given).union(token for token, text in (texts.items() if wanted else ()) if text in wanted)
