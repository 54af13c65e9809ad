import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import inspector
from inspector import cli
from tests.helpers import DATA, as_json, assert_same, model_files, randn, write, write_all

LLAMA, LOGITS, LOG = (DATA / "conversion" / name for name in ("llama", "logits", "llama-bf16.eval-callback.log"))
TOKENS = "1,261,318,259"


def record(model, folder, *options, tokens=TOKENS):
    assert cli.run(["trace", "record", str(model), "--tokens", tokens, "-o", str(folder), *options]) == 0
    return folder


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return record(LLAMA, tmp_path_factory.mktemp("trace"))


def variant(folder, change, **config):
    tensors = load_file(LLAMA / "model.safetensors")
    change(tensors)
    return write_all(folder, model_files(tensors, {**inspector.open(LLAMA).config, **config}))


def test_a_recording_follows_llama_cpps_conventions(recorded):
    from transformers import AutoModelForCausalLM

    expected = AutoModelForCausalLM.from_pretrained(LLAMA, dtype=torch.float32)(
        torch.tensor([[1, 261, 318, 259]])
    ).logits[0, -1]
    np.testing.assert_allclose(np.fromfile(recorded / "pytorch-llama.bin", "<f4"), expected.detach(), atol=1e-5)
    assert (recorded / "pytorch-llama-tokens.bin").read_bytes() == (
        LOGITS / "llamacpp-llama-bf16-tokens.bin"
    ).read_bytes()
    assert (recorded / "pytorch-llama-prompt.txt").read_text().endswith("n_tokens: 4\ntoken ids: 1, 261, 318, 259\n")
    assert re.match(r"0: -1\.1\d+\n1: 1\.2", (recorded / "pytorch-llama.txt").read_text())
    assert inspector.open(recorded)["model.layers.1.self_attn.k_after_rope"].shape == (1, 2, 4, 64)


def test_logits_against_llama_debug(recorded, run):
    outcome = run("trace", "compare", recorded, LOGITS, "--json")
    a, b = (
        torch.from_numpy(np.fromfile(path, "<f4")).double()
        for path in (recorded / "pytorch-llama.bin", LOGITS / "llamacpp-llama-bf16.bin")
    )
    assert (outcome.status, outcome.json["tokens_match"], outcome.json["first_divergence"]) == (0, True, None)
    assert outcome.json["nmse"] == pytest.approx(float(((a - b) ** 2).mean() / a.var(unbiased=False)))
    kl = torch.nn.functional.kl_div(b.log_softmax(0), a.log_softmax(0), log_target=True, reduction="sum")
    assert outcome.json["outputs"]["kl"] == pytest.approx(float(kl))


