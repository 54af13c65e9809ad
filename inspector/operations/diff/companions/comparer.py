"""What two models hold besides their tensors: settings, tokenizer and chat template."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from inspector.checkpoint.catalog import BAD_CONFIG
from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.findings import Aspect, Finding
from inspector.core.job import Job
from inspector.errors import BudgetError, LimitError, MissingFileError, OfflineError
from inspector.models.authority import Transformers
from inspector.models.fit import Refusal, Undecided
from inspector.models.text.template_sandbox import TemplateSandbox
from inspector.operations.check.result import Checked, absent, skipped
from inspector.operations.diff.companions import (
    generation,
    loadable,
    processing,
    settings,
    templates,
    tokenizers,
    towers,
)
from inspector.operations.diff.companions.configs import Config
from inspector.operations.diff.companions.side import DamagedCompanionError, Side
from inspector.operations.diff.companions.templates import TextDiff
from inspector.operations.diff.result import ConfigChange

ASPECTS: tuple[Aspect, ...] = ("settings", "tokenizer", "template")
_SHARE_OF_A_BUDGET = 0.5

Outcome = Finding | Checked | ConfigChange | TextDiff


@dataclass(frozen=True)
class Companions:
    """`template_diff` is a unified diff of the two chat templates, or empty."""

    statements: tuple[Checked, ...]
    findings: tuple[Finding, ...] = ()
    changes: tuple[ConfigChange, ...] = ()
    template_diff: str = ""


def compare(
    a: Checkpoint, b: Checkpoint, weights_only: bool, pattern: str | None, transformers: Transformers | None = None
) -> Companions:
    """A `pattern` asks about some tensors, so it implies `weights_only`. The settings' changes are still listed."""
    sides = Side("A", a), Side("B", b)
    with _leaving_bytes_for_values(a.job):
        if is_about_tensors(a, b, weights_only, pattern):
            return _unjudged(*sides, "only the tensors were to be compared")
        with nullcontext(transformers) if transformers else Transformers() as authority:
            outcomes = list(_outcomes(*sides, authority))
    return Companions(
        tuple(each for each in outcomes if isinstance(each, Checked)),
        # One damaged file may stop several comparisons.
        tuple(dict.fromkeys(each for each in outcomes if isinstance(each, Finding))),
        tuple(each for each in outcomes if isinstance(each, ConfigChange)),
        "".join(each.text for each in outcomes if isinstance(each, TextDiff)),
    )


def is_about_tensors(a: Checkpoint, b: Checkpoint, weights_only: bool, pattern: str | None) -> bool:
    return bool(weights_only or pattern) or (1 in (len(a), len(b)) and len(a) != len(b))


def _unjudged(a: Side, b: Side, reason: str) -> Companions:
    outcomes = _guarded("settings", lambda: settings.compare(a, b, lambda _: Undecided(reason)))
    changes = tuple(each for each in outcomes if isinstance(each, ConfigChange))
    return Companions(tuple(absent(aspect, reason) for aspect in ASPECTS), changes=changes)


def _outcomes(a: Side, b: Side, transformers: Transformers) -> Iterator[Outcome]:
    job, cache = a.checkpoint.job, a.files.cache

    def complete(config: Config) -> Config | Refusal | Undecided:
        if not isinstance(config.get("model_type"), str) or "AutoConfig" in str(config.get("auto_map")):
            return Undecided("the config is not one of transformers' own")
        return transformers.settings(config, cache, job)

    yield from _guarded("settings", lambda: settings.compare(a, b, complete))
    yield from _guarded("settings", lambda: generation.compare(a, b))
    yield from _guarded("settings", lambda: processing.compare(a, b))
    yield from _guarded("settings", lambda: towers.compare(a, b))
    yield from _guarded("settings", lambda: loadable.compare(a, b, transformers))
    with TemplateSandbox(job) as sandbox:
        yield from _guarded("template", lambda: templates.compare(a, b, sandbox))
    # Last, since its files are the large ones.
    yield from _guarded(
        "tokenizer", lambda: tokenizers.compare(a, b, partial(transformers.tokenize, cache=cache, job=job))
    )


def _guarded(aspect: Aspect, comparison: Callable[[], Iterable[Outcome]]) -> Iterator[Outcome]:
    try:
        yield from comparison()
    except BudgetError:
        yield skipped(aspect, "the budget is too small for its files")
    except DamagedCompanionError as error:
        yield BAD_CONFIG.found(str(error))
        yield skipped(aspect, "one of its files is damaged")
    except (LimitError, MissingFileError, OfflineError):
        yield skipped(aspect, "one of its files is too large, is gone or is not cached")


@contextmanager
def _leaving_bytes_for_values(job: Job) -> Iterator[None]:
    held_back = int((job.allowance or 0) * (1 - _SHARE_OF_A_BUDGET))
    job.reserve(held_back)
    try:
        yield
    finally:
        job.reserve(-held_back)
