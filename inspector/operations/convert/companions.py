"""The small files that travel with the weights. Code among them is copied, and never run."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import words
from inspector.core.job import Job
from inspector.errors import UsageError
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Plan
from inspector.sources import open_source
from inspector.sources.base import Source, sibling
from inspector.sources.cache import Cache
from inspector.sources.documents import parse_object, read_document

CONFIG = "config.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_OF_TOKENIZERS = (*_VOCABULARIES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
_USUAL = (
    *(CONFIG, "generation_config.json", "adapter_config.json", "params.json", "model_index.json", "modules.json"),
    *("preprocessor_config.json", "processor_config.json", "chat_template.jinja", "chat_template.json"),
    *("quantize_config.json", "quant_config.json", "hf_quant_config.json", "quanto_qmap.json"),
    *("sentencepiece.bpe.model", "spm.model", *_OF_TOKENIZERS),
)
_TEMPLATES = "additional_chat_templates"
_COMPANION = re.compile(
    r".+\.(json|jinja|txt|model(\.v\d\w*)?|tiktoken|md|py|spm|codes|tokenizer)|(LICEN[CS]E|NOTICE|USE_POLICY).*"
)
_OF_A_PROCESSOR = re.compile(r"\w*(tokenizer|processor|feature_extractor)\w*/[^/]+")
_STALE = re.compile(r".+\.index(\..+)?\.json|trainer_state\.json|zero_to_fp32\.py")
_LARGEST_UNUSUAL = 20_000_000
_PARALLEL_READS = 8


def is_companion(path: str) -> bool:
    name = posixpath.basename(path)
    return bool(_COMPANION.fullmatch(name)) and not _STALE.fullmatch(name)


def is_read_by_loaders(path: str) -> bool:
    return path in _USUAL or path.startswith(f"{_TEMPLATES}/")


def of(checkpoint: Checkpoint, is_pipeline: bool = False) -> tuple[dict[str, bytes], list[str]]:
    """Their content by their paths in the output, and the names of the other files, which stay behind."""
    files, source, job = checkpoint.files, checkpoint.files.source, checkpoint.job
    folder = source.target if is_pipeline else _home(checkpoint)
    sizes = _listing(source, folder, job, is_pipeline)
    if source.target in files.chosen and not source.remote and CONFIG not in sizes:
        # A lone file may lie among anything.
        return _read(source, folder, filter(is_read_by_loaders, sizes), files.cache, job), []
    taken = {
        path
        for path, size in sizes.items()
        if is_companion(path) and (posixpath.basename(path) in _USUAL or (size or 0) <= _LARGEST_UNUSUAL)
    }
    weights = {*files.shards, *files.chosen, *(name for each in files.manifests for name in each.data_files())}
    left = [path for path in sizes if path not in taken and posixpath.join(folder, path) not in weights]
    if source.complete and (CONFIG in sizes or "modules.json" in sizes):
        below = _listing(source, folder, job, deep=True).keys() - sizes.keys()
        taken |= _in_subfolders(below, has_modules="modules.json" in sizes)
        left += {f"{path.partition('/')[0]}/" for path in below - taken if posixpath.join(folder, path) not in weights}
    return _read(source, folder, taken, files.cache, job), sorted(path for path in left if path[0] != ".")


def _in_subfolders(paths: Set[str], has_modules: bool) -> set[str]:
    """Sentence Transformers keeps its pooling in numbered folders, and a processor its second tokenizer in one."""
    modules = {path for path in paths if has_modules and re.fullmatch(r"\d+_\w+/[^/]+", path)}
    return modules | {path for path in paths if _OF_A_PROCESSOR.fullmatch(path) and is_companion(path)}


def _home(checkpoint: Checkpoint) -> str:
    """Beside the weights; for a distributed save also in verl's `huggingface/`, or a level up as a Trainer has it."""
    files = checkpoint.files
    beside = posixpath.dirname(files.beside(CONFIG))
    further = (posixpath.join(beside, "huggingface"), posixpath.dirname(beside))
    is_split = files.source.complete and any(each.data_files() for each in files.manifests)
    folders = (beside, *further) if is_split else ()
    return next((each for each in folders if files.source.has(posixpath.join(each, CONFIG), checkpoint.job)), beside)


