"""Scan a whole model: stream every tensor once, keep none, and say what is wrong."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from inspector.checkpoint.binding import MISSING_SCALE, QUANTISATION
from inspector.checkpoint.checkpoint import Checkpoint, TensorList, link_for
from inspector.checkpoint.tensor import Tensor
from inspector.core import names, words
from inspector.core.findings import Finding, worst_first
from inspector.engine import budget, prefetch
from inspector.engine.cluster import spreading
from inspector.engine.resume import ResumeLog
from inspector.engine.sweep import UNREADABLE_TENSOR, Planned
from inspector.errors import BudgetError, InspectorError, TensorNotFoundError
from inspector.models import anatomy, vocabulary
from inspector.operations.scan import archives
from inspector.operations.scan.checks import CHECKS
from inspector.operations.scan.evidence import Evidence
from inspector.operations.scan.profile import Profile, profiles, worth_compiling
from inspector.operations.scan.result import Scan, ScannedTensor


def scan(
    checkpoint: Checkpoint,
    pattern: str | None = None,
    limit: int | None = None,
    announce: Callable[[str], None] | None = None,
    scheduler: Any = None,
) -> Scan:
    """`limit` covers everything that the checkpoint's job has read and will read."""
    *_, result = Scanner(checkpoint, pattern, limit).run(announce=announce, scheduler=scheduler)
    return result


