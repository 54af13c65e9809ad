import tracemalloc
from dataclasses import replace

import pytest
import torch

import inspector
from inspector.core.bytefile import Link
from inspector.errors import CancelledError
from inspector.sources.cache import Cache
from tests.helpers import DATA, as_json, model_files, randn, write_all


def six_tensors(seed):
    return model_files({f"t{number}": randn(1000, 1000, seed=seed + number) for number in range(6)})


def stopping_after(nbytes):
    class Stopping(inspector.Job):
        def check(self):
            if self.bytes_read > nbytes:
                raise CancelledError

    return Stopping()


@pytest.mark.parametrize(("verb", "sides", "field"), [(inspector.scan, 1, "tensors"), (inspector.diff, 2, "pairs")])
def test_a_stopped_remote_job_resumes(publish, monkeypatch, verb, sides, field):
    monkeypatch.setattr("inspector.checkpoint.checkpoint.REMOTE_LINK", Link(1, 4 << 20))
    repos, fresh = ([publish(six_tensors(10 * side)) for side in range(sides)] for _ in range(2))
    with pytest.raises(CancelledError):
        verb(*repos, job=stopping_after(13e6 * sides))
    resumed = verb(*repos)
    assert 11e6 * sides < resumed.bytes_read < 13e6 * sides
    assert getattr(resumed, field) == getattr(verb(*fresh), field)


@pytest.mark.parametrize("case", ["conversion/llama-q4_k_m.gguf", "quantised/bnb-nf4"])
def test_cached_results_equal_fresh_ones_and_a_damaged_page_is_a_miss(publish, case):
    path = DATA / case
    a, b = publish(DATA / "conversion/llama"), publish(path if path.is_dir() else {"m.gguf": path})

    def results():
        return [replace(each, bytes_read=0) for each in (inspector.scan(b), inspector.diff(a, b))]

    first = results()
    assert results() == first
    for page in Cache().folder.iterdir():
        page.write_bytes(page.read_bytes().replace(b"0.0", b"7.0"))
    assert results() == first


def test_the_same_adapter_under_another_config_is_measured_again(publish):
    weight, down, up = randn(40, 40), randn(4, 40, seed=1), randn(40, 4, seed=2)
    base = publish(model_files({"q.weight": weight}))
    factors = model_files({"q.lora_A.weight": down, "q.lora_B.weight": up})["model.safetensors"]
    for flipped in (False, True):
        config = as_json({"lora_alpha": 4, "fan_in_fan_out": flipped})
        adapter = publish({"adapter_model.safetensors": factors, "adapter_config.json": config})
        update = (up @ down).T if flipped else up @ down
        assert inspector.diff(base, adapter).pairs[0].max_abs_at == divmod(int(update.abs().argmax()), 40)


@pytest.mark.parametrize("verb", ["scan", "diff"])
def test_scales_are_let_go_with_their_tensor(tmp_path, verb):
    tensors = {}
    for number in range(100):
        tensors[f"l{number}.weight"] = randn(16_000, 2, seed=number).to(torch.float8_e4m3fn)
        tensors[f"l{number}.weight_scale"] = torch.ones(16_000, 1)
    model = inspector.open(write_all(tmp_path, model_files(tensors)))
    run = (lambda: inspector.scan(model)) if verb == "scan" else lambda: inspector.diff(model, model)
    tracemalloc.start()
    try:
        assert run().coverage == 1
        kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/checkpoint/stored.py")])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in kept.traces) < 64_000
