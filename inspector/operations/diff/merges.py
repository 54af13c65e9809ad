"""What is particular to a side that is an adapter merged into the base here, and held by no file."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import ml_dtypes

from inspector.checkpoint.catalog import BAD_CONFIG
from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.core.views import as_float64
from inspector.errors import BudgetError, UsageError
from inspector.models import anatomy
from inspector.models.adapting import adapted, adapter_strength, adapters, lora_config
from inspector.models.adapting.adapted import Adapted
from inspector.models.adapting.merged_values import MergedTensor
from inspector.models.authority import Transformers
from inspector.operations.diff.companions import comparer
from inspector.operations.diff.companions.comparer import Companions
from inspector.operations.diff.companions.side import ONE_SIDED
from inspector.operations.diff.operand import Match, Operand
from inspector.operations.diff.result import Diff, Pair
from inspector.operations.diff.survival.judgement import Judgement, undecided
from inspector.operations.diff.survival.measuring import quantisation_error
from inspector.operations.diff.values import extent, verdicts
from inspector.operations.diff.values.measure import Sums

NEEDS_BASE = Rule(
    "adapter-needs-base",
    "warning",
    "values",
    "A is an adapter and B a whole model, and no base was given.",
    "Adding the update to B would count it twice if B is the merge.",
    gap="partial",
)

_LEAST_EPS = 1e-6
"""A product of two factors in float32 is off by several steps."""
_USUAL_STEPS, _MOST_STEPS = 0.6, 2
_BOTH_ROUNDED = math.sqrt(2)
_TEXT_ASPECTS = ("tokenizer", "template")
_TEXT_FILES = ("tokenizer", "chat template", "chat_template", "special_tokens_map", "added_tokens")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model")


def needs_base(a: Checkpoint, b: Checkpoint) -> bool:
    """Unless B is the base that the adapter names, or a single tensor to hold against one of the adapter's."""
    if not adapted.is_adapter(a) or adapted.is_adapter(b) or len(b) == 1:
        return False
    if not set(filter(adapters.is_part, a.names)).isdisjoint(b.names):
        return False
    stated = adapter_strength.config_of(a).get("base_model_name_or_path")
    return not stated or _last_part(str(stated)) != _last_part(b.source.partition("@")[0])


def base_is_needed(named: str | None) -> Finding:
    remedy = (
        f"To see whether B is its merge, give the base: --base {named or 'BASE'}. "
        "If B is the base, put it first, to see what the adapter changes."
    )
    return NEEDS_BASE.found("A is an adapter, which has no weights to compare without its base.", remedy=remedy)


def base_would_help(result: Diff) -> bool:
    """Rounding may hide a fine-tune."""
    return any(pair.verdict == "rounded" for pair in result.pairs) or any(
        each.check == NEEDS_BASE.code for each in result.findings
    )


def is_adapted(side: Checkpoint, operand: Operand) -> bool:
    return isinstance(side, Adapted) and operand.name in side.changed


def in_view_of_adapters(sides: Sequence[Checkpoint], judged: Judgement, of_pairs: Sequence[Finding]) -> Judgement:
    """With the findings `of_pairs` and the adapters' caveats. A merge that we cannot repeat is not held against B."""
    # With a base, a fine-tune is no guess.
    of_pairs = [each for each in of_pairs if each.check != extent.PARTLY_CHANGED.code]
    merged = [side for side in sides if isinstance(side, Adapted)]
    caveats = [each for side in merged for each in side.caveats]
    agrees = judged.survival.carried == "all" and not any(pair.differs for pair in judged.pairs)
    if any(map(_is_more_than_our_sum, merged)) or not (agrees or all(side.is_exact for side in merged)):
        reason = "what the adapter does to the base cannot be worked out here"
        way_out = "Merge it with PEFT, and give that model as A."
    elif any(_may_have_an_unquantised_base(side, judged) for side in merged):
        reason = "the base is quantised, and B differs from its merge by no more than that rounding"
        way_out = (
            "If the adapter was merged into the unquantised model, as is usual after QLoRA, give that as the base."
        )
    else:
        return replace(judged, findings=[*judged.findings, *of_pairs, *caveats])
    unknown = {pair.a for pair in judged.pairs if pair.differs and pair.cause not in ("non-finite", "shape")}
    pairs = [
        Pair(pair.a, pair.b, None, part=pair.part, dtype_a=pair.dtype_a, dtype_b=pair.dtype_b)
        if pair.a in unknown
        else replace(pair, survival=None, survival_margin=None, carried=None)
        for pair in judged.pairs
    ]
    judged = undecided(pairs, reason, way_out)
    return replace(
        judged, findings=[*judged.findings, *(each for each in of_pairs if each.tensor not in unknown), *caveats]
    )


