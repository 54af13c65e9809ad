"""A well-formed output must not hide damage in its source."""

import re
from collections.abc import Iterable
from dataclasses import replace

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import words
from inspector.core.manifest import Scaled
from inspector.errors import FormatError, OutputError, UsageError
from inspector.operations.convert import ties
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Plan
from inspector.quant import described

_OF_THE_WHOLE = ("lone-piece", "mixed-saves", "unjoined-pieces")
"""No tensor of such a source can be trusted to be whole."""
_LOSSES = ("missing-shard", "unreadable-file", "lost-rank", "truncated")
_DOUBTS = ("overlap", "replicas-differ")
_PASSED_ON = ("missing-tensor", "unsaved-parameter", "absent-chunks", "assumed-dtype", "unknown-ranks", "duplicate-key")
"""The output no longer shows these, so the list of changes does."""
_UNFIT_NAME = re.compile(r"\A(__metadata__)?\Z|[\ud800-\udfff]")
_LISTED = 10


def _listed(reasons: Iterable[str]) -> str:
    lines = list(dict.fromkeys(reasons))
    more = [f"and {len(lines) - _LISTED:,} more"] if len(lines) > _LISTED else []
    return "".join(f"\n  {line}" for line in (*lines[:_LISTED], *more))


def require_whole(source: Checkpoint) -> None:
    if faults := [each.message for each in source.findings if each.severity == "error"]:
        raise FormatError(f"{source.title} is damaged. Download or save it again.{_listed(faults)}")


def require_sound(plan: Plan, options: Options) -> Plan:
    """With --only, damage elsewhere in the source is no obstacle."""
    source, findings = plan.source, plan.source.findings
    used = {each.part_of or each.tensor.name for each in plan.tensors.values()}
    concerning = [each for each in findings if not each.tensor or each.tensor in used]
    faults = [each.message for each in findings if each.check in _OF_THE_WHOLE]
    faults += [each.message for each in concerning if each.check in _DOUBTS]
    if not options.only:
        faults += [each.message for each in findings if each.check in _LOSSES]
    tensors = (each.tensor for each in plan.tensors.values())
    faults += [f"{each.name} cannot be read: {each.info.problem}" for each in tensors if each.info.problem]
    if faults := faults or _rival_copies(plan):
        has_sound_parts = not any(each.check in _OF_THE_WHOLE for each in findings)
        way_out = "Mend the source, or take what is sound with --only." if has_sound_parts else "Mend the source first."
        raise FormatError(
            f"{source.title} cannot be converted, since the output would hide what is wrong with it. "
            f"{way_out}{_listed(faults)}"
        )
    if not plan.tensors:
        raise UsageError(f"{source.title} has no tensors to write.")
    _require_storable(plan)
    if not options.dtype:
        _require_describable(plan)
    for finding in concerning + [each for each in findings if each.tensor and each.tensor not in source]:
        if finding.check in _PASSED_ON + _LOSSES:
            plan = plan.noting("caveat", f"In the source: {finding.message}")
    return replace(plan, changes=tuple(dict.fromkeys(plan.changes)))


def _rival_copies(plan: Plan) -> list[str]:
    """Where two shards hold one name with other values, either may be the one that was meant."""
    catalog, faults = plan.source.catalog, []
    taken = {each.tensor.entries[0].name for each in plan.tensors.values()}
    for manifest in catalog.manifests:
        for entry in manifest.entries:
            if entry.name in taken and (used := catalog.loaded(entry.name)) and used.file != entry.file:
                ours = plan.source.as_stored()[entry.name]
                info = ours.info._replace(shape=entry.shape, problem=entry.problem)
                rival = replace(ours, info=info, full=catalog.values(entry), files=catalog.files_of([entry]))
                if not ties.are_equal(ours, rival):
                    faults.append(f"{entry.name} has other values in {entry.file} than in {used.file}.")
    return faults


def _require_storable(plan: Plan) -> None:
    for name, each in plan.tensors.items():
        stored_name = next((name[len(one.prefix) :] for one in plan.components if name.startswith(one.prefix)), None)
        if stored_name is None:
            folders = words.listed([one.prefix for one in plan.components])
            raise UsageError(f"{name} is in no part of the pipeline. Keep one of {folders} at the start of each name.")
        if _UNFIT_NAME.search(stored_name):
            raise OutputError(f"safetensors cannot hold a tensor named `{name}`. Give it another with --rename.")
        if each.dtype.name == "C128":
            raise OutputError(f"safetensors has no 128-bit complex type. Leave {name} out with --only.")


def _require_describable(plan: Plan) -> None:
    """A graph or a pickle can say how parts make a weight, which would be lost."""
    source = plan.source
    pickled = {each.file: each.metadata for each in source.files.manifests if each.parser != "safetensors"}
    for each in plan.tensors.values():
        group = source.binder.group(each.part_of) if each.part_of else None
        is_declared = group and isinstance(group.how, Scaled)
        is_subclass = described.holder(pickled.get(each.tensor.file, {}), each.tensor.name)
        if is_declared or is_subclass or each.tensor.weight:
            raise UsageError(
                f"{each.part_of or each.tensor.name} is quantised in a way that only its own format can describe. "
                "Pass --dtype to write its real values."
            )
