"""The part of `--fix` that changes tensors, as a step of a plan."""

from dataclasses import dataclass, replace

import numpy as np

from inspector.core import dtypes, words
from inspector.core.dtypes import DTYPES, Array, DType
from inspector.core.job import Job
from inspector.core.mends import REPACK, ROUND
from inspector.core.views import View
from inspector.core.windows import Window
from inspector.operations.check import wrappers
from inspector.operations.convert import steps
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Plan, Planned

_IDS = DTYPES["I64"]


@dataclass(frozen=True)
class _Rounded(View):
    @property
    def dtype(self) -> DType:
        return _IDS

    def read(self, window: Window, job: Job) -> Array:
        return np.rint(dtypes.to_real(self.base.read(window, job))).astype(np.int64)


def apply(plan: Plan, options: Options) -> Plan:
    for finding in plan.to_mend:
        if finding.mend == ROUND:
            plan = _rounded(plan, finding.tensor)
        elif finding.mend and finding.mend.action == "unwrap":
            plan = _unwrapped(plan, finding.mend.value)
    # Whatever is written has none of these flaws.
    if flaws := [each for each in plan.to_mend if each.mend == REPACK]:
        codes = words.listed(list(dict.fromkeys(f"`{each.check}`" for each in flaws)))
        plan = plan.noting("fix", f"Wrote the tensors to new files, which mends {codes}.", (e.message for e in flaws))
    return plan


def _unwrapped(plan: Plan, piece: str | None) -> Plan:
    """An earlier step may have taken `piece` off already, and a second one would be the model's own."""
    new_names = {}
    for component in plan.components:
        for name, each in plan.tensors_of(component).items():
            is_as_stored = component.prefix + name == each.tensor.name
            new_names[component.prefix + name] = component.prefix + wrappers.unwrapped(
                name, piece if is_as_stored else None
            )
    found = sorted({match[0] for name in plan.tensors for match in wrappers.WRAPPERS.finditer(name)} | {piece or ""})
    return steps.renaming(plan, "fix", new_names, f"took out {words.listed([f'`{each}`' for each in found if each])}")


def _rounded(plan: Plan, stored_name: str | None) -> Plan:
    for name, each in plan.tensors.items():
        if each.tensor.name == stored_name:
            info = each.tensor.info._replace(dtype=_IDS.name)
            rounded = Planned(replace(each.tensor, info=info, full=_Rounded(each.tensor.full)), _IDS)
            message = f"Rounded {name} to 0, 1, 2 and so on, and stored it as {_IDS}."
            return replace(plan, tensors={**plan.tensors, name: rounded}).noting("fix", message)
    return plan
