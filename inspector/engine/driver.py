"""One pass of a reducer over many subjects: what is cached, what a budget reaches, and where the rest is read."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Generic

from inspector.checkpoint.checkpoint import Checkpoint, link_for
from inspector.core import words
from inspector.engine import budget, prefetch
from inspector.engine.cluster import spreading
from inspector.engine.reducer import Planned, Reducer, Result, Subject
from inspector.engine.resume import ResumeLog
from inspector.engine.sweep import sweep
from inspector.errors import InspectorError


class Driver(Generic[Subject, Result]):
    """Plans when made, and reads in `run`. Results come under their subjects' numbers.

    With a `topic` they are cached, so it must name whatever they depend on besides a subject's name and recipe.
    If the `available` bytes do not cover everything, samples leave the share `spare` of them unspent.
    """

    def __init__(
        self,
        reducer: type[Reducer[Subject, Any, Result]],
        subjects: Mapping[int, Subject],
        checkpoints: Sequence[Checkpoint],
        topic: str | None,
        available: int | None,
        spare: float = 0.0,
    ) -> None:
        self._reducer, self._subjects = reducer, subjects
        self._job, self._link = checkpoints[0].job, link_for(*checkpoints)
        self._log = ResumeLog(topic, checkpoints[0].files.cache, self._job) if topic else None
        self.cached: dict[int, Result] = {}
        if self._log:
            for number, subject in subjects.items():
                if data := self._log.take(reducer.tensors_of(subject), (subject.name, subject.recipe)):
                    self.cached[number] = reducer.result.from_bytes(data)
        todo = {number: each for number, each in subjects.items() if number not in self.cached}
        tensors = {number: reducer.tensors_of(each) for number, each in todo.items()}
        plan = [Planned(number, each, 1.0, each.nbytes) for number, each in todo.items()]
        self._nbytes = sum(each.cost for each in plan)
        if available is not None and self._nbytes + budget.LEAST_OVERHEAD * sum(map(len, tensors.values())) > available:
            costs = [reducer.sampling_cost(each.subject, each.cost) for each in plan]
            overheads = [sum(map(budget.overhead, each)) for each in tensors.values()]
            shares = budget.shares(costs, overheads, int(available * (1 - spare)), self._link.waits)
            self._nbytes = round(sum(map(operator.mul, costs, shares)))
            plan = [
                Planned(each.number, each.subject, share, round(cost * share) + (overhead if share < 1 else 0))
                for each, cost, overhead, share in zip(plan, costs, overheads, shares, strict=True)
                if share
            ]
        self._plan = sorted(plan, key=lambda each: prefetch.place(tensors[each.number][0]))

    def discard(self, numbers: Iterable[int]) -> None:
        """Have these subjects read again next time."""
        with self._log or nullcontext():
            for subject in map(self._subjects.__getitem__, numbers if self._log else ()):
                self._remember(subject, b"")

    def _remember(self, subject: Subject, result: bytes) -> None:
        assert self._log
        self._log.put(self._reducer.tensors_of(subject), (subject.name, subject.recipe), result)

    def run(
        self, announce: Callable[[str], None] | None = None, scheduler: Any = None
    ) -> Iterator[tuple[int, Result | InspectorError]]:
        """For each subject that is not cached and that the budget reaches, its result or why it cannot be read."""
        reducer, plan = self._reducer, self._plan
        sampled = {each.number for each in plan if each.share < 1}
        # Cached subjects count too, so that a resumed job comes to the very same numbers.
        values = sum(each.subject.count * each.share for each in plan)
        values += sum(self._subjects[number].count for number in self.cached)
        compiled = reducer.worth_compiling(values, len(plan) + len(self.cached))
        work = partial(
            sweep, reducer, workers=self._link.workers_for(bool(sampled)), compiled=compiled, among=len(plan)
        )
        label = reducer.label.format(size=words.size(self._nbytes), subjects=words.plural(len(plan), reducer.noun))
        label += f"; {len(self.cached):,} more are cached" if self.cached else ""
        if announce:
            announce(label)
        with self._log or nullcontext(), self._job.phase(label, self._nbytes):
            for number, outcome in spreading.spread(work, plan, self._job, scheduler):
                if self._log and number not in sampled and not isinstance(outcome, InspectorError):
                    self._remember(self._subjects[number], outcome.to_bytes())
                yield number, outcome
