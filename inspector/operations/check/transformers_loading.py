"""Would `from_pretrained` load it?"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from inspector.checkpoint.shard_index import INDEX_ENCODING, INDEX_MISMATCH
from inspector.core import names
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Shape
from inspector.errors import FormatError
from inspector.formats.checks import TRAILING_BYTES
from inspector.formats.safetensors import BAD_METADATA, GAPS
from inspector.models import anatomy, families
from inspector.models.authority import installed_version
from inspector.models.fit import Fit, Refusal, Undecided
from inspector.models.transformers_version import outdated
from inspector.operations.check import generation, misfits
from inspector.operations.check.result import Checked, examined, skipped
from inspector.operations.check.subject import Subject

REFUSED_CONFIG = Rule(
    "refused-config",
    "error",
    "loading",
    "transformers cannot build a model from the config, refuses generation_config.json, or finds no config.",
    "Loading stops before any weight is read.",
    "Correct config.json.",
)
REFUSED_FILE = Rule(
    "refused-file",
    "error",
    "loading",
    "The weights have a name that transformers does not look for, shards have no index, or a file has a flaw that we "
    "read past and its reader does not. A warning if there is only a variant, such as `model.fp16.safetensors`.",
    "Loading stops at that file.",
)
INTEGER_WEIGHT = Rule(
    "integer-weight",
    "error",
    "loading",
    "A weight holds integers, and has neither scales nor a config that declares quantisation.",
    "The loader fails, or takes the integers for the weights.",
    "A plain cast is no quantisation. Save the original floats, or use a quantiser.",
)

_LOOKED_FOR = re.compile(
    r"(model(\.\w+)?\.safetensors|pytorch_model(\.\w+)?\.bin)|(model\.safetensors|pytorch_model\.bin)\.index(\.\w+)?\.json"
)
_TORCH_FILE = re.compile(r".+\.(safetensors|bin|pt|pth|ckpt|json)")
_VARIANT = re.compile(r"(?:model|pytorch_model)\.(\w+)\.(?:safetensors|bin)|.+\.index\.(\w+)\.json")
_INTEGERS = re.compile(r"[IU]\d+|BOOL")
_GENERATION = "generation_config.json"
_SAMPLED_SERIES = 8
_FLAWS = (GAPS, TRAILING_BYTES, BAD_METADATA, INDEX_ENCODING, INDEX_MISMATCH)


def examine(subject: Subject) -> Iterator[Finding | Checked]:
    config = subject.document("config.json")
    if subject.is_adapter or not subject.tensors or not _TORCH_FILE.fullmatch(subject.file_name):
        return
    if not config:
        yield from _lost_config(subject)
        return
    if obstacle := _obstacle(subject, config):
        yield skipped("loading", obstacle)
        return
    answer, judge = ask(subject, config)
    has_own_code = "AutoModel" in str(config.get("auto_map"))
    if isinstance(answer, Refusal):
        if has_own_code or outdated(config.get("transformers_version"), installed_version()):
            excuse = "the repo's own code is never run here" if has_own_code else "it is for a later version"
            answer = Undecided(f"{judge} refuses the config ({answer.cause}), but {excuse}")
        else:
            yield REFUSED_CONFIG.found(f"{judge} refuses the config: {answer.cause.rstrip('.')}.")
            yield examined("loading", f"asked {judge}")
            return
    if isinstance(answer, Undecided):
        yield skipped("loading", answer.reason)
        return
    is_foreign = bool(answer.missing and answer.unexpected) and not misfits.wrapper_of(answer)
    if is_foreign and has_own_code:
        yield skipped("loading", f"its names are not {answer.model}'s, and the repo's own code is never run here")
        return
    if len(answer.unexpected) == len(subject.tensors) and is_foreign and not _LOOKED_FOR.fullmatch(subject.file_name):
        yield skipped("loading", f"{subject.file_name} is for another loader than transformers")
        return
    subject.tied = answer.tied
    yield from _refused_files(subject, config)
    yield from _refused_settings(subject, config, answer)
    yield from _integers(subject, config, answer)
    yield from misfits.findings(answer, {name: info.shape for name, info in subject.tensors.items()}, config)
    yield examined("loading", f"names and shapes fit {answer.model}, by {judge}")


def _lost_config(subject: Subject) -> Iterator[Finding]:
    """Only transformers saves a generation_config.json, and never without a config."""
    files = subject.files
    if not (subject.is_folder and files.source.complete and _LOOKED_FOR.fullmatch(subject.file_name)):
        return
    if not files.source.has(files.beside("config.json"), subject.checkpoint.job) and subject.document(_GENERATION):
        remedy = "Copy it from the model that these weights came from."
        yield REFUSED_CONFIG.found(f"There is a {_GENERATION}, but no config.json.", remedy=remedy)


def _obstacle(subject: Subject, config: Mapping[str, Any]) -> str | None:
    if len({weights.rpartition("/")[0] for weights in subject.files.chosen}) > 1:
        return "it is a pipeline of several models; check the folder of each"
    if not isinstance(config.get("model_type"), str):
        return "config.json has no model_type, so it is for another library than transformers"
    if subject.files.manifests[0].metadata.get("format") == "mlx" or "quantization" in config:
        return "it was made for MLX, whose loader is not asked"
    if not subject.checkpoint.opened_all_files:
        return "only some of the model's files could be read, or were asked for"
    if subject.undecoded:
        return "the real shapes of some quantised weights are not known"
    return None


def shapes_of(subject: Subject) -> dict[str, Shape]:
    """As they would be if nothing were quantised. Which quantiser's library is installed then plays no part."""
    shapes = {name: info.shape for name, info in subject.tensors.items() if not names.is_auxiliary(name)}
    family = families.of(subject.settings.get("model_type"))
    if family.experts_transposed or any(role.transposed for role in family.roles):
        for name, info in subject.tensors.items():
            role = family.role_of(name)
            if info.scheme and ((role and role.transposed) or info.parts[0].endswith("_blocks")):
                shapes[name] = (*info.shape[:-2], *info.shape[:-3:-1])
    return shapes


