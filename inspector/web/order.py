"""Lets a page's events begin in the order in which the visitor made them. Gradio's queue shuffles them."""

import asyncio
from contextlib import suppress

_LONGEST_WAIT_SECONDS = 2
"""The page sends an event only once the one before is queued, so a longer wait is for one that failed or is stuck."""


class Order:
    """An event has begun once it has started a job, or has ended. Used on the server's event loop alone."""

    def __init__(self) -> None:
        self._begun = 0
        self._changed = asyncio.Event()

    async def wait_for(self, number: int) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._reach(number), _LONGEST_WAIT_SECONDS)

    def note_begun(self, number: int) -> None:
        self._begun = max(self._begun, number)
        self._changed.set()

    async def _reach(self, number: int) -> None:
        while self._begun < number:
            self._changed.clear()
            await self._changed.wait()
