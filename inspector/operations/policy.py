"""A gate for releases: which findings are accepted, and what fails."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar, get_args

from inspector.core import names, words
from inspector.core.findings import Finding
from inspector.errors import UsageError
from inspector.operations.check.result import FailOn, Judged

Result = TypeVar("Result", bound=Judged)

_SERIES_LABEL = re.compile(r"(?<![^\s./])\{\d[^{}]*\}")
_NUMBER_IN_A_NAME = re.compile(r"(?<![^./])\d+(?![^./])")


@dataclass(frozen=True)
class Acceptance:
    """Without a `glob`, it accepts every finding of that code."""

    code: str
    glob: str | None = None
    reason: str | None = None

    def __str__(self) -> str:
        return f"{self.code}:{self.glob}" if self.glob else self.code

    def covers(self, finding: Finding) -> bool:
        if finding.check != self.code:
            return False
        if not self.glob or self.glob == "*":
            return True
        tensors = _stands_for(finding)
        return bool(tensors) and all(_matches(name, self.glob) for name in tensors)


def _matches(name: str, glob: str) -> bool:
    """Stricter than a search: `layers.1` must not let `layers.10` pass."""
    return name == glob or (names.is_glob(glob) and (fnmatchcase(name, glob) or fnmatchcase(name, f"*.{glob}")))


def _stands_for(finding: Finding) -> tuple[str, ...]:
    """The names that a glob must cover; none if they are not known."""
    if not finding.tensor:
        return ()
    if finding.others:
        return (finding.tensor, *finding.others)
    if _SERIES_LABEL.search(finding.message):
        # It speaks of a series without listing it, so the glob must hold whatever the numbers are.
        return finding.tensor, _NUMBER_IN_A_NAME.sub("##", finding.tensor)
    return (finding.tensor,) if finding.tensor in finding.message else ()


@dataclass(frozen=True)
class Policy:
    fail_on: FailOn = "error"
    acceptances: tuple[Acceptance, ...] = ()

    def applied(self, result: Result) -> Result:
        open_to_acceptance = result.acceptable if self.acceptances else ()
        accepted, used = {}, set()
        for finding in open_to_acceptance:
            if covering := [each for each in self.acceptances if each.covers(finding)]:
                reason = next((each.reason for each in covering if each.reason), None)
                accepted[finding] = replace(finding, accepted=True, accepted_because=reason)
                used.update(covering)
        unused = tuple(dict.fromkeys(str(each) for each in self.acceptances if each not in used))
        return replace(result.accepting(accepted), fail_on=self.fail_on, unused_acceptances=unused)


def complaints(result: Judged) -> list[str]:
    """One for each acceptance that matched nothing."""
    left = {finding.check for finding in result.acceptable if not finding.accepted}
    hint = " A glob must cover every tensor that a finding stands for; the code alone accepts them all."
    return [
        f"The acceptance `{each}` matched nothing.{hint if each.partition(':')[0] in left else ''}"
        for each in result.unused_acceptances
    ]


def parse(
    fail_on: str | None = None, accept: str | Iterable[str] = (), file: str | os.PathLike[str] | None = None
) -> Policy:
    """`accept` adds to the file's acceptances, and `fail_on` overrides its own."""
    written = Policy() if file is None else _read(Path(file).expanduser())
    given = tuple(map(_from_text, [accept] if isinstance(accept, str) else accept))
    return Policy(written.fail_on if fail_on is None else _severity(fail_on), written.acceptances + given)


def _severity(given: Any) -> FailOn:
    severities: tuple[FailOn, ...] = get_args(FailOn)
    if given not in severities:
        raise UsageError(f"Cannot fail on `{given}`. {_way_out(str(given), severities)}")
    return severities[severities.index(given)]


def _way_out(given: str, known: Collection[str]) -> str:
    close = names.nearest(given, known, most=1) if given else []
    return f"Did you mean {close[0]}?" if close else f"Choose from {words.listed(list(known))}."


def _from_text(text: str) -> Acceptance:
    code, colon, glob = str(text).partition(":")
    return _acceptance(code.strip(), glob.strip() if colon else None)


def _acceptance(code: str, glob: str | None, reason: str | None = None) -> Acceptance:
    # The registry imports every operation, which only an acceptance is worth.
    from inspector.operations import rules

    if not code:
        raise UsageError("An acceptance needs a rule's code. `weight-inspector rules` lists them.")
    if glob == "":
        raise UsageError(f"The acceptance of `{code}` has an empty glob. Leave it out to accept every such finding.")
    return Acceptance(rules.find(code).code, glob, reason)


def _read(path: Path) -> Policy:
    import tomllib

    try:
        return _from_table(tomllib.loads(path.read_bytes().decode("utf-8-sig")))
    except OSError as error:
        raise UsageError(f"Cannot read the policy {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise UsageError(f"The policy {path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"The policy {path} is not valid TOML: {error}. Correct that line.") from None
    except UsageError as error:
        raise UsageError(f"In the policy {path}: {error}") from None


def _from_table(table: Mapping[str, Any]) -> Policy:
    _refuse_unknown_keys(table, ("fail-on", "accept"))
    if not isinstance(entries := table.get("accept", []), list):
        raise UsageError('`accept` must be a list. Write [[accept]] above each entry, or accept = ["CODE:GLOB"].')
    return Policy(_severity(table.get("fail-on", "error")), tuple(map(_from_entry, entries)))


def _from_entry(entry: Any) -> Acceptance:
    if isinstance(entry, str):
        return _from_text(entry)
    if not isinstance(entry, dict):
        raise UsageError(f'Cannot accept `{entry}`. Write "CODE:GLOB", or a table with a code.')
    _refuse_unknown_keys(entry, ("code", "tensor", "reason"))
    for key, value in entry.items():
        if not isinstance(value, str):
            raise UsageError(f"An acceptance's `{key}` must be one text in quotes, not {value}.")
    return _acceptance(entry.get("code", ""), entry.get("tensor"), entry.get("reason"))


def _refuse_unknown_keys(table: Mapping[str, Any], known: Collection[str]) -> None:
    for key in table:
        if key not in known:
            raise UsageError(f"There is no key `{key}`. {_way_out(key, known)}")
