"""`--set` and `--unset` on the JSON files of a folder."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from inspector.core import words
from inspector.errors import UsageError
from inspector.operations.convert import companions, edits, json_keys
from inspector.operations.convert.edits import Edit, shown
from inspector.operations.convert.json_keys import CONFIG, GENERATION, TOKENIZER
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Plan

_SEARCHED = (CONFIG, "adapter_config.json", GENERATION, TOKENIZER, "special_tokens_map.json", "chat_template.json")
_OF_PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
"""These may use a model's key in another sense, so they are searched last."""
_TEMPLATE_KEY, _TEMPLATE_FILE = "chat_template", "chat_template.jinja"
_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "text", list: "a list", dict: "an object"}


def apply(plan: Plan, options: Options) -> Plan:
    for edit in options.edits:
        if edit.kind:
            raise UsageError(f"Only a GGUF's keys have types. Write {edit.key} without :{edit.kind}.")
        has_own_file = edit.key == _TEMPLATE_KEY and _TEMPLATE_FILE in plan.files and edit.file in (None, TOKENIZER)
        if has_own_file:
            plan = _with_template(plan, edit)
        for file in _files_for(plan, edit, may_be_none=has_own_file):
            plan = _edited(plan, file, edit)
    return plan


def _with_template(plan: Plan, edit: Edit) -> Plan:
    """transformers takes that file before the key."""
    if edit.removes or not isinstance(edit.value, str):
        raise UsageError(f"The template is in {_TEMPLATE_FILE}. Give it new text, or delete that file yourself.")
    plan = replace(plan, files={**plan.files, _TEMPLATE_FILE: edit.value.encode(errors="surrogateescape")})
    return plan.noting("set", f"Set {_TEMPLATE_FILE} to {shown(edit.value)}.")


def _files_for(plan: Plan, edit: Edit, may_be_none: bool) -> list[str]:
    """Unless one is named, all that have the key: an id in config.json alone would be overridden."""
    if edit.file and edit.file not in plan.files and edit.file != GENERATION:
        there = words.some([name for name in plan.files if name.endswith(".json")], 12) or "none"
        raise UsageError(f"There is no {edit.file} to edit. The JSON files are: {there}.")
    files = [edit.file] if edit.file else [name for name in _SEARCHED if name in plan.files]
    if not files:
        raise UsageError(f"There is no {CONFIG} in which to set {edit.key}. Give one with --config, or name a file.")
    documents = {file: plan.document(file) for file in files}
    reached = {file: _walk(document, edit.key) for file, document in documents.items()}
    if (having := [file for file, (holder, rest) in reached.items() if _has(holder, rest)]) or may_be_none:
        return having
    if not edit.file:
        processors = (name for name in _OF_PROCESSORS if name in plan.files)
        if having := [name for name in processors if _has(*_walk(plan.document(name), edit.key))]:
            return having
    inside = [file for file, (_, rest) in reached.items() if rest != edit.key]
    usual = json_keys.home(edit.key)
    file = edit.file or next(iter(inside), usual if usual in (*files, GENERATION, TOKENIZER) else files[0])
    if file == TOKENIZER and file not in plan.files and not companions.has_vocabulary(plan.files):
        raise UsageError(f"{edit.key} is a tokenizer's setting, and there is no tokenizer. Give one with --config.")
    edits.refuse_unknown(edit, file, list(_meant(edit.key, documents, file)))
    return [file]


def _meant(key: str, documents: Mapping[str, dict[str, Any]], file: str) -> Iterator[str]:
    if json_keys.home(key) == file != CONFIG:
        return
    holder, rest = _walk(documents.get(file, {}), key)
    if _has(holder, rest.partition(".")[0]):
        return
    # The same name in another place, as rope_theta is in rope_parameters.
    last = key.rpartition(".")[2]
    yield from (path for path in _paths(documents.get(file, {})) if path.rpartition(".")[2] == last)
    if not json_keys.home(rest):
        known = [name for each in documents.values() for name in each] if rest == key else list(holder)
        close = edits.alike(rest.partition(".")[0], [*map(str, known), *json_keys.KNOWN])
        yield from (key.removesuffix(rest) + each for each in close)


def _paths(document: Mapping[str, Any], depth: int = 3) -> Iterator[str]:
    for name, value in document.items():
        yield name
        if isinstance(value, dict) and depth:
            yield from (f"{name}.{path}" for path in _paths(value, depth - 1))


def _has(holder: Any, name: str) -> bool:
    return name in holder if isinstance(holder, dict) else name.isdecimal() and int(name[:18]) < len(holder)


def _place(holder: Any, name: str) -> Any:
    return name if isinstance(holder, dict) else int(name)


def _walk(holder: Any, key: str) -> tuple[Any, str]:
    """The innermost object or list on the way to `key`, and what is left of it. A name may itself hold dots."""
    parts = key.split(".")
    for count in range(0 if _has(holder, key) else len(parts) - 1, 0, -1):
        name = ".".join(parts[:count])
        if _has(holder, name) and isinstance(inner := holder[_place(holder, name)], dict | list):
            return _walk(inner, ".".join(parts[count:]))
    return holder, key


def _edited(plan: Plan, file: str, edit: Edit) -> Plan:
    starts_from_config = file == GENERATION and file not in plan.files
    document = json_keys.generation_of(plan.document(CONFIG)) if starts_from_config else plan.document(file)
    holder, rest = _walk(document, edit.key)
    if not _has(holder, rest):
        first, *inner = rest.split(".")
        if isinstance(holder, list) or holder.get(first) is not None:
            raise UsageError(f"{file} has no place for {edit.key}. Set the whole of what holds it, as JSON.")
        value = nested = _value(edit, "" if json_keys.is_text(rest) else None)
        for name in reversed(inner):
            nested = {name: nested}
        holder[first] = nested
        message = f"Added the new key {edit.key} to {file}, as {shown(value)}."
    elif edit.removes:
        message = f"Removed {edit.key} from {file}; it was {shown(holder.pop(_place(holder, rest)))}."
    else:
        old = holder[_place(holder, rest)]
        holder[_place(holder, rest)] = value = _value(edit, old)
        message = f"Set {edit.key} in {file} to {shown(value)}; it was {shown(old)}."
    return plan.with_document(file, document).noting("set", message)


def _value(edit: Edit, old: Any) -> Any:
    """Of the kind that the key has: transformers refuses 2 where it wants 2.0, and takes "false" for true."""
    if edit.is_text and isinstance(old, str) and edit.value != "null" and not edit.may_be_new:
        is_quoted = len(edit.value) > 1 and edit.value[0] == edit.value[-1] == '"'
        return edit.parsed() if is_quoted else edit.value
    value = edit.parsed()
    if old is None or value is None or edit.may_be_new:
        return value
    if type(old) is float and type(value) is int and abs(value) < 2**53:
        return float(value)
    if type(old) is int and type(value) is float and value.is_integer():
        return int(value)
    kinds = {_KINDS[type(old)], _KINDS[type(value)]}
    is_usual_change = kinds == {"a number", "a list"} or (
        type(value) is str and edit.key.endswith(("_token", "_template"))
    )
    if len(kinds) > 1 and not is_usual_change:
        raise UsageError(
            f"{edit.key} is {_KINDS[type(old)]}, and {shown(value)} is not. To change that, write +{edit.key}=VALUE."
        )
    return value
