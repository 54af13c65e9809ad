"""A rank's own part of a tensor, named after its file: `consolidated.01.output.weight`."""

import posixpath
import re

from inspector.checkpoint.catalog import Catalog
from inspector.checkpoint.discovery import WeightSet
from inspector.core.job import Job


def catalog_for(pattern: str, catalog: Catalog, job: Job) -> Catalog | None:
    """Of the files beside a split checkpoint whose stems may begin `pattern`. A glob has to spell out their start."""
    start, *wild = re.split(r"[*?\[]", pattern, maxsplit=1)
    sets = []
    for folder in {weights.folder for weights in catalog.sets.values() if weights.group}:
        for path in sorted(catalog.source.listing(folder)):
            stem, suffix = posixpath.splitext(name := posixpath.basename(path))
            prefix = f"{stem}."
            if suffix in (".pt", ".pth") and (
                start.startswith(prefix) or (wild and start and prefix.startswith(start))
            ):
                sets.append(WeightSet(path, name, (path,), prefix=prefix, is_lone_piece=True))
    return Catalog(catalog.source, sets, catalog.cache, job) if sets else None
