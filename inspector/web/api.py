"""The Gradio API and MCP tools. They return the CLI's JSON, a page at a time."""

import hashlib
import json
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from types import MappingProxyType
from typing import Any, cast

import gradio as gr
from anyio import CapacityLimiter, to_thread

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.job import Job
from inspector.engine import budget as budgets
from inspector.errors import UsageError
from inspector.models.opening import open_named
from inspector.operations import show
from inspector.operations.check import checker
from inspector.operations.diff.comparison import Comparison
from inspector.operations.scan import scanner
from inspector.render import check as checks
from inspector.render import compare, documents, facts
from inspector.render import health as scans
from inspector.web.runner import explained
from inspector.web.visitor import Visitors

PAGE, _LARGEST_PAGE = 1000, 10_000
MCP_HEADER = "x-weight-inspector-mcp"
"""Marks a call that came as an MCP tool, whose result Gradio turns into text with `str`."""
_ARGUMENTS = MappingProxyType({"list_tensors": 4, "tensor_stats": 2, "check": 1, "scan": 5, "diff": 9})
Opener = Callable[[str], Checkpoint]
Work = Callable[[Opener], tuple[Any, documents.Document]]


def with_defaults(endpoint: str, arguments: list[Any]) -> list[Any]:
    """Over plain HTTP Gradio wants every argument. To our endpoints, None means the default."""
    return arguments + [None] * (_ARGUMENTS.get(endpoint, 0) - len(arguments))


def _pager(offset: Any, limit: Any) -> Callable[[Any], tuple[Any, documents.Document]]:
    offset, limit = offset or 0, PAGE if limit is None else limit
    if not (
        isinstance(offset, int | float)
        and isinstance(limit, int | float)
        and 0 <= offset < 1e9
        and 1 <= limit <= _LARGEST_PAGE
    ):
        raise UsageError(f"offset must be 0 or more, and limit from 1 to {_LARGEST_PAGE:,}.")
    start, stop = int(offset), int(offset + limit)
    return lambda items: (items[start:stop], {"total": len(items), "next_offset": stop if stop < len(items) else None})


