"""Will it fit? For each GGUF of a repo or folder, from its own header."""

import posixpath
from dataclasses import dataclass

from inspector.checkpoint import discovery
from inspector.checkpoint.binding import Binder
from inspector.checkpoint.catalog import Catalog
from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import limits, words
from inspector.core.displayed import Displayed
from inspector.core.job import Job
from inspector.errors import InspectorError, is_damage
from inspector.operations.info import memory
from inspector.operations.info.memory import Memory
from inspector.sources.access import Access
from inspector.sources.base import Source

_MOST_QUANTS = 200
_AT_ONCE = 8


@dataclass(frozen=True)
class Quant:
    """`bits` are for each parameter, on average. One that cannot be read has a `problem`, and no `memory`."""

    source: str
    path: str
    bits: float | None = None
    memory: Memory | None = None
    problem: str | None = None


@dataclass(frozen=True, repr=False)
class Quants(Displayed):
    """Smallest first."""

    source: str
    context: int
    quants: tuple[Quant, ...]

    def __repr__(self) -> str:
        return f"<Quants of {self.source!r}: {words.plural(len(self.quants), 'GGUF')} at {self.context:,} tokens>"


def ggufs(source: Source, folder: str, deep: bool = True) -> list[discovery.WeightSet]:
    found = discovery.weight_sets(source.listing(folder, deep=deep))
    return [each for each in found if each.path.lower().endswith(".gguf") and not discovery.is_companion(each)]


def home(checkpoint: Checkpoint) -> str:
    """Where its other quants would be: anywhere in a Hub repo, but only beside it on a disk or in a bucket."""
    files = checkpoint.files
    return "" if files.source.commit else posixpath.dirname(files.chosen[0])


def has_others(checkpoint: Checkpoint) -> bool:
    files = checkpoint.files
    if not (checkpoint.alternatives or files.format.dialect == "gguf"):
        return False
    found = ggufs(files.source, home(checkpoint), deep=bool(files.source.commit))
    return any(each.path not in files.chosen for each in found)


def compare(source: Source, folder: str, context: int, access: Access, job: Job) -> Quants:
    def measure(weights: discovery.WeightSet) -> Quant:
        address = source.address(weights.path)
        try:
            catalog = Catalog(source, [weights], access.cache, job)
            found = memory.estimate(Checkpoint(catalog, Binder(catalog), (), access, job), context)
        except InspectorError as error:
            if not is_damage(error):
                raise
            return Quant(address, weights.path, problem=str(error))
        bits = 8 * found.weights / found.parameters if found.weights and found.parameters else None
        return Quant(address, weights.path, bits, found)

    found = ggufs(source, folder)
    limits.enforce(source.title, "GGUFs to compare", len(found), _MOST_QUANTS)
    with job.phase(f"Reading the headers of {words.plural(len(found), 'GGUF')}", whole=True):
        rows = list(job.map(measure, found, _AT_ONCE if source.remote else 1))
    rows.sort(key=lambda each: (each.memory and each.memory.weights) or float("inf"))
    return Quants(source.address(folder), context, tuple(rows))
