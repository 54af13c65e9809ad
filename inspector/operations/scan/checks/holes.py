"""Runs of zero rows or columns in a matrix that is otherwise alive."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from inspector.checkpoint.tensor import TensorInfo
from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.models import anatomy, heads
from inspector.models.adapting import adapters
from inspector.operations.scan.checks.emptiness import LONG_RUN, ZERO_WEIGHT, beyond_chance, is_zero
from inspector.operations.scan.checks.experts import named
from inspector.operations.scan.evidence import Evidence
from inspector.operations.scan.profile import Profile, Runs

ZERO_ROWS = Rule(
    "zero-rows",
    "warning",
    "values",
    "Eight or more zero rows in a row, unless dead rows are common enough to line up by chance.",
    "Those outputs are always zero.",
    "An interrupted write or a lost shard leaves such a hole. Unless they are padding, save or download it again.",
)
ZERO_COLUMNS = Rule(
    "zero-columns",
    "warning",
    "values",
    "Eight or more zero columns in a row, unless dead columns are common enough to line up by chance.",
    "Those inputs are ignored.",
    "A tensor-parallel piece that was never gathered leaves such a hole. Unless they are padding, save it again.",
)
DEAD_HEAD = Rule(
    "dead-head",
    "warning",
    "values",
    "All of one attention head's rows of Q, K or V, or its columns of O, are zero, for heads of eight or more.",
    "That head attends blindly, or adds nothing.",
    "Unless heads were pruned on purpose, a tensor-parallel piece was lost: save or convert the model again.",
)

_LEAST_LINE = 16


class _DeadHead(NamedTuple):
    head: heads.Head
    tensor: str
    where: str


def holes(evidence: Evidence) -> Iterator[Finding]:
    dead: dict[str, list[_DeadHead]] = defaultdict(list)
    for info, profile in evidence.matrices:
        if not (profile.zero_rows or profile.zero_columns) or _is_explained(info, profile):
            continue
        # A token table's zero rows are tokens, and have their own check.
        runs = [() if anatomy.is_token_table(info) else profile.zero_rows, profile.zero_columns]
        if anatomy.has_stacked_experts(info) and (empty := _empty_experts(info, profile)):
            yield ZERO_WEIGHT.found(f"{info.name} is all zeros in {named(empty)}.", info.name, str(empty[0]))
            continue
        if len(info.shape) == 2 and (projection := heads.projection(info, evidence.config, evidence.tensors.get)):
            for run in runs[projection.axis]:
                if found := _heads_of(run, projection, info.name):
                    dead[projection.block] += found
                    runs[projection.axis] = tuple(other for other in runs[projection.axis] if other != run)
        for axis, along in enumerate(runs):
            yield from _hole(info, profile, along, axis)
    for block, found in dead.items():
        yield _dead_heads(block, found)


def _is_explained(info: TensorInfo, profile: Profile) -> bool:
    return is_zero(profile) or bool(profile.usage and profile.usage.zero_scales) or adapters.starts_at_zero(info.name)


def _empty_experts(info: TensorInfo, profile: Profile) -> list[int]:
    each = info.shape[1]
    return [expert for start, stop in profile.zero_rows for expert in range(-(-start // each), stop // each)]


def _slice(axis: int, start: int, stop: int) -> str:
    return f"{':, ' if axis else ''}{max(start - 2, 0)}:{stop + 2}"


def _heads_of(run: tuple[int, int], projection: heads.Projection, name: str) -> list[_DeadHead]:
    """A run that reaches well into a neighbour is a hole that knows nothing of heads."""
    (start, stop), size = run, min(head.size for head in projection.heads)
    spans = zip(projection.heads, projection.spans, strict=True)
    inside = [(head, span) for head, span in spans if start <= span.start and span.stop <= stop]
    if size < LONG_RUN or not inside:
        return []
    if max(inside[0][1].start - start, stop - inside[-1][1].stop) >= min(LONG_RUN, size // 4):
        return []
    where = _slice(projection.axis, start, stop)
    return [_DeadHead(head, name, where) for head, _ in inside]


def _dead_heads(block: str, found: Sequence[_DeadHead]) -> Finding:
    roles = defaultdict(list)
    for role in (*"QKVO", "gate"):
        if own := [each.head for each in found if each.head.role == role]:
            roles[named([head.number for head in own], "KV head" if own[0].is_shared else "head")].append(role)
    parts = "; ".join(f"{which} in {words.listed(places)}" for which, places in roles.items())
    return DEAD_HEAD.found(f"{block} has only zeros for {parts}.", found[0].tensor, found[0].where)


def _hole(info: TensorInfo, profile: Profile, runs: Runs, axis: int) -> Iterator[Finding]:
    stacked = anatomy.has_stacked_experts(info)
    count, length = (info.shape[0], info.shape[1 + axis]) if stacked else (1, info.shape[axis])
    if not (long := beyond_chance(runs, count * length)) or info.numel // (count * length) < _LEAST_LINE:
        return
    pieces = list(_by_expert(long, length))
    expert, start, stop = max(pieces, key=lambda piece: piece[2] - piece[1])
    rule, noun = (ZERO_COLUMNS, "columns") if axis else (ZERO_ROWS, "rows")
    where, index = (f"expert {expert} of {info.name}", f"{expert}, ") if stacked else (info.name, "")
    sampled = " wherever they were sampled" if axis and profile.coverage < 1 else ""
    message = f"{noun.title()} {start} to {stop - 1} of {where} are all zero{sampled}"
    message += f" ({stop - start:,} of {length:,} {noun})."
    if others := sorted({piece[0] for piece in pieces} - {expert}):
        message += f" There are such runs in {named(others)} too."
    yield rule.found(message, info.name, index + _slice(axis, start, stop))


def _by_expert(runs: Iterable[tuple[int, int]], length: int) -> Iterator[tuple[int, int, int]]:
    """Runs are numbered through all experts, and one may cross from an expert into the next."""
    for start, stop in runs:
        for expert in range(start // length, -(-stop // length)):
            yield expert, max(start - expert * length, 0), min(stop - expert * length, length)
