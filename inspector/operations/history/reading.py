"""Goes along a run with two steps open at a time, reading only what is neither cached nor known by its hash."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import RESULTS_VERSION, Tensor
from inspector.core import words
from inspector.core.job import Job
from inspector.engine.driver import Driver
from inspector.errors import (
    AmbiguousSourceError,
    BudgetError,
    ChangedError,
    InspectorError,
    NotFoundError,
    NoWeightsError,
    TensorNotFoundError,
    UsageError,
    is_damage,
)
from inspector.operations.history import pairing
from inspector.operations.history import snapshot as snapshots
from inspector.operations.history.motion import Motion, Pair, Tracker
from inspector.operations.history.saved import Config, Saved
from inspector.operations.history.snapshot import Snapshot
from inspector.operations.history.steps import Series, Step
from inspector.sources.access import Access

_TOPIC = f"history 8 {RESULTS_VERSION}"
_HEADER_MARGIN = 1.1


@dataclass(frozen=True)
class Reading:
    """A step's snapshot, or else why it has none. `unread` names the other models that it holds."""

    step: Step
    snapshot: Snapshot | None
    problem: str | None = None
    unread: tuple[str, ...] = ()
    config: Config | None = None


@dataclass(frozen=True)
class Options:
    """`limit` covers everything that the job has read and will read. `on_open` is shown each checkpoint."""

    pattern: str | None = None
    limit: int | None = None
    announce: Callable[[str], None] | None = None
    on_open: Callable[[Checkpoint], None] | None = None
    scheduler: Any = None


