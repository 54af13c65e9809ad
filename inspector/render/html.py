"""HTML from templates. Everything is escaped, because names and metadata come from strangers' files."""

import base64
import hashlib
import json
from functools import cache
from importlib import resources
from typing import Any

import jinja2

from inspector.core import words
from inspector.core.findings import folded
from inspector.operations.check.result import sentence_of_checked
from inspector.render import (
    check,
    compare,
    facts,
    health,
    history,
    history_plots,
    maps,
    memory,
    plots,
    sections,
    survival,
    text,
    ticks,
    trace,
    treemap,
)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("inspector.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_encodable,
    )
    environment.globals.update(
        facts=facts,
        maps=maps,
        memory=memory,
        trace=trace,
        check=check,
        compare=compare,
        health=health,
        history=history,
        history_plots=history_plots,
        folded=folded,
        sentence_of_checked=sentence_of_checked,
        plots=plots,
        ticks=ticks,
        words=words,
        sections=sections,
        survival=survival,
        treemap_tiles=treemap.tiles,
    )
    environment.filters.update(
        size=words.size,
        number=words.number,
        shape=words.shape,
        plural=words.plural,
        percent=words.percent,
        day=text.day,
        numeric=sections.is_numeric,
        comma="{:,}".format,
        # A name in an attribute travels as ASCII JSON, so that it comes back exactly as it was.
        exact=json.dumps,
    )
    return environment


def _encodable(value: Any) -> Any:
    return words.printable(value, keep="\n\t\r") if type(value) is str else value


def render(template: str, macro: str, *arguments: Any, **options: Any) -> str:
    return str(getattr(_environment().get_template(f"{template}.html").module, macro)(*arguments, **options))


def compile_templates(*templates: str) -> None:
    """Ahead of their first use, along with those that they import."""
    for template in templates:
        _environment().get_template(f"{template}.html").make_module()


def page(title: str, source: str, body: str) -> str:
    """A whole document whose policy lets it load nothing, and run no script but its own."""
    script = static("report.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return render(
        "report", "page", title, source, body, static("views.css") + static("report.css"), script, digest
    ).lstrip()


def static(name: str) -> str:
    return resources.files("inspector.render").joinpath("static", name).read_text(encoding="utf-8")
