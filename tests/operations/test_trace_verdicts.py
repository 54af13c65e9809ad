"""When a trace may say that runs agree, where it may lay blame, and when it cannot decide."""

import gzip
import math
import random
import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save

import inspector
from inspector.core import limits
from inspector.errors import FormatError, LimitError, UsageError
from inspector.operations.trace import departure
from inspector.operations.trace.steps import Step
from tests.helpers import DATA, assert_same, randn, write
from tests.operations.test_trace import LLAMA, LOG, LOGITS, record, variant

Q4, RELEASED = DATA / "conversion/llama-q4_k_m.gguf", DATA / "released/trace"
Q4_LOG = DATA / "conversion/llama-q4_k_m.eval-callback.log"
DOWN = "model.layers.1.mlp.down_proj"


def codes(result):
    return {finding.check for finding in result.findings}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return record(LLAMA, tmp_path_factory.mktemp("shared"), "--weights", str(Q4))


def negated_from(text, node):
    before, marker, after = text.partition(node)
    return before + marker + re.sub(r"([ -])(\d+\.\d{4},? )", lambda m: {" ": "-", "-": " "}[m[1]] + m[2], after)


def test_no_cut_of_a_log_agrees(tmp_path):
    text = LOG.read_text()
    nodes = [found.start() for found in re.finditer("common_debug", text)]
    end = text.rindex("sum =") + len("sum = ")
    cuts = [*nodes[-5:], nodes[-1] + 40, end, end + 5, *random.Random(0).sample(range(nodes[2], end), 12)]
    for cut in cuts:
        log = write(tmp_path / f"{cut}.log", text[:cut].encode())
        result = inspector.compare_traces(RELEASED, log)
        assert (bool(result.undecided), result.differs, codes(result)) == (True, False, {"partial-trace"}), cut
    for pair in ((log, LOG), (LOG, log), (log, log)):
        assert inspector.compare_traces(*pair).undecided


@pytest.mark.parametrize("node", [" embd =", " ffn_up-0 =", " l_out-0 ="])
def test_a_log_with_a_node_missing_cannot_decide(tmp_path, node):
    blocks = LOG.read_text().split("common_debug")
    log = write(tmp_path / "log", "common_debug".join(each for each in blocks if node not in each).encode())
    assert inspector.compare_traces(RELEASED, log).undecided


def test_a_cut_log_exits_with_2_unless_it_diverges_before_the_cut(tmp_path, run):
    text = LOG.read_text().partition("ffn_gate-1")[0]
    cut = run("trace", "compare", RELEASED, write(tmp_path / "cut", text.encode()), "--json")
    assert (cut.status, cut.json["differs"], cut.json["checked"][-1]["status"]) == (2, False, "skipped")
    spoilt = write(tmp_path / "spoilt", negated_from(text, "ffn_up-0").encode())
    outcome = run("trace", "compare", RELEASED, spoilt, "--json")
    assert (outcome.status, outcome.json["first_divergence"]["node"]) == (1, "ffn_up-0")


def test_a_narrowed_recording_does_not_clear_the_end(tmp_path):
    narrowed = record(LLAMA, tmp_path / "t", "--pattern", "*.mlp.*")
    spoilt = write(tmp_path / "log", negated_from(LOG.read_text(), "result_norm").encode())
    assert inspector.compare_traces(narrowed, LOG).findings == ()
    assert inspector.compare_traces(narrowed, spoilt).first_divergence.name == "logits"
    without_logits = inspector.compare_traces(narrowed / "activations.safetensors", spoilt)
    assert "partial-trace" in codes(without_logits) and without_logits.checked[-1].status == "skipped"


