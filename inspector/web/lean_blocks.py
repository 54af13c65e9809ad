"""Gradio's `Blocks`, less two kinds of work that this app has no use for."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr
from gradio.blocks import BlockFunction
from gradio.routes import App
from gradio.state_holder import SessionState


class LeanBlocks(gr.Blocks):
    async def postprocess_data(
        self, block_fn: BlockFunction, predictions: Any, state: SessionState | None
    ) -> list[Any]:
        """Any event may update any panel, and Gradio would construct anew each one that an update leaves alone."""
        outputs = block_fn.outputs
        named = [each for each in outputs if each in predictions] if isinstance(predictions, dict) else []
        if not named or len(named) < len(predictions):
            return await super().postprocess_data(block_fn, predictions, state)
        narrowed = copy.copy(block_fn)
        narrowed.outputs = named
        values = dict(zip(named, await super().postprocess_data(narrowed, predictions, state), strict=True))
        return [values.get(each, gr.skip()) for each in outputs]


@contextmanager
def without_draft_servers() -> Iterator[None]:
    """While a page is put together Gradio sets up all its routes three times over, and `launch` uses none of them."""
    create_app = vars(App)["create_app"]
    App.create_app = lambda *_, **__: None  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        App.create_app = create_app  # type: ignore[method-assign]
