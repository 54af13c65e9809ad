"""A checkpoint in one line, from the headers that have been read so far."""

import re
from collections import Counter
from dataclasses import dataclass

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.names import is_auxiliary
from inspector.models.training.training_state import is_state


@dataclass(frozen=True)
class Headline:
    """`parameters` is None, and `dtypes` empty, until every header is read."""

    title: str
    architecture: str | None
    parameters: int | None
    dtypes: tuple[str, ...]
    tensors: int
    files: int
    nbytes: int | None
    commit: str | None
    synthetic: bool


def architecture(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    listed = config.get("architectures")
    first = listed[0] if isinstance(listed, list) and listed else None
    name = first or config.get("_class_name") or config.get("peft_type") or config.get("model_type")
    name = name or (checkpoint.files.settings or {}).get("model_type")
    return re.sub(r"(?<=.)(For[A-Z]\w+|(LMHead)?Model)$", "", name)[:60] if isinstance(name, str) else None


def is_parameter(name: str) -> bool:
    """Neither what quantisation adds nor the state of a training run."""
    return not (is_auxiliary(name) or is_state(name))


def headline(checkpoint: Checkpoint) -> Headline:
    files, source = checkpoint.files, checkpoint.files.source
    shares: Counter[str] = Counter()
    if files.all_read:
        repeats = files.aliases()
        for info in filter(None, map(checkpoint.known_info, checkpoint.names)):
            is_counted = info.name not in repeats and is_parameter(info.name)
            shares[info.kind.partition(",")[0]] += info.numel if is_counted else 0
    sizes = {manifest.file: manifest.size for manifest in files.manifests}
    external = {file for each in files.manifests for file in each.data_files()} - sizes.keys()
    known = [source.known_size(file) for file in external]
    known += [sizes.get(file, source.known_size(file)) for file in (sizes if files.all_read else files.shards)]
    return Headline(
        title=source.title,
        architecture=architecture(checkpoint),
        parameters=shares.total() if files.all_read else None,
        dtypes=tuple(dtype for dtype, count in shares.most_common(3) if count * 100 >= shares.total()),
        tensors=len(checkpoint),
        files=len(files.shards),
        nbytes=None if None in known else sum(size or 0 for size in known),
        commit=source.commit,
        synthetic=source.synthetic,
    )
