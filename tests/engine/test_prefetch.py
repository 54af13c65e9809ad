import threading

import inspector
from inspector.engine import prefetch
from tests.helpers import model_files, randn


def test_ranges_in_two_files_are_asked_for_together_and_then_served_from_memory(hub, publish):
    tensors = {f"w{number}": randn(8, 8, seed=number) for number in range(4)}
    model = inspector.open(publish(model_files(tensors, shards=2)))
    lazy = [model[name] for name in tensors]
    hub.requests.clear()
    # The server answers neither request until it has both, so one after the other would fail.
    both, pace = threading.Barrier(2, timeout=5), hub.pace
    hub.pace = lambda *given: (both.wait(), pace(*given))
    try:
        with prefetch.held(lazy) as covered:
            assert covered
            assert all(tensor.torch().equal(tensors[tensor.name]) for tensor in lazy)
    finally:
        del hub.pace
    assert len(hub.requests) == 2
