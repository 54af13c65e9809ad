"""One chat template against another, by what each makes of the same conversations."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.errors import FormatError
from inspector.models.text import tokenizer_files
from inspector.models.text.template_sandbox import Rendering, TemplateSandbox, Trial
from inspector.models.text.tokenizer import quoted
from inspector.operations.check.result import Checked, examined, skipped
from inspector.operations.diff.companions import conversations, tokenizers
from inspector.operations.diff.companions.side import DamagedCompanionError, Side, only_in, without_a_partner
from inspector.operations.diff.companions.tokenizer_profile import SETTINGS, lacks_role, roles_of

TEMPLATE_DIFFERS = Rule(
    "template-differs",
    "error",
    "template",
    "The chat templates make different text of one conversation, or B has lost its template. A warning where they "
    "differ in a part that no trial conversation reaches.",
    "The model is prompted otherwise than it was trained, and answers worse without failing.",
    "Copy the original's template; if that is intended, accept this finding.",
)

_USUAL = "default"
_GGUF_KEY, _OWN_FILES = "tokenizer.chat_template", ("chat_template.jinja", "chat_template.json")
_WORD = re.compile(r"\w+|[^\w\s]")
_MOST_LINES, _LONG_LINE, _BEFORE = 2000, 120, 20


@dataclass(frozen=True)
class TextDiff:
    text: str


Outcome = Finding | Checked | TextDiff


def compare(a: Side, b: Side, sandbox: TemplateSandbox) -> Iterator[Outcome]:
    first, second = _templates(a), _templates(b)
    if not (first and second):
        yield from _one_sided(a, b, first, second)
        return
    for holder, own, other in ((a, first, second), (b, second, first)):
        if names := [quoted(name) for name in own if name not in other]:
            yield only_in(holder, f"the chat template {words.some(names)}")
    for name in first:
        if name in second and first[name] != second[name]:
            yield from _tried(name, (first[name], second[name]), (_roles(a, b), _roles(b, a)), sandbox)
    if first.keys() & second.keys():
        yield examined("template", "both make the same text of a conversation")
    else:
        yield skipped("template", "no template has a partner of its name")


def _templates(side: Side) -> dict[str, str]:
    """By name, as a GGUF spells it."""
    if side.gguf:
        stored = {key: text for key, text in side.gguf.metadata.items() if isinstance(text, str) and text}
        own = (key for key in stored if key.startswith(_GGUF_KEY))
        return {key.removeprefix(_GGUF_KEY).lstrip(".") or _USUAL: stored[key] for key in own}
    if not side.has_folder or side.parts:
        return {}
    side.document(SETTINGS)
    try:
        found = tokenizer_files.templates_by_name(side.files)
    except FormatError as error:
        raise DamagedCompanionError(f"In {side.label}: {error}") from None
    return {re.sub("[^A-Za-z0-9]", "_", name): source for name, source in found.items()}


def _roles(side: Side, other: Side) -> dict[str, str]:
    """One format may not name a role that the other does."""
    borrowed = {role: text for role, text in roles_of(other).items() if other.gguf or not lacks_role(side, role)}
    return borrowed | roles_of(side)


def _one_sided(a: Side, b: Side, first: Mapping[str, str], second: Mapping[str, str]) -> Iterator[Outcome]:
    holders = [side for side, own in ((a, first), (b, second)) if own]
    lacking = b if first else a
    if not holders or lacking.is_adapter or not tokenizers.has_tokenizer(lacking):
        outcomes = without_a_partner("template", "a chat template", a, b, holders)
        # The tokenizer that went with it has the warning.
        is_said = any(map(tokenizers.has_tokenizer, holders))
        yield from (each for each in outcomes if not (is_said and isinstance(each, Finding)))
        return
    yield TextDiff(_text_diff(_USUAL, next(iter(first.values()), ""), next(iter(second.values()), "")))
    if first and (b.gguf or not any(map(a.has, _OWN_FILES))):
        instead = "llama.cpp falls back on ChatML" if b.gguf else "transformers refuses to format a chat"
        yield TEMPLATE_DIFFERS.found(f"B has lost the chat template of A, so {instead}.")
    else:
        yield only_in(holders[0], "a chat template")
        yield skipped("template", f"{lacking.label} has none")


def _tried(
    name: str, sources: tuple[str, str], roles: tuple[Mapping[str, str], Mapping[str, str]], sandbox: TemplateSandbox
) -> Iterator[Outcome]:
    subject = "The chat template" if name == _USUAL else f"The chat template {quoted(name)}"
    cases = list(map(conversations.cases, roles))
    requests = [(source, [variables for _, variables in each]) for source, each in zip(sources, cases, strict=True)]
    trials = sandbox.render(requests)
    if trials and (fact := _difference([called for called, _ in cases[0]], *trials)):
        yield TEMPLATE_DIFFERS.found(f"{subject} differs: {fact}.")
    elif doubt := _doubt(trials):
        remedy = "Read the text diff."
        yield TEMPLATE_DIFFERS.found(f"{subject} differs in its text, and {doubt}.", severity="warning", remedy=remedy)
    else:
        return
    yield TextDiff(_text_diff(name, *sources))


def _difference(names: list[str], first: Trial, second: Trial) -> str | None:
    if bool(first.syntax_error) != bool(second.syntax_error):
        label = "A" if first.syntax_error else "B"
        return f"that of {label} does not parse ({quoted(first.syntax_error or second.syntax_error or '', 200)})"
    for name, a, b in zip(names, first.renderings, second.renderings, strict=False):
        if _printed_a_list(a) or _printed_a_list(b):
            continue
        if bool(a.failure) != bool(b.failure):
            return f"on {name}, that of {'A' if a.failure else 'B'} fails ({quoted(a.failure or b.failure or '', 200)})"
        if a.text != b.text:
            return f"of {name}, {_parting(a.text, b.text)}"
    return None


def _parting(first: str, second: str) -> str:
    pairs = enumerate(zip(first, second, strict=False))
    place = next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))
    start = max(place - _BEFORE, 0)
    in_a, in_b = (quoted(("…" if start else "") + text[start:], 70) for text in (first, second))
    return f"A makes {in_a} and B makes {in_b}"


def _printed_a_list(rendering: Rendering) -> bool:
    """A template for plain text either prints a list of parts as it is or fails, depending on how it joins texts."""
    return "{'type': 'text'" in rendering.text


def _doubt(trials: list[Trial] | None) -> str | None:
    if not trials:
        return "the sandbox ran out of time or memory, or could not start"
    if all(rendering.failure for rendering in trials[0].renderings):
        return "neither renders any trial conversation"
    first, second = ({word for text in trial.literals for word in _WORD.findall(text)} for trial in trials)
    seen = {word for rendering in trials[0].renderings for word in _WORD.findall(rendering.text)}
    if unseen := sorted(word for word in (first ^ second) - seen if len(word) > 1):
        return f"no trial conversation reaches the part with {words.some(list(map(quoted, unseen)))}"
    return None


def _text_diff(name: str, first: str, second: str) -> str:
    title = "chat template" if name == _USUAL else f"chat template {name[:60]}"
    lines = difflib.unified_diff(_lines(first), _lines(second), f"A: {title}", f"B: {title}", lineterm="")
    return "".join(f"{line}\n" for line in lines)


def _lines(source: str) -> list[str]:
    """Many templates are one long line, which is cut after each statement."""
    lines = source.split("\n") if source else []
    cut = [part for line in lines for part in (re.split(r"(?<=%\})(?=.)", line) if len(line) > _LONG_LINE else [line])]
    return cut if len(cut) <= _MOST_LINES else [*cut[:_MOST_LINES], "…"]
