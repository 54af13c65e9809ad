"""From what the user named to the steps of one run, in order."""

import io
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from inspector.checkpoint import discovery
from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import names, words
from inspector.core.job import Job
from inspector.errors import AmbiguousSourceError, LimitError, RevisionError, UsageError
from inspector.operations.history import labels
from inspector.sources import address, open_source
from inspector.sources.access import Access
from inspector.sources.base import Source
from inspector.sources.tar import may_be_tar

MOST_STEPS = 2000
_PIN = re.compile(r"\?\w+=[^?]*$")


@dataclass(frozen=True)
class Step:
    """`number` is the one in its name. A copy, such as `last`, is measured but has no place in a trend.

    One that `is_found` lay in the run's folder, and was not named by the user.
    """

    label: str
    source: str
    number: int | None = None
    is_copy: bool = False
    is_found: bool = False


@dataclass(frozen=True)
class Series:
    """`left_out` names the other checkpoints that were found. Commits may hold no new weights, or none at all."""

    steps: tuple[Step, ...]
    left_out: tuple[str, ...] = ()
    of_commits: bool = False


def addresses(given: Iterable[object]) -> list[str]:
    """From Python: strings and paths, or lists of them."""
    found: list[str] = []
    for each in given:
        if isinstance(each, str | os.PathLike):
            found.append(each if isinstance(each, str) else os.path.abspath(os.path.expanduser(each)))
        elif isinstance(each, Checkpoint):
            found.append(each.source)
        elif isinstance(each, Iterable) and not isinstance(each, Mapping | bytes | io.IOBase):
            found += addresses(each)
        else:
            raise UsageError(f"A history is of saved checkpoints. Give their paths, not a {type(each).__name__}.")
    return found


def without_secrets(source: str) -> str:
    """A URL may hold a password or a signature."""
    return re.sub(r"(?i)^\W?(https?://)(?:[^/@]*@)?([^?#]*).*", r"\1\2", source)


def find(sources: Sequence[str], revisions: str | None, commits: bool, access: Access, job: Job) -> Series:
    if not sources:
        raise UsageError("No source was given. Name a run's folder, several checkpoints, or a Hub repo.")
    if revisions or commits:
        series = _on_hub(sources, revisions, commits, access, job)
    elif len(sources) > 1:
        series = _given(sources)
    else:
        with closing(open_source(sources[0], access, job)) as source:
            series = _in_folder(source, job)
    if len(series.steps) > MOST_STEPS:
        raise LimitError(f"That is {len(series.steps):,} steps; the limit is {MOST_STEPS:,}. Name fewer of them.")
    return series


def _in_folder(source: Source, job: Job) -> Series:
    target = source.target
    listing = {} if target and source.has(target, job) else source.listing(target, deep=True)
    sets = discovery.weight_sets(listing)
    # A shard's own number is no step's.
    shards = {file for each in sets if len(each.files) > 1 or each.index for file in (*each.files, each.path)}
    found: dict[tuple[str, str], set[str]] = defaultdict(set)
    for path in listing:
        parts = path.removeprefix(target).strip("/").split("/")
        for depth, part in enumerate(parts[:-1] if path in shards else parts):
            if labels.number(part) is not None:
                found[posixpath.join(target, *parts[:depth]).rstrip("/"), labels.template(part)].add(part)
    holders = {str(each) for weights in sets for each in (weights.path, *PurePosixPath(weights.path).parents)}
    holders |= {str(each) for path in filter(may_be_tar, listing) for each in (path, *PurePosixPath(path).parents)}
    ranks = {
        key: _rank(key[0], members)
        for key, members in found.items()
        if any(posixpath.join(key[0], member) in holders for member in members)
    }
    ranks = {key: rank for key, rank in ranks.items() if len(found[key]) > 1 or not rank[0]}
    if not ranks or not _is_run(min(ranks.values()), [each.folder for each in sets], target):
        discovery.choose(source, job)
        return Series((Step(posixpath.basename(target) or source.title, source.address(target)),))
    best = min(ranks, key=lambda key: (ranks[key], key))
    folder, members = best[0], found[best]
    _refuse_several_runs(source, {key[0] for key, rank in ranks.items() if rank[:3] == ranks[best][:3]})
    members |= {name for name in source.subfolders(folder) if labels.template(name) == best[1]}
    members |= _later(members, {posixpath.basename(path) for path in holders if posixpath.dirname(path) == folder})
    steps = tuple(
        Step(member, source.address(posixpath.join(folder, member)), labels.number(member))
        for member in sorted(members, key=labels.order)
    )
    beside = {path for path in holders if posixpath.dirname(path) in (folder, target)}
    beside -= {".", *(posixpath.join(folder, member) for member in members)}
    others = {
        posixpath.relpath(path, folder or "."): path
        for path in names.natural_sorted(beside)
        if not f"{folder}/".startswith(f"{path}/") and not labels.is_state(posixpath.basename(path))
    }
    ends = {label: path for label, path in others.items() if labels.is_end(posixpath.basename(path))}
    steps += tuple(Step(label, source.address(path), is_copy=True, is_found=True) for label, path in ends.items())
    return Series(steps, tuple(label for label in others if label not in ends))


