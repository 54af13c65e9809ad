"""The page, put together."""

from collections.abc import Mapping
from dataclasses import replace

import gradio as gr

from inspector.web import api
from inspector.web.account import Account
from inspector.web.compare_tab import FIELDS, CompareTab
from inspector.web.health_tab import HealthTab
from inspector.web.overview_tab import OverviewTab
from inspector.web.page import Page
from inspector.web.runner import Task, Updates
from inspector.web.source_bar import SourceBar
from inspector.web.storage_tab import StorageTab
from inspector.web.tensors_tab import TensorsTab
from inspector.web.trace_tab import TraceTab
from inspector.web.visitor import Visitor, Visitors

_MOST_EVENTS = 1000
_TITLE = '<h1>Weight Inspector</h1> <span class="wi-muted">What is in this checkpoint, and is it right?</span>'


def build(visitors: Visitors) -> gr.Blocks:
    page = Page(visitors)
    blocks = gr.Blocks(title="Weight Inspector", analytics_enabled=False, fill_width=True)
    with blocks:
        with gr.Row(elem_id="top"):
            page.panel("title", _TITLE, min_width=180)
            sign_in = gr.Button("Sign in", size="sm", scale=0, min_width=90)
        account = Account(page, sign_in)
        bar = SourceBar(page)
        with gr.Tabs():
            with gr.Tab("Tensors", id="tensors") as tab:
                tensors = TensorsTab(page, bar)
                page.when_shown(tab, None)
            with gr.Tab("Overview", id="overview") as tab:
                OverviewTab(page, bar, tab)
            with gr.Tab("Health", id="health") as tab:
                HealthTab(page, tab)
            with gr.Tab("Compare", id="compare") as tab:
                comparing = CompareTab(page, tab)
            with gr.Tab("Trace", id="trace") as tab:
                TraceTab(page, tab)
            with gr.Tab("Storage", id="storage") as tab:
                StorageTab(page, tab)
        page.build_dock()

        def arrive(visitor: Visitor, link: Mapping[str, str]) -> Task | Updates:
            if link.get("a") and link.get("b"):
                return comparing.follow(visitor, [link.get(name, "") for name in FIELDS])

            def follow() -> Task | Updates:
                return tensors.select(visitor, link["tensor"], link.get("slice", "")) if link.get("tensor") else {}

            return (
                replace(bar.open(visitor, link["source"], link.get("raw") == "1"), then=follow)
                if link.get("source")
                else {}
            )

        def leave(request: gr.Request) -> None:
            visitors.forget(request.session_hash)

        page.on_link([blocks.load], lambda visitor, _: account.shown(visitor))
        page.on_link([blocks.load], arrive)
        page.connect()
        api.register(visitors)
        blocks.unload(leave)
    blocks.queue(api_open=False, max_size=_MOST_EVENTS)
    return blocks
