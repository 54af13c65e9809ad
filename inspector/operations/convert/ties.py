"""Tied weights are stored once, where the loader ties them again and the copies are equal."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from inspector.checkpoint.stored import bytes_of
from inspector.checkpoint.tensor import Tensor
from inspector.models import anatomy
from inspector.operations.convert import loader
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Plan, Planned


def store_once(plan: Plan, options: Options) -> Plan:
    for component in plan.components:
        tensors, prefix = plan.tensors_of(component), component.prefix
        for copy, kept in tied_copies(plan, loader.config_of(plan, component), tensors).items():
            message = f"Stored {prefix}{copy} once, as {prefix}{kept}, to which it is tied."
            plan = plan.without([prefix + copy]).noting("tied", message)
    return plan


def tied_copies(plan: Plan, config: Mapping[str, Any], tensors: Mapping[str, Planned]) -> dict[str, str]:
    """Each name that need not be stored, with the one that stands for it."""
    plain = {name: each.tensor for name, each in tensors.items() if not each.part_of}
    if not config or not _may_have_ties(plan, config, plain):
        return {}
    fit = loader.fit(plan, config, tensors)
    embedding, head = anatomy.embedding_and_head(plain)
    by_name = [(head, embedding)] if head and embedding and config.get("tie_word_embeddings") is True else []
    # A repo's own code may tie less than its config says.
    pairs = fit.tied if fit else [] if "auto_map" in config else by_name
    copies: dict[str, str] = {}
    for copy, kept in pairs:
        if copy != kept and {copy, kept} <= plain.keys() - copies.keys() and are_equal(plain[copy], plain[kept]):
            copies[copy] = kept
    return copies


def _may_have_ties(plan: Plan, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bool:
    """Spares most models the seconds that asking transformers can take."""
    shapes = Counter(each.shape for each in tensors.values())
    twins = [name for name, each in tensors.items() if anatomy.is_embedding(name) and shapes[each.shape] > 1]
    least = 2 if config.get("tie_word_embeddings") is False else 1
    return len(twins) >= least or bool(plan.source.files.shared_storage())


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Bit for bit. Values that differ usually do so in the first window."""
    if (
        (first.shape, first.full.dtype) != (second.shape, second.full.dtype)
        or first.info.problem
        or second.info.problem
    ):
        return False
    if (first.recipe, first.files) == (second.recipe, second.files):
        return True
    if first.first().tobytes() != second.first().tobytes():
        return False
    with first.job.phase(f"Comparing {first.name} with {second.name}", 2 * first.nbytes):
        return all(
            np.array_equal(bytes_of(chunk), bytes_of(second.values.read(window, first.job)))
            for window, chunk in first.chunks()
        )
