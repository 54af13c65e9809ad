"""The page, put together."""

from collections.abc import Iterator, Mapping

import gradio as gr

from inspector.job import Job
from inspector.web.account import Account
from inspector.web.page import Page
from inspector.web.runner import Task, Updates
from inspector.web.settings import Settings
from inspector.web.source_bar import SourceBar
from inspector.web.storage_tab import StorageTab
from inspector.web.tensors_tab import TensorsTab
from inspector.web.visitor import Visitor, Visitors

_TITLE = '<h1>Weight Inspector</h1> <span class="wi-muted">What is in this checkpoint, and is it right?</span>'


def build(settings: Settings) -> gr.Blocks:
    visitors = Visitors(settings)
    page = Page(visitors)
    with gr.Blocks(title="Weight Inspector", analytics_enabled=False, fill_width=True) as blocks:
        with gr.Row(elem_id="top"):
            page.panel("title", _TITLE, min_width=180)
            sign_in = gr.Button("Sign in", size="sm", scale=0, min_width=90)
        account = Account(page, sign_in)
        bar = SourceBar(page)
        with gr.Tabs():
            with gr.Tab("Tensors", id="tensors"):
                tensors = TensorsTab(page, bar)
            with gr.Tab("Storage", id="storage") as tab:
                StorageTab(page, tab)
        page.build_dock()

        def arrive(visitor: Visitor, link: Mapping[str, str]) -> Task | Updates:
            def follow(visitor: Visitor, job: Job) -> Iterator[Updates]:
                if name := link.get("tensor"):
                    yield from page.inline(tensors.select(visitor, name, link.get("slice", "")), job)

            return bar.open(visitor, link["source"], follow) if link.get("source") else {}

        def leave(request: gr.Request) -> None:
            visitors.forget(request.session_hash)

        page.on([blocks.load], account.shown)
        page.on_link([blocks.load], arrive)
        page.connect()
        blocks.unload(leave)
    return blocks.queue(api_open=False)