class Reader:
    def __init__(self, series: Series, options: Options, access: Access, job: Job) -> None:
        self._series, self._options, self._access, self._job = series, options, access, job
        self._before: tuple[Saved, Snapshot] | None = None
        self._progress = ExitStack()
        self._is_planned = False
        self._allowance: int | None = None
        """For each step's values. It is the same for all, so that they sample the same windows."""

    def readings(self) -> Iterator[Reading]:
        steps = self._series.steps
        try:
            with self._progress:
                for place, step in enumerate(steps):
                    if reading := self._reading(step, len(steps) - place):
                        yield reading
        finally:
            if self._before:
                self._before[0].close()

    def _reading(self, step: Step, steps_left: int) -> Reading | None:
        """None for a commit that brings no new weights."""
        of_commits = self._series.of_commits
        try:
            saved = Saved(step, self._options.pattern, self._access, self._job)
        except NotFoundError:
            if of_commits:
                return None
            raise
        step = replace(step, source=saved.source.address(saved.source.target))
        with ExitStack() as unless_kept:
            unless_kept.callback(saved.close)
            try:
                snapshot, config = self._snapshot(saved, steps_left), saved.config
                if self._options.on_open:
                    self._options.on_open(saved.checkpoint)
            except InspectorError as error:
                if isinstance(error, NoWeightsError) and of_commits:
                    return None
                if isinstance(error, AmbiguousSourceError):
                    return _of_several_models(step, error)
                # The trainer may be writing the newest step at this moment.
                is_newest = all(each.is_copy for each in self._series.steps[::-1][: steps_left - 1])
                is_being_written = isinstance(error, ChangedError) and is_newest and self._before_is_unchanged()
                if is_damage(error) or is_being_written or isinstance(error, NoWeightsError):
                    return Reading(step, None, str(error).partition("\n")[0])
                raise
            if self._before and of_commits and snapshot.is_whole and _is_repeat(snapshot):
                return None
            unless_kept.pop_all()
        if self._before:
            self._before[0].close()
            if snapshot.weights == self._before[1].weights:
                snapshot = replace(snapshot, weights=self._before[1].weights)
        self._before = saved, snapshot
        return Reading(step, snapshot, unread=saved.further_models, config=config)

    def _before_is_unchanged(self) -> bool:
        if self._before:
            self._before[0].source.confirm_unchanged()
        return True

    def _snapshot(self, saved: Saved, steps_left: int) -> Snapshot:
        before, cache = self._before, self._access.cache
        if before and saved.layout == before[0].layout and saved.holds(before[1].files):
            return before[1].repeated()
        own_files = saved.identities(inner for _, paths in saved.layout for inner in paths)
        key = repr((_TOPIC, self._options.pattern, saved.layout, own_files, before and before[1].files))
        may_cache = all(own_files.values()) and (not before or all(before[1].files.values()))
        if may_cache and (data := cache.get(key)) and saved.holds((cached := Snapshot.from_bytes(data)).files):
            return cached
        snapshot = self._measure(saved, steps_left)
        if may_cache and snapshot.is_whole:
            cache.put(key, snapshot.to_bytes())
        return snapshot

    def _measure(self, saved: Saved, steps_left: int) -> Snapshot:
        job, options, started = self._job, self._options, self._job.bytes_read
        tensors = saved.tensors
        header_bytes, files = job.bytes_read - started, saved.files_read()
        if not (tensors or saved.empty or (options.pattern and saved.checkpoint.listing().tensors)):
            raise NoWeightsError(f"{saved.choice[0].path} holds no weights of a model.")
        if options.pattern and not tensors and not self._before:
            raise TensorNotFoundError(f"No weight matches `{options.pattern}`. List the names with `ls`.")
        before, keys = self._before[0].tensors if self._before else {}, pairing.keys(tensors)
        earlier = {key: before[name] for name, key in pairing.keys(before).items()}
        if not self._is_planned:
            self._plan(saved, steps_left, header_bytes)
        rows, pairs = snapshots.unread(len(tensors)), {}
        known = self._same_by_hash(saved, files)
        for number, (name, tensor) in enumerate(tensors.items()):
            if name in known:
                rows[number] = known[name]
            elif not tensor.info.problem:
                pairs[number] = Pair(tensor, _comparable(earlier.get(keys[name]), tensor))
        for number, motion in self._motions(saved, pairs):
            rows[number] = snapshots.row_of(motion, pairs[number].count, pairs[number].before is not None)
        saved.source.confirm_unchanged()
        return Snapshot(saved.weights, rows, files, not saved.checkpoint.has_all_files, saved.empty, saved.flaws)

    def _motions(self, saved: Saved, pairs: dict[int, Pair]) -> Iterator[tuple[int, Motion]]:
        job, limit, available = self._job, self._options.limit, self._allowance
        if available is not None and limit is not None:
            available = min(available if self._before else available // 2, max(limit - job.bytes_read, 0))
        checkpoints = [saved.checkpoint, *([self._before[0].checkpoint] if self._before else [])]
        topic = _TOPIC if saved.source.remote else None
        with job.limited(available):
            driver = Driver(Tracker, pairs, checkpoints, topic, available)
            yield from driver.cached.items()
            for number, outcome in driver.run(scheduler=self._options.scheduler):
                if isinstance(outcome, Motion):
                    yield from [(number, outcome)] if outcome.count else []
                elif not isinstance(outcome, BudgetError):
                    raise outcome

    def _same_by_hash(self, saved: Saved, files: dict[str, str | None]) -> dict[str, Any]:
        """The rows of the tensors whose shards have not changed."""
        if not self._before:
            return {}
        before, snapshot = self._before
        same = {inner for inner, known in files.items() if known and known == snapshot.files.get(inner)}
        if not same:
            return {}
        rows = dict(zip((weight.name for weight in snapshot.weights), snapshot.repeated().rows, strict=True))
        return {
            name: rows[name]
            for name, tensor in saved.tensors.items()
            if name in rows and tensor.recipe == before.tensors[name].recipe
            if (paths := saved.paths_of(tensor)) == before.paths_of(before.tensors[name]) and same.issuperset(paths)
        }

    def _plan(self, saved: Saved, steps_left: int, header_bytes: int) -> None:
        """At the first step that must be read, which the rest are taken to resemble."""
        self._is_planned, limit = True, self._options.limit
        reads = 2 * steps_left - (0 if self._before else 1)
        total = reads * sum(tensor.nbytes for tensor in saved.tensors.values())
        if limit is not None:
            headers = self._job.bytes_read + round(_HEADER_MARGIN * header_bytes * (steps_left - 1))
            if headers > limit:
                raise UsageError(
                    f"A budget of {words.size(limit)} is too small for the steps' headers, "
                    f"which take about {words.size(headers)}. Raise it, or name fewer steps."
                )
            self._allowance, total = 2 * (limit - headers) // reads, min(total, limit - headers)
        label = f"Reading up to {words.size(total)} in {words.plural(steps_left, 'step')}"
        if done := len(self._series.steps) - steps_left:
            label += f"; {done:,} more needed no reading"
        if self._options.announce:
            self._options.announce(label)
        self._progress.enter_context(self._job.phase(label, total, whole=True))


def _of_several_models(step: Step, error: AmbiguousSourceError) -> Reading:
    paths = tuple(source.replace("\\", "/").rpartition(f"{step.label}/")[2] for source, _ in error.choices)
    return Reading(step, None, f"It holds several models: {words.some(paths)}.", paths)


def _comparable(before: Tensor | None, now: Tensor) -> Tensor | None:
    if before is None or before.info.problem:
        return None
    return before if before.shape == now.shape or pairing.has_grown(before.shape, now.shape) else None


def _is_repeat(snapshot: Snapshot) -> bool:
    return bool((snapshot.rows["changed"] == 0).all())
