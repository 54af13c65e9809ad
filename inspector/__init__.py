"""See what is in a checkpoint, and whether it is right, reading only the bytes that answer the question."""

from __future__ import annotations

import sys as _sys
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib import import_module
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, overload

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import Tensor
from inspector.core import optional as _optional
from inspector.core.displayed import Displayed as _Displayed
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.engine import budget as _budget
from inspector.errors import InspectorError
from inspector.models.opening import open_named
from inspector.operations.export.writers import save
from inspector.sources import SourceLike
from inspector.sources.access import Access
from inspector.stats.result import Stats

if TYPE_CHECKING:
    from os import PathLike

    from torch.nn import Module

    from inspector.operations.channels.result import Channels
    from inspector.operations.check.result import Check
    from inspector.operations.closer.loss import QuantisationLoss
    from inspector.operations.closer.spectrum import Spectrum
    from inspector.operations.closer.tokens import TokenRows
    from inspector.operations.convert.result import Conversion
    from inspector.operations.diff.result import Diff
    from inspector.operations.history.result import History
    from inspector.operations.info.overview import Overview
    from inspector.operations.info.quants import Quants
    from inspector.operations.policy import Policy, Result
    from inspector.operations.scan.result import Scan
    from inspector.operations.trace.comparison import TraceDiff
    from inspector.operations.trace.recorder import Recorder

    Model = Checkpoint | SourceLike | Module | Mapping[str, Any]

_Displayed.presenter = lambda: import_module("inspector.render.notebook")

# Each operation is imported when it is first used, which takes a tenth off a short command.
_LATE = MappingProxyType(
    {
        "Channels": ("operations.channels.result", "Channels"),
        "Check": ("operations.check.result", "Check"),
        "Conversion": ("operations.convert.result", "Conversion"),
        "Diff": ("operations.diff.result", "Diff"),
        "History": ("operations.history.result", "History"),
        "Memory": ("operations.info.memory", "Memory"),
        "Quants": ("operations.info.quants", "Quants"),
        "Overview": ("operations.info.overview", "Overview"),
        "Scan": ("operations.scan.result", "Scan"),
        "TraceDiff": ("operations.trace.comparison", "TraceDiff"),
    }
)

__version__ = "0.1.0"
__all__ = [
    "Channels",
    "Check",
    "Checkpoint",
    "Conversion",
    "Diff",
    "Finding",
    "History",
    "InspectorError",
    "Job",
    "Memory",
    "Overview",
    "Quants",
    "Rule",
    "Scan",
    "Stats",
    "Tensor",
    "TraceDiff",
    "channels",
    "check",
    "compare_traces",
    "convert",
    "diff",
    "history",
    "info",
    "open",
    "quantisation_loss",
    "record",
    "rules",
    "save",
    "scan",
    "spectrum",
    "tokens",
]


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'inspector' has no attribute {name!r}")
    module, attribute = _LATE[name]
    return getattr(import_module(f"inspector.{module}"), attribute)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATE})


def open(source: Model, *, raw: bool = False, token: str | bool | None = None, job: Job | None = None) -> Checkpoint:
    """Open a Hub repo, URL, path seekable binary file, torch module or mapping of arrays, as lazy tensors by name.

    `raw` gives quantised weights as stored. `token` defaults to `HF_TOKEN` or the saved login; False is anonymous.
    """
    access = Access(token if isinstance(token, str) else None, fallback=token is not False)
    job = job or Job()
    if isinstance(source, Checkpoint):
        return source.using(job).as_stored(raw)
    return open_named(_as_source(source, job), access, job, raw=raw)


def _is_live(source: object) -> bool:
    """Whoever holds a module has imported torch already."""
    is_module = "torch.nn" in _sys.modules and isinstance(source, _sys.modules["torch.nn"].Module)
    return is_module or (isinstance(source, Mapping) and not isinstance(source, Checkpoint))


def _as_source(source: Any, job: Job, like: Collection[str] = ()) -> Any:
    if not _is_live(source):
        return source
    from inspector.models.live import modules

    return modules.source_of(source, job, like)


def _opened_alike(a: Model, b: Model, job: Job) -> tuple[Checkpoint, Checkpoint]:
    """A live module goes by the names that it would be saved under, if those are the other side's."""
    if _is_live(a) and not isinstance(a, Mapping) and (not _is_live(b) or isinstance(b, Mapping)):
        second = _opened(b, job)
        return _opened(_as_source(a, job, second.names), job), second
    first = _opened(a, job)
    return first, _opened(_as_source(b, job, first.names) if _is_live(b) else b, job)


