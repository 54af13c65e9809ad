"""The small JSON files beside the weights, read as strictly as their loaders do."""

import json
from collections.abc import Iterator

from inspector import formats
from inspector.checkpoint.catalog import BAD_CONFIG
from inspector.core import words
from inspector.core.findings import Finding
from inspector.core.mends import Mend
from inspector.errors import BudgetError, LimitError
from inspector.operations.check import json_repair
from inspector.operations.check.result import Checked, examined, skipped
from inspector.operations.check.subject import Subject

_NEEDED = (
    "config.json",
    "adapter_config.json",
    "model_index.json",
    "params.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "preprocessor_config.json",
    "chat_template.json",
)
_DISPENSABLE = "generation_config.json"
_PARALLEL = 8
_TOO_LARGE = "is too large to be a config"


def examine(subject: Subject) -> Iterator[Finding | Checked]:
    files, job = subject.files, subject.checkpoint.job
    # Where there is no listing, each name would take a request to try.
    names = (*_NEEDED, _DISPENSABLE) if files.source.complete else _NEEDED[:1]
    present = [name for name in names if subject.has_companions and files.source.has(files.beside(name), job)]
    faults = job.map(lambda name: _fault(subject, name), present, _PARALLEL if subject.checkpoint.is_remote else 1)
    for name, fault in zip(present, faults, strict=True):
        mend = _mend(subject, name) if fault and fault != _TOO_LARGE else None
        if fault and name == _DISPENSABLE:
            remedy = "transformers then generates with its defaults. Repair it."
            yield BAD_CONFIG.found(f"{name} {fault}.", severity="warning", remedy=remedy, mend=mend)
        elif fault and name == "params.json" and "config.json" in present:
            remedy = "transformers does not read it."
            yield BAD_CONFIG.found(f"{name} {fault}.", severity="warning", remedy=remedy, mend=mend)
        elif fault:
            yield BAD_CONFIG.found(f"{name} {fault}.", remedy="Its loader stops there. Repair it.", mend=mend)
    if "config.json" in present and not subject.document("config.json") and not subject.is_adapter:
        yield skipped("loading", "config.json cannot be read, or is empty")
    companions = f", and {words.plural(len(present), 'JSON file')}" if present else ""
    pieces = {file for each in files.manifests if each.parser == formats.SPLIT.name for file in each.data_files()}
    weights = words.plural(len({*files.shards, *pieces}), "weights file")
    yield examined("files", f"the structure of {weights}{companions}")


def _mend(subject: Subject, name: str) -> Mend | None:
    data = subject.files.read(subject.files.beside(name))
    return Mend("reparse", name) if data and json_repair.repaired(data) else None


def _fault(subject: Subject, name: str) -> str | None:
    try:
        data = subject.files.read(subject.files.beside(name)) or b""
        document = json.loads(data.decode())
    except BudgetError:
        raise
    except LimitError:
        return _TOO_LARGE
    except UnicodeDecodeError:
        return "is not saved as UTF-8"
    except (ValueError, RecursionError) as error:
        if data.startswith(b"version https://git-lfs"):
            return "is a Git LFS pointer, not the file itself"
        return "starts with a byte-order mark" if data.startswith(b"\xef\xbb\xbf") else f"is not valid JSON: {error}"
    return None if isinstance(document, dict) else "does not hold a JSON object"
