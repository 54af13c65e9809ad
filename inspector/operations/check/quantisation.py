"""Claims about quantisation that the tensors contradict. A layout that we merely do not know is no fault."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from inspector.checkpoint.binding import MISSING_SCALE, Bound
from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.core.mends import Mend
from inspector.models import anatomy
from inspector.operations.check.result import Checked, skipped
from inspector.operations.check.subject import Subject
from inspector.quant import claims
from inspector.quant.config import PLACES
from inspector.quant.grouping import PartGroup
from inspector.quant.layouts import quanto
from inspector.quant.parts import Layout

STALE_QUANTISATION = Rule(
    "stale-quantisation",
    "error",
    "settings",
    "config.json says that the weights are stored quantised, and all of them are floats of 16 bits or more.",
    "A loader builds quantised layers, and finds no codes or scales for them.",
    "The entry probably outlived a merge or a dequantisation. Remove it from config.json.",
    fix="Removes the entry from config.json.",
)
UNDECLARED_QUANTISATION = Rule(
    "undeclared-quantisation",
    "error",
    "settings",
    "A model for transformers holds quantised weights, and no config says so.",
    "transformers then takes codes for values, or initialises those layers at random.",
    "config.json was probably replaced by the original's. Restore its quantization_config.",
)
QUANTISATION_MISMATCH = Rule(
    "quantisation-mismatch",
    "error",
    "settings",
    "The config gives another method, bit width or group size than the weights' parts allow.",
    "A loader fails on the shapes, or decodes noise.",
    "The config probably belongs to another quantisation of this model. Restore the one that was saved with it.",
)
LOST_SCALE = Rule(
    "lost-scale",
    "error",
    "settings",
    "A weight holds the codes of the config's method, and nothing beside it could be its scale.",
    "Codes mean nothing without their scale.",
    "A conversion or a filter on names probably dropped it. Save or quantise the model again.",
)

_WIDE_FLOATS = ("BF16", "F16", "F32", "F64")
_SCALE = re.compile(r"scal|absmax|SCB|\.s$")
_SCALE_OF_ACTIVATIONS = re.compile(r"(^|[._])(input|output|activation|act|[qkv]|kv)_(global_)?scale$")
_QUANTO_MAPS = ("quanto_qmap.json", "quantization_map.json")
_FOR_TRANSFORMERS = re.compile(r"(model|pytorch_model)[.-].+")


def examine(subject: Subject) -> Iterator[Finding | Checked]:
    files = subject.files
    is_pipeline = len(set(map(posixpath.dirname, files.chosen))) > 1
    if not subject.has_companions or subject.is_adapter or is_pipeline or files.format.declares_quantisation:
        return
    binder = subject.checkpoint.binder
    config = binder.config(files.manifests[0].file, subject.checkpoint.job)
    quantised = [each for each in binder.all_bound() if isinstance(each.group.how, Layout)]
    if not config:
        yield from _undeclared(subject, quantised)
    elif other := _other_method(subject, config, quantised):
        yield other
    else:
        yield from _stale(subject, config)
        yield from _contradicted(config, quantised)
        yield from _lost_scales(subject, config)
    if subject.undecoded:
        yield skipped("settings", "some quantised weights cannot be decoded, so their settings are not confirmed")


def _and_the_others(affected: Sequence[object]) -> str:
    return f" The same goes for {words.plural(len(affected) - 1, 'more weight')}." if len(affected) > 1 else ""


def _undeclared(subject: Subject, quantised: Sequence[Bound]) -> Iterator[Finding]:
    certain = [each.group for each in quantised if isinstance(each.group.how, Layout) and not each.group.how.uncertain]
    if not certain or not _FOR_TRANSFORMERS.fullmatch(subject.file_name):
        return
    model = subject.document("config.json")
    has_own_code = "AutoModel" in str(model.get("auto_map"))
    if "model_type" in model and not has_own_code and not _is_for_quanto(subject, certain):
        name, parts = certain[0].name, words.listed([part.rpartition(".")[2] for part in certain[0].roles.values()])
        fact = f"{name} is stored as {parts}, but no config declares any quantisation."
        yield UNDECLARED_QUANTISATION.found(
            fact + _and_the_others(certain), name, others=[each.name for each in certain[1:]]
        )


def _is_for_quanto(subject: Subject, groups: Sequence[PartGroup]) -> bool:
    """quanto's own loader reads a map of the layers, and leaves config.json as it was."""
    is_quanto = all(group.roles["scale"].endswith(quanto.QUANTO.roles["scale"]) for group in groups)
    return is_quanto and any(map(subject.document, _QUANTO_MAPS))


def _other_method(subject: Subject, config: Mapping[str, Any], quantised: Sequence[Bound]) -> Finding | None:
    """Checkpoints mix schemes, so one weight of the claimed kind, or of an unknown one, clears the claim."""
    claim = claims.of(config)
    if not claim or not quantised or not subject.is_whole_model or _orphans(subject):
        return None
    if any(claim.covers(each.group.how) for each in quantised):
        return None
    group = quantised[0].group
    parts = words.listed([part.rpartition(".")[2] for part in group.roles.values()])
    fact = f"The config says {claim.label}, but no weight is stored that way: {group.name} has {parts}."
    return QUANTISATION_MISMATCH.found(fact, group.name)


def _stale(subject: Subject, config: Mapping[str, Any]) -> Iterator[Finding]:
    claim = claims.of(config)
    if (
        not claim
        or not subject.is_whole_model
        or subject.undecoded
        or not claims.is_in(subject.document("config.json"))
    ):
        return
    kinds = set()
    for name, info in subject.tensors.items():
        if info.scheme or ("weight" in name and names.is_auxiliary(name)):
            return
        if len(info.shape) > 1 and not anatomy.is_buffer(name):
            kinds.add(info.dtype)
    if kinds and kinds.issubset(_WIDE_FLOATS):
        fact = f"The config says {claim.label}, but every weight is {' or '.join(sorted(kinds))}."
        yield STALE_QUANTISATION.found(fact, mend=Mend("remove", "config.json", PLACES))


def _contradicted(config: Mapping[str, Any], quantised: Sequence[Bound]) -> Iterator[Finding]:
    wrong = {each.group.name: each.contradiction for each in quantised if each.contradiction}
    if wrong and not claims.varies_by_pattern(config):
        name = min(wrong, key=names.natural_key)
        yield QUANTISATION_MISMATCH.found(
            f"{name} contradicts the config: {wrong[name]}.{_and_the_others(list(wrong))}",
            name,
            others=wrong.keys() - {name},
        )


def _orphans(subject: Subject) -> list[str]:
    return [each.tensor for each in subject.file_findings if each.check == MISSING_SCALE.code and each.tensor]


def _lost_scales(subject: Subject, config: Mapping[str, Any]) -> Iterator[Finding]:
    claim, orphans = claims.of(config), _orphans(subject)
    if not claim or not orphans or not subject.is_whole_model:
        return
    # A scale under a name that we do not know makes it an unknown layout.
    scales = (name for name in subject.tensors if _SCALE.search(name) and not _SCALE_OF_ACTIVATIONS.search(name))
    with_a_scale = {name.rpartition(".")[0].removesuffix(".weight") for name in scales}
    lost = [
        name
        for name in names.natural_sorted(orphans)
        if name.rpartition(".")[0] not in with_a_scale and claim.has_codes(name, subject.tensors[name].dtype)
    ]
    if lost:
        yield LOST_SCALE.found(
            f"{lost[0]} holds codes of {claim.label}, and has no scale.{_and_the_others(lost)}",
            lost[0],
            others=lost[1:],
        )
