"""One side of a comparison: a recorded folder, a folder of `llama-debug --save-logits`, or a log."""

import posixpath
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import limits, words
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.errors import FormatError, LimitError, UsageError
from inspector.operations.trace.log import Log, parse
from inspector.operations.trace.provenance import Borrowing, borrowing_in
from inspector.operations.trace.recorder import FILE
from inspector.sources import SourceLike, open_source
from inspector.sources.access import Access
from inspector.sources.base import Source

_OUTPUT = re.compile(r"(pytorch|llamacpp)-.*(?<!-tokens)\.bin")
_LOGS = (".log", ".log.gz", ".txt")
_QUANTISED = re.compile(r"llamacpp.*[-_.]([it]?q[1-8]_[a-z0-9]|(mx|nv)fp4).*", re.IGNORECASE)
_UNQUANTISED = re.compile(r"llamacpp.*[-_.](bf16|fp?16|fp?32)[-_.].*", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Run:
    source: str
    tokens: tuple[int, ...] | None = None
    output: Array | None = None
    is_embedding: bool = False
    activations: Checkpoint | None = None
    log: Log | None = None
    named_quantised: bool = False
    """llama-debug names its files after the GGUF, whose name usually gives its type."""
    type_unknown: bool = False
    """The outputs are llama.cpp's, and their name gives no type."""

    @property
    def about(self) -> Mapping[str, Any]:
        return self.activations.files.manifests[0].metadata if self.activations else {}

    @cached_property
    def borrowing(self) -> Borrowing | None:
        return borrowing_in(self.about, self.source)


def _read(source: Source, path: str, job: Job) -> bytes:
    if (data := source.file(path).read_all(limits.TRACE_BYTES, job)) is None:
        raise LimitError(f"{path} is larger than the limit of {words.size(limits.TRACE_BYTES)}. Use a shorter prompt.")
    return data


def _log(source: Source, path: str, job: Job) -> Log:
    data = _read(source, path, job)
    if data.startswith(b"\x1f\x8b"):
        try:
            data = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(data, limits.TRACE_BYTES + 1)
        except zlib.error as error:
            raise FormatError(f"{path} is a damaged gzip file: {error}. Compress the log again.") from None
        if len(data) > limits.TRACE_BYTES:
            raise LimitError(f"{path} unpacks to more than {words.size(limits.TRACE_BYTES)}. Use a shorter prompt.")
    return parse(data)


def _numbers(source: Source, path: str, scalar: str, job: Job) -> Array:
    data = _read(source, path, job)
    if not data or len(data) % 4:
        raise FormatError(f"{path} is empty or truncated: it does not hold whole 4-byte values. Save it again.")
    return np.frombuffer(data, scalar)


def load(given: SourceLike, prefer: str, access: Access, job: Job) -> Run:
    """Where one folder holds the files of both programs, as llama.cpp's scripts leave it, `prefer` picks."""
    source = open_source(given, access, job)
    target, address = source.target, source.address(source.target)
    is_file = bool(target) and source.has(target, job)
    files = [target] if is_file else list(source.listing(target))
    outputs = [
        path for path in files if _OUTPUT.fullmatch(posixpath.basename(path)) or (is_file and path.endswith(".bin"))
    ]
    outputs = [path for path in outputs if posixpath.basename(path).startswith(prefer)] or outputs
    if len(outputs) > 1:
        raise UsageError(f"{address} holds several traces ({words.some(outputs)}). Name the .bin file of one.")
    output = outputs[0] if outputs else ""
    tokens_path = output.removesuffix(".bin") + "-tokens.bin"
    recorded = posixpath.join(posixpath.dirname(files[0]) if files else "", FILE)
    from_llama = posixpath.basename(output).startswith("llamacpp")
    recorded = target if is_file and target.endswith(".safetensors") else recorded
    activations = parsed = None
    if not from_llama and (output or not is_file or recorded == target) and source.has(recorded, job):
        activations = Checkpoint.open(source.address(recorded), access, job, raw=True)
    else:
        texts = [path for path in files if path.endswith(_LOGS) and not path.startswith(output[:-4] or "\0")]
        texts = files if is_file and not output else texts
        parsed = next((found for path in texts[:8] if (found := _log(source, path, job)).nodes), None)
    if not (output or activations or parsed):
        raise FormatError(
            f"{address} is not a trace. Give a folder from `trace record` or `llama-debug --save-logits`, "
            "or the saved output of `llama-eval-callback`."
        )
    tokens = parsed.tokens if parsed else None
    if output and source.has(tokens_path, job):
        tokens = tuple(_numbers(source, tokens_path, "<i4", job).tolist())
    values = _numbers(source, output, "<f4", job).astype(float) if output else None
    name = posixpath.basename(output)
    quantised = bool(_QUANTISED.fullmatch(name))
    unknown = from_llama and not quantised and not _UNQUANTISED.fullmatch(name)
    return Run(address, tokens or None, values, "-embeddings" in output, activations, parsed, quantised, unknown)
