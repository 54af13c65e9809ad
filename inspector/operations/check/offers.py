"""Which findings show the command that mends them. A rule settles the remedy; the checkpoint must also allow it."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.shard_index import DUPLICATE_TENSOR, MISSING_TENSOR
from inspector.core.findings import Finding
from inspector.core.mends import Mend
from inspector.formats.checks import DUPLICATE_KEY, UNKNOWN_DTYPE

_IN_A_GGUF = ("set", "repack")
_AMBIGUOUS = (DUPLICATE_TENSOR.code, DUPLICATE_KEY.code)


def offered(findings: Iterable[Finding], checkpoint: Checkpoint) -> list[Finding]:
    """The same findings, with `fix` where their mend can be carried out."""
    findings = list(findings)
    obstacles = {mend: obstacle(mend, findings, checkpoint) for mend in {each.mend for each in findings} if mend}
    command = _command(checkpoint) if obstacles else None
    return [replace(each, fix=None if obstacles[each.mend] else command) if each.mend else each for each in findings]


def obstacle(mend: Mend, findings: Sequence[Finding], checkpoint: Checkpoint) -> str | None:
    """Why a mend cannot be carried out beside those other `findings`."""
    if mend.file:
        return None
    codes = {each.check for each in findings}
    is_damaged = any(each.aspect == "files" and each.severity == "error" and not each.mend for each in findings)
    has_lost_tensors = not checkpoint.has_all_files and any(
        each.check == MISSING_TENSOR.code and each.severity == "error" for each in findings
    )
    if is_damaged or has_lost_tensors or not checkpoint.opened_all_files:
        return "Some of its files or tensors are missing or damaged, and new files would hide that."
    if codes.intersection(_AMBIGUOUS):
        return "A name is stored twice, and either copy might be the one that was meant."
    if _is_gguf(checkpoint):
        return None if mend.action in _IN_A_GGUF else "A GGUF's tensors are copied as they are."
    if any(manifest.wiring for manifest in checkpoint.files.manifests):
        return "It is a graph, of which only the weights could be written."
    if UNKNOWN_DTYPE.code in codes and not mend.is_small:
        return "Some of its tensors cannot be read, and would be lost."
    return None


def _is_gguf(checkpoint: Checkpoint) -> bool:
    return checkpoint.files.manifests[0].format == "gguf"


def _command(checkpoint: Checkpoint) -> str:
    # An upload is a file or a folder on the visitor's own machine.
    source = re.sub(r"^upload:\d+/", "./", re.sub(r"^upload:\d+/?$", "./folder", checkpoint.source))
    return shlex.join(["weight-inspector", "convert", source, "--fix", "-o", _output(source, _ending(checkpoint))])


def _output(source: str, ending: str) -> str:
    """In the current folder, unless that would be in the source, which is never written into."""
    name = f"fixed{ending}"
    if os.path.isabs(source):
        place, output = Path(os.path.realpath(source)), Path(os.path.realpath(name))
        for inner, outer in ((output, place), (place, output)):
            if inner.is_relative_to(outer):
                return f"{str(outer).removesuffix(ending)}-{name}"
    return name


def _ending(checkpoint: Checkpoint) -> str:
    """A file that stands alone is mended as a file."""
    files = checkpoint.files
    if len(files.shards) > 1:
        return ""
    if _is_gguf(checkpoint):
        return ".gguf"
    target = files.source.target
    is_alone = target in files.shards and not any(
        files.source.has(files.beside(name), checkpoint.job) for name in ("config.json", "adapter_config.json")
    )
    return ".safetensors" if is_alone and target.endswith(".safetensors") else ""