def register(visitors: Visitors) -> None:
    async def serve(request: gr.Request, work: Work, command: str) -> dict[str, Any]:
        token = request.headers.get("x-hf-token") if request else None
        owner = (
            hashlib.sha256(token.encode()).hexdigest()
            if token
            else (request and request.session_hash) or secrets.token_hex(8)
        )
        job, access = Job(), visitors.access(token, f"api {owner}")

        def run() -> documents.Document:
            with visitors.gate.admitted(owner, job), ExitStack() as stack:
                source, fields = work(lambda given: stack.enter_context(open_named(str(given or ""), access, job)))
            return documents.document(source, job.bytes_read, fields)

        try:
            # A limiter of its own, since the shared pool's forty threads are Gradio's to use.
            result = await to_thread.run_sync(run, abandon_on_cancel=True, limiter=CapacityLimiter(1))
        except Exception as error:
            raise gr.Error(str(explained(error, visitors.settings.at_home(command))), print_exception=False) from None
        finally:
            job.cancel()
        return cast(dict[str, Any], json.dumps(result)) if request and request.headers.get(MCP_HEADER) else result

    async def list_tensors(
        request: gr.Request, source: str, pattern: str = "", offset: int = 0, limit: int = PAGE
    ) -> dict[str, Any]:
        """List a checkpoint's tensors with their shapes, dtypes and sizes. Reads headers only.

        Args:
            source: A Hugging Face repo such as owner/name, a Hub URL, or demo.
            pattern: A name, part of a name, or a glob. Empty for all.
            offset: The first tensor of the page; pass the last reply's next_offset.
            limit: The most tensors on the page.
        """

        def work(opened: Opener) -> tuple[Any, documents.Document]:
            page = _pager(offset, limit)
            result = opened(source).listing(str(pattern or ""))
            tensors, paging = page(result.tensors)
            return result.source, documents.listing(replace(result, tensors=tensors)) | paging

        return await serve(request, work, facts.job_command("ls", [source, pattern]))

    async def tensor_stats(request: gr.Request, source: str, name: str) -> dict[str, Any]:
        """One tensor's statistics and its first and last values, with quantised weights decoded.

        Args:
            source: A Hugging Face repo such as owner/name, a Hub URL, or demo.
            name: The tensor's name, from list_tensors.
        """

        def work(opened: Opener) -> tuple[Any, documents.Document]:
            checkpoint = opened(source)
            return checkpoint.source, documents.detail(show.describe(checkpoint[str(name)]))

        return await serve(request, work, facts.job_command("show", [source, name]))

    async def check(request: gr.Request, source: str) -> dict[str, Any]:
        """Say whether a model will load and behave as meant. Reads headers, config and tokenizer, so it is quick.

        Args:
            source: A Hugging Face repo such as owner/name, a Hub URL, or demo.
        """

        def work(opened: Opener) -> tuple[Any, documents.Document]:
            result = checker.check(opened(source), visitors.gate.transformers())
            return result.source, checks.document(result)

        return await serve(request, work, facts.job_command("check", [source]))

    async def scan(
        request: gr.Request, source: str, pattern: str = "", budget: str = "", offset: int = 0, limit: int = PAGE
    ) -> dict[str, Any]:
        """Check a model for NaN, holes and other damage. The verdict and findings cover all pages.

        Args:
            source: A Hugging Face repo such as owner/name, a Hub URL, or demo.
            pattern: A name, part of a name, or a glob. Empty for all.
            budget: The most to read, such as 200MB. Empty reads everything.
            offset: The first tensor of the page; pass the last reply's next_offset.
            limit: The most tensors on the page.
        """

        def work(opened: Opener) -> tuple[Any, documents.Document]:
            page, allowed = _pager(offset, limit), budgets.parse(budget)
            result = scanner.scan(
                opened(source), str(pattern or ""), allowed, transformers=visitors.gate.transformers()
            )
            tensors, paging = page(result.tensors)
            return result.source, scans.document(replace(result, tensors=tensors)) | paging | checks.judgement(result)

        return await serve(request, work, facts.job_command("scan", [source, pattern], budget))

    async def diff(
        request: gr.Request,
        a: str,
        b: str,
        pattern: str = "",
        budget: str = "",
        offset: int = 0,
        limit: int = PAGE,
        base: str = "",
        weights_only: bool = False,
        max_error: str = "",
    ) -> dict[str, Any]:
        """Compare two checkpoints on their real values, across formats. The verdict and findings cover all pages.

        Args:
            a: The original: a Hugging Face repo, a Hub URL, or demo.
            b: The conversion or fine-tune.
            pattern: A name, part of a name, or a glob. Empty for all.
            budget: The most to read from both together, such as 20MB. Empty reads everything.
            offset: The first pair of the page; pass the last reply's next_offset.
            limit: The most pairs on the page.
            base: What a was fine-tuned from. The reply's survival is then the share of a's change that b carries.
            weights_only: Judge the tensors alone, without settings, tokenizer and chat template.
            max_error: The largest relative error that a pair may have, such as 0.01. Empty for no limit.
        """

        def work(opened: Opener) -> tuple[Any, documents.Document]:
            page, allowed = _pager(offset, limit), budgets.parse(budget)
            first, second, origin = opened(a), opened(b), opened(base) if base else None
            result = Comparison(
                first,
                second,
                str(pattern or ""),
                allowed,
                (),
                bool(weights_only),
                origin,
                max_error,
                visitors.gate.transformers(),
            ).run()
            pairs, paging = page(result.pairs)
            whole = checks.judgement(result) | {"differs": result.differs}
            return result.sources, compare.document(replace(result, pairs=pairs)) | paging | whole

        options = compare.options(str(base or ""), bool(weights_only), "" if max_error is None else str(max_error))
        return await serve(request, work, facts.job_command("diff", [a, b, pattern], budget, *options))

    for endpoint in (list_tensors, tensor_stats, check, scan, diff):
        gr.api(endpoint, api_name=endpoint.__name__, concurrency_limit=None)
