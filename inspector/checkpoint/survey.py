"""One tensor's statistics, heatmap and use of codes, from one pass or from the cache."""

import json
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from inspector.core import words
from inspector.quant.usage import CodeUsage, UsageCounter
from inspector.sources.cache import Slot
from inspector.stats import survey
from inspector.stats.heatmap import Grid, Heatmap
from inspector.stats.result import Stats

if TYPE_CHECKING:
    from inspector.checkpoint.tensor import Tensor


@dataclass(frozen=True)
class Survey:
    stats: Stats
    heatmap: Heatmap | None
    usage: CodeUsage | None


def of(tensor: "Tensor", picture: bool, usage: bool) -> Survey:
    if known := cached(tensor, slot := slot_of(tensor), picture, usage):
        return known
    job, counter = tensor.job, UsageCounter(tensor.weight) if usage and tensor.weight else None
    with job.phase(f"Reading {words.size(tensor.nbytes)} of {tensor.name}", tensor.nbytes):
        stats, heatmap = survey(tensor.observed(counter), job, picture=picture)
    tensor.forget()
    nan_at, inf_at = (tuple(map(tensor.indices.full_index, found)) for found in (stats.nan_at, stats.inf_at))
    stats = replace(stats, nan_at=nan_at, inf_at=inf_at)
    used = counter.usage(stats.sparsity, job) if counter else None
    if slot.key:
        fields = {"stats": asdict(stats), "cells": heatmap and heatmap.cells.tolist(), "usage": used and asdict(used)}
        slot.put(json.dumps(fields, default=list).encode())
    return Survey(stats, heatmap, used)


def cached(tensor: "Tensor", slot: Slot, picture: bool, usage: bool) -> Survey | None:
    stored = json.loads(data) if (data := slot.get()) else None
    if not stored or (picture and not stored["cells"]) or (usage and tensor.weight and not stored["usage"]):
        return None
    tensor.job.log(f"Took the statistics of {tensor.name} from the cache")
    heatmap = stored["cells"] and Heatmap(Grid(tensor.shape), np.array(stored["cells"]))
    return Survey(Stats.from_dict(stored["stats"]), heatmap, stored["usage"] and CodeUsage.from_dict(stored["usage"]))


def slot_of(tensor: "Tensor") -> Slot:
    return tensor.cache.slot(repr(("survey", tensor.recipe)), tensor.files, tensor.job)