def _is_more_than_our_sum(side: Adapted) -> bool:
    """For PiSSA and its kin, a B that is just the base plus the update may be the very merge that went wrong."""
    config = adapter_strength.config_of(side.adapter)
    return bool(lora_config.not_reproduced(config) or (config.get("use_dora") and not side.is_exact))


def _may_have_an_unquantised_base(side: Adapted, judged: Judgement) -> bool:
    """Most of the update is there, and the rounding of the base's weights covers every difference."""

    def is_covered(pair: Pair) -> bool:
        tensor = side.changed.get(pair.a)
        if not isinstance(tensor, MergedTensor) or pair.rel_error is None:
            return False
        return pair.rel_error < _BOTH_ROUNDED * quantisation_error(Operand.of(tensor.original))

    whole, differing = judged.survival, [pair for pair in judged.pairs if pair.differs]
    has_most = whole.carried == "all" or (whole.share or 0) - (whole.margin or 0) > 0.5
    has_no_gap = all(pair.carried in (None, "all", "part", "undecided") for pair in judged.pairs)
    return bool(differing) and has_most and has_no_gap and all(map(is_covered, differing))


def _last_part(source: str) -> str:
    return source.replace("\\", "/").rstrip("/").rpartition("/")[2]


def on_base(side: Checkpoint, other: Checkpoint, base: Checkpoint) -> Checkpoint:
    """`side` itself, unless it is an adapter. Its head is untied if that of the `other` side is."""
    if adapted.is_adapter(base):
        raise UsageError(f"The base, {base.title}, is an adapter. Give the adapter as A, and its model as the base.")
    if not adapted.is_adapter(side):
        return side
    has_head = any(map(anatomy.is_head, other.names)) and not adapted.is_adapter(other)
    return Adapted.of(base, side, untie=has_head and other.config.get("tie_word_embeddings") is False)


def companions(
    a: Checkpoint, b: Checkpoint, weights_only: bool, pattern: str | None, transformers: Transformers | None
) -> Companions:
    """An adapter has its base's settings, and also its tokenizer and template unless it brings its own."""
    of_models = comparer.compare(a, b, weights_only, pattern, transformers)
    own = [side.adapter if isinstance(side, Adapted) and _has_tokenizer(side.adapter) else side for side in (a, b)]
    if own[0] is a and own[1] is b:
        return of_models
    of_text = comparer.compare(own[0], own[1], weights_only, pattern, transformers)
    return Companions(
        statements=(
            *(each for each in of_models.statements if each.aspect not in _TEXT_ASPECTS),
            *(each for each in of_text.statements if each.aspect in _TEXT_ASPECTS),
        ),
        findings=(
            *(each for each in of_models.findings if not _is_about_text(each)),
            *(each for each in of_text.findings if _is_about_text(each)),
        ),
        changes=of_models.changes,
        template_diff=of_text.template_diff,
    )


def _is_about_text(finding: Finding) -> bool:
    """A companion that is damaged, or on one side only, comes under `files` whichever it is."""
    if finding.aspect in _TEXT_ASPECTS:
        return True
    return finding.check in (ONE_SIDED.code, BAD_CONFIG.code) and any(each in finding.message for each in _TEXT_FILES)


def _has_tokenizer(adapter: Checkpoint) -> bool:
    files = adapter.files
    return any(files.source.has(files.beside(name), adapter.job) for name in _TOKENIZER_FILES)


def rejudged(match: Match, sums: object, pair: Pair, finding: Finding | None, job: Job) -> tuple[Pair, Finding | None]:
    """A merge rounds more than once, in the type of the base or of the adapter, whatever type it is then saved in."""
    merged = [each.tensor for each in (match.a, match.b) if isinstance(each.tensor, MergedTensor)]
    if not merged:
        return pair, finding
    if pair.differs and isinstance(sums, Sums) and _is_merge_rounding(match, merged[0], sums, job):
        pair, finding = verdicts.pair_of(match, "rounded", sums), None
    steps = [*merged[0].how, *filter(None, [pair.transform])]
    return replace(pair, transform="; ".join(dict.fromkeys(steps))), finding


def _is_merge_rounding(match: Match, merged: MergedTensor, sums: Sums, job: Job) -> bool:
    dtypes = [each.full.dtype for each in (merged.original, *merged.parts_used, match.a.tensor, match.b.tensor)]
    eps = max([_LEAST_EPS, *(float(ml_dtypes.finfo(each.numpy).eps) for each in dtypes if each.kind == "float")])
    if sums.unlike or not sums.count or sums.max_at is None or sums.rel_error > _USUAL_STEPS * eps:
        return False
    size = 4 * math.sqrt(sums.aa / sums.count)
    if sums.max_abs > _MOST_STEPS * eps * size:
        with suppress(BudgetError):
            place = tuple(range(index, index + 1) for index in sums.max_at)
            size += abs(as_float64(match.a.values.read(place, job)).item())
    return sums.max_abs <= _MOST_STEPS * eps * size
