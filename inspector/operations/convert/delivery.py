"""From a draft of any format to its place on disk: room, resuming, writing, comparing and publishing."""

from collections.abc import Callable, Sequence
from pathlib import Path

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import words
from inspector.errors import OutputError
from inspector.operations.convert import destination
from inspector.operations.convert.draft import Draft
from inspector.operations.convert.options import Options
from inspector.operations.convert.result import Conversion, Written
from inspector.operations.convert.staging import Stage


def deliver(
    draft: Draft, path: Path, sources: Sequence[Checkpoint], options: Options, announce: Callable[[str], None]
) -> Conversion:
    """`sources` are all the checkpoints that it is made from. `announce` is told the size before any is written."""
    stage, job = Stage(path), sources[0].job
    destination.refuse_source(path, *sources)
    destination.refuse_taken(path, draft.is_folder, options.force)
    total, verdict = sum(file.nbytes for file in draft.files), None
    if options.dry_run:
        notes = stage.finished(draft.files)
        resumed = set(notes)
        destination.require_room(path, total - stage.held_bytes())
    else:
        with stage.entered():
            notes = stage.finished(draft.files)
            resumed = set(notes)
            destination.require_room(path, total - stage.held_bytes())
            stage.keep_only([file for file in draft.files if file.name in resumed])
            todo = [file for file in draft.files if file.name not in resumed]
            label = f"Writing {words.size(sum(file.nbytes for file in todo))} to {path}"
            announce(label + (f", after {words.plural(len(resumed), 'finished shard')}" if resumed else ""))
            with job.phase(label, sum(file.reads for file in todo), whole=True):
                notes |= {file.name: stage.write(file) for file in todo}
            if options.compare:
                compared = draft.compare(stage.folder, notes)
                verdict = compared.verdict
                for file in draft.files:
                    if file.name in compared.spoilt:
                        stage.discard(file)
                if compared.spoilt:
                    raise OutputError(f"{verdict} Nothing was put at {path}. Check the disk, and run this again.")
            for source in sources:
                source.files.source.confirm_unchanged()
            # Someone else may have taken the name during a long write.
            destination.refuse_taken(path, draft.is_folder, options.force)
            stage.publish(None if draft.is_folder else draft.files[0].name)
    files = tuple(Written(file.name, file.nbytes, file.name in resumed) for file in draft.files)
    return Conversion(sources[0].source, path, draft.changes, files, options.dry_run, comparison=verdict)