def _opened(source: Model, job: Job | None = None) -> Checkpoint:
    if isinstance(source, Checkpoint):
        return source.using(job) if job else source
    return open(source, job=job)


@overload
def info(source: Model, *, context: None = None) -> Overview: ...
@overload
def info(source: Model, *, context: int | str) -> Overview | Quants: ...
def info(source: Model, *, context: int | str | None = None) -> Overview | Quants:
    """A checkpoint's structure, from its headers alone. With a `context` in tokens, its `memory` too.

    A source of several GGUFs, which has no one structure, then gives only the table of its `quants`.
    """
    from inspector.operations.info.overview import overview

    if context is None:
        return overview(_opened(source))
    from inspector.operations.info import memory, sizing

    tokens, job = memory.parse_context(context), Job()
    if not isinstance(source, Checkpoint):
        found = sizing.open_or_compare(_as_source(source, job), tokens, Access(), job, raw=False)
        if not isinstance(found, Checkpoint):
            return found
        source = found
    return sizing.sized(source, tokens)


def channels(source: Model, tensor: str | Tensor, per: str = "row") -> Channels:
    """The norm, largest magnitude, mean and std of each "row", "column", "head" or "expert" of one tensor.

    `tensor` is a name in `source`, or one of its tensors, which may be sliced.
    """
    from inspector.operations.channels import result

    checkpoint = _opened(source)
    return result.channels(checkpoint, tensor if isinstance(tensor, Tensor) else checkpoint[tensor], per)


def spectrum(tensor: Tensor, count: int = 16) -> Spectrum:
    """A matrix's leading singular values and its stable rank: exact if it is small, otherwise within 1 %."""
    from inspector.operations.closer import spectrum

    return spectrum.spectrum(tensor, count)


def quantisation_loss(tensor: Tensor, along: str = "rows") -> QuantisationLoss:
    """What it would lose as FP8, int8, int4, MXFP4, NVFP4, Q8_0 and Q4_0: in its weights, not in a model's answers.

    Groups run `along` its "rows", or its "columns" for a weight that is stored [in, out].
    """
    from inspector.operations.closer import loss

    return loss.quantisation_loss(tensor, along)


def tokens(source: Checkpoint | SourceLike, name: str | None = None) -> TokenRows:
    """The rows of the embedding, or of the head or embedding with that `name`, as tokens to find and compare."""
    from inspector.operations.closer import tokens

    return tokens.of_checkpoint(_opened(source), name)


def _policy(fail_on: str | None, accept: str | Iterable[str], file: str | PathLike[str] | None) -> Policy:
    from inspector.operations.policy import parse

    return parse(fail_on, accept, file)


def _judged(found: Result, policy: Policy) -> Result:
    import warnings

    from inspector.operations.policy import complaints

    result = policy.applied(found)
    for line in complaints(result):
        warnings.warn(line, stacklevel=3)
    return result


def check(
    source: Model,
    *,
    fail_on: str | None = None,
    accept: str | Iterable[str] = (),
    policy: str | PathLike[str] | None = None,
    job: Job | None = None,
) -> Check:
    """Say whether it will load and behave as meant, from its headers and companion files.

    `accept` takes "CODE" or "CODE:GLOB", and `policy` a TOML file. With `fail_on` they decide the result's `passes`.
    """
    from inspector.operations.check import checker

    chosen = _policy(fail_on, accept, policy)
    return _judged(checker.check(_opened(source, job or Job())), chosen)


def scan(
    source: Model,
    pattern: str | None = None,
    budget: str | int | None = None,
    *,
    fail_on: str | None = None,
    accept: str | Iterable[str] = (),
    policy: str | PathLike[str] | None = None,
    client: Any = None,
    job: Job | None = None,
) -> Scan:
    """Read every tensor once and say what is wrong. With a `budget` such as "200MB", sample instead.

    `client` is a Dask client, or a scheduler's address, to spread the work over. The rest is as for `check`.
    """
    from inspector.operations.scan import scanner

    limit, chosen = _budget.parse(budget), _policy(fail_on, accept, policy)
    return _judged(scanner.scan(_opened(source, job or Job()), pattern, limit, scheduler=client), chosen)


