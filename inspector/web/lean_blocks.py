"""Gradio's `Blocks`, with a page's updates kept in order, and less two kinds of work that this app has no use for."""

import asyncio
import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import gradio as gr
from gradio.blocks import BlockFunction
from gradio.routes import App
from gradio.state_holder import SessionState


class LeanBlocks(gr.Blocks):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._turns: WeakKeyDictionary[SessionState, asyncio.Lock] = WeakKeyDictionary()

    async def postprocess_data(
        self, block_fn: BlockFunction, predictions: Any, state: SessionState | None
    ) -> list[Any]:
        """Gradio hands each panel to a thread, so a small update would overtake a larger one of another event."""
        async with nullcontext() if state is None else self._turns.setdefault(state, asyncio.Lock()):
            return await self._postprocess_named(block_fn, predictions, state)

    async def _postprocess_named(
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
