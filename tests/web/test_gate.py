import threading
from dataclasses import replace

import pytest

from inspector.core.job import Job
from inspector.errors import CancelledError
from inspector.models.authority import Transformers
from inspector.web.gate import Gate
from inspector.web.settings import Limits


def test_a_child_for_transformers_waits_until_another_has_ended(monkeypatch):
    events, entered, may_answer = [], threading.Event(), threading.Event()

    def consult(*arguments):
        events.append("started")
        entered.set()
        may_answer.wait(60)

    monkeypatch.setattr(Transformers, "consult", consult)
    monkeypatch.setattr(Transformers, "close", lambda self: events.append("ended"))
    gate, stopped = Gate(replace(Limits(), loaders=1)), Job()
    first = threading.Thread(target=gate.transformers().consult, args=({}, "", None, Job()))
    first.start()
    entered.wait(60)
    threading.Timer(0.05, stopped.cancel).start()
    with pytest.raises(CancelledError):
        gate.transformers().consult({}, "", None, stopped)
    may_answer.set()
    gate.transformers().consult({}, "", None, Job())
    first.join()
    assert events == ["started", "ended"] * 2
