"""Opens a checkpoint for a user, with the names that only its meaning can give."""

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.job import Job
from inspector.errors import NoWeightsError
from inspector.sources import SourceLike, open_source
from inspector.sources.access import Access


def open_named(given: SourceLike, access: Access, job: Job, *, raw: bool = False) -> Checkpoint:
    source = open_source(given, access, job)
    try:
        checkpoint = Checkpoint.open(source, access, job, raw=raw)
    except NoWeightsError:
        from inspector.sources.tar.source import only_tar_in

        if not (archive := only_tar_in(source, access, job)):
            raise
        checkpoint = Checkpoint.open(archive, access, job, raw=raw)
    if not any(manifest.parameter_groups for manifest in checkpoint.files.manifests):
        return checkpoint
    from inspector.models.training import state_names  # Late, because `ls` of a plain model needs none of it.

    return state_names.named(checkpoint)
