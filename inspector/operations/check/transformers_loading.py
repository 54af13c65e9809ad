"""Would `from_pretrained` load it?"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from inspector.core import names
from inspector.core.findings import Finding
from inspector.core.manifest import Shape
from inspector.errors import FormatError
from inspector.models import anatomy, families
from inspector.models.authority import installed_version
from inspector.models.fit import Fit, Refusal, Undecided
from inspector.models.transformers_version import outdated
from inspector.operations.check import misfits, refusals
from inspector.operations.check.result import Checked, absent, examined, skipped
from inspector.operations.check.subject import Subject

_TORCH_FILE = re.compile(r".+\.(safetensors|bin|pt|pth|ckpt|json)")
_SAMPLED_SERIES = 8


def examine(subject: Subject) -> Iterator[Finding | Checked]:
    config = subject.document("config.json")
    if subject.is_adapter or not subject.tensors or not _TORCH_FILE.fullmatch(subject.file_name):
        return
    if not config:
        yield from refusals.lost_config(subject)
        return
    if subject.files.is_split:
        yield absent("loading", "transformers loads a split checkpoint only once it is consolidated")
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
            yield refusals.REFUSED_CONFIG.found(f"{judge} refuses the config: {answer.cause.rstrip('.')}.")
            yield examined("loading", f"asked {judge}")
            return
    if isinstance(answer, Undecided):
        yield skipped("loading", answer.reason)
        return
    is_foreign = bool(answer.missing and answer.unexpected) and not misfits.wrapper_of(answer)
    if is_foreign and has_own_code:
        yield skipped("loading", f"its names are not {answer.model}'s, and the repo's own code is never run here")
        return
    is_looked_for = refusals.LOOKED_FOR.fullmatch(subject.file_name)
    if len(answer.unexpected) == len(subject.tensors) and is_foreign and not is_looked_for:
        yield skipped("loading", f"{subject.file_name} is for another loader than transformers")
        return
    subject.tied = answer.tied
    yield from refusals.findings(subject, config, answer)
    yield from misfits.findings(answer, {name: info.shape for name, info in subject.tensors.items()}, config)
    yield examined("loading", f"names and shapes fit {answer.model}, by {judge}")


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
    if isinstance(answer, Fit):
        answer = _without_leftovers(answer, subject)
    return answer, f"transformers {installed_version()}"


def _without_leftovers(fit: Fit, subject: Subject) -> Fit:
    """Old versions saved masks and tables, and quantisers and converters give a matrix a bias of zeros."""
    left = {name for name in fit.unexpected if not anatomy.is_buffer(name) or "running_" in name}
    biases = (name for name in left if name.endswith(".bias") and name in subject.tensors and names.counters(name))
    for series in names.series(names.natural_sorted(biases))[:_SAMPLED_SERIES]:
        with suppress(FormatError):
            if not subject.checkpoint[series.members[0]].first().any():
                left -= set(series.members)
    return replace(fit, unexpected=tuple(left))