def _listing(source: Source, folder: str, job: Job, deep: bool = False) -> dict[str, int | None]:
    """By their paths within `folder`."""
    prefix = posixpath.join(folder, "")
    sizes = {**source.listing(folder, deep=deep), **source.listing(prefix + _TEMPLATES)}
    if not source.complete:
        found = job.map(lambda name: source.has(prefix + name, job), _USUAL, _PARALLEL_READS)
        sizes |= {prefix + name: None for name, is_there in zip(_USUAL, found, strict=True) if is_there}
    inside = {path.removeprefix(prefix): size for path, size in sizes.items()}
    return {path: size for path, size in inside.items() if sibling("", path) == path}


def _read(source: Source, folder: str, paths: Iterable[str], cache: Cache, job: Job) -> dict[str, bytes]:
    def read(path: str) -> tuple[str, bytes]:
        return path, read_document(source.file(posixpath.join(folder, path)), cache, job)

    return dict(job.map(read, sorted(paths), _PARALLEL_READS if source.remote else 1))


def _is_of_tokenizer(path: str) -> bool:
    return path in _OF_TOKENIZERS or path.endswith(".model")


def _is_template(path: str) -> bool:
    return "chat_template" in path


def with_tokenizer_of(plan: Plan, adapter: Checkpoint) -> Plan:
    """An adapter that was trained with more tokens, or another template, brings them along."""
    offered = of(adapter)[0]
    theirs = {path: data for path, data in offered.items() if _is_of_tokenizer(path) or _is_template(path)}
    if all(plan.files.get(path) == data for path, data in theirs.items()):
        return plan
    # A file of the base's would outrank, or contradict, one of the adapter's in another form.
    has_template = any(map(_is_template, theirs)) or b'"chat_template"' in theirs.get("tokenizer_config.json", b"")
    kept = {
        path: data
        for path, data in plan.files.items()
        if not (has_template and _is_template(path)) and not (has_vocabulary(theirs) and _is_of_tokenizer(path))
    }
    return replace(plan, files=kept | theirs).noting("files", f"Took {words.listed(list(theirs))} from the adapter.")


def has_vocabulary(files: Mapping[str, bytes]) -> bool:
    return any(name in files for name in _VOCABULARIES)


def take_given(plan: Plan, options: Options) -> Plan:
    """The given config wins. Of the other files only those are taken that the source lacks."""
    if options.config is None:
        return plan
    job, cache = plan.source.job, plan.source.files.cache
    source = open_source(options.config, plan.source.access, job)
    if source.target and source.has(source.target, job):
        given = {CONFIG: read_document(source.file(source.target), cache, job)}
    else:
        listed = _listing(source, source.target, job)
        paths = (path for path in listed if is_read_by_loaders(path) or (path.endswith(".py") and is_companion(path)))
        given = _read(source, source.target, paths, cache, job)
    if CONFIG not in given:
        raise UsageError(f"{source.title} has no {CONFIG}. Give --config that file, or a folder or repo that has it.")
    parse_object(source.target or CONFIG, given[CONFIG])
    has_tokenizer = has_vocabulary(plan.files)
    taken = {
        path: data
        for path, data in given.items()
        if path == CONFIG
        or (
            not (path in plan.files or path in ("adapter_config.json", "modules.json"))
            and not (has_tokenizer and (_is_of_tokenizer(path) or _is_template(path)))
        )
    }
    message = f"Took {words.some(list(taken), 6)} from {source.address(source.target)}."
    return replace(plan, files={**plan.files, **taken}).noting("files", message, taken)
