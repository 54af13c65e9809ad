"""GGUF to GGUF. All else that involves the format is llama.cpp's job."""

import posixpath
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import words
from inspector.core.findings import Finding
from inspector.core.manifest import Manifest
from inspector.errors import FormatError, UsageError
from inspector.formats.checks import DUPLICATE_KEY, TRAILING_BYTES
from inspector.formats.gguf import header
from inspector.formats.gguf.fields import Metadata
from inspector.formats.gguf.header import Description, RawHeader
from inspector.operations.convert import gguf_copy, gguf_edits
from inspector.operations.convert.draft import Draft, OutputFile
from inspector.operations.convert.edits import Edit
from inspector.operations.convert.gguf_copy import Stretch
from inspector.operations.convert.gguf_edits import ALIGNMENT, Keys
from inspector.operations.convert.options import Options

_USUAL_ALIGNMENT = 32
_PART_NAME = re.compile(r".+-\d{3,}-of-\d{3,}\.gguf", re.IGNORECASE)
_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")


@dataclass(frozen=True)
class _Part:
    name: str
    keys: Keys
    tensors: tuple[tuple[Description, Stretch], ...]
    trailing: tuple[Stretch, ...]


def is_gguf(source: Checkpoint) -> bool:
    files = source.files
    if not files.manifests and any(name.lower().endswith(".gguf") for name in files.shards):
        files.read_headers()
    return any(manifest.format == "gguf" for manifest in files.manifests)


def refuse_other_jobs(source: Checkpoint, path: Path, options: Options, has_adapter: bool) -> None:
    wants_gguf = path.suffix.lower() == ".gguf"
    if not is_gguf(source):
        if wants_gguf:
            raise UsageError(
                "Making a GGUF is llama.cpp's job: run `python convert_hf_to_gguf.py FOLDER --outfile model.gguf` in "
                "its repository, and `diff` the result with the folder. If that folder is yet to be made, give -o a "
                "folder's name."
            )
        return
    others = (
        (options.dtype, "Changing a GGUF's types is llama.cpp's job: run `llama-quantize IN.gguf OUT.gguf F16`."),
        (
            options.shard_bytes,
            "Splitting a GGUF is llama.cpp's job: run `llama-gguf-split --split-max-size 5G IN OUT`.",
        ),
        (has_adapter, "Merging into a GGUF is llama.cpp's job: run `llama-export-lora -m BASE --lora LORA -o OUT`."),
        (options.renames or options.only, "A GGUF's tensors are copied as they are. Leave out --rename and --only."),
        (options.config, "A GGUF holds its own settings. Leave out --config, and change them with --set."),
    )
    if refusal := next((message for asked, message in others if asked), None):
        raise UsageError(refusal)
    if not wants_gguf and not (len(source.files.shards) > 1 and (options.edits or options.fix)):
        raise UsageError(
            "A GGUF is written only as a GGUF: end -o with .gguf. Converting between GGUF and other formats is "
            "llama.cpp's job, and its convert_hf_to_gguf.py goes one way, so start from the original model. "
            "transformers can also load a GGUF, with from_pretrained(FOLDER, gguf_file=NAME)."
        )
    if _PART_NAME.fullmatch(path.name):
        raise UsageError(f"{path.name} names one part. Give -o NAME.gguf for one file, or a folder to keep the parts.")


