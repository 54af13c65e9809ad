"""The chat template, judged by what it makes of a short conversation."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.core.mends import Mend
from inspector.models.text.template_sandbox import Rendering, Request, TemplateSandbox
from inspector.models.text.tokenizer import Tokenizer, quoted
from inspector.operations.check import stop_tokens, tokens
from inspector.operations.check.result import Checked, examined, skipped
from inspector.operations.check.subject import Subject

TEMPLATE_SYNTAX = Rule(
    "template-syntax",
    "warning",
    "template",
    "A chat template does not parse.",
    "The model loads, and every chat with it fails.",
    "Repair it, or copy the original model's.",
)
TEMPLATE_FAILS = Rule(
    "template-fails",
    "warning",
    "template",
    "The chat template fails on a plain conversation, runs past the sandbox's limits, or leaves a message out. "
    "A note for a named template, and where a multimodal model or a GGUF takes another form of conversation.",
    "The model loads, and chats with it fail.",
    "Repair it, or copy the original model's.",
)
TEMPLATE_UNKNOWN_TOKEN = Rule(
    "template-unknown-token",
    "warning",
    "template",
    "The chat template writes what looks like a special token, and is not in the vocabulary. A note for a role's name.",
    "It is split into pieces like any text, which is right only if the model was trained that way.",
    "The template is probably another model's. Use this one's, or add the tokens and train them.",
)
TURN_END_IGNORED = Rule(
    "turn-end-ignored",
    "warning",
    "template",
    "Generation does not stop at the token with which the template ends an assistant's turn. A note for a base model.",
    "The model answers, and then goes on until it reaches the limit on length.",
    fix="Adds it to the stop tokens, if the template is this model's, one token ends a turn, and it is no base model.",
)
DOUBLED_BOS = Rule(
    "doubled-bos",
    "warning",
    "template",
    "A chat starts with two BOS tokens. A note where that takes tokenizing the rendered text in a step of its own.",
    "The model was trained with one, and answers worse.",
    "Leave it to one place: the start of the template, or the tokenizer.",
)

_QUESTION, _ANSWER, _FOLLOW_UP = "Which river is longest", "Probably the Nile", "And which is widest"
_TURNS = (("user", _QUESTION), ("assistant", _ANSWER), ("user", _FOLLOW_UP))
_GAP_CHARACTERS = 500
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c][^\s<>]{1,40}[|\uff5c]>|</?s>|<(?:bos|eos|start_of_turn|end_of_turn)>")
_ROLE_NAME = re.compile(r"<\|(system|user|assistant|human|bot|prompt|prompter|answer)\|>", re.IGNORECASE)
_NAMED_TUNED = re.compile(r"instruct|chat|(?<![a-z])(it|sft|dpo)(?![a-z])", re.IGNORECASE)
_NAME_TAG = (
    r"v?\d+|[it]?q\d(_[kmsxln]+)*|(bf|fp?|nf|int|mxfp|nvfp)\d+|\d+-?bits?|w\d+a\d+|i1|of"
    r"|gguf|awq|gptq|bnb|mlx|exl\d|hf|safetensors"
)
_NAMED_BASE = re.compile(rf"[-_](base|pt)([-_.]({_NAME_TAG}))*(@.*)?$", re.IGNORECASE)
_OTHER_SENSES = re.compile(r"(vision|visual|image|audio|video|speech)_(config|token)|mm_vision_tower")


def examine(subject: Subject, tokenizer: Tokenizer, sandbox: TemplateSandbox) -> Iterator[Finding | Checked]:
    cases = list(_cases(tokenizer))
    requests: dict[str, Request] = {origin: (source, cases) for origin, source in tokenizer.templates.items()}
    # A named template needs tools or documents of a shape that only its makers know, so little is asked of it.
    requests |= {origin: (source, cases[:2]) for origin, source in tokenizer.named_templates.items()}
    if not requests:
        return
    if (trials := sandbox.render(list(requests.values()))) is None:
        yield skipped("template", "the sandbox ran out of time or memory, or could not start")
        return
    for origin, trial in zip(requests, trials, strict=True):
        if trial.syntax_error:
            yield TEMPLATE_SYNTAX.found(f"The template in {origin} does not parse: {quoted(trial.syntax_error, 200)}.")
        elif origin in tokenizer.named_templates:
            if fault := _fault(*trial.renderings):
                remedy = "That is usual in a named template, which may need tools or documents."
                yield TEMPLATE_FAILS.found(_on_plain(origin, fault), severity="note", remedy=remedy)
        elif trial.renderings:
            yield from _conversation(subject, tokenizer, origin, trial.renderings)
    if not tokenizer.templates:
        yield skipped("template", "it has only named templates, whose tools and documents are not known")


def _cases(tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    """In pairs: a chat that ends with the answer, and one that goes on. Some templates take only one of these forms."""
    plain = [{"role": role, "content": text} for role, text in _TURNS]
    in_parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in _TURNS]
    fuller = [{"role": "system", "content": "Be brief"}, plain[0], plain[1] | {"reasoning_content": "Hm"}, plain[2]]
    forms: list[dict[str, Any]] = [{"messages": plain}, {"messages": in_parts}, {"messages": fuller, "tools": []}]
    for form in forms:
        variables = {**tokenizer.roles, "tools": None, "documents": None, **form}
        yield variables | {"messages": form["messages"][:-1], "add_generation_prompt": False}
        yield variables | {"add_generation_prompt": True}


def _conversation(
    subject: Subject, tokenizer: Tokenizer, origin: str, renderings: Sequence[Rendering]
) -> Iterator[Finding | Checked]:
    pairs = list(zip(renderings[::2], renderings[1::2], strict=True))
    working = [(ended.text, going_on.text) for ended, going_on in pairs if not _fault(ended, going_on)]
    if fault := _fault(*pairs[0]):
        # A processor passes lists of parts, and llama.cpp fits the conversation to the template.
        if working and (_is_multimodal(subject, origin) or tokenizer.consumer != "transformers"):
            remedy = "It works with lists of parts, or with a system message and a list of tools."
            yield TEMPLATE_FAILS.found(_on_plain(origin, fault), severity="note", remedy=remedy)
        else:
            yield TEMPLATE_FAILS.found(_on_plain(origin, fault))
    if not working:
        return
    ended, going_on = working[0]
    yield from _doubled_bos(tokenizer, going_on)
    if not tokenizer.texts:
        yield skipped("template", "it renders, but there is no vocabulary to hold its tokens against")
        return
    yield from (unknown := list(_unknown_tokens(tokenizer, origin, ended + going_on)))
    last, between = _markers_after_answer(tokenizer, ended), _markers_after_answer(tokenizer, going_on)
    if tokenizer.stops is None:
        yield examined("template", "it renders a conversation with known tokens; no config says where generation stops")
    elif not last and not between:
        yield skipped("template", "it renders, but no special token ends a turn, so where it stops is not known")
    else:
        # gpt-oss ends only the last turn with its stop token, and GLM stops at the opening of the next.
        if tokenizer.stops.isdisjoint(last[:1] + between):
            end = (last or between)[0]
            opens = _opens_turns(tokenizer, end, going_on, is_alone=not last and len(between) == 1)
            is_settled = set(last) == {end} and all(each.severity == "note" for each in unknown)
            mend = stop_tokens.adding(subject, tokenizer, end) if is_settled else None
            yield _turn_end_ignored(subject, tokenizer, end, opens, mend)
        yield examined("template", f"it renders a conversation, and {tokenizer.consumer} stops at the turn's end")


def _fault(ended: Rendering, going_on: Rendering) -> str | None:
    if failure := going_on.failure or ended.failure:
        return f"fails: {quoted(failure, 200)}"
    for role, text in _TURNS:
        # A template that prints a list of parts as it is has only seemed to take that form.
        if text not in going_on.text or f"'text': '{text}'" in going_on.text:
            return f"leaves out the {role}'s message"
    return None


def _on_plain(origin: str, fault: str) -> str:
    return f"On a plain conversation, the template in {origin} {fault}."


def _is_multimodal(subject: Subject, origin: str) -> bool:
    """Only a processor reads chat_template.json."""
    parts = (subject.settings, subject.settings.get("thinker_config"))
    keys = (key for part in parts if isinstance(part, Mapping) for key in part)
    return origin == "chat_template.json" or any(map(_OTHER_SENSES.match, keys))


def _opens_turns(tokenizer: Tokenizer, token: int, chat: str, is_alone: bool) -> bool:
    """`is_alone`: no other marker stands between two turns, and none after the last."""
    start, text = chat.partition(_QUESTION)[0].lstrip(), tokenizer.texts[token]
    after_bos = start.removeprefix(tokenizer.roles.get("bos_token", "")).lstrip()
    return start.startswith(text) or after_bos.startswith(text) or (is_alone and text in start)


def _markers_after_answer(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.markers_in(text.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0][:_GAP_CHARACTERS])


def _turn_end_ignored(subject: Subject, tokenizer: Tokenizer, end: int, opens: bool, mend: Mend | None) -> Finding:
    fact = f"The template ends a turn with {tokenizer.label(end)}, but {tokens.stopping(tokenizer)}."
    remedy = f"{end} to {tokenizer.stops_origin}."
    if opens:
        fact = f"The template has no token to end a turn: {tokenizer.label(end)} opens the next, and "
        return TURN_END_IGNORED.found(
            f"{fact}{tokens.stopping(tokenizer)}.",
            severity="note" if _seems_a_base_model(subject, tokenizer, end) else None,
            remedy=f"Repair the template first. Only if the model was trained without an end of turn, add {remedy}",
        )
    is_early_gemma = (
        subject.settings.get("model_type") in ("gemma", "gemma2") and tokenizer.texts[end] == "<end_of_turn>"
    )
    if is_early_gemma and tokenizer.ids.get("<eos>") in (tokenizer.stops or ()):
        remedy = f"Gemma 1 and 2 write their EOS next. If this one does not, add {remedy}"
        return TURN_END_IGNORED.found(fact, severity="note", remedy=remedy)
    if _seems_a_base_model(subject, tokenizer, end):
        remedy = f"That is usual in a base model. If this one was tuned for chat, add {remedy}"
        return TURN_END_IGNORED.found(fact, severity="note", remedy=remedy)
    return TURN_END_IGNORED.found(fact, remedy=f"Its answers run on. Add {remedy}", mend=mend)


def _seems_a_base_model(subject: Subject, tokenizer: Tokenizer, end: int) -> bool:
    """No file says so. Qwen's base models carry their chat models' template, and not all have `base` in their names."""
    name = re.split(r"[/\\]", subject.checkpoint.title.rstrip("/\\"))[-1]
    is_stock_qwen = (
        str(subject.settings.get("model_type")).startswith("qwen")
        and (tokenizer.roles.get("eos_token"), tokenizer.texts[end]) == ("<|endoftext|>", "<|im_end|>")
        and tokenizer.id_of("eos_token") in (tokenizer.stops or ())
    )
    return not _NAMED_TUNED.search(name) and (is_stock_qwen or bool(_NAMED_BASE.search(name)))


def _unknown_tokens(tokenizer: Tokenizer, origin: str, text: str) -> Iterator[Finding]:
    if not (unknown := [each for each in dict.fromkeys(_LOOKS_SPECIAL.findall(text)) if each not in tokenizer.ids]):
        return
    fact = f"The template in {origin} writes {words.some(list(map(quoted, unknown)))}, which {tokenizer.origin} lacks."
    if all(map(_ROLE_NAME.fullmatch, unknown)):
        yield TEMPLATE_UNKNOWN_TOKEN.found(fact, severity="note", remedy="Many models learn such names as plain text.")
    else:
        yield TEMPLATE_UNKNOWN_TOKEN.found(fact)


def _doubled_bos(tokenizer: Tokenizer, text: str) -> Iterator[Finding]:
    if not (bos := tokenizer.roles.get("bos_token", "").strip()) or not text.lstrip().startswith(bos):
        return
    is_added = tokenizer.id_of("bos_token") in tokenizer.prefix
    if text.lstrip().removeprefix(bos).lstrip().startswith(bos):
        yield DOUBLED_BOS.found(f"The template starts a chat with {quoted(bos)} twice.")
    elif is_added and tokenizer.prefixes_chats and not text.startswith(bos):
        yield DOUBLED_BOS.found(
            f"The template writes {quoted(bos)} after a blank, so {tokenizer.consumer} adds another."
        )
    elif is_added and not tokenizer.prefixes_chats:
        remedy = "That is usual. If you tokenize a rendered chat yourself, pass add_special_tokens=False."
        fact = f"The template writes {quoted(bos)}, and the tokenizer adds one to any text."
        yield DOUBLED_BOS.found(fact, severity="note", remedy=remedy)
