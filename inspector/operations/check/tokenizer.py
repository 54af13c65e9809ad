"""Reads the tokenizer once, for both aspects that need it: `tokenizer` and `template`."""

from collections.abc import Iterator

from inspector.core.findings import Finding, Rule
from inspector.errors import BudgetError, FormatError, LimitError, MissingFileError
from inspector.models.text import tokenizer_files
from inspector.models.text.template_sandbox import TemplateSandbox
from inspector.operations.check import templates, tokens
from inspector.operations.check.result import Checked, skipped
from inspector.operations.check.subject import Subject
from inspector.sources.in_memory import MemorySource

BAD_TOKENIZER = Rule(
    "bad-tokenizer",
    "error",
    "tokenizer",
    "The file that holds the vocabulary is a Git LFS pointer, is not valid JSON, merges tokens that it lacks, "
    "or is otherwise damaged.",
    "The tokenizer does not load.",
    "Download it again; in a clone, run `git lfs pull`.",
)


def examine(subject: Subject) -> Iterator[Finding | Checked]:
    files, is_remote = subject.files, subject.checkpoint.is_remote
    if not files.manifests or not (subject.has_companions or files.format.tokenizer):
        return
    if isinstance(files.source, MemorySource):
        return
    if subject.has_companions and not files.source.complete:
        yield from _unexamined("the files beside the weights cannot be listed")
        return
    # For local files, finding the cache would take longer than rendering.
    with TemplateSandbox(subject.checkpoint.job, files.cache if is_remote else None) as sandbox:
        try:
            if subject.has_companions and not is_remote and any(tokenizer_files.templates(files)):
                sandbox.start()
            tokenizer = tokenizer_files.load(files)
        except BudgetError:
            yield from _unexamined("the budget is too small for its files")
        except (LimitError, MissingFileError):
            yield from _unexamined("a file of the tokenizer is too large, or is gone")
        except FormatError as error:
            yield BAD_TOKENIZER.found(str(error))
            yield from _unexamined("the tokenizer does not load")
        else:
            if tokenizer:
                yield from tokens.examine(subject, tokenizer)
                yield from templates.examine(subject, tokenizer, sandbox)


def _unexamined(why: str) -> tuple[Checked, Checked]:
    return skipped("tokenizer", why), skipped("template", why)
