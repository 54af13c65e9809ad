"""How an event from the browser finds its visitor, reaches its handler and streams back."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

import gradio as gr
from anyio import to_thread

from inspector.errors import CancelledError, UsageError
from inspector.web import runner, wording
from inspector.web.guard import COOKIE
from inspector.web.navigation import Navigation
from inspector.web.page import Binding, Page, Step, notice, steps
from inspector.web.runner import Task, Updates
from inspector.web.visitor import Visitor

_UNEXPECTED = "The page sent something unexpected. Reload it."
_KEY_LENGTH = 32


@dataclass(frozen=True)
class _Caller:
    """What visit.js sends with every event. A page has `arrived` once the server has answered its loading.

    It has `returned` if a reload or Back loaded it, and `turn` counts the moves through its history since.
    The page's events have rising numbers, and this one comes `after` that one.
    """

    key: str
    arrived: bool
    returned: bool
    turn: int
    link: dict[str, str]
    number: int
    after: int

    @classmethod
    def parse(cls, text: Any) -> "_Caller":
        try:
            sent = json.loads(text)
            link = dict(parse_qsl(sent["query"]))
            turn, number, after = int(sent["turn"]), int(sent.get("number", 0)), int(sent.get("after", 0))
            caller = cls(str(sent["key"]), bool(sent["arrived"]), bool(sent["returned"]), turn, link, number, after)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            raise UsageError(_UNEXPECTED) from None
        if len(caller.key) != _KEY_LENGTH:
            raise UsageError(_UNEXPECTED)
        return caller


class Events:
    """Made last, when every component exists."""

    def __init__(self, blocks: gr.Blocks, page: Page, navigation: Navigation) -> None:
        self._page = page
        self._navigation = navigation
        self._caller = gr.Textbox(visible=False)
        self._loading = Binding([blocks.load], lambda visitor: {})
        # Panels act through `wi.send`, because the browser copies the content of every trigger at each event.
        self._acting = Binding([each.click for each in page.effects.values()], self._act)
        for binding in (*page.bindings, self._loading, self._acting):
            self._listen(binding)

    def _listen(self, binding: Binding) -> None:
        async def listener(
            request: gr.Request,
            token: gr.OAuthToken | None,
            profile: gr.OAuthProfile | None,
            event: gr.EventData,
            caller: Any,
            *values: Any,
        ) -> AsyncIterator[Updates]:
            login = (profile.username, token.token) if token and profile and self._page.settings.oauth else None
            try:
                sender = _Caller.parse(caller)
                visitor = self._page.visitors.get(sender.key)
                await visitor.order.wait_for(sender.after)
                todo = self._admit(visitor, binding, sender, login, values, event)
                visitor.downloads.browser = dict(request.cookies).get(COOKIE)
                async with aclosing(self._run(todo, visitor, sender.number)) as stream:
                    async for updates in stream:
                        yield self._worded(updates)
            except CancelledError:
                pass
            except Exception as error:
                yield self._worded({self._page.status: notice(runner.explained(error))})
            # Gradio sends the last update twice, and the copy could overwrite what another event has drawn since.
            yield {self._page.status: gr.skip()}

        values = binding.js or f"values.slice(0, {len(binding.inputs)})"
        gr.on(
            binding.triggers,
            listener,
            [self._caller, *binding.inputs],
            list(self._page.outputs),
            js=f"(_, ...values) => [weightInspector.visit(), ...{values}]",
            api_visibility="private",
            show_progress="hidden",
            # Even hidden progress is handed to every output, in the browser, with each message.
            show_progress_on=self._caller,
            concurrency_limit=None,
            trigger_mode=binding.mode,
        )

    def _admit(
        self,
        visitor: Visitor,
        binding: Binding,
        caller: _Caller,
        login: tuple[str, str] | None,
        values: Sequence[Any],
        event: gr.EventData,
    ) -> Iterator[Step]:
        visitor.turn, loading = caller.turn, binding is self._loading
        # The page remembers a visit, and the server does not.
        ended = (caller.returned if loading else caller.arrived) and not visitor.has_arrived
        visitor.has_arrived |= loading or ended
        if login and not visitor.account and (loading or ended):
            visitor.account, visitor.token = login
            visitor.shares_login = True

        def todo() -> Iterator[Step]:
            if loading or ended:
                yield from self._navigation.arrive(visitor, caller.link, ended)
            else:
                yield from self._navigation.reopen_if_changed(visitor)
            given = (event, caller) if binding is self._acting else values
            yield from steps(binding.handler(visitor, *given))

        return todo()

    def _act(self, visitor: Visitor, event: gr.EventData, caller: _Caller) -> Step | Iterator[Step]:
        try:
            if event.action == "follow":
                return self._navigation.follow(visitor, caller.link, caller.turn)
            action, value = self._page.actions[event.action], json.loads(event.value)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise UsageError(_UNEXPECTED) from None
        return action(visitor, value)

    async def _run(self, todo: Iterator[Step], visitor: Visitor, number: int) -> AsyncGenerator[Updates, None]:
        try:
            while (step := await to_thread.run_sync(next, todo, None)) is not None:
                if isinstance(step, Task):
                    visitor.order.note_begun(number)
                    async with aclosing(runner.run(step, visitor, self._page.dock)) as stream:
                        async for updates in stream:
                            yield updates
                elif step:
                    yield step
        finally:
            visitor.order.note_begun(number)

    def _worded(self, updates: Updates) -> Updates:
        panels = self._page.panels
        return {each: wording.for_the_page(value) if each in panels else value for each, value in updates.items()}
