"""The steps from a source to the plan of a folder, in their order."""

from dataclasses import replace

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.models.authority import Transformers
from inspector.operations.convert import (
    companions,
    first_plan,
    json_edits,
    loader,
    mended_tensors,
    nesting,
    real_values,
    soundness,
    steps,
    ties,
)
from inspector.operations.convert.mending import Mending
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Plan, Step


def _unname_weights(plan: Plan, options: Options) -> Plan:
    """A config can name the file of its weights, which now have the usual name."""
    for component in plan.components:
        config, path = loader.config_of(plan, component), component.path(companions.CONFIG)
        if config.pop("transformers_weights", None):
            plan = plan.with_document(path, config).noting("settings", f"In {path}, took out transformers_weights.")
    return plan


STEPS: tuple[Step, ...] = (
    json_edits.apply,
    steps.select,
    steps.leave_out_state,
    real_values.dequantise,
    steps.rename,
    nesting.unnest,
    mended_tensors.apply,
    ties.store_once,
    real_values.cast,
    real_values.name_stored_type,
    _unname_weights,
    soundness.require_sound,
)


def plan_for(mended: Mending, options: Options, adapter: Checkpoint | None, transformers: Transformers) -> Plan:
    plan = replace(first_plan.of(mended.checkpoint), transformers=transformers)
    plan = replace(plan, changes=(*mended.changes, *plan.changes), to_mend=tuple(mended.of_weights))
    plan = companions.take_given(plan, options)
    if adapter is not None:
        from inspector.operations.convert import merging

        plan = merging.merge(plan, adapter, options)
    for step in STEPS:
        plan = step(plan, options)
    return plan
