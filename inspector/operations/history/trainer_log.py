"""The loss, gradient norm and learning rate that transformers' Trainer logged."""

import posixpath
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from inspector.core.job import Job
from inspector.errors import InspectorError, NotFoundError, is_damage
from inspector.operations.history.steps import Step
from inspector.sources import open_source
from inspector.sources.access import Access
from inspector.sources.documents import parse_object, read_document

_FILES = ("trainer_state.json", "last-checkpoint/trainer_state.json")
_NEWEST_TRIED = 3


@dataclass(frozen=True)
class Logged:
    step: int
    loss: float | None
    grad_norm: float | None
    learning_rate: float | None


def read(
    steps: Sequence[Step], most_bytes: int | None, access: Access, job: Job
) -> tuple[tuple[Logged, ...], list[str]]:
    """Each file holds the whole log so far, so the newest that can be read is enough. Also says why others were not."""
    numbered, problems = [step for step in steps if step.number is not None], list[str]()
    for step in numbered[::-1][:_NEWEST_TRIED]:
        try:
            if log := _beside(step, most_bytes, access, job):
                return log, problems
        except InspectorError as error:
            if is_damage(error):
                problems.append(f"The log of {step.label} is left out: {error}")
            elif not isinstance(error, NotFoundError):
                raise
    return (), problems


def _beside(step: Step, most_bytes: int | None, access: Access, job: Job) -> tuple[Logged, ...]:
    with closing(open_source(step.source, access, job)) as source:
        is_file = source.target and source.has(source.target, job)
        folder = posixpath.dirname(source.target) if is_file else source.target
        for path in (posixpath.join(folder, name) for name in _FILES):
            if source.has(path, job) and (most_bytes is None or source.file(path).size(job) <= most_bytes):
                history = parse_object(path, read_document(source.file(path), access.cache, job)).get("log_history")
                return _entries(history if isinstance(history, list) else [])
    return ()


def _entries(history: list[Any]) -> tuple[Logged, ...]:
    by_step = {
        each["step"]: Logged(each["step"], *(_number(each.get(key)) for key in ("loss", "grad_norm", "learning_rate")))
        for each in history
        if isinstance(each, dict) and type(each.get("step")) is int and 0 <= each["step"] < 10**15 and "loss" in each
    }
    return tuple(by_step[step] for step in sorted(by_step))


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def between(log: Sequence[Logged], start: int | None, stop: int | None) -> Sequence[Logged]:
    """After the step `start`, and up to `stop`."""
    first, last = (0 if end is None else bisect_right(log, end, key=lambda each: each.step) for end in (start, stop))
    return log[first:last]
