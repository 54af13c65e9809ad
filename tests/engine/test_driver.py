"""A new verb is only a reducer, and one checkpoint serves many threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

import inspector
from inspector.engine import budget
from inspector.engine.driver import Driver
from inspector.engine.reducer import Reducer
from tests.helpers import model_files, randn


@dataclass
class Count:
    positive: int = 0

    def merge(self, other):
        self.positive += other.positive

    def to_bytes(self):
        return b"%d" % self.positive

    @classmethod
    def from_bytes(cls, data):
        return cls(int(data))


class Counter(Reducer):
    result, label, noun = Count, "Counting {size} of {subjects}", "tensor"

    def __init__(self, planned, job, among, compiled):
        super().__init__(planned, job, among, compiled)
        tensor, self.nbytes = self.subject, self.subject.nbytes
        self.windows = budget.sample(tensor.name, tensor.shape, tensor.values.pace(), planned.share, self.nbytes, among)

    @staticmethod
    def tensors_of(subject):
        return [subject]

    def examine(self, window):
        return Count(int((self.subject.values.read(window, self.job) > 0).sum()))

    def finish(self, merged):
        return merged


def test_a_new_reducer_is_merged_and_resumed(publish):
    tensors = {"large": randn(1500, 1000), "small": randn(9), "empty": randn(0)}
    model = inspector.open(publish(model_files(tensors)))
    subjects = dict(enumerate(model[name] for name in tensors))
    expected = dict(enumerate(Count(int((each > 0).sum())) for each in tensors.values()))
    assert dict(Driver(Counter, subjects, [model], "counts", None).run()) == expected
    again = Driver(Counter, subjects, [model], "counts", None)
    assert (again.cached, list(again.run())) == (expected, [])


@pytest.fixture
def restless_threads():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.usefixtures("restless_threads")
def test_threads_that_open_the_same_weights_see_one_checkpoint(publish):
    tensors = {}
    for number in range(12):
        tensors[f"l{number}.weight"] = randn(4, 4, seed=number).to(torch.float8_e4m3fn)
        tensors[f"l{number}.weight_scale"] = torch.full((4, 1), 2.0)
    names = [name for name in tensors if name.endswith("weight")]
    model = inspector.open(publish(model_files(tensors, shards=4) | {"config.json": b"{"}))
    start = threading.Barrier(8)

    def visit(_):
        start.wait()
        return [model[name] for name in names], sorted(model)

    with ThreadPoolExecutor(8) as pool:
        visits = list(pool.map(visit, range(8)))
    for opened, listed in visits:
        assert listed == sorted(names)
        assert all(tensor.weight is model[tensor.name].weight for tensor in opened)
    assert all(torch.equal(model[name].torch(), 2 * tensors[name].float()) for name in names)
    assert [finding.check for finding in model.findings] == ["bad-config"]