def _later(members: set[str], beside: set[str]) -> set[str]:
    """Steps after the series that add a word to its name, such as `checkpoint-60-interrupted` or `step=60-v1.ckpt`."""
    newest = max(members, key=labels.order)
    stem = labels.template(newest).rpartition("#")[0] + "#"
    return {
        name
        for name in beside
        if labels.template(name).startswith(stem) and not labels.is_aside(name)
        if (labels.marked_number(name) or 0) > (labels.number(newest) or 0)
    }


def _rank(folder: str, members: set[str]) -> tuple[bool, bool, int, int]:
    """The best series is the least: named as steps, of weights, near the top, and long."""
    one = min(members)
    return labels.marked_number(one) is None, labels.is_aside(one), len(PurePosixPath(folder).parts), -len(members)


def _is_run(rank: tuple[bool, bool, int, int], folders_with_weights: list[str], target: str) -> bool:
    """One checkpoint may hold numbered things too, such as `rng_state_0.pth` or DeepSpeed's `global_step5/`."""
    is_unmarked, is_aside, _, less_length = rank
    return not (is_unmarked and is_aside) and (less_length < -1 or target not in folders_with_weights)


def _refuse_several_runs(source: Source, folders: set[str]) -> None:
    if len(folders) > 1:
        runs = [source.address(folder) for folder in names.natural_sorted(folders)]
        lines = "".join(f"\n  {run}" for run in runs[:50])
        raise AmbiguousSourceError(
            f"{source.title} holds {len(runs):,} runs. Name one:{lines}", tuple((run, None) for run in runs)
        )


def _given(sources: Sequence[str]) -> Series:
    unpinned = [_PIN.sub("", without_secrets(each)) for each in sources]
    # Versions of one object differ in nothing else.
    told = unpinned if len(set(unpinned)) == len(sources) else map(without_secrets, sources)
    paths = [each.replace("\\", "/").replace("@", "/").rstrip("/").split("/") for each in told]
    shortest = min(map(len, paths))
    tail = next((n for n in range(shortest) if len({path[-1 - n] for path in paths}) > 1), 0)
    length = next(
        (n for n in range(tail + 1, shortest + 1) if len({tuple(path[-n:]) for path in paths}) == len(paths)), tail + 1
    )
    named = ["/".join(path[-length : -tail or None]) for path in paths]
    return _ordered([Step(label, source) for label, source in zip(named, sources, strict=True)])


def _ordered(steps: list[Step]) -> Series:
    """A shell sorts 1000 before 200, so numbered steps are sorted. Any others keep their places."""
    is_one_series = len({labels.template(step.label) for step in steps if not labels.is_copy(step.label)}) == 1
    number = labels.number if is_one_series else labels.marked_number
    steps = [replace(step, number=None if labels.is_copy(step.label) else number(step.label)) for step in steps]
    numbered = sorted((step for step in steps if step.number is not None), key=lambda step: labels.order(step.label))
    if len(numbered) < 2:
        return Series(tuple(steps))
    copies = [replace(step, is_copy=True) for step in steps if labels.is_copy(step.label)]
    in_order = iter(numbered)
    placed = [step if step.number is None else next(in_order) for step in steps if not labels.is_copy(step.label)]
    return Series((*placed, *copies))


def _on_hub(sources: Sequence[str], glob: str | None, commits: bool, access: Access, job: Job) -> Series:
    from inspector.sources.hub import revisions

    where = address.parse(sources[0], endpoint=access.endpoint, public=access.public)
    if len(sources) > 1 or not isinstance(where, address.HubAddress) or where.kind == "bucket":
        raise UsageError("Revisions and commits are those of one Hub repo. Name just that, as owner/name.")
    found = (revisions.commits if commits else revisions.named)(where, access, job)
    chosen = [each for each in found if fnmatchcase(each.name, glob or "*")]
    if not chosen:
        known = words.some(names.natural_sorted(each.name for each in found), 8)
        kind = "commit whose title" if commits else "branch or tag that"
        raise RevisionError(f"{where.repo} has no {kind} matches `{glob}`. It has {known}.")
    if commits:
        steps = (Step(each.commit[:7], each.source, _step_in(each.name)) for each in chosen)
        return Series(tuple(steps), of_commits=True)
    by_name = {each.name: Step(each.name, each.source) for each in chosen}
    return _ordered([by_name[name] for name in names.natural_sorted(by_name)])


def _step_in(title: str) -> int | None:
    return None if labels.counts_epochs(title) else labels.marked_number(title)
