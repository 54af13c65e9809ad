"""Follow a training run: measure every step against the one before, and name the first anomaly."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from inspector.core import words
from inspector.core.dtypes import Array
from inspector.core.findings import Rule
from inspector.core.job import Job
from inspector.errors import UsageError
from inspector.models import anatomy
from inspector.operations.check.result import Checked, examined, skipped
from inspector.operations.history import anomalies, files, labels, snapshot, steps, trainer_log
from inspector.operations.history.course import Course
from inspector.operations.history.reading import Options, Reader, Reading
from inspector.operations.history.result import STEPS_FOR_A_TREND, History, HistoryStep, Track
from inspector.operations.history.trainer_log import Logged
from inspector.sources.access import Access

UNREADABLE_LOG = Rule(
    "unreadable-log",
    "note",
    "files",
    "The `trainer_state.json` of a run's newest step cannot be read.",
    "The loss is not shown for that step, and the learning rate cannot explain its updates.",
)
NOT_A_STEP = Rule(
    "not-a-step",
    "note",
    "files",
    "A run's folder holds other checkpoints, such as `best` or an average, which were not read.",
    "Their names do not tell where in the run they belong.",
    "To include one, name it after the steps.",
)

_LOG_SHARE_OF_BUDGET = 10


def follow(
    sources: Sequence[str], revisions: str | None, commits: bool, options: Options, access: Access, job: Job
) -> History:
    series = steps.find(sources, revisions, commits, access, job)
    most_bytes = options.limit and options.limit // _LOG_SHARE_OF_BUDGET
    log, lost_logs = trainer_log.read(series.steps, most_bytes, access, job)
    readings = list(Reader(series, options, access, job).readings())
    _refuse_several_models(readings)
    course = _course(readings, log)
    sizes = np.array([weight.nbytes or weight.numel for weight in course.weights], float)[:, None]
    # A tensor that a step does not have is no gap in the reading.
    total = sum(weight.nbytes or weight.numel for each in readings if each.snapshot for weight in each.snapshot.weights)
    is_whole = all(each.snapshot.is_whole for each in readings if each.snapshot)
    coverage = 1.0 if is_whole else min(float((course.rows["coverage"] * sizes).sum() / total), math.nextafter(1, 0))
    found = [*files.findings(readings), *map(UNREADABLE_LOG.found, lost_logs[:1])]
    if series.left_out:
        found.append(NOT_A_STEP.found(f"Not read, as no step of this run: {words.some(series.left_out, 5)}."))
    summaries = tuple(_summaries(readings, log))
    return History(
        _title(sources, readings),
        options.pattern,
        summaries,
        _tracks(course, np.array([each.snapshot is not None for each in readings], bool)),
        anomalies.find(course, is_whole_model=is_whole and not options.pattern),
        tuple(found),
        log,
        coverage,
        job.bytes_read,
        (files.statement(readings), _of_values(course, coverage)),
    )


def _refuse_several_models(readings: Sequence[Reading]) -> None:
    if not any(each.snapshot for each in readings) and (paths := next((e.unread for e in readings if e.unread), ())):
        raise UsageError(
            f"The steps hold several models: {words.some(paths)}. "
            f"Name the same one in each step; in a shell, as RUN/*/{paths[0]}."
        )


def _title(sources: Sequence[str], readings: Sequence[Reading]) -> str:
    if len(sources) == 1:
        return steps.without_secrets(sources[0])
    return f"{readings[0].step.label} to {readings[-1].step.label}"


def _course(readings: Sequence[Reading], log: Sequence[Logged]) -> Course:
    read = [(each.step, each.snapshot) for each in readings if each.snapshot]
    # The newest step names a tensor, and a copy only those that no step has.
    weights: dict[str, snapshot.Weight] = {}
    for step, each in read:
        own = dict(zip(each.keys, each.weights, strict=True))
        weights |= {key: weight for key, weight in own.items() if not (step.is_copy and key in weights)}
    places = {name: place for place, name in enumerate(weights)}
    rows = snapshot.unread((len(weights), len(read)))
    for column, (_, each) in enumerate(read):
        rows[[places[key] for key in each.keys], column] = each.rows
    return Course(list(weights.values()), [step for step, _ in read], rows, log)


def _tracks(course: Course, was_read: Array) -> tuple[Track, ...]:
    def spread(values: Array, missing: float = np.nan) -> Array:
        table = np.full((len(values), len(was_read)), missing)
        table[:, was_read] = values
        return table

    rows = course.rows
    # Without one finite value a tensor has no size, and no distance from its neighbours.
    is_lost = rows["non_finite"] >= np.round(rows["coverage"] * course.counts[:, None])
    norm, max_abs, update = (np.where(is_lost, np.nan, rows[key]) for key in ("norm", "max_abs", "update"))
    update[:, 1:][is_lost[:, :-1]] = np.nan
    with np.errstate(all="ignore"):
        relative = np.where(update == 0, 0, update / snapshot.earlier_norms(rows))
    figures = (norm, max_abs, update, relative, rows["non_finite"])
    tables = (*map(spread, figures), spread(rows["coverage"], 0))
    return tuple(Track(weight.name, weight.shape, *own) for weight, *own in zip(course.weights, *tables, strict=True))


def _summaries(readings: Sequence[Reading], log: Sequence[Logged]) -> Iterator[HistoryStep]:
    since = None
    for reading in readings:
        step, norm, update = reading.step, None, None
        if reading.snapshot and (rows := _of_weights(reading.snapshot))["coverage"].any():
            with np.errstate(all="ignore"):
                norms_of_each = rows["norm"], rows["update"], snapshot.earlier_norms(rows)
                norm, moved, before = (np.sqrt(np.nansum(each**2)) for each in norms_of_each)
                update = None if np.isnan(rows["update"]).all() else float(moved and moved / before)
            if (rows["non_finite"] > 0).any():
                norm, update = math.nan, None if update is None else math.nan
        is_counted = step.number is not None and not labels.counts_epochs(step.label)
        logged = trainer_log.between(log, since, step.number) if is_counted else []
        norms = [each.grad_norm for each in logged if each.grad_norm is not None]
        figures = logged[-1].loss if logged else None, float(np.max(norms)) if norms else None
        yield HistoryStep(
            step.label,
            step.source,
            step.number,
            reading.problem,
            norm and float(norm),
            update,
            *figures,
        )
        since = since if step.number is None else step.number


def _of_weights(step: snapshot.Snapshot) -> Array:
    """Without buffers, unless there is nothing else: one mask of -1e9 would drown every weight."""
    is_weight = np.array([not anatomy.is_buffer(weight.name) for weight in step.weights], bool)
    return step.rows[is_weight] if is_weight.any() else step.rows


def _unpaired(course: Course) -> Iterator[str]:
    is_read, placed = course.rows["coverage"] > 0, sum(not step.is_copy for step in course.steps)
    for place, step in enumerate(course.steps):
        is_paired = is_read[:, place] & is_read[:, min(place, placed) - 1]
        if place and is_read[:, place].any() and not is_paired.any():
            yield step.label


def _of_values(course: Course, coverage: float) -> Checked:
    placed = [not step.is_copy for step in course.steps]
    updates = int(np.isfinite(course.rows["update"][:, placed]).any(axis=0).sum())
    gaps = [f"{words.percent(coverage)} of the weights' bytes were read"] if coverage < 1 else []
    if len(course.steps) < 2:
        gaps.append(f"a history takes two checkpoints, and {'only one' if course.steps else 'none'} was read")
    elif not updates:
        gaps.append("no tensor was read at two steps in a row")
    elif updates + 1 < STEPS_FOR_A_TREND:
        copies = [step.label for step in course.steps if step.is_copy]
        besides = f" besides {words.some(copies)}" if copies else ""
        gaps.append(f"a trend takes {STEPS_FOR_A_TREND} steps, and there are {updates + 1}{besides}")
    elif not (course.rows["changed"][:, placed] > 0).any():
        gaps.append("no weight changes from the first step to the last, so there is no trend")
    if updates and (unpaired := list(_unpaired(course))):
        gaps.append(f"no tensor of {words.some(unpaired)} could be compared with an earlier step")
    if gaps:
        return skipped("values", "; ".join(gaps))
    return examined("values", "every weight was read at every step, without the optimiser's state")
