"""A plan as the files of a folder that transformers loads, or as one safetensors file."""

import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, BinaryIO

from inspector.core import words
from inspector.core.job import Job
from inspector.errors import UsageError
from inspector.operations.convert import casting, copying, layout, streaming, verifying
from inspector.operations.convert.casting import Loss
from inspector.operations.convert.draft import Draft, OutputFile, key_for
from inspector.operations.convert.layout import Shard
from inspector.operations.convert.options import SHARD_BYTES, Options
from inspector.operations.convert.plan import Change, Component, Plan, Planned

_Note = dict[str, dict[str, Any]]
"""By tensor: under `losses` what its cast lost, and under `sums` the checksum of what a remote source gave."""


def draft(plan: Plan, options: Options) -> Draft:
    shards: list[Shard] = []
    small = dict(plan.files)
    for component in plan.components:
        is_adapter = component.stem == "adapter_model"
        own = layout.shards_of(plan, component, options.shard_bytes or (sys.maxsize if is_adapter else SHARD_BYTES))
        if is_adapter and len(own) > 1:
            raise UsageError("PEFT loads an adapter only from one file. Leave out --shard-size.")
        shards += own
        small |= layout.index_of(component, own)
    if len(shards) != len(plan.source.files.shards) and max(len(shards), len(plan.source.files.shards)) > 1:
        largest = words.size(max(shard.nbytes for shard in shards))
        plan = plan.noting("shards", f"Made {words.plural(len(shards), 'shard')}, the largest of {largest}.")
    return _draft(plan, shards, small, options)


def draft_of_one_file(plan: Plan, name: str, options: Options) -> Draft:
    if options.shard_bytes:
        raise UsageError("A .safetensors file is one shard. Leave out --shard-size, or name a folder with -o.")
    if options.edits or options.config:
        raise UsageError("A .safetensors file has no JSON files. For --set or --config, name a folder with -o.")
    if plan.files:
        message = f"Left behind {words.some(list(plan.files))}. Name a folder with -o to keep such files."
        plan = replace(plan, changes=tuple(each for each in plan.changes if each.kind != "settings"))
        plan = plan.noting("files", message, plan.files)
    (shard,) = layout.shards_of(plan, Component(), sys.maxsize)
    return replace(_draft(plan, [replace(shard, path=name)], {}, options), is_folder=False)


def _draft(plan: Plan, shards: Sequence[Shard], small: Mapping[str, bytes], options: Options) -> Draft:
    writer = _Writer(shards, plan.source.job, options.force)
    files = (*map(writer.file_for, shards), *(OutputFile.of(*each) for each in sorted(small.items())))
    compare = partial(verifying.compare, shards, small, plan.source)
    return Draft(files, plan.changes, compare, review=writer.review)


@dataclass(frozen=True)
class _Writer:
    shards: Sequence[Shard]
    job: Job
    force: bool

    def file_for(self, shard: Shard) -> OutputFile:
        tensors = [each.tensor for each in shard.tensors.values()]
        recipes = [(each.recipe, [file.name for file in each.files]) for each in tensors]
        origins = dict.fromkeys(file for each in tensors for file in each.files)
        key = key_for((shard.header, recipes), origins, self.job)
        reads = sum(each.nbytes for each in tensors)
        is_copy = all(map(copying.place_of, shard.tensors.values()))
        return OutputFile(shard.path, shard.nbytes, partial(self._write, shard), key, reads, is_serial=is_copy)

    def _write(self, shard: Shard, file: BinaryIO) -> _Note:
        losses: dict[str, Loss] = {}
        sums: dict[str, int] = {}
        file.write(shard.header)
        for is_verbatim, run in groupby(shard.tensors.items(), key=lambda item: bool(copying.place_of(item[1]))):
            tensors = dict(run)
            if is_verbatim:
                copying.copy(tensors.values(), file, self.job)
                continue
            # Comparing with the source itself would mean downloading it twice.
            remote = {name for name, each in tensors.items() if any(one.link.waits for one in each.tensor.files)}
            for name, data, loss in streaming.chunks(tensors, self.job):
                file.write(data)
                if name in remote:
                    sums[name] = zlib.crc32(data, sums.get(name, 0))
                if any(loss):
                    losses[name] = loss.plus(losses.get(name, Loss()))
        note: _Note = {"losses": {name: each for name, each in losses.items() if each.overflowed or each.flushed}}
        if not self.force and any(each.is_harmful for each in losses.values()):
            # Raises, with the tensors of the later shards named too.
            earlier: dict[str, _Note] = {each.path: {"losses": {}} for each in self.shards if each.path < shard.path}
            self.review(earlier | {shard.path: note})
        return note | {"sums": sums}

    def review(self, notes: Mapping[str, _Note]) -> tuple[Change, ...]:
        """Reads the tensors of shards that have no note, if their cast can lose anything."""
        losses: dict[str, Loss] = {}
        risky: dict[str, Planned] = {}
        unread: dict[str, Planned] = {}
        for shard in self.shards:
            for name, each in shard.tensors.items():
                if casting.can_lose(each.tensor.full.dtype, each.dtype):
                    risky[shard.prefix + name] = each
                    if shard.path not in notes:
                        unread[shard.prefix + name] = each
                    elif counts := notes[shard.path]["losses"].get(name):
                        losses[shard.prefix + name] = Loss(*counts)
        if unread:
            with self.job.phase("Trying the cast", sum(each.tensor.nbytes for each in unread.values())):
                for name, _, loss in streaming.chunks(unread, self.job):
                    losses[name] = loss.plus(losses.get(name, Loss()))
        return casting.judged(losses, risky[next(iter(losses))].dtype, self.force) if losses else ()
