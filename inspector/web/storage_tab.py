"""The Storage tab. On a public server it shows and clears the visitor's own files only."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gradio as gr

from inspector.errors import UsageError
from inspector.render.html import render
from inspector.sources import disk_usage
from inspector.web.page import Page
from inspector.web.runner import Updates
from inspector.web.visitor import Visitor


class StorageTab:
    def __init__(self, page: Page, tab: gr.Tab) -> None:
        self._page = page
        self._public = page.settings.public
        self._panel = page.panel("storage")
        page.add_tab(tab, self.show)
        page.actions.update(refresh=self.show, ask=self.show, delete=self.delete)

    def show(self, visitor: Visitor, asked: Any = None) -> Updates:
        if self._public:
            report = disk_usage.StorageReport(visitor.exports.usage(), None, None, ())
        else:
            report = disk_usage.report(visitor.exports, visitor.server.cache)
        report = replace(report, uploads=visitor.uploads.usage())
        return {self._panel: render("app", "storage", report, asked, not self._public)}

    def delete(self, visitor: Visitor, target: Any) -> Iterator[Updates]:
        match target:
            case ["exports", _]:
                yield self._page.without_links()
                visitor.exports.clear()
                if exporting := visitor.jobs.get("export"):
                    exporting.cancel()
            case ["uploads", _]:
                visitor.uploads.clear()
            case ["cache", _] if not self._public:
                disk_usage.clear_cache(visitor.server.cache)
            case ["repo", str(name)] if not self._public:
                disk_usage.clear_hub_repo(name)
            case _:
                raise UsageError("Only your own files can be cleared here.")
        yield self.show(visitor)
