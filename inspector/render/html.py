"""HTML from templates. Everything is escaped, because names and metadata come from strangers' files."""

import json
from functools import cache
from importlib import resources
from typing import Any

import jinja2

from inspector import words
from inspector.render import facts, plots, text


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
    environment.globals.update(facts=facts, plots=plots, words=words)
    environment.filters.update(
        size=words.size,
        number=words.number,
        shape=words.shape,
        plural=words.plural,
        percent=words.percent,
        day=text.day,
        comma="{:,}".format,
        # A name in an attribute travels as ASCII JSON, so that it comes back exactly as it was.
        exact=json.dumps,
    )
    return environment


def _encodable(value: Any) -> Any:
    return words.printable(value, keep="\n\t\r") if type(value) is str else value


def render(template: str, macro: str, *arguments: Any, **options: Any) -> str:
    return str(getattr(_environment().get_template(f"{template}.html").module, macro)(*arguments, **options))


def static(name: str) -> str:
    return resources.files("inspector.render").joinpath("static", name).read_text(encoding="utf-8")
