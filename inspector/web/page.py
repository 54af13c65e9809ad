"""What the tabs share: panels, the way events reach handlers, the progress dock and browser effects."""

import json
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import gradio as gr
from anyio import to_thread

from inspector.errors import CancelledError, InspectorError, UsageError
from inspector.render.html import render
from inspector.web import runner
from inspector.web.guard import COOKIE
from inspector.web.runner import Task, Updates
from inspector.web.visitor import Visitor, Visitors

BLANK = '<i class="wi-blank"></i>'
_COPY_LINK = "() => { navigator.clipboard?.writeText(location.href) ?? prompt('Link to this view', location.href) }"
Handler = Callable[..., Task | Updates]
"""Takes the visitor and the values of its inputs. Slow work is returned as a task."""
Component = TypeVar("Component")


def static(name: str) -> str:
    return resources.files("inspector.web").joinpath("static", name).read_text(encoding="utf-8")


def notice(error: InspectorError) -> str:
    return render("common", "notice", str(error), "warning" if isinstance(error, CancelledError) else "error")


@dataclass(frozen=True)
class _Binding:
    triggers: Sequence[Any]
    handler: Handler
    inputs: Sequence[Any]
    mode: Any
    takes_link: bool = False


class Page:
    def __init__(self, visitors: Visitors) -> None:
        self.visitors = visitors
        self.settings = visitors.settings
        self.actions: dict[str, Handler] = {}
        """What a `data-action` in any panel does; it is given the visitor and the `data-value`."""
        self.resets: list[Callable[[], Updates]] = []
        """Each tab's way back to its empty state, for when another model opens."""
        self.sign_out_resets: list[Callable[[], Updates]] = []
        self.on_rest: Callable[[Visitor], Updates] = lambda visitor: {}
        self._outputs: list[Any] = []
        self._panels: list[gr.HTML] = []
        self._bindings: list[_Binding] = []

    def output(self, component: Component) -> Component:
        """Let handlers update `component`."""
        if component not in self._outputs:
            self._outputs.append(component)
        return component

    def panel(self, name: str, content: str = BLANK, key: bool = False, **options: Any) -> gr.HTML:
        """While a `key` panel is blank, the `wi-when` column around it is hidden.

        CSS does that, because Gradio can lose a change of `visible` that closely follows another.
        """
        panel = gr.HTML(
            content,
            elem_id=name,
            elem_classes=["wi", "wi-key"] if key else "wi",
            js_on_load=static("panel.js"),
            apply_default_css=False,
            **options,
        )
        self._panels.append(panel)
        return self.output(panel)

    def on(self, triggers: Sequence[Any], handler: Handler, inputs: Sequence[Any] = (), mode: str = "multiple") -> None:
        self._bindings.append(_Binding(triggers, handler, inputs, mode))

    def on_link(self, triggers: Sequence[Any], handler: Handler) -> None:
        """As `on`, but the handler is given the query of the page's address, after any OAuth login is taken up."""
        self._bindings.append(_Binding(triggers, handler, (), "multiple", takes_link=True))

    def when_shown(self, tab: gr.Tab, fill: Handler | None) -> None:
        def chosen(visitor: Visitor) -> Task | Updates:
            visitor.tab = fill
            return fill(visitor) if fill else {}

        self.on([tab.select], chosen)

    def search_box(self, name: str, hint: str, **options: Any) -> gr.Textbox:
        box = gr.Textbox(label=hint, placeholder=hint, container=False, max_lines=1, elem_id=name, **options)
        return self.output(box)

    def copy_link_button(self) -> None:
        gr.Button("Copy link", size="md", scale=0, min_width=100).click(None, js=_COPY_LINK, api_visibility="private")

    def cleared(self) -> Updates:
        return {component: value for reset in self.resets for component, value in reset().items()}

    def say(self, line: str) -> Updates:
        return {self._status: render("app", "status", None, line)}

    def effect(self, **effect: Any) -> Updates:
        return {self._effects: json.dumps({"id": secrets.token_hex(4), **effect})}

    def deliver(self, visitor: Visitor, path: Path, where: gr.HTML, notes: Sequence[str] = ()) -> Updates:
        """Start the download of a prepared file, and leave a link to it."""
        url = self.visitors.files.link(path, visitor.browser)
        saved = render("app", "saved", url, path.name, path.stat().st_size, notes)
        return {where: saved, **self.effect(download=url, name=path.name)}

    def build_dock(self) -> None:
        with gr.Column(elem_id="dock"):
            with gr.Row():
                self._status = self.panel("status", render("app", "status", None, "Ready"), min_width=100)
                self._stop = gr.Button("Stop", size="sm", scale=0, min_width=64, elem_id="stop")
                toggle = gr.Button("Log", size="sm", scale=0, min_width=64)
            self._log = self.panel("log", render("app", "log", ["Nothing has been read yet."]))
        self._effects = self.output(gr.HTML("", html_template="", elem_id="effects", js_on_load=static("effects.js")))
        toggle.click(None, js="() => { document.body.classList.toggle('wi-show-log') }", api_visibility="private")
        self.on([self._stop.click], self._stop_jobs)

    def connect(self) -> None:
        """Wire the events, now that every component exists."""
        for binding in self._bindings:
            self._wire(binding.triggers, self._listener(binding), binding.inputs, binding.mode)

        async def act(request: gr.Request, event: gr.EventData) -> AsyncIterator[Updates]:
            async for updates in self._handle(request, self._act, [event._data]):
                yield updates

        self._wire([panel.click for panel in self._panels], act, (), "multiple")

    def _wire(self, triggers: Sequence[Any], listener: Callable[..., Any], inputs: Sequence[Any], mode: Any) -> None:
        gr.on(
            triggers,
            listener,
            list(inputs),
            self._outputs,
            api_visibility="private",
            show_progress="hidden",
            concurrency_limit=None,
            trigger_mode=mode,
        )

    def _listener(self, binding: _Binding) -> Callable[..., AsyncIterator[Updates]]:
        async def listener(request: gr.Request, *values: Any) -> AsyncIterator[Updates]:
            async for updates in self._handle(request, binding.handler, values):
                yield updates

        async def arrival(
            request: gr.Request, token: gr.OAuthToken | None, profile: gr.OAuthProfile | None
        ) -> AsyncIterator[Updates]:
            if self.settings.oauth and token and profile:
                visitor = self._visitor(request)
                visitor.token, visitor.account = token.token, profile.username
            async for updates in self._handle(request, binding.handler, [dict(request.query_params)]):
                yield updates

        return arrival if binding.takes_link else listener

    def _visitor(self, request: gr.Request) -> Visitor:
        return self.visitors.get(request.session_hash, dict(request.cookies).get(COOKIE))

    async def _handle(
        self, request: gr.Request, handler: Handler, values: Sequence[Any]
    ) -> AsyncGenerator[Updates, None]:
        try:
            visitor = self._visitor(request)
            outcome = await to_thread.run_sync(handler, visitor, *values)
        except Exception as error:
            yield {self._status: notice(runner.explained(error))}
            return
        if not isinstance(outcome, Task):
            yield outcome or self.effect()
            return
        async with aclosing(runner.run(outcome, visitor, self._dock)) as stream:
            async for updates in stream:
                if not callable(updates):
                    yield updates
                    continue
                async with aclosing(self._handle(request, lambda _, then: then(), [updates])) as following:
                    async for more in following:
                        yield more

    def _act(self, visitor: Visitor, event: Any) -> Task | Updates:
        try:
            action, value = self.actions[event["action"]], json.loads(event["value"])
        except (KeyError, TypeError, ValueError):
            raise UsageError("The page sent something unexpected. Reload it.") from None
        return action(visitor, value)

    def _stop_jobs(self, visitor: Visitor) -> Updates:
        visitor.stop()
        return {}

    def _dock(self, visitor: Visitor, resting: str) -> Updates:
        running = list(visitor.jobs.values())
        progress = running[-1].progress if running else None
        return {
            self._status: render("app", "status", progress, "" if running else resting),
            self._log: render("app", "log", list(visitor.log)),
            **(self.on_rest(visitor) if resting else {}),
        }
