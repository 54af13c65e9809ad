"""What the tabs share: panels and boxes, who handles which event, the progress dock and browser effects."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import gradio as gr

from inspector.errors import CancelledError, InspectorError
from inspector.render.html import render
from inspector.web.runner import Task, Updates
from inspector.web.visitor import Visitor, Visitors

BLANK = '<i class="wi-blank"></i>'
_EFFECTS = ("arrived", "address", "download", "upload", "copy", "logout", "tab", "reveal", "mark", "highlight", "check")
_LONGEST_TEXT = 4000

Step = Task | Updates
Handler = Callable[..., Step | Iterator[Step]]
"""Takes the visitor and the values of its inputs. Slow work is returned as a task; a generator's steps run in turn."""
Component = TypeVar("Component", bound=gr.components.Component)


def static(name: str) -> str:
    return resources.files("inspector.web").joinpath("static", name).read_text(encoding="utf-8")


def notice(error: InspectorError) -> str:
    return render("common", "notice", str(error), "warning" if isinstance(error, CancelledError) else "error")


@dataclass(frozen=True)
class Binding:
    """`js` is an expression for a list, which the handler gets in place of the values of `inputs`."""

    triggers: Sequence[Any]
    handler: Handler
    inputs: Sequence[Any] = ()
    mode: Any = "multiple"
    js: str | None = None


