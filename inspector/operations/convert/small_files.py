"""An output of only the small files that changed, to be put over the source's."""

import os
import posixpath
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.operations.check.refusals import LOOKED_FOR
from inspector.operations.convert import companions, first_plan, json_edits
from inspector.operations.convert.draft import Compared, Draft, OutputFile
from inspector.operations.convert.mending import Mending
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Change, Plan


def suffice(mending: Mending, options: Options) -> bool:
    """Nothing asks for new weights. Those in another format are converted, unless they are loaded as they are."""
    asks_for_weights = options.renames or options.only or options.dtype or options.shard_bytes or options.config
    if asks_for_weights or options.whole or mending.of_weights or not (options.fix or options.edits):
        return False
    files = mending.checkpoint.files
    files.read_headers()
    if any(each.parser == "safetensors" and each.data_files() for each in files.manifests):
        return False  # The pieces of a distributed save.
    names = map(posixpath.basename, files.chosen)
    return all(
        ".safetensors" in name or LOOKED_FOR.fullmatch(name) or name.endswith((".onnx", "_model.bin")) for name in names
    )


def changed(mending: Mending, options: Options) -> tuple[dict[str, bytes], tuple[Change, ...]]:
    """By their paths in the source."""
    if not options.edits:
        return dict(mending.files), mending.changes
    checkpoint = mending.checkpoint
    is_pipeline = first_plan.is_pipeline(checkpoint)
    before, _ = companions.of(checkpoint, is_pipeline)
    path_of = partial(posixpath.join, root(checkpoint)) if is_pipeline else checkpoint.files.beside
    plan = json_edits.apply(Plan(checkpoint, {}, before, mending.changes), options)
    edited = {path_of(name): data for name, data in plan.files.items() if data is not before.get(name)}
    return {**mending.files, **edited}, plan.changes


def root(source: Checkpoint) -> str:
    """The folder of the source that the output stands for."""
    files = source.files
    if first_plan.is_pipeline(source):
        return files.source.target
    return posixpath.commonpath([posixpath.dirname(path) for path in (*files.chosen, files.beside("config.json"))])


def by_name(source: Checkpoint, files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {path.removeprefix(posixpath.join(root(source), "")): data for path, data in sorted(files.items())}


def draft(source: Checkpoint, files: Mapping[str, bytes], changes: tuple[Change, ...]) -> Draft:
    contents = by_name(source, files)

    def compare(folder: Path, _: Mapping[str, Any]) -> Compared:
        spoilt = tuple(name for name, data in contents.items() if (folder / name).read_bytes() != data)
        return Compared(
            f"{spoilt[0]} differs from what was meant." if spoilt else "Identical to what was meant.", spoilt
        )

    return Draft(tuple(OutputFile.of(*each) for each in contents.items()), changes, compare)


def how_to_use(source: Checkpoint, files: Mapping[str, bytes]) -> str:
    if not files:
        return "Nothing was found that --fix can mend. --whole writes the model all the same."
    where = source.files.source.address(root(source))
    if source.is_remote:
        put = f"Upload them to {where}, or put them over a download of it"
    else:
        put = f"Copy them into {where}" if os.path.isdir(where) else f"Put them over the files of {where}"
    return f"The weights need no change, so these are only the files that do. {put}; --whole writes the complete model."
