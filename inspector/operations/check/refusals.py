"""What stops `from_pretrained` although every name and shape fits: files, settings and dtypes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from inspector.checkpoint.shard_index import INDEX_ENCODING, INDEX_MISMATCH
from inspector.core import names
from inspector.core.findings import Finding, Rule
from inspector.core.mends import REINDEX, REPACK, Mend
from inspector.formats.checks import TRAILING_BYTES
from inspector.formats.safetensors import BAD_METADATA, GAPS
from inspector.models.fit import Fit
from inspector.operations.check import generation
from inspector.operations.check.subject import Subject

REFUSED_CONFIG = Rule(
    "refused-config",
    "error",
    "loading",
    "transformers cannot build a model from the config, refuses generation_config.json, or finds no config.",
    "Loading stops before any weight is read.",
    "Correct config.json.",
    fix="Takes out a quantization_config that is empty.",
)
REFUSED_FILE = Rule(
    "refused-file",
    "error",
    "loading",
    "The weights have a name that transformers does not look for, shards have no index, or a file has a flaw that we "
    "read past and its reader does not. A warning if there is only a variant, such as `model.fp16.safetensors`.",
    "Loading stops at that file.",
    fix="Writes the index, or the weights under the name that is looked for, unless other weights lie beside them.",
)
INTEGER_WEIGHT = Rule(
    "integer-weight",
    "error",
    "loading",
    "A weight holds integers, and has neither scales nor a config that declares quantisation.",
    "The loader fails, or takes the integers for the weights.",
    "A plain cast is no quantisation. Save the original floats, or use a quantiser.",
)

LOOKED_FOR = re.compile(
    r"(model(\.\w+)?\.safetensors|pytorch_model(\.\w+)?\.bin)|(model\.safetensors|pytorch_model\.bin)\.index(\.\w+)?\.json"
)
_VARIANT = re.compile(r"(?:model|pytorch_model)\.(\w+)\.(?:safetensors|bin)|.+\.index\.(\w+)\.json")
_INTEGERS = re.compile(r"[IU]\d+|BOOL")
_GENERATION = "generation_config.json"
FLAWS = (GAPS, TRAILING_BYTES, BAD_METADATA, INDEX_ENCODING, INDEX_MISMATCH)
"""We read past these, and loaders do not."""


def findings(subject: Subject, config: Mapping[str, Any], fit: Fit) -> Iterator[Finding]:
    yield from _refused_files(subject, config)
    yield from _refused_settings(subject, config, fit)
    yield from _integers(subject, config, fit)


def lost_config(subject: Subject) -> Iterator[Finding]:
    """Only transformers saves a generation_config.json, and never without a config."""
    files = subject.files
    if not (subject.is_folder and files.source.complete and LOOKED_FOR.fullmatch(subject.file_name)):
        return
    if not files.source.has(files.beside("config.json"), subject.checkpoint.job) and subject.document(_GENERATION):
        remedy = "Copy it from the model that these weights came from."
        yield REFUSED_CONFIG.found(f"There is a {_GENERATION}, but no config.json.", remedy=remedy)


def _refused_files(subject: Subject, config: Mapping[str, Any]) -> Iterator[Finding]:
    flaws = {each.check: each.mend for each in subject.file_findings if not each.tensor}
    for flaw in (rule for rule in FLAWS if rule.code in flaws):
        fact = f"transformers stops at the flaw that `{flaw.code}` reports."
        yield REFUSED_FILE.found(fact, remedy=flaw.remedy, mend=flaws[flaw.code])
    files, name, named = subject.files, subject.file_name, config.get("transformers_weights")
    if name.endswith(".json") and b'"metadata"' not in (files.read(files.chosen[0]) or b""):
        remedy = 'Add "metadata": {} beside its weight_map.'
        yield REFUSED_FILE.found(f"{name} has no metadata.", remedy=remedy, mend=REINDEX)
    for manifest in files.manifests:
        if (manifest.parser == "safetensors") != manifest.file.endswith(".safetensors"):
            fact = f"{manifest.file} is a {manifest.format} file, and transformers chooses its reader by the ending."
            yield REFUSED_FILE.found(fact, remedy="Give it the ending of its format.", mend=REPACK)
            break
    if not subject.is_folder:
        return
    if named and files.source.complete and not files.source.has(files.beside(str(named)), subject.checkpoint.job):
        fact = f"The config's transformers_weights names {named}, which is not there."
        yield REFUSED_FILE.found(fact, remedy="Correct that key, or take it out.")
    elif not named and (variant := _VARIANT.fullmatch(name)):
        remedy = f'Pass variant="{variant[1] or variant[2]}" to from_pretrained.'
        yield REFUSED_FILE.found(f"{name} is a variant, which is not looked for.", severity="warning", remedy=remedy)
    elif not named and not LOOKED_FOR.fullmatch(name):
        if len(subject.files.shards) > 1 and not name.endswith(".json"):
            fact, remedy = "The shards have no index, by which transformers finds them.", "Save the model again."
            mend = REINDEX
        else:
            fact, remedy = f"transformers does not look for {name}.", "Call it model.safetensors or pytorch_model.bin."
            mend = REPACK
        yield REFUSED_FILE.found(fact, remedy=remedy, mend=None if subject.checkpoint.alternatives else mend)


def _refused_settings(subject: Subject, config: Mapping[str, Any], fit: Fit) -> Iterator[Finding]:
    """Those that play no part in building the model."""
    if not fit.model.endswith("Model") or fit.model.endswith("LMHeadModel"):
        for cause in generation.refusals(subject.document(_GENERATION)):
            yield REFUSED_CONFIG.found(f"In {_GENERATION}, {cause}.", remedy=f"Correct {_GENERATION}.")
    if config.get("quantization_config") == {}:
        mend = Mend("remove", "config.json", (("quantization_config",),))
        yield REFUSED_CONFIG.found(
            "quantization_config is empty, and names no method.", remedy="Take it out.", mend=mend
        )
    elif "quantization_config" not in config and "float8" in str(config.get("dtype") or config.get("torch_dtype")):
        yield REFUSED_CONFIG.found("The config's dtype is a float8, in which torch cannot build a model.")


def _integers(subject: Subject, config: Mapping[str, Any], fit: Fit) -> Iterator[Finding]:
    if config.get("quantization_config") or config.get("compression_config"):
        return
    cast = {
        name
        for name, info in subject.tensors.items()
        if name.endswith(".weight") and not info.scheme and _INTEGERS.fullmatch(info.dtype)
    }
    if cast := cast - set(fit.unexpected):
        first, *others = names.natural_sorted(cast)
        more = f" So are {len(others):,} more." if others else ""
        fact = f"{first} is stored as {subject.tensors[first].dtype}, without scales.{more}"
        yield INTEGER_WEIGHT.found(fact, first, others=others)
