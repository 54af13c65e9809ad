"""The child process of `TemplateSandbox`: a JSON request in, a JSON answer out.

It renders as transformers does, in Jinja's immutable sandbox. It is launched by its path, with the folders that hold
Jinja as its arguments, and imports nothing of ours, so that it starts quickly.
"""

import json
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

if __name__ == "__main__":
    sys.path += sys.argv[1:]

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MEMORY_BYTES = 512 << 20
_CPU_SECONDS = 5
_STEPS = 500_000
_CHARACTERS = 200_000
_POWER_BITS = 100_000


class Runaway(BaseException):
    """Not an `Exception`, some of which Jinja swallows."""


class Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    # One power is one step, and could take all the time there is.
    intercepted_binops = frozenset(("**",))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int) and left.bit_length() * right > _POWER_BITS:
            raise Runaway("it computes an enormous number")
        return super().call_binop(context, operator, left, right)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _environment() -> BoundedEnvironment:
    # The optimiser would evaluate constants while compiling, where no steps are counted.
    environment = BoundedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols], optimized=False
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: time.strftime(form))
    return environment


def _render(template: Template, variables: dict[str, Any]) -> str:
    steps = 0

    def count(*_: Any) -> Any:
        nonlocal steps
        steps += 1
        if steps > _STEPS:
            raise Runaway(f"it takes over {_STEPS:,} steps")
        return count

    sys.settrace(count)
    try:
        text = template.render(variables)
    finally:
        sys.settrace(None)
    if len(text) > _CHARACTERS:
        raise Runaway(f"it writes over {_CHARACTERS:,} characters")
    return text


def _cause(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "it takes too much memory"
    if isinstance(error, RecursionError):
        return "it nests or recurses too deeply"
    if isinstance(error, TemplateSyntaxError):
        return f"line {error.lineno}: {error.message}"[:200]
    return str(error)[:200] or type(error).__name__


def _literals(tree: nodes.Template) -> list[str]:
    """Its texts and numbers, but for keys, which may as well be spelt as attributes, and for its complaints."""
    calls = (call for call in tree.find_all(nodes.Call) if getattr(call.node, "name", "") == "raise_exception")
    passed_over = {id(each) for call in calls for each in call.find_all(nodes.Const)}
    passed_over |= {id(item.arg) for item in tree.find_all(nodes.Getitem)}
    constants = [each.value for each in tree.find_all(nodes.Const) if id(each) not in passed_over]
    texts = [each.data for each in tree.find_all(nodes.TemplateData)]
    return texts + [str(each) for each in constants if type(each) in (str, int, float)]


def _answer(source: str, cases: list[dict[str, Any]]) -> dict[str, Any]:
    try:
        environment = _environment()
        tree = environment.parse(source)
        literals = _literals(tree)
        template = environment.from_string(tree)
    except (Exception, Runaway) as error:
        return {"syntax_error": _cause(error), "cases": [], "literals": []}
    outcomes: list[dict[str, str]] = []
    for variables in cases:
        try:
            outcomes.append({"text": _render(template, variables)})
        except (Runaway, MemoryError) as error:
            outcomes += [{"failure": _cause(error)}] * (len(cases) - len(outcomes))
            break
        except Exception as error:
            outcomes.append({"failure": _cause(error)})
    return {"syntax_error": None, "cases": outcomes, "literals": literals}


def _limit_this_process() -> None:
    if sys.platform == "win32":
        return
    import resource

    limits = {resource.RLIMIT_AS: _MEMORY_BYTES, resource.RLIMIT_CPU: _CPU_SECONDS}
    for kind, most in (limits | {resource.RLIMIT_FSIZE: 0, resource.RLIMIT_CORE: 0}).items():
        with suppress(ValueError, OSError):  # It is lower already, or this system does not have it.
            resource.setrlimit(kind, (most, most))


if __name__ == "__main__":
    _limit_this_process()
    print(json.dumps([_answer(source, cases) for source, cases in json.load(sys.stdin)]))
