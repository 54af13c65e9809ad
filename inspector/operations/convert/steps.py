"""The first plan, and the steps that the user's options ask for."""

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.torch_types import torch_form
from inspector.operations.convert import companions
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Plan, Planned


def first_plan(checkpoint: Checkpoint, options: Options) -> Plan:
    """Every tensor as it is stored, and the companions as they are."""
    stored = checkpoint.as_stored()
    tensors = [stored[info.name] for info in stored.listing().tensors]
    planned = {each.name: Planned(each, torch_form(each.full.dtype, each.shape).stored) for each in tensors}
    return Plan(checkpoint, planned, companions.of(checkpoint))


def rename(plan: Plan, options: Options) -> Plan:
    for old, new in options.renames:
        names = {name: name.replace(old, new) if old else new + name for name in plan.tensors if old in name}
        plan = plan.renamed(names).noting("rename", f"Renamed {old} to {new}.")
    return plan
