"""Starting a child process for each question was most of the time that the tests of `convert` took."""

import json

import pytest

from inspector.models import meta_loader
from inspector.models.authority import Transformers
from inspector.models.text.template_sandbox import TemplateSandbox


@pytest.fixture(scope="module", autouse=True)
def few_children():
    """transformers answers in this process, and the real sandbox renders each template once."""
    rendered, start, exchange = {}, TemplateSandbox.start, TemplateSandbox._exchange

    def render_once(sandbox, request):
        if request not in rendered:
            start(sandbox)
            rendered[request] = exchange(sandbox, request)
        return rendered[request]

    def answer(_, request, job):
        return json.dumps(meta_loader._answer(json.loads(request)), default=str)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TemplateSandbox, "start", lambda sandbox: None)
        patch.setattr(TemplateSandbox, "_exchange", render_once)
        patch.setattr(Transformers, "_exchange", answer)
        yield
