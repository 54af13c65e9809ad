"""What transformers would make of the names that a plan has come to."""

from collections.abc import Mapping
from typing import Any

from inspector.core import names
from inspector.errors import FormatError, LimitError
from inspector.models import families
from inspector.models.fit import Fit
from inspector.operations.convert.companions import CONFIG
from inspector.operations.convert.plan import Component, Plan, Planned


def config_of(plan: Plan, component: Component) -> dict[str, Any]:
    """Empty if it is damaged, which the check of the output then reports."""
    try:
        return plan.document(component.path(CONFIG))
    except (FormatError, LimitError):
        return {}


def fit(plan: Plan, config: Mapping[str, Any], tensors: Mapping[str, Planned]) -> Fit | None:
    """None where nobody can say. Stored parts of quantised weights count as unexpected."""
    if not isinstance(kind := config.get("model_type"), str):
        return None
    shapes = {name: each.tensor.shape for name, each in tensors.items() if not names.is_auxiliary(name)}
    blueprint = families.of(kind).blueprints.get(kind)
    answer = blueprint and blueprint.fit(config, shapes)
    asked = answer or plan.transformers.ask(config, shapes, False, plan.source.files.cache, plan.source.job)
    return asked if isinstance(asked, Fit) else None
