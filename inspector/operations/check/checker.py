"""Will it load, and behave as meant? From headers and companion files alone."""

from collections.abc import Iterator
from contextlib import nullcontext

from inspector.checkpoint.binding import MISSING_SCALE, QUANTISATION
from inspector.checkpoint.catalog import BAD_CONFIG
from inspector.checkpoint.checkpoint import Checkpoint, TensorList
from inspector.checkpoint.shard_index import INDEX_MISMATCH, LOST_REMEDY, MISSING_TENSOR
from inspector.core.findings import Aspect, Finding, worst_first
from inspector.core.mends import REINDEX
from inspector.errors import BudgetError
from inspector.models.authority import Transformers
from inspector.operations.check import (
    adapter_loading,
    companions,
    emptiness,
    gguf_loading,
    guesses,
    offers,
    pickles,
    quantisation,
    settings,
    shapes,
    tokenizer,
    transformers_loading,
)
from inspector.operations.check.result import ASPECTS, Check, Checked, absent, skipped
from inspector.operations.check.subject import Examiner, Subject

EXAMINERS: tuple[tuple[Aspect, Examiner], ...] = (
    ("files", companions.examine),
    ("files", pickles.examine),
    ("loading", emptiness.examine),
    ("loading", transformers_loading.examine),
    ("loading", gguf_loading.examine),
    ("loading", adapter_loading.examine),
    ("settings", settings.examine),
    ("settings", quantisation.examine),
    ("tokenizer", tokenizer.examine),
)
GUESSES: tuple[Examiner, ...] = (guesses.wrapped, guesses.missing, guesses.missing_ends, shapes.against_config)
"""From the checkpoint's own regularity, where no loader could be asked."""

# What opening the files found, and an examiner has said more about.
_SUPERSEDES = {
    BAD_CONFIG.code: BAD_CONFIG.code,
    quantisation.QUANTISATION_MISMATCH.code: QUANTISATION.code,
    quantisation.LOST_SCALE.code: MISSING_SCALE.code,
}
_NOTHING_TO_CHECK = {
    "loading": "nothing says that it is for transformers, llama.cpp or PEFT",
    "tokenizer": "it has no tokenizer",
    "template": "it has no chat template",
}


def check(checkpoint: Checkpoint, transformers: Transformers | None = None, listing: TensorList | None = None) -> Check:
    """One `transformers` may serve many checks, which then share its start-up. `listing` is of the real values."""
    checkpoint = checkpoint.as_stored(False)
    checkpoint.files.source.confirm_unchanged()
    listing = listing or checkpoint.listing()
    with nullcontext(transformers) if transformers else Transformers() as authority:
        outcomes = list(_outcomes(Subject(checkpoint, listing, authority)))
    statements = [each for each in outcomes if isinstance(each, Checked)]
    statements += [absent(aspect, _NOTHING_TO_CHECK[aspect]) for aspect in ASPECTS if aspect in _NOTHING_TO_CHECK]
    statements.append(skipped("values", "only a scan reads them"))
    found = [each for each in outcomes if isinstance(each, Finding)]
    promised = [each for each in listing.findings if each.check == MISSING_TENSOR.code]
    found = _with_broken_promises(
        found, promised, any(each.aspect == "loading" and each.status == "passed" for each in statements)
    )
    superseded = {MISSING_TENSOR.code} | {_SUPERSEDES.get(each.check) for each in found}
    found += [each for each in listing.findings if each.check not in superseded]
    checkpoint.files.source.confirm_unchanged()
    return Check(
        checkpoint.source, worst_first(offers.offered(found, checkpoint)), tuple(statements), checkpoint.bytes_read
    )


def _with_broken_promises(found: list[Finding], promised: list[Finding], has_a_loader: bool) -> list[Finding]:
    """Where the index names tensors that no shard holds. That does no harm if the loader misses none."""
    if has_a_loader and not any(each.aspect == "loading" and each.severity == "error" for each in found):
        return found + [INDEX_MISMATCH.found(_fact(each), each.tensor, mend=REINDEX) for each in promised]
    said = {each.tensor for each in promised}
    return [each for each in found if each.aspect != "loading" or each.tensor not in said or each.others] + promised


def _fact(broken_promise: Finding) -> str:
    return f"{broken_promise.message.removesuffix(LOST_REMEDY)}The model does not need it."


def _outcomes(subject: Subject) -> Iterator[Finding | Checked]:
    has_a_loader = False
    for aspect, examiner in EXAMINERS:
        try:
            for outcome in examiner(subject):
                if isinstance(outcome, Checked) and outcome.aspect == "loading":
                    has_a_loader |= outcome.status == "passed"
                yield outcome
        except BudgetError:
            # The template is found through the tokenizer's files.
            for each in ("tokenizer", "template") if aspect == "tokenizer" else (aspect,):
                yield skipped(each, "the budget is too small for its files")
    for guess in () if has_a_loader else GUESSES:
        yield from guess(subject)
