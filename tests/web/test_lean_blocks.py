import asyncio
from concurrent.futures import ThreadPoolExecutor

import gradio as gr
import pytest
from gradio.routes import App
from gradio.state_holder import SessionState

from inspector.web.lean_blocks import LeanBlocks, without_draft_servers


def sent(kind, updates):
    with without_draft_servers(), kind(analytics_enabled=False) as blocks:
        outputs = [gr.HTML(), gr.Textbox(), gr.Button(), gr.Radio(["a", "b"])]
        blocks.load(lambda: None, None, outputs)
    prediction = {outputs[number]: value() for number, value in updates.items()}
    with ThreadPoolExecutor(1) as pool:  # After a browser test, Playwright's loop runs in this thread.
        data = pool.submit(asyncio.run, blocks.postprocess_data(blocks.fns[0], prediction, None)).result()
    # Gradio takes the marker of a skipped HTML component for a property of it.
    return [gr.skip() if each == gr.skip() | {"props": gr.skip()} else each for each in data]


@pytest.mark.parametrize(
    "updates",
    [
        {0: gr.skip},
        {1: lambda: "text"},
        {3: lambda: "b", 0: lambda: "<p>"},
        {2: lambda: gr.update(value="Go", variant="primary"), 1: lambda: ""},
    ],
)
def test_the_page_is_sent_what_gradio_would_send(updates):
    assert sent(LeanBlocks, updates) == sent(gr.Blocks, updates)


def test_gradio_is_left_as_it_was_after_a_failure():
    before = App.create_app
    with pytest.raises(KeyError), without_draft_servers():
        raise KeyError
    assert App.create_app is before


def test_a_small_update_does_not_overtake_a_large_one_to_the_same_page():
    with without_draft_servers(), LeanBlocks(analytics_enabled=False) as blocks:
        outputs = [gr.HTML() for _ in range(8)]
        blocks.load(lambda: None, None, outputs)
    page, other_page, ready = SessionState(blocks), SessionState(blocks), []

    async def send(name, updates, state):
        await blocks.postprocess_data(blocks.fns[0], updates, state)
        ready.append(name)

    async def all_at_once():
        await asyncio.gather(
            send("large", dict.fromkeys(outputs, "old"), page),
            send("small", {outputs[0]: "new"}, page),
            send("another's", {outputs[0]: gr.skip()}, other_page),
        )

    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, all_at_once()).result()
    assert ready == ["another's", "large", "small"]