def draft(source: Checkpoint, path: Path, options: Options, mended: Sequence[Finding]) -> Draft:
    """A split GGUF keeps its parts in a folder, and is joined if `path` is a file."""
    _refuse_damaged(source)
    trims = any(finding.check == TRAILING_BYTES.code for finding in mended)
    parts = [_part(source, manifest) for manifest in source.files.manifests]
    first, is_folder = parts[0], path.suffix.lower() != ".gguf"
    keys = gguf_edits.apply(first.keys, _as_edits(mended), "fix")
    keys = gguf_edits.apply(keys, options.edits)
    if trims:
        count = sum(each.length for part in parts for each in part.trailing)
        keys = keys.noting("fix", f"Left out {words.plural(count, 'trailing byte')}.")
    if len(parts) > 1 and not is_folder:
        keys = _joining(keys, parts)

    def file(name: str, own: Keys, held: Sequence[_Part]) -> OutputFile:
        tensors = [each for part in held for each in part.tensors]
        trailing = [] if trims else [each for part in held for each in part.trailing]
        alignment = own.values.get(ALIGNMENT, _USUAL_ALIGNMENT)
        return gguf_copy.output_file(name, own.encoding, own.pairs, alignment, tensors, trailing, source.job)

    if is_folder:
        files = [file(part.name, keys if part is first else part.keys, [part]) for part in parts]
    else:
        files = [file(path.name, keys, parts)]
    return Draft(tuple(files), keys.changes, partial(gguf_copy.compare, job=source.job), is_folder)


def _refuse_damaged(source: Checkpoint) -> None:
    for finding in source.as_stored().findings:
        if finding.severity == "error" or finding.check == DUPLICATE_KEY.code:
            raise FormatError(f"{source.title} cannot be copied faithfully. {finding.message}")
    manifests = source.files.manifests
    count = manifests[0].metadata.get("split.count")
    numbers = [manifest.metadata.get("split.no") for manifest in manifests]
    if (len(manifests) > 1 or (type(count) is int and count > 1)) and (count, numbers) != (
        len(manifests),
        list(range(len(manifests))),
    ):
        raise FormatError(f"The parts of {source.title} are not all there under their own names. `check` says more.")


def _as_edits(mended: Sequence[Finding]) -> list[Edit]:
    mends = dict.fromkeys(each.mend for each in mended if each.mend and each.mend.keys)
    return [Edit(each.keys[0][0], each.value, kind="u32" if type(each.value) is int else "f32") for each in mends]


def _joining(keys: Keys, parts: Sequence[_Part]) -> Keys:
    if any(part.keys.encoding != keys.encoding for part in parts):
        raise FormatError("The parts differ in their version or byte order, so they are not of one model.")
    for key in _SPLIT_KEYS:
        keys = keys.without(key)
    return keys.noting("join", f"Joined {len(parts):,} parts, and removed their split.* keys.")


def _part(source: Checkpoint, manifest: Manifest) -> _Part:
    raw, file = header.read(source.files.header(manifest.file)), source.files.source.file(manifest.file)
    assert isinstance(manifest.metadata, Metadata)
    alignment = manifest.metadata.get(ALIGNMENT, _USUAL_ALIGNMENT)
    start = raw.size + -raw.size % alignment
    lengths = _lengths(raw, manifest, start)
    tensors = tuple(
        (each, Stretch(file, start + each.offset, length)) for each, length in zip(raw.tensors, lengths, strict=True)
    )
    end = max((each.offset + each.length for _, each in tensors), default=start)
    end += -end % alignment
    trailing = (Stretch(file, end, manifest.size - end),) if manifest.size > end else ()
    keys = Keys.of(raw.encoding, raw.pairs, manifest.metadata)
    return _Part(posixpath.basename(manifest.file), keys, tensors, trailing)


def _lengths(raw: RawHeader, manifest: Manifest, start: int) -> list[int]:
    """A tensor of a type that is newer than us takes all up to the next one."""
    bounds = sorted({*(each.offset for each in raw.tensors), manifest.size - start})
    lengths = []
    for description, entry in zip(raw.tensors, manifest.entries, strict=True):
        if entry.dtype.kind != "unknown":
            lengths.append(entry.nbytes)
        elif start + description.offset < manifest.size:
            lengths.append(bounds[bisect_right(bounds, description.offset)] - description.offset)
        else:
            raise FormatError(f"{manifest.file} ends before {entry.name}. Download it again.")
    return lengths