def ask(subject: Subject, config: Mapping[str, Any], quickly: bool = True) -> tuple[Fit | Refusal | Undecided, str]:
    """The answer, and who gave it. `quickly` lets a blueprint answer, unless transformers might convert the names."""
    shapes, files = shapes_of(subject), subject.files
    # Sentence Transformers loads the model without its head, whatever class the config names.
    base_only = files.source.complete and files.source.has(files.beside("modules.json"), subject.checkpoint.job)
    blueprint = families.of(config["model_type"]).blueprints.get(str(config["model_type"]))
    known = blueprint.fit(config, shapes) if blueprint and quickly and not base_only else None
    known = known and _without_leftovers(known, subject)
    by_blueprint = "our record of that class"
    if known and not (known.missing and known.unexpected and not misfits.wrapper_of(known)):
        return known, by_blueprint
    answer = subject.transformers.ask(config, shapes, base_only, files.cache, subject.checkpoint.job)
    if known and isinstance(answer, Undecided) and not any("expert" in name for name in known.unexpected):
        return known, by_blueprint
    return _without_leftovers(answer, subject) if isinstance(
        answer, Fit
    ) else answer, f"transformers {installed_version()}"


def _without_leftovers(fit: Fit, subject: Subject) -> Fit:
    """Old versions saved masks and tables, and quantisers and converters give a matrix a bias of zeros."""
    left = {name for name in fit.unexpected if not anatomy.is_buffer(name) or "running_" in name}
    biases = (name for name in left if name.endswith(".bias") and name in subject.tensors and names.counters(name))
    for series in names.series(names.natural_sorted(biases))[:_SAMPLED_SERIES]:
        with suppress(FormatError):
            if not subject.checkpoint[series.members[0]].first().any():
                left -= set(series.members)
    return replace(fit, unexpected=tuple(left))


def _refused_files(subject: Subject, config: Mapping[str, Any]) -> Iterator[Finding]:
    flaws = {each.check for each in subject.file_findings if not each.tensor}
    for flaw in (rule for rule in _FLAWS if rule.code in flaws):
        yield REFUSED_FILE.found(f"transformers stops at the flaw that `{flaw.code}` reports.", remedy=flaw.remedy)
    files, name, named = subject.files, subject.file_name, config.get("transformers_weights")
    if name.endswith(".json") and b'"metadata"' not in (files.read(files.chosen[0]) or b""):
        yield REFUSED_FILE.found(f"{name} has no metadata.", remedy='Add "metadata": {} beside its weight_map.')
    for manifest in files.manifests:
        if (manifest.parser == "safetensors") != manifest.file.endswith(".safetensors"):
            fact = f"{manifest.file} is a {manifest.format} file, and transformers chooses its reader by the ending."
            yield REFUSED_FILE.found(fact, remedy="Give it the ending of its format.")
            break
    if not subject.is_folder:
        return
    if named and files.source.complete and not files.source.has(files.beside(str(named)), subject.checkpoint.job):
        fact = f"The config's transformers_weights names {named}, which is not there."
        yield REFUSED_FILE.found(fact, remedy="Correct that key, or take it out.")
    elif not named and (variant := _VARIANT.fullmatch(name)):
        remedy = f'Pass variant="{variant[1] or variant[2]}" to from_pretrained.'
        yield REFUSED_FILE.found(f"{name} is a variant, which is not looked for.", severity="warning", remedy=remedy)
    elif not named and not _LOOKED_FOR.fullmatch(name):
        if len(subject.files.shards) > 1 and not name.endswith(".json"):
            fact, remedy = "The shards have no index, by which transformers finds them.", "Save the model again."
        else:
            fact, remedy = f"transformers does not look for {name}.", "Call it model.safetensors or pytorch_model.bin."
        yield REFUSED_FILE.found(fact, remedy=remedy)


def _refused_settings(subject: Subject, config: Mapping[str, Any], fit: Fit) -> Iterator[Finding]:
    """Those that play no part in building the model."""
    if not fit.model.endswith("Model") or fit.model.endswith("LMHeadModel"):
        for cause in generation.refusals(subject.document(_GENERATION)):
            yield REFUSED_CONFIG.found(f"In {_GENERATION}, {cause}.", remedy=f"Correct {_GENERATION}.")
    if config.get("quantization_config") == {}:
        yield REFUSED_CONFIG.found("quantization_config is empty, and names no method.", remedy="Take it out.")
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
