"""The page, put together."""

import gradio as gr

from inspector.web import api
from inspector.web.account import Account
from inspector.web.checking import Checking
from inspector.web.compare_tab import CompareTab
from inspector.web.events import Events
from inspector.web.health_tab import HealthTab
from inspector.web.history_tab import HistoryTab
from inspector.web.lean_blocks import LeanBlocks, without_draft_servers
from inspector.web.navigation import Navigation
from inspector.web.overview_tab import OverviewTab
from inspector.web.page import Page
from inspector.web.source_bar import SourceBar
from inspector.web.storage_tab import StorageTab
from inspector.web.tensors_tab import TensorsTab
from inspector.web.trace_tab import TraceTab
from inspector.web.visitor import Visitors

_MOST_EVENTS = 1000
_TITLE = '<h1>Weight Inspector</h1> <span class="wi-muted">What is in this checkpoint, and is it right?</span>'


@without_draft_servers()
def build(visitors: Visitors) -> gr.Blocks:
    page = Page(visitors)
    blocks = LeanBlocks(title="Weight Inspector", analytics_enabled=False, fill_width=True)
    with blocks:
        with gr.Row(elem_id="top"):
            page.panel("title", _TITLE, min_width=180)
            sign_in = gr.Button("Sign in", size="sm", scale=0, min_width=90)
        account = Account(page, sign_in)
        bar = SourceBar(page)
        with gr.Tabs():
            with gr.Tab("Tensors", id="tensors") as tab:
                tensors = TensorsTab(page, bar, tab)
            with gr.Tab("Overview", id="overview") as tab:
                OverviewTab(page, bar, tab)
            with gr.Tab("Health", id="health") as tab:
                health = HealthTab(page, bar, tab)
            with gr.Tab("Compare", id="compare") as tab:
                compare = CompareTab(page, tab)
            with gr.Tab("History", id="history") as tab:
                history = HistoryTab(page, tab)
            with gr.Tab("Trace", id="trace") as tab:
                TraceTab(page, tab)
            with gr.Tab("Storage", id="storage") as tab:
                StorageTab(page, tab)
        Checking(page, bar, health.check_drawn)
        page.build_dock()
        Events(blocks, page, Navigation(page, account, bar, tensors, health, compare, history))
        api.register(visitors)
    blocks.queue(api_open=False, max_size=_MOST_EVENTS)
    return blocks
