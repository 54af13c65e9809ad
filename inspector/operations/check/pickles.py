"""What a real load of a pickle would run, and whether torch would agree to it."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Manifest
from inspector.formats.pytorch import imports
from inspector.operations.check.result import Checked, skipped
from inspector.operations.check.subject import Subject

DANGEROUS_PICKLE = Rule(
    "dangerous-pickle",
    "error",
    "files",
    "A pickle reaches for something that runs commands or code, imports modules, or opens files or connections.",
    "Whoever loads it runs its author's code.",
    "Weights need none of that, so it may be an attack. Do not load it; `export` copies its tensors out safely.",
)
UNKNOWN_IMPORTS = Rule(
    "unknown-imports",
    "note",
    "files",
    "A pickle imports more than tensors and arrays need.",
    "A real load runs that code, which is not judged here.",
    "Training checkpoints often do. Load it only if you trust its author.",
)
REFUSED_PICKLE = Rule(
    "refused-pickle",
    "error",
    "loading",
    "A pytorch_model.bin has imports or instructions that `torch.load(weights_only=True)` refuses.",
    "transformers loads it that way, and stops.",
    "Save the state dict alone, as safetensors or with torch.save's defaults.",
)

_LOADED_BY_TRANSFORMERS = re.compile(r"pytorch_model([.-][\w.-]+)?\.bin")
_PREFERRED = ("model.safetensors", "model.safetensors.index.json")
_WEIGHTS_ONLY_OPCODES = re.compile(
    r"PROTO|STOP|MARK|GLOBAL|NEWOBJ|REDUCE|BUILD|APPENDS?|SETITEMS?|TUPLE[123]?|NONE|NEW(TRUE|FALSE)|EMPTY_\w+"
    r"|BININT[12]?|LONG1|BINFLOAT|BINUNICODE|SHORT_BINSTRING|BINPERSID|(LONG_)?BIN(GET|PUT)"
)
_MOST_LISTED = 20


def examine(subject: Subject) -> Iterator[Finding | Checked]:
    """Each file gets its worst finding only, and files with the same one share it."""
    files: dict[tuple[Rule, str], list[str]] = {}
    for manifest in subject.files.manifests:
        if manifest.stored_pickles:
            more, unread = manifest.stored_pickles(subject.checkpoint.job)
            manifest = replace(manifest, pickled=manifest.pickled | more)
            if unread:
                yield skipped("files", f"{words.plural(unread, 'pickled item')} beside the tensors went unread")
        if manifest.pickled.opcodes and (verdict := _judge(manifest, subject)):
            files.setdefault(verdict, []).append(manifest.file)
    for (rule, fact), names in files.items():
        yield rule.found(f"{words.some(names)}: {fact}.")


def _judge(manifest: Manifest, subject: Subject) -> tuple[Rule, str] | None:
    found = manifest.pickled.imports
    if dangerous := imports.dangerous(found):
        return DANGEROUS_PICKLE, f"a real load would reach for {_listed(dangerous)}"
    if (refusal := _refusal(manifest)) and _is_for_transformers(manifest.file, subject):
        return REFUSED_PICKLE, f"torch refuses {refusal} when it loads weights only, as transformers asks it to"
    own_code = "__torch__" if manifest.format == "torchscript" else None
    if unknown := [
        each.path for each in found if not imports.is_ordinary(each) and each.path.split(".")[0] != own_code
    ]:
        return UNKNOWN_IMPORTS, f"a real load would import {_listed(unknown)}"
    return None


def _listed(paths: Sequence[str]) -> str:
    return words.some(sorted(paths), _MOST_LISTED)


def _refusal(manifest: Manifest) -> str | None:
    if manifest.format in ("torchscript", "pickle"):
        return "a file that torch.save did not write"
    if refused := [each.path for each in manifest.pickled.imports if not imports.passes_weights_only(each)]:
        return _listed(refused)
    if not all(map(_WEIGHTS_ONLY_OPCODES.fullmatch, manifest.pickled.opcodes)):
        return "the instructions of its pickle protocol"
    return None


def _is_for_transformers(file: str, subject: Subject) -> bool:
    folder, name = posixpath.split(file)
    files, job = subject.files, subject.checkpoint.job
    return (
        bool(_LOADED_BY_TRANSFORMERS.fullmatch(name))
        and "model_type" in files.document(posixpath.join(folder, "config.json"))
        and not any(files.source.has(posixpath.join(folder, other), job) for other in _PREFERRED)
    )
