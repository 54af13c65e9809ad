"""What `--set` and `--unset` ask for, whichever format holds the key."""

import difflib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inspector.core import limits, words
from inspector.errors import UsageError

_TARGET = re.compile(
    r"(?P<new>\+)?(?:(?P<file>[^:]+\.json):)?(?P<key>.+?)(?::(?P<kind>(?:[uif]\d+|bool|string)(?:\[\])?))?"
)
_ALIKE = 0.85
_SHOWN = 60


@dataclass(frozen=True)
class Edit:
    """`[+][FILE.json:]KEY[:TYPE]`, with its value. One that `is_text` was typed, and takes the type of its key."""

    key: str
    value: Any = None
    is_text: bool = False
    removes: bool = False
    file: str | None = None
    kind: str | None = None
    may_be_new: bool = False

    def parsed(self) -> Any:
        """As JSON where it is that, and otherwise as the text itself."""
        if not self.is_text:
            return self.value
        try:
            value = json.loads({"True": "true", "False": "false"}.get(self.value, self.value))
            json.dumps(value, allow_nan=False)
        except (ValueError, RecursionError) as error:
            if re.match(r'\s*(\[\s*[-\d"\'\[{]|\{\s*["\'])', self.value):
                raise UsageError(
                    f"The value of {self.key} is not valid JSON ({error}). Quote it for the shell."
                ) from None
            return self.value
        return value


def parse(settings: Mapping[str, Any] | Iterable[str] = (), removals: Iterable[str] = ()) -> tuple[Edit, ...]:
    """In a mapping, values are taken as they are, but for a `Path`, which stands for its text."""
    if isinstance(settings, Mapping):
        edits = [_given(target, value) for target, value in settings.items()]
    else:
        edits = list(map(_typed, [settings] if isinstance(settings, str) else settings))
    return (*edits, *(_edit(key, removes=True) for key in ([removals] if isinstance(removals, str) else removals)))


def _given(target: str, value: Any) -> Edit:
    if isinstance(value, os.PathLike):
        return _edit(target, value=_text_of(os.fspath(value)), is_text=True)
    try:
        return _edit(target, value=json.loads(json.dumps(value, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot set {target}: {error}. Give a number, text, a list or a mapping.") from None


def _typed(setting: str) -> Edit:
    target, equals, text = setting.partition("=")
    if not equals:
        raise UsageError(f"Cannot read `{setting}`. Write --set KEY=VALUE, or --unset KEY to remove a key.")
    names_a_file = text.startswith("@") and not text.startswith("@@")
    return _edit(target, value=_text_of(text[1:]) if names_a_file else text.removeprefix("@"), is_text=True)


def _edit(target: str, **fields: Any) -> Edit:
    match = _TARGET.fullmatch(str(target).strip())
    if not match or "" in match["key"].split(".") or not match["key"].isprintable():
        raise UsageError(f"`{target}` is no key. Write one such as general.name or text_config.rope_theta.")
    return Edit(match["key"], file=match["file"], kind=match["kind"], may_be_new=bool(match["new"]), **fields)


def _text_of(path: str) -> str:
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:
            data = file.read(limits.JSON_BYTES + 1)
        if len(data) > limits.JSON_BYTES:
            raise UsageError(f"{path} is larger than the limit of {words.size(limits.JSON_BYTES)} for a value.")
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as that.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path}: {cause}. For a value that starts with @, write @@.") from None


def alike(key: str, others: Collection[str]) -> list[str]:
    """The keys of which this one may be a misspelling."""
    by_lower = {other.lower(): other for other in others}
    return [by_lower[each] for each in difflib.get_close_matches(key.lower(), by_lower, 2, _ALIKE)]


def refuse_unknown(edit: Edit, where: str, meant: Sequence[str]) -> None:
    """A key that is not there cannot be removed, and is added only if no other seems to be `meant`."""
    hint = f" Did you mean {' or '.join(dict.fromkeys(meant[:3]))}?" if meant else ""
    if edit.removes:
        raise UsageError(f"{where} has no key {edit.key} to remove.{hint or ' `info` lists the keys.'}")
    if meant and not edit.may_be_new:
        target = f"{edit.file}:{edit.key}" if edit.file else edit.key
        raise UsageError(f"{where} has no key {edit.key}.{hint} To add it all the same, write +{target}=VALUE.")


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, str | list | dict | bool | None) else str(value)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}… ({len(text):,} characters)"
