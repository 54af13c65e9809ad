"""`--fix`: find the remedies that the rules have settled, and carry out those that need only small files."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import TensorInfo
from inspector.core.findings import Finding
from inspector.core.mends import Mend
from inspector.models import anatomy
from inspector.models.authority import Transformers
from inspector.models.opening import open_named
from inspector.operations.check import checker, json_repair
from inspector.operations.convert import json_keys, reindexing
from inspector.operations.convert.edits import shown
from inspector.operations.convert.plan import Change, json_bytes
from inspector.sources.documents import parse_object
from inspector.sources.overlay import Overlay

_MOST_ROUNDS = 6


@dataclass(frozen=True)
class Mending:
    """`checkpoint` is the source as it is with `files`, which are under their paths in it."""

    checkpoint: Checkpoint
    files: Mapping[str, bytes] = field(default_factory=dict)
    changes: tuple[Change, ...] = ()
    findings: tuple[Finding, ...] = ()
    """What is still found with those files."""

    @property
    def of_weights(self) -> list[Finding]:
        """The findings whose mends need the weights to be written again."""
        return [each for each in self.findings if each.fix and each.mend and not each.mend.is_small]


def of(source: Checkpoint, transformers: Transformers | None = None, with_values: bool = True) -> Mending:
    """One fault may hide another, as a config that does not parse does, so each round checks the last one's result."""
    mending = Mending(source)
    with nullcontext(transformers) if transformers else Transformers() as authority:
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            check = checker.check(mending.checkpoint, authority)
            mends = _next_mends(check.findings)
            if not mends or not rounds_left:
                break
            for mend in mends:
                mending = _carried_out(mending, mend)
            mending = replace(mending, checkpoint=overlaid(source, mending.files))
    findings = check.findings
    if with_values and any(anatomy.is_float(info) for info in _ids(mending.checkpoint)):
        from inspector.operations.scan.scanner import Scanner

        *_, scan = Scanner(mending.checkpoint.as_stored(False), "*_ids", None, check=check).run()
        findings += tuple(each for each in scan.findings if each.aspect == "values")
    return replace(mending, findings=findings)


def overlaid(source: Checkpoint, files: Mapping[str, bytes]) -> Checkpoint:
    return open_named(Overlay(source.files.source, files), source.access, source.job)


def _ids(checkpoint: Checkpoint) -> Iterator[TensorInfo]:
    return (info for info in checkpoint.as_stored().listing().tensors if info.name.endswith("_ids"))


def _next_mends(findings: Sequence[Finding]) -> list[Mend]:
    """What was judged without a file that does not parse must be judged again with it."""
    mends = list(dict.fromkeys(each.mend for each in findings if each.fix and each.mend and each.mend.is_small))
    first = [each for each in mends if each.action == "reparse"]
    return first or list({(each.file, each.keys): each for each in mends}.values())


def _carried_out(mending: Mending, mend: Mend) -> Mending:
    if mend.action == "reindex":
        files, changes = reindexing.indexes(mending.checkpoint)
    else:
        path = mending.checkpoint.files.beside(mend.file)
        content, changes = _mended_file(mending, mend, path)
        files = {path: content}
    return replace(mending, files={**mending.files, **files}, changes=(*mending.changes, *changes))


def _mended_file(mending: Mending, mend: Mend, path: str) -> tuple[bytes, list[Change]]:
    def read(name: str) -> bytes | None:
        beside = posixpath.join(posixpath.dirname(path), name)
        return mending.files.get(beside) or mending.checkpoint.files.read(beside)

    data = read(mend.file)
    if mend.action == "reparse":
        message = f"Rewrote {mend.file} as strict JSON in plain UTF-8; its values are the same."
        return json_repair.repaired(data or b"") or data or b"", [Change("fix", message)]
    if data is None:
        document = json_keys.generation_of(parse_object(json_keys.CONFIG, read(json_keys.CONFIG) or b"{}"))
    else:
        document = parse_object(mend.file, data)
    changes = [Change("fix", message) for message in _edit(document, mend)]
    return json_bytes(document), changes


def _edit(document: dict[str, Any], mend: Mend) -> Iterable[str]:
    for *outer, last in mend.keys:
        holder, key = document, ".".join([*outer, last])
        for name in outer:
            holder = inner if isinstance(inner := holder.get(name), dict) else {}
        if mend.action == "set":
            old, holder[last] = holder.get(last), list(mend.value) if isinstance(mend.value, tuple) else mend.value
            yield f"Set {key} in {mend.file} to {shown(holder[last])}; it was {shown(old)}."
        elif last in holder:
            yield f"Removed {key} from {mend.file}; it was {shown(holder.pop(last))}."