SAVED = {
    "plain": lambda text: text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "colours": lambda text: "".join(f"\x1b[0m\x1b[32m{line}\x1b[0m\n" for line in text.splitlines()).encode(),
    "old prefix": lambda text: text.replace("common_debug_cb_eval:", "ggml_debug:").encode(),
    "interleaved": lambda text: (
        text.replace("0.0620,", "0.06" + "0.00.009.000 W slow\n" + "20,").replace("],\n", "],\nload: x\n").encode()
    ),
    "warm-up first": lambda text: (text[text.index("common_debug") :].replace("0.0", "9.9") + text).encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_sound_log_agrees_however_it_was_saved(recorded, tmp_path, how):
    result = inspector.compare_traces(recorded, write(tmp_path / "out.txt", SAVED[how](LOG.read_text())))
    assert (result.findings, result.tokens_match, len(result.steps)) == ((), True, 31)
    assert max(step.error for step in result.steps) < 0.03


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize(
    "role", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"]
)
def test_a_spoilt_matrix_is_named(tmp_path, recorded, role, layer):
    name = f"model.layers.{layer}.{role}"
    spoilt = record(
        variant(tmp_path / "m", lambda t: t.update({f"{name}.weight": t[f"{name}.weight"].flip(0)})), tmp_path / "t"
    )
    for other in (LOG, recorded):
        step = inspector.compare_traces(other, spoilt).first_divergence
        assert (step.layer, step.name) == (layer, f"{name}.output")
    assert inspector.compare_traces(spoilt, LOGITS).differs


def test_a_cut_log_never_reads_as_clean(recorded, tmp_path):
    text = LOG.read_text()
    result = inspector.compare_traces(recorded, write(tmp_path / "l", text[: text.index("norm-1")].encode()))
    assert {finding.check for finding in result.findings} == {"partial-trace"}
    assert result.undecided


def test_a_missing_bos_gets_its_hint_and_an_old_transformers_its_warning(tmp_path, run):
    model = variant(tmp_path / "m", lambda tensors: None, transformers_version="99.0.0")
    outcome = run("trace", "compare", record(model, tmp_path / "t", tokens="261,318,259"), LOG, "--json")
    messages = {finding["check"]: finding["message"] for finding in outcome.json["findings"]}
    assert outcome.status == 1
    assert re.search(r"\bB\b.*token 1\b.*BOS", messages["tokens"])
    assert "99.0.0" in messages["old-transformers"]


def test_embeddings_compare_after_pooling(tmp_path, monkeypatch, run):
    monkeypatch.setenv("MODEL_PATH", str(LLAMA))
    assert (
        run("trace", "record", "--tokens", TOKENS, "--embeddings", "--pattern", "*.mlp.*", "-o", tmp_path / "a").status
        == 0
    )
    assert all(".mlp." in name for name in inspector.open(tmp_path / "a"))
    pooled = np.fromfile(tmp_path / "a/pytorch-llama-embeddings.bin", "<f4").reshape(4, 256).mean(0)
    write(tmp_path / "b/llamacpp-x-embeddings.bin", (pooled / np.linalg.norm(pooled)).tobytes())
    result = inspector.compare_traces(tmp_path / "a", tmp_path / "b")
    assert (result.differs, result.outputs.kind, result.outputs.kl) == (False, "embeddings", None)


def test_hooks_and_patches_go_after_an_error():
    from transformers import AutoModelForCausalLM
    from transformers.models.llama import modeling_llama

    model, rotate = AutoModelForCausalLM.from_pretrained(LLAMA), modeling_llama.apply_rotary_pos_emb
    with pytest.raises(IndexError), inspector.record(model):
        assert modeling_llama.apply_rotary_pos_emb is not rotate
        model(torch.tensor([[9999]]))
    assert modeling_llama.apply_rotary_pos_emb is rotate
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_any_module_is_recorded_in_order_before_it_is_overwritten():
    net = torch.nn.Sequential(torch.nn.Linear(3, 9), torch.nn.ReLU(inplace=True))
    with inspector.record(net) as trace:
        net(randn(2, 3))
    assert list(trace.tensors) == ["input", "0.input", "0.output", "1.input", "1.output", "output"]
    assert_same(trace.tensors["0.output"], net[0](randn(2, 3)).detach())


def test_ggml_style_equals_llama_cpps_own_print(recorded, run, tmp_path):
    ours = run("show", recorded, "model.embed_tokens.output", "--style", "ggml").out.splitlines()
    theirs = LOG.read_text().split("common_debug_cb_eval")[1].splitlines()
    assert (ours[0].endswith("= {256, 4, 1, 1}"), ours[1:-1]) == (True, theirs[1:-1])
    assert float(ours[-1].split()[-1]) == pytest.approx(float(theirs[-1].split()[-1]), abs=1e-5)
    source = write(tmp_path / "m", {"five": torch.ones(2, 1, 7, 7, 7), "scalar": torch.tensor(2.0)})
    assert run("show", source, "five", "--style", "ggml").out.count("1.0000") == 2 * 6**3
    assert run("show", source, "scalar", "--style", "ggml").out.endswith("sum = 2.000000\n")


def test_remote_code_stays_off_and_a_missing_extra_is_named(tmp_path, run, monkeypatch):
    config = {"model_type": "novel", "auto_map": {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}}
    model = write_all(
        tmp_path / "m", {"config.json": as_json(config), "code.py": f"open({str(tmp_path / 'ran')!r}, 'w')".encode()}
    )
    assert "--trust-remote-code" in run("trace", "record", model, "--tokens", "1", "-o", tmp_path / "t").err
    assert not (tmp_path / "ran").exists()
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "needs transformers" in run("trace", "record", LLAMA, "--tokens", "1", "-o", tmp_path / "t").err


def test_names_as_transformers_sees_them(tmp_path, run):
    def spoil(tensors):
        tensors["extra.weight"], tensors["model.norm.weight"] = (
            tensors.pop("model.layers.0.mlp.up_proj.weight"),
            randn(3),
        )

    seen = run("info", variant(tmp_path, spoil), "--transformers", "--json").json["transformers"]
    assert (seen["missing"], seen["unexpected"]) == (["model.layers.0.mlp.up_proj.weight"], ["extra.weight"])
    assert seen["mismatched"] == [{"name": "model.norm.weight", "stored": [3], "expected": [256]}]
    for family in ("mixtral", "qwen2_moe", "gpt2"):
        assert "Every parameter fits" in run("info", DATA / "families" / family, "--transformers").out
    assert "lm_head.weight is stored as model.embed_tokens.weight" in run("show", LLAMA, "lm_head.weight").out
    assert inspector.open(LLAMA)["norm.weight"].name == "model.norm.weight"


@pytest.mark.skipif(not shutil.which("llama-eval-callback"), reason="llama.cpp is not on PATH")
@pytest.mark.skipif(
    not os.environ.get("INSPECTOR_TEST_GGUF"), reason="set INSPECTOR_TEST_GGUF to SmolLM2-135M-Instruct in BF16"
)
@pytest.mark.hub
def test_against_real_llama_cpp(tmp_path):
    import gguf

    prompt, path = "Hello, my name is Bob and I", shutil.copy(os.environ["INSPECTOR_TEST_GGUF"], tmp_path / "m.gguf")
    assert (
        cli.run(
            ["trace", "record", "HuggingFaceTB/SmolLM2-135M-Instruct", "--prompt", prompt, "-o", str(tmp_path / "t")]
        )
        == 0
    )

    def compared():
        output = subprocess.run(
            ["llama-eval-callback", "-m", path, "-p", prompt], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        return inspector.compare_traces(tmp_path / "t", write(tmp_path / "log", output.stdout))

    assert compared().findings == ()
    weights = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    roles = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    for number, (layer, role) in enumerate(
        [*((layer, roles[layer % 7]) for layer in range(29)), *((29, role) for role in roles * 2)]
    ):
        weight = weights[f"blk.{layer}.{role}.weight"]
        original = weight.copy()
        weight[:] = np.random.default_rng(0).permutation(original) if number % 2 else 0
        assert compared().first_divergence.layer == layer, role
        weight[:] = original
