import subprocess
import sys

import pytest

from inspector.core.job import Job
from inspector.errors import CancelledError
from inspector.models.text import template_sandbox
from inspector.models.text.template_sandbox import TemplateSandbox

SLOW = "{% set text = 'a' * 10**8 %}{% for i in range(99999) %}{% set found = 'ab' in text %}{% endfor %}"
HOSTILE = {
    "loops": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "range": "{{ range(10**12) | list }}",
    "repetition": "{{ 'a' * 10**10 }}",
    "output": "{{ 'a' * 10**6 }}",
    "power": "{{ 9**9**9 }}{{ 9**(9**9) }}",  # Jinja groups the first from the left, so only the second is huge.
    "recursion": "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    "nesting": "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
    "classes": "{{ ''.__class__.__mro__[1].__subclasses__() }}",
    "globals": "{{ raise_exception.__globals__['sys'].argv }}",
    "format": "{{ '{0.__globals__[sys]}'.format(raise_exception) }}",
    "mutation": "{{ messages.append(1) }}",
    "include": "{% include 'config.json' %}",
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit on memory")
@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_template_fails_and_spares_the_next(name):
    with TemplateSandbox(Job()) as sandbox:
        hostile, sound = sandbox.render([(HOSTILE[name], [{"messages": []}]), ("{{ 2**3 * a }}", [{"a": 2}])])
    assert hostile.syntax_error or hostile.renderings[0].failure
    assert sound.renderings[0].text == "16"


@pytest.fixture
def children(monkeypatch):
    started, popen = [], subprocess.Popen

    def record(command, **options):
        started.append((popen(command, **options), options["env"]))
        return started[-1][0]

    monkeypatch.setattr(subprocess, "Popen", record)
    return started


def test_the_deadline_ends_the_child_which_never_had_the_token(children, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setattr(template_sandbox, "_SECONDS", 0.2)
    assert TemplateSandbox(Job()).render([(SLOW, [{}])]) is None
    ((child, environment),) = children
    assert child.returncode and "made-up" not in environment.values()


def test_stop_ends_the_child(children):
    job = Job()
    job.cancel()
    with pytest.raises(CancelledError):
        TemplateSandbox(job).render([(SLOW, [{}])])
    assert children[0][0].returncode
