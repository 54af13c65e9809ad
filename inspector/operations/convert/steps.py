"""The steps that choose and name the tensors."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from inspector.core import names, words
from inspector.errors import UsageError
from inspector.models.training import training_state
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Plan


def leaving_out(plan: Plan, kind: str, gone: list[str], what: str) -> Plan:
    if not gone:
        return plan
    size = words.size(sum(plan.tensors[name].nbytes for name in gone))
    return plan.without(gone).noting(kind, f"Left out {words.plural(len(gone), 'tensor')} ({size}) {what}.", gone)


def renaming(plan: Plan, kind: str, new_names: Mapping[str, str], how: str) -> Plan:
    changed = {old: new for old, new in new_names.items() if old != new}
    if not changed:
        return plan
    details = (f"{old} → {new}" for old, new in changed.items())
    return plan.renamed(changed).noting(kind, f"Renamed {words.plural(len(changed), 'tensor')}: {how}.", details)


def select(plan: Plan, options: Options) -> Plan:
    """By the names that `ls` shows, so that a quantised weight comes with all its parts."""
    if not options.only:
        return plan
    listed = {name: each.part_of or name for name, each in plan.tensors.items()}
    chosen: set[str] = set()
    for pattern in options.only:
        matches = names.matching(set(listed.values()), pattern)
        if not (matches := matches or [listed[name] for name in names.matching(listed, pattern)]):
            raise UsageError(f"No tensor of {plan.source.title} matches `{pattern}`. List the names with `ls`.")
        chosen.update(matches)
    gone = [name for name in listed if listed[name] not in chosen]
    plan = leaving_out(plan, "only", gone, "that --only does not match")
    if emptied := [each.folder for each in plan.components if not plan.tensors_of(each)]:
        plan = plan.noting("caveat", f"The pipeline will not load without the weights of {words.listed(emptied)}.")
    return plan


def leave_out_state(plan: Plan, options: Options) -> Plan:
    """Unless that is all there is, or all that was asked for."""
    state = [name for name in plan.tensors if training_state.is_state(name)]
    if len(state) == len(plan.tensors):
        return plan
    return leaving_out(plan, "training-state", state, "of optimiser state and other state of the training run")


def rename(plan: Plan, options: Options) -> Plan:
    for old, new in options.renames:
        new_names = {name: _replaced(name, old, new) for name in plan.tensors}
        if all(name == each for name, each in new_names.items()):
            raise UsageError(f"The rename {old}={new} changes no name. Check it with `ls`.")
        plan = renaming(plan, "rename", new_names, f"`{old}` to `{new}`" if old else f"`{new}` put in front")
        plan = replace(plan, metadata={key: _described(each, old, new) for key, each in plan.metadata.items()})
    return plan


def _replaced(name: str, old: str, new: str) -> str:
    return name.replace(old, new) if old else new + name


def _described(metadata: Mapping[str, str], old: str, new: str) -> Mapping[str, str]:
    """torchao describes each weight in the header, under its name."""
    with suppress(KeyError, ValueError, TypeError, AttributeError):
        listed = {name: _replaced(name, old, new) for name in json.loads(metadata["tensor_names"])}
        renamed = {listed.get(key, key): value for key, value in metadata.items()}
        return renamed | {"tensor_names": json.dumps(list(listed.values()))}
    return metadata