class Page:
    def __init__(self, visitors: Visitors) -> None:
        self.visitors = visitors
        self.settings = visitors.settings
        self.actions: dict[str, Handler] = {"download": self._download_again}
        """What a `data-action` in any panel does; it is given the visitor and the `data-value`."""
        self.bindings: list[Binding] = []
        self.outputs: dict[Any, Any] = {}
        """What handlers may update, with the value that each has on a new page."""
        self.panels: list[gr.HTML] = []
        self.on_rest: Callable[[Visitor], Updates] = lambda visitor: {}
        self._of_the_model: list[Any] = []
        self._saved: list[gr.HTML] = []
        self._remembered: dict[str, gr.Textbox] = {}
        self._tabs: dict[str, tuple[str, Handler | None]] = {}

    def output(self, component: Component) -> Component:
        self.outputs.setdefault(component, component.value)
        return component

    def panel(self, name: str, content: str = BLANK, key: bool = False, **options: Any) -> gr.HTML:
        """While a `key` panel is blank, the `wi-when` column around it is hidden.

        CSS does that, because Gradio can lose a change of `visible` that closely follows another.
        """
        panel = gr.HTML(
            content,
            elem_id=name,
            elem_classes=["wi", "wi-key"] if key else "wi",
            # Gradio searches this script whenever any panel is updated, so it only calls the real one.
            js_on_load="weightInspector.panel(element)",
            apply_default_css=False,
            **options,
        )
        self.panels.append(panel)
        return self.output(panel)

    def saved_panel(self, name: str) -> gr.HTML:
        """Where a download leaves its link."""
        self._saved.append(panel := self.panel(name))
        return panel

    def box(
        self,
        name: str,
        hint: str,
        *,
        label: str = "",
        remember: bool = False,
        then: Handler | None = None,
        **options: Any,
    ) -> gr.Textbox:
        """With `remember`, its text is in `Visitor.typed` and outlasts a reload; `then` follows each change."""
        box = gr.Textbox(label=label or hint, placeholder=hint, container=False, max_lines=1, elem_id=name, **options)

        def keep(visitor: Visitor, text: Any) -> Step | Iterator[Step]:
            visitor.typed[name] = str(text or "")[:_LONGEST_TEXT]
            return then(visitor) if then else {}

        if remember:
            self._remembered[name] = box
            self.on_typing(box, keep)
        return self.output(box)

    def fill_boxes(self, visitor: Visitor, texts: dict[gr.Textbox, str]) -> Updates:
        visitor.typed.update({str(box.elem_id): text for box, text in texts.items()})
        return dict(texts)

    def remembered(self, visitor: Visitor) -> Updates:
        return {box: visitor.typed[name] for name, box in self._remembered.items() if name in visitor.typed}

    def on(self, triggers: Sequence[Any], handler: Handler, inputs: Sequence[Any] = ()) -> None:
        self.bindings.append(Binding(triggers, handler, inputs))

    def on_typing(self, box: gr.Textbox, handler: Handler) -> None:
        """By `change`, which the server's own updates fire too, because `input` misses Backspace and paste."""
        self.bindings.append(Binding([box.change], handler, [box], "always_last"))

    def in_browser(self, button: gr.Button, script: str) -> None:
        button.click(None, js=f"() => {{ {script} }}", api_visibility="private")

    def copy_link_button(self) -> None:
        self.in_browser(gr.Button("Copy link", size="md", scale=0, min_width=100), "weightInspector.copyLink()")

    def add_tab(self, tab: gr.Tab, fill: Handler | None) -> None:
        """`fill` draws the tab when it is chosen, and again when another model opens."""
        name, label = str(tab.id), str(tab.label)
        self._tabs[name] = label, fill

        def chosen(visitor: Visitor, is_echo: Any) -> Iterator[Step]:
            if not is_echo:
                visitor.tab = name
                yield self.address(visitor)
                yield from self.fill_tab(visitor)

        is_echo = f"[weightInspector.isEcho({json.dumps(label)})]"
        self.bindings.append(Binding([tab.select], chosen, [gr.Checkbox(visible=False)], js=is_echo))

    def show_tab(self, visitor: Visitor, name: str) -> Updates:
        visitor.tab = name if name in self._tabs else next(iter(self._tabs))
        return self.effect(tab=self._tabs[visitor.tab][0])

    def fill_tab(self, visitor: Visitor) -> Iterator[Step]:
        if fill := self._tabs[visitor.tab][1]:
            yield from steps(fill(visitor))

    def follows_the_model(self, *components: Any) -> None:
        self._of_the_model += components

    def without_the_model(self) -> Updates:
        return {component: self.outputs[component] for component in self._of_the_model}

    def without_results(self) -> Updates:
        """Hidden panels too, since what they hold is still in the page."""
        return {panel: self.outputs[panel] for panel in self.panels} | self.without_the_model()

    def without_links(self) -> Updates:
        return dict.fromkeys(self._saved, BLANK)

    def say(self, line: str) -> Updates:
        return {self.status: render("app", "status", None, line)}

    def effect(self, **effects: Any) -> Updates:
        """Each names a function of `wi.effects` in visit.js."""
        return {
            self.effects[kind]: json.dumps({"id": secrets.token_hex(4), "kind": kind, "value": value})
            for kind, value in effects.items()
        }

    def address(self, visitor: Visitor, link: Mapping[str, str] | None = None) -> Updates:
        """Put the view in the address, as a new step for Back if it has changed."""
        return self.effect(address=[visitor.link() if link is None else link, visitor.turn])

    def deliver(self, visitor: Visitor, path: Path, where: gr.HTML, notes: Sequence[str] = ()) -> Updates:
        """Start the download of a prepared file, and leave a link to it."""
        url = visitor.downloads.link(path)
        saved = render("app", "saved", url, path.name, path.stat().st_size, notes)
        return {where: saved, **self.effect(download=[url, path.name])}

    def _download_again(self, visitor: Visitor, url: Any) -> Updates:
        path = visitor.downloads.behind(str(url))
        return self.effect(download=[visitor.downloads.link(path), path.name])

    def build_dock(self) -> None:
        with gr.Column(elem_id="dock"):
            with gr.Row():
                self.status = self.panel("status", render("app", "status", None, "Ready"), min_width=100)
                stop = gr.Button("Stop", size="sm", scale=0, min_width=64, elem_id="stop")
                toggle = gr.Button("Log", size="sm", scale=0, min_width=64)
            self._log = self.panel("log", render("app", "log", ["Nothing has been read yet."]))
        options: dict[str, Any] = {"html_template": "", "elem_classes": "wi-effect", "js_on_load": static("effect.js")}
        self.effects = {kind: self.output(gr.HTML("", **options)) for kind in _EFFECTS}
        self.in_browser(toggle, "document.body.classList.toggle('wi-show-log')")
        self.on([stop.click], self._stop_jobs)

    def _stop_jobs(self, visitor: Visitor) -> Updates:
        visitor.stop()
        return {}

    def dock(self, visitor: Visitor, resting: str) -> Updates:
        # The check runs beside what the visitor asked for, whose progress matters more.
        running = [job for _, job in sorted(visitor.jobs.items(), key=lambda each: each[0] != "check")]
        progress = running[-1].progress if running else None
        return {
            self.status: render("app", "status", progress, "" if running else resting),
            self._log: render("app", "log", list(visitor.log)),
            **(self.on_rest(visitor) if resting else {}),
        }


def steps(outcome: Step | Iterator[Step]) -> Iterator[Step]:
    return outcome if isinstance(outcome, Iterator) else iter([outcome])