class Scanner:
    """Reads the headers when made, so that the cost is known before `run`."""

    def __init__(self, checkpoint: Checkpoint, pattern: str | None = None, limit: int | None = None) -> None:
        self._checkpoint, self._pattern, self._job = checkpoint, pattern or None, checkpoint.job
        self._remote = checkpoint.is_remote
        checkpoint.files.source.confirm_unchanged()
        self._listing: TensorList = checkpoint.listing()
        self._config = anatomy.settings(checkpoint)
        self._infos = {info.name: info for info in self._listing.tensors}
        self._chosen = names.matching(self._infos, pattern)
        if pattern and not self._chosen:
            raise TensorNotFoundError(f"No tensor of {checkpoint.title} matches `{pattern}`. List the names with `ls`.")
        self._available = None if limit is None else budget.left_after_headers(limit, self._job.bytes_read)
        self._profiles: dict[str, Profile] = {}
        self._failures: list[Finding] = []
        self._vocabulary = cache(partial(vocabulary.load, checkpoint))

    def run(
        self, live: bool = False, announce: Callable[[str], None] | None = None, scheduler: Any = None
    ) -> Iterator[Scan]:
        """Yields the result; with `live`, also partial results as they grow."""
        job = self._job
        with job.limited(self._available), ResumeLog("profiles", self._checkpoint.files.cache, job) as ledger:
            plan = self._plan(ledger)
            sampled = any(each.share < 1 for each in plan)
            workers = link_for(self._checkpoint).workers_for(sampled)
            # Cached tensors count too, so that a resumed scan comes to the very same numbers.
            values = sum(each.subject.count * each.share for each in plan)
            values += sum(each.stats.count for each in self._profiles.values())
            compiled = worth_compiling(values, len(plan) + len(self._profiles))
            work = partial(profiles, workers=workers, among=len(plan), compiled=compiled)
            cost = round(sum(each.subject.nbytes * each.share for each in plan))
            label = f"Scanning {words.size(cost)} of {words.plural(len(plan), 'tensor')}"
            label += f"; {len(self._profiles):,} more are cached" if self._profiles else ""
            if announce:
                announce(label)
            due = time.monotonic() + 0.5
            with job.phase(label, cost):
                for number, outcome in spreading.spread(work, plan, job, scheduler):
                    self._record(plan[number].subject, outcome, ledger)
                    if live and (started := time.monotonic()) > due:
                        yield self.result(finished=False)
                        due = time.monotonic() + max(1, 8 * (time.monotonic() - started))
            self._failures += self._failed_checksums()
            self._checkpoint.files.source.confirm_unchanged()
            yield self.result(finished=True)

    def _plan(self, ledger: ResumeLog) -> list[Planned[Tensor]]:
        """What is not cached, in the order of its bytes."""
        todo = []
        for name in self._chosen:
            if not self._infos[name].problem:
                tensor = self._checkpoint[name]
                if self._remote and (cached := ledger.take([tensor], tensor.recipe)):
                    self._profiles[name] = Profile.from_bytes(cached)
                else:
                    todo.append(tensor)
        shares = [1.0] * len(todo)
        if self._available is not None:
            costs, overheads = [tensor.nbytes for tensor in todo], list(map(budget.overhead, todo))
            shares = budget.shares(costs, overheads, self._available, self._remote)
        reached = [(tensor, share) for tensor, share in zip(todo, shares, strict=True) if share]
        reached.sort(key=lambda each: prefetch.place(each[0]))
        return [Planned(number, tensor, share, _cost(tensor, share)) for number, (tensor, share) in enumerate(reached)]

    def _record(self, tensor: Tensor, outcome: Profile | InspectorError, ledger: ResumeLog) -> None:
        name = tensor.name
        if isinstance(outcome, Profile):
            self._profiles[name] = outcome
            if self._remote and outcome.coverage == 1:
                ledger.put([tensor], tensor.recipe, outcome.to_bytes())
        elif not isinstance(outcome, BudgetError):
            self._failures.append(UNREADABLE_TENSOR.found(f"{name} could not be read: {outcome}", name))

    def _failed_checksums(self) -> list[Finding]:
        whole = [name for name, profile in self._profiles.items() if profile.coverage == 1]
        examined = {part for name in whole for part in self._infos[name].parts or (name,)}
        everything = len(whole) == len(self._infos) or (not self._pattern and self._available is None)
        return archives.failed_checksums(self._checkpoint, self._profiles, examined, everything)

    def result(self, finished: bool) -> Scan:
        checkpoint, finished_profiles = self._checkpoint, dict(self._profiles)
        evidence = Evidence(
            tensors=self._infos,
            profiles=finished_profiles,
            config=self._config,
            whole=checkpoint.is_whole_model,
            as_stored=_unbound(self._listing.findings),
            aliases=checkpoint.files.aliases(),
            vocabulary=self._vocabulary if not self._job.cancelled else lambda: None,
        )
        found = [
            *self._listing.findings,
            *self._failures,
            *(finding for check in CHECKS for finding in check(evidence)),
        ]
        if self._pattern:
            named = set(
                names.matching(
                    {finding.tensor for finding in found if finding.tensor} | set(self._chosen), self._pattern
                )
            )
            found = [finding for finding in found if not finding.tensor or finding.tensor in named]
        infos = [self._infos[name] for name in self._chosen]
        tensors = tuple(
            ScannedTensor(
                info.name,
                info.shape,
                info.kind,
                *((each.stats, each.coverage) if (each := finished_profiles.get(info.name)) else (None, 0.0)),
            )
            for info in infos
        )
        # The size of an unknown block type is unknown, but it must still count against the coverage.
        weights = [info.nbytes or (info.numel + 1 if info.problem else 0) for info in infos]
        total = sum(weights) + checkpoint.files.unread_bytes()
        seen = sum(weight * tensor.coverage for weight, tensor in zip(weights, tensors, strict=True))
        coverage = seen / total if total else 1.0
        return Scan(
            checkpoint.source,
            self._pattern,
            tensors,
            worst_first(found),
            coverage,
            total,
            self._job.bytes_read,
            finished,
        )


def _cost(tensor: Tensor, share: float) -> int:
    return round(tensor.nbytes * share) + (budget.overhead(tensor) if share < 1 else 0)


def _unbound(findings: Sequence[Finding]) -> frozenset[str]:
    return frozenset(
        each.tensor for each in findings if each.tensor and each.check in (QUANTISATION.code, MISSING_SCALE.code)
    )