def diff(
    a: Model,
    b: Model,
    pattern: str | None = None,
    budget: str | int | None = None,
    *,
    rename: Mapping[str, str] | Iterable[str] = (),
    singular_values: int = 0,
    weights_only: bool = False,
    base: Model | None = None,
    max_error: float | None = None,
    fail_on: str | None = None,
    accept: str | Iterable[str] = (),
    policy: str | PathLike[str] | None = None,
    client: Any = None,
    job: Job | None = None,
) -> Diff:
    """Compare two checkpoints on their real values. Errors are relative to `a`; the rest is as for `scan`.

    With a `base`, the result's `survival` says how much of `a`'s change from it `b` carries; `a` may be an adapter.
    No pair's relative error may be above `max_error`, and a changed pair within it is tolerated.
    """
    from inspector.models.naming import parse_renames
    from inspector.operations.diff.comparison import Comparison

    job, limit, renames = job or Job(), _budget.parse(budget), parse_renames(rename)
    chosen = _policy(fail_on, accept, policy)
    first, second = _opened_alike(a, b, job)
    origin = None if base is None else _opened_alike(second, base, job)[1]
    comparison = Comparison(first, second, pattern, limit, renames, weights_only, origin, max_error)
    return _judged(comparison.run(singular_values, scheduler=client), chosen)


def history(
    *sources: str | PathLike[str] | Iterable[str | PathLike[str]],
    revisions: str | None = None,
    commits: bool = False,
    pattern: str | None = None,
    budget: str | int | None = None,
    fail_on: str | None = None,
    accept: str | Iterable[str] = (),
    policy: str | PathLike[str] | None = None,
    token: str | bool | None = None,
    client: Any = None,
    job: Job | None = None,
) -> History:
    """Follow a training run and name its first anomaly. Give a run's folder, several checkpoints, or a Hub repo.

    `revisions` is a glob for the repo's branches and tags, or with `commits` for the titles of its commits.
    """
    from inspector.operations.history import follower, reading, steps

    options = reading.Options(pattern or None, _budget.parse(budget), scheduler=client)
    access = Access(token if isinstance(token, str) else None, fallback=token is not False)
    chosen = _policy(fail_on, accept, policy)
    return _judged(follower.follow(steps.addresses(sources), revisions, commits, options, access, job or Job()), chosen)


def convert(
    source: Model,
    output: str | PathLike[str],
    *,
    fix: bool = False,
    rename: Mapping[str, str] | Iterable[str] = (),
    only: str | Iterable[str] = (),
    dtype: object = None,
    shard_size: str | int | None = None,
    set: Mapping[str, Any] | Iterable[str] = (),
    unset: str | Iterable[str] = (),
    whole: bool = False,
    adapter: Checkpoint | SourceLike | None = None,
    config: str | PathLike[str] | None = None,
    dry_run: bool = False,
    compare: bool = True,
    force: bool = False,
    job: Job | None = None,
) -> Conversion:
    """Write `source` as a folder that transformers loads, or a GGUF as a GGUF, whole or not at all, and check it.

    Where `fix` or `set` change only small files, only those are written, unless it is wanted `whole`.
    `adapter` is merged in. `config` is a config.json, or a folder or repo with the config and tokenizer to use.
    `force` replaces an earlier output, and allows a cast that loses values.
    """
    from os import fspath

    from inspector.operations.convert import converter, edits, options

    asked = options.Options(
        renames=options.parse_rename(rename),
        only=options.parse_only(only),
        dtype=options.parse_dtype(dtype),
        shard_bytes=options.parse_shard_size(shard_size),
        config=None if config is None else fspath(config),
        edits=edits.parse(set, unset),
        fix=fix,
        whole=whole,
        force=force,
        dry_run=dry_run,
        compare=compare,
    )
    job = job or Job()
    return converter.convert(_opened(source, job), output, asked, None if adapter is None else _opened(adapter, job))


def rules(code: str | None = None) -> tuple[Rule, ...]:
    """Every rule that can raise a finding, or only the one with this `code`."""
    from inspector.operations import rules as registry

    return (registry.find(code),) if code else registry.all_rules()


def record(module: Any, pattern: str | None = None, on_tensor: Callable[[str, Any], None] | None = None) -> Recorder:
    """A context manager that records what goes into and comes out of every part of a torch `module`."""
    from inspector.operations.trace.recorder import Recorder

    _optional.require("torch", None, "Recording a trace")
    return Recorder(module, pattern, on_tensor)


def compare_traces(a: SourceLike, b: SourceLike, *, tolerance: float | None = None) -> TraceDiff:
    """Name the first step at which two runs differ. Each is a recorded folder, a llama-debug folder or a log."""
    from inspector.operations.trace import comparison

    return comparison.compare(a, b, Access(), Job(), tolerance)