def test_a_log_may_be_gzipped(tmp_path, monkeypatch):
    packed = gzip.compress(LOG.read_bytes(), 1)
    assert inspector.compare_traces(RELEASED, write(tmp_path / "a.log.gz", packed)).findings == ()
    assert inspector.compare_traces(RELEASED, write(tmp_path / "cut.gz", packed[: len(packed) // 2])).undecided
    with pytest.raises(FormatError):
        inspector.compare_traces(RELEASED, write(tmp_path / "damaged.gz", packed[:-8] + bytes(8)))
    monkeypatch.setattr(limits, "TRACE_BYTES", len(packed))
    with pytest.raises(LimitError):
        inspector.compare_traces(RELEASED, tmp_path / "a.log.gz")


def test_embeddings_against_logits_are_no_fault_of_the_port(tmp_path):
    with pytest.raises(UsageError):
        inspector.compare_traces(write(tmp_path / "pytorch-m-embeddings.bin", bytes(4096)), LOGITS)


def test_a_log_of_the_warm_up_alone_is_not_blamed(tmp_path):
    text = LOG.read_text().replace("input tokens = 4", "input tokens = 5\n  7")
    trace = record(LLAMA, tmp_path / "t", tokens="7,1,261,318,259")
    result = inspector.compare_traces(trace, write(tmp_path / "log", text.encode()))
    assert (result.tokens_match, result.differs, bool(result.undecided)) == (True, False, True)


def test_a_nan_that_only_the_sum_shows_is_a_divergence(tmp_path):
    before, marker, after = LOG.read_text().partition("ffn_up-1")
    log = write(tmp_path / "log", (before + marker + re.sub(r"sum = \S+", "sum = nan", after, count=1)).encode())
    assert {inspector.compare_traces(other, log).first_divergence.node for other in (RELEASED, LOG)} == {"ffn_up-1"}


def test_a_small_shift_of_all_logits_is_no_fault(tmp_path):
    logits = 3 * randn(1, 50_000)
    trace = write(tmp_path / "activations.safetensors", save({"lm_head.output": logits[None]}))

    def compared(values):
        row = ", ".join(f"{value:.4f}" for value in (*values[0, :3], *values[0, -3:]))
        node = "result_output = (f32) MUL_MAT(output.weight{4, 50000, 1, 1}, x{4, 1, 1, 1}}) = {50000, 1, 1, 1}"
        text = f"ggml_debug: {node}\n[\n[\n[ {row}],\n],\n]\nsum = {values.sum():.6f}\n"
        return inspector.compare_traces(trace, write(tmp_path / "log", text.encode()))

    assert (compared(logits + 0.1).differs, compared(logits + 0.1).undecided) == (False, None)
    inner = logits.clone()
    inner[0, 3:-3] += 2
    assert compared(inner).first_divergence.name == "lm_head.output"
    a = write(tmp_path / "a/pytorch-m.bin", logits.numpy().tobytes())
    for values, differs in ((logits + 0.2, False), (logits + 0.2 * randn(1, 50_000, seed=1), True)):
        b = write(tmp_path / "b/llamacpp-m-bf16.bin", values.numpy().tobytes())
        assert inspector.compare_traces(a, b).differs == differs


def test_a_recording_takes_the_real_values_of_a_gguf(tmp_path, shared):
    stored = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(Q4).tensors}
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)

    def dequantised(tensors):
        for name in tensors:
            values = torch.tensor(stored[table.get_name(name, (".weight",))])
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                values = values.reshape(-1, 32, 2, 256).swapaxes(1, 2).reshape(-1, 256)
            tensors[name] = values

    expected = load_file(record(variant(tmp_path / "m", dequantised), tmp_path / "t") / "activations.safetensors")
    assert_same(load_file(shared / "activations.safetensors")["lm_head.output"], expected["lm_head.output"])


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mixtral"])
def test_the_converters_transforms_are_undone(tmp_path, family):
    """Halving a GGUF's weights must be the same as halving the original's, whatever lies between them."""
    original, port = (
        DATA / "families" / family,
        write(tmp_path / "m.gguf", (DATA / f"families/{family}.gguf").read_bytes()),
    )
    for tensor in gguf.GGUFReader(port, "r+").tensors:
        halved = gguf.dequantize(tensor.data, tensor.tensor_type) / 2
        tensor.data[...] = gguf.quantize(halved, tensor.tensor_type)
    tensors = {name: each.float() / 2 for name, each in load_file(original / "model.safetensors").items()}
    tensors = {name: each - 0.5 if family == "gemma2" and "norm" in name else each for name, each in tensors.items()}
    write(tmp_path / "half/config.json", (original / "config.json").read_bytes())
    write(tmp_path / "half/model.safetensors", save(tensors))
    a = record(original, tmp_path / "a", "--weights", str(port), tokens="1,2,3")
    b = record(tmp_path / "half", tmp_path / "b", tokens="1,2,3")
    assert max(step.error for step in inspector.compare_traces(a, b).steps) < 1e-3


def test_a_head_stored_apart_is_untied(tmp_path):
    def untie(tensors):
        tensors["lm_head.weight"] = 2 * tensors["model.embed_tokens.weight"]

    other = variant(tmp_path / "m", untie)
    ours = load_file(record(LLAMA, tmp_path / "t", "--weights", str(other)) / "activations.safetensors")
    torch.testing.assert_close(
        ours["lm_head.output"], 2 * load_file(RELEASED / "activations.safetensors")["lm_head.output"], atol=1e-4, rtol=0
    )


def test_a_quantised_port_is_decided_only_with_its_own_weights(tmp_path, shared, run):
    outcome = run("trace", "compare", RELEASED, Q4_LOG, "--json")
    assert (outcome.status, outcome.json["first_divergence"]) == (2, None)
    assert [finding["check"] for finding in outcome.json["findings"]] == ["drowned-trace"]
    assert inspector.compare_traces(LOG, Q4_LOG).undecided
    assert inspector.compare_traces(RELEASED, Q4_LOG, tolerance=0.9).findings == ()
    assert inspector.compare_traces(shared, Q4_LOG).findings == ()
    spoilt = write(tmp_path / "log", negated_from(Q4_LOG.read_text(), "ffn_out-1").encode())
    assert inspector.compare_traces(shared, spoilt).first_divergence.name == f"{DOWN}.output"


def test_logits_named_after_a_quantised_gguf_are_not_blamed_for_rounding(tmp_path):
    logits = np.fromfile(LOGITS / "llamacpp-llama-bf16.bin", "<f4")
    noise = logits.std() * randn(len(logits)).numpy()
    results = [
        inspector.compare_traces(RELEASED, write(tmp_path / f"llamacpp-{name}.bin", (logits + size * noise).tobytes()))
        for name, size in (("m-Q4_K_M", 0.2), ("m-bf16", 0.2), ("m-Q8_0", 1))
    ]
    assert [(each.differs, bool(each.undecided)) for each in results] == [(False, True), (True, False), (True, False)]


@pytest.mark.parametrize(
    ("name", "size", "tolerance", "code"),
    [
        ("model", 0.2, None, "drowned-trace"),
        ("model", 1, None, "outputs"),
        ("model", 0.2, 0.1, "outputs"),
        ("model.F16", 0.2, None, "outputs"),
    ],
)
def test_logits_of_an_unknown_type_are_blamed_only_beyond_rounding(tmp_path, name, size, tolerance, code):
    logits = np.fromfile(LOGITS / "llamacpp-llama-bf16.bin", "<f4")
    noisy = logits + size * logits.std() * randn(len(logits)).numpy()
    port = write(tmp_path / f"llamacpp-{name}.bin", noisy.tobytes())
    result = inspector.compare_traces(RELEASED, port, tolerance=tolerance)
    assert codes(result) - {"tokens"} == {code}
    assert (result.differs, bool(result.undecided)) == (code == "outputs", code == "drowned-trace")


def test_a_fault_in_the_borrowed_weights_is_no_all_clear(tmp_path):
    port = variant(tmp_path / "m", lambda t: t.update({f"{DOWN}.weight": t[f"{DOWN}.weight"].flip(0)}))
    both = record(LLAMA, tmp_path / "a", "--weights", str(port)), record(port, tmp_path / "b")
    result = inspector.compare_traces(*both)
    assert max(step.error for step in result.steps) == 0
    assert (result.differs, codes(result), result.first_divergence.name) == (True, {"shared-fault"}, f"{DOWN}.output")


def test_bad_input(tmp_path, run):
    other = write(tmp_path / "other.safetensors", {"x": randn(3, 5), "y": randn(7)})
    assert run("trace", "record", LLAMA, "--tokens", "1", "--weights", other, "-o", tmp_path / "t").status == 2
    assert not (tmp_path / "t").exists()
    for tolerance in (-1, math.nan, math.inf):
        with pytest.raises(UsageError):
            inspector.compare_traces(LOG, LOG, tolerance=tolerance)
    damaged = write(tmp_path / "activations.safetensors", save({"x.output": randn(2)}, {"weights": "[1]"}))
    with pytest.raises(FormatError):
        inspector.compare_traces(damaged, damaged)


@pytest.mark.parametrize("seed", range(10))
def test_noise_that_builds_up_is_never_blamed_and_a_jump_is(seed):
    generator = np.random.default_rng(seed)
    errors = np.linspace(0.01, 0.06, 400) * generator.lognormal(0, 0.45, 400)
    weights = ["token_embd", None, "blk.0.attn_q", "blk.0.attn_v", "blk.0.attn_k", *[None] * 395]

    def found(errors, shared):
        steps = [Step(n // 14, str(n), None, error, 6, weights[n]) for n, error in enumerate(errors)]
        return departure.find(steps, 0.1, shared)

    errors[:2] = 0
    assert (found(errors, 0.5).first, found(errors, 0.5).doubtful, found(5 * errors, None).first) == (None,) * 3
    assert found(5 * errors, None).doubtful
    place = generator.integers(5, 400)
    errors[place] = 1
    assert found(errors, 0.5).first.name == str(place)
