"""Opens a checkpoint for a user, with the names that only its meaning can give."""

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.job import Job
from inspector.sources import SourceLike
from inspector.sources.access import Access


def open_named(given: SourceLike, access: Access, job: Job, *, raw: bool = False) -> Checkpoint:
    checkpoint = Checkpoint.open(given, access, job, raw=raw)
    if not any(manifest.parameter_groups for manifest in checkpoint.files.manifests):
        return checkpoint
    from inspector.models import state_names  # Late, because `ls` of a plain model needs none of it.

    return state_names.named(checkpoint)
