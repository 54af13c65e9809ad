"""The steps from a source to the plan of a folder, in their order."""

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.operations.convert import steps
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Plan, Step

STEPS: tuple[Step, ...] = (steps.rename,)


def plan_for(source: Checkpoint, options: Options, adapter: Checkpoint | None = None) -> Plan:
    plan = steps.first_plan(source, options)
    for step in STEPS:
        plan = step(plan, options)
    return plan
