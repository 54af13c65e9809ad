"""From a draft of any format to its place on disk: room, resuming, writing, comparing and publishing."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import words
from inspector.core.job import Job
from inspector.errors import OutputError
from inspector.operations.convert import destination
from inspector.operations.convert.draft import Draft, OutputFile, RefusedError
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Change
from inspector.operations.convert.result import Conversion, Written
from inspector.operations.convert.staging import Stage

_AT_ONCE = 2
_WORTH_A_THREAD = 32 << 20


def deliver(
    draft: Draft, path: Path, sources: Sequence[Checkpoint], options: Options, announce: Callable[[str], None]
) -> Conversion:
    """`sources` are all the checkpoints that it is made from. `announce` is told the size before any is written."""
    stage, job = Stage(path), sources[0].job
    destination.refuse_source(path, *sources)
    destination.refuse_taken(path, draft, options.force)
    destination.require_room(path, sum(file.nbytes for file in draft.files) - stage.held_bytes())

    def outcome(resumed: Collection[str], observed: tuple[Change, ...], verdict: str | None) -> Conversion:
        files = tuple(Written(file.name, file.nbytes, file.name in resumed) for file in draft.files)
        changes = (*draft.changes, *observed)
        return Conversion(sources[0].source, path, changes, files, options.dry_run, comparison=verdict)

    if options.dry_run:
        finished = stage.finished(draft.files)
        return outcome(finished, draft.review(finished), None)
    with stage.entered():
        finished = stage.finished(draft.files)
        stage.keep_only([file for file in draft.files if file.name in finished])
        todo = [file for file in draft.files if file.name not in finished]
        label = f"Writing {words.size(sum(file.nbytes for file in todo))} to {path}"
        announce(label + (f", after {words.plural(len(finished), 'finished shard')}" if finished else ""))
        try:
            with job.phase(label, sum(file.reads for file in todo), whole=True):
                notes = finished | _written(todo, stage, job)
            observed = draft.review(notes)
        except RefusedError:
            stage.keep_only([])
            raise
        verdict = _compared(draft, stage, notes) if options.compare else None
        for source in sources:
            source.files.source.confirm_unchanged()
        job.check()
        # Someone else may have taken the name during a long write.
        destination.refuse_taken(path, draft, options.force)
        stage.publish(None if draft.is_folder else draft.files[0].name)
    return outcome(finished, observed, verdict)


def _written(files: Sequence[OutputFile], stage: Stage, job: Job) -> dict[str, Any]:
    """Large plain copies go side by side, since the system lets only one thread write to each file."""
    copies = [file for file in files if file.is_serial and file.nbytes >= _WORTH_A_THREAD]
    turns = threading.Semaphore(_AT_ONCE)

    def write(file: OutputFile) -> tuple[str, Any]:
        with turns:
            job.check()
            return file.name, stage.write(file)

    try:
        notes = dict(job.map(write, copies, _AT_ONCE))
    finally:
        # After a failure the other thread is still stopping, and must not touch the stage once it is left.
        for _ in range(_AT_ONCE):
            turns.acquire()
        turns.release(_AT_ONCE)
    return notes | {file.name: stage.write(file) for file in files if file.name not in notes}


def _compared(draft: Draft, stage: Stage, notes: Mapping[str, Any]) -> str:
    """Before the output appears, so that a wrong one never does."""
    compared = draft.compare(stage.folder, notes)
    for file in draft.files:
        if file.name in compared.spoilt:
            stage.discard(file)
    if compared.spoilt:
        raise OutputError(
            f"{compared.verdict} Nothing was put at {stage.destination}. Check the disk, and run this again."
        )
    return compared.verdict
