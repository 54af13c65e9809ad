"""Scan a whole model: stream every tensor once, keep none, and say what is wrong."""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint, TensorList
from inspector.core import names, words
from inspector.core.findings import Finding, worst_first
from inspector.engine import budget
from inspector.engine.driver import Driver
from inspector.engine.sweep import UNREADABLE_TENSOR
from inspector.errors import BudgetError, InspectorError, TensorNotFoundError
from inspector.models import anatomy
from inspector.models.authority import Transformers
from inspector.models.text import vocabulary
from inspector.models.training import optimiser_settings
from inspector.operations.check import checker, offers
from inspector.operations.check.result import Check, Checked, examined, skipped
from inspector.operations.scan import archives, channels, positions
from inspector.operations.scan.checks import CHECKS
from inspector.operations.scan.evidence import Evidence
from inspector.operations.scan.profile import Profile, Profiler
from inspector.operations.scan.result import Scan, ScannedTensor


def scan(
    checkpoint: Checkpoint,
    pattern: str | None = None,
    limit: int | None = None,
    announce: Callable[[str], None] | None = None,
    scheduler: Any = None,
    transformers: Transformers | None = None,
) -> Scan:
    """`limit` covers everything that the checkpoint's job has read and will read."""
    *_, result = Scanner(checkpoint, pattern, limit, transformers).run(announce=announce, scheduler=scheduler)
    return result


class Scanner:
    """Reads the headers and runs `check` when made, so that the cost is known before `run`.

    A `check` that was made before is reused.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        pattern: str | None = None,
        limit: int | None = None,
        transformers: Transformers | None = None,
        check: Check | None = None,
    ) -> None:
        self._checkpoint, self._pattern, self._job = checkpoint, pattern or None, checkpoint.job
        checkpoint.files.source.confirm_unchanged()
        checkpoint.files.read_headers()
        self._config = anatomy.settings(checkpoint)
        self._listing: TensorList = checkpoint.listing()
        self._infos = {info.name: info for info in self._listing.tensors}
        renamed = checkpoint.graph_names.listed
        self._chosen = names.matching(self._infos, pattern) or [
            renamed[each] for each in names.matching(renamed, pattern)
        ]
        if pattern and not self._chosen:
            raise TensorNotFoundError(f"No tensor of {checkpoint.title} matches `{pattern}`. List the names with `ls`.")
        available = None if limit is None else budget.left_after_headers(limit, self._job.bytes_read)
        with self._job.limited(available and available // 2):
            self.check = check or checker.check(
                checkpoint, transformers, listing=None if checkpoint.raw else self._listing
            )
            self._optimiser_settings = optimiser_settings.of(checkpoint)
        self._available = None if limit is None else max(limit - self._job.bytes_read, 0)
        self._profiles: dict[str, Profile] = {}
        self._failures: list[Finding] = []
        self._vocabulary = cache(partial(vocabulary.load, checkpoint))

    def run(
        self, live: bool = False, announce: Callable[[str], None] | None = None, scheduler: Any = None
    ) -> Iterator[Scan]:
        """Yields the result; with `live`, also partial results as they grow."""
        checkpoint = self._checkpoint
        with self._job.limited(self._available):
            tensors = dict(enumerate(checkpoint[name] for name in self._chosen if not self._infos[name].problem))
            topic = "profiles" if checkpoint.is_remote else None
            driver = Driver(Profiler, tensors, [checkpoint], topic, self._available)
            self._profiles |= {tensors[number].name: profile for number, profile in driver.cached.items()}
            due = time.monotonic() + 0.5
            for number, outcome in driver.run(announce, scheduler):
                self._record(tensors[number].name, outcome)
                if live and (started := time.monotonic()) > due:
                    yield self.result(finished=False)
                    due = time.monotonic() + max(1, 8 * (time.monotonic() - started))
            self._failures += (failed := self._failed_checksums())
            # The bytes may have been spoilt on the way, so a file that fails is never judged from the cache.
            spoilt = {self._infos[each.tensor].file for each in failed if each.tensor in self._infos}
            driver.discard(number for number, tensor in tensors.items() if tensor.file in spoilt)
            self._checkpoint.files.source.confirm_unchanged()
            yield self.result(finished=True)

    def _record(self, name: str, outcome: Profile | InspectorError) -> None:
        if isinstance(outcome, Profile):
            self._profiles[name] = outcome
        elif not isinstance(outcome, BudgetError):
            self._failures.append(UNREADABLE_TENSOR.found(f"{name} could not be read: {outcome}", name))

    def _failed_checksums(self) -> list[Finding]:
        whole = [name for name, profile in self._profiles.items() if profile.coverage == 1]
        read = {part for name in whole for part in self._infos[name].parts or (name,)}
        everything = len(whole) == len(self._infos) or (not self._pattern and self._available is None)
        return archives.failed_checksums(self._checkpoint, self._profiles, read, everything)

    def result(self, finished: bool) -> Scan:
        checkpoint, finished_profiles = self._checkpoint, dict(self._profiles)
        evidence = Evidence(
            tensors=self._infos,
            profiles=finished_profiles,
            config=self._config,
            aliases=checkpoint.files.aliases(),
            vocabulary=self._vocabulary if not self._job.cancelled else lambda: None,
            parameter_groups=tuple(group for each in checkpoint.files.manifests for group in each.parameter_groups),
            optimiser_settings=self._optimiser_settings,
        )
        found = [
            *self.check.findings,
            *(self._listing.findings if self._checkpoint.raw else ()),
            *self._failures,
            *(finding for check in CHECKS for finding in check(evidence)),
        ]
        found = offers.offered(positions.settled(found, checkpoint), checkpoint) if finished else found
        if self._pattern:
            concerned = {name for finding in found if finding.tensor for name in (finding.tensor, *finding.others)}
            named = set(names.matching(concerned | set(self._chosen), self._pattern)).union(self._chosen)
            found = [each for each in found if not each.tensor or not named.isdisjoint((each.tensor, *each.others))]
        infos = [self._infos[name] for name in self._chosen]
        with_channels = channels.weights(evidence)
        tensors = tuple(
            ScannedTensor(
                info.name,
                info.shape,
                info.kind,
                each.stats if (each := finished_profiles.get(info.name)) else None,
                each.coverage if each else 0.0,
                channels.worst(info, each) if each and info.name in with_channels else None,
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
            (
                *(each for each in self.check.statements if each.aspect != "values"),
                *archives.left_unverified(self._failures),
                _of_values(coverage, finished, self._pattern),
            ),
            channels.recurring((self._infos[name], finished_profiles[name]) for name in with_channels),
        )


def _of_values(coverage: float, finished: bool, pattern: str | None) -> Checked:
    chosen = f" of the tensors matching `{pattern}`" if pattern else ""
    if coverage == 1 and finished:
        return examined("values", f"every value{chosen} was read")
    return skipped("values", f"{words.percent(coverage)} of the bytes{chosen} were read")
