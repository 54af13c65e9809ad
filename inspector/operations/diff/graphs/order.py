"""Where nodes do not name their modules, only their order shows that a named tensor feeds the wrong one."""

from inspector.operations.diff.graphs import places
from inspector.operations.diff.graphs.export import Export
from inspector.operations.diff.matching import port_names

_ROLES = ("weight", "bias", "running_mean", "running_var")


def follow(export: Export) -> None:
    """Every layer uses its tensors in the same order. The few that break it are paired as that order says."""
    if not places.is_in_traced_order(export.graph):
        return
    originals, used_at, partners = {}, {}, {}
    for number, original, used in export.pairs():
        if len(uses := export.uses(used)) != 1:
            continue
        use = uses[0]
        if use.role and not (use.module or use.anonymous or original.part or original.transforms):
            label = f"use.{len(_ROLES) * use.node + _ROLES.index(use.role)}"
            if label not in used_at and original.name not in originals:
                originals[original.name], used_at[label], partners[original.name] = (number, original), used, label
    learnt = port_names.learn(
        partners,
        originals,
        used_at,
        lambda name, label: sorted(originals[name][1].shape) == sorted(used_at[label].shape),
    )
    exceptions = learnt.items() - partners.items()
    if len(learnt) == len(partners) > 2 * len(exceptions):
        for name, label in exceptions:
            export.put(*originals[name], used_at[label])
