"""`info --context`, judged by transformers' own cache and by what llama.cpp logs."""

import json
import random
import tarfile

import gguf
import pytest
import torch
import transformers
from safetensors.torch import save

import inspector
from benchmarks import real_caches
from inspector.errors import UsageError
from tests.helpers import DATA, model_files, tiny_llama, torch_bytes, write, write_all
from tests.models.conversions import ARCHIVE


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def with_config(original, config, folder):
    weights = (original / "model.safetensors").read_bytes()
    write_all(folder, {"model.safetensors": weights, "config.json": json.dumps(config).encode()})
    return folder


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "falcon", "falcon-7b", "gemma2", "gemma4_text", "llama4_text", "deepseek_v3", "lfm2"]
)
def test_the_cache_is_that_of_transformers(families, tmp_path, name):
    original = families / name / "original"
    config = json.loads((original / "config.json").read_text())
    config |= {key: 8 for key in ("sliding_window", "attention_chunk_size") if config.get(key)}
    for context in (5, 30):
        found = inspector.info(with_config(original, config, tmp_path), context=context).memory
        assert found.kv_cache == real_caches.of_transformers(config, context) > 0


@pytest.mark.parametrize("name", ["cohere2", "gemma2", "gpt_oss", "llama4_text", "qwen3_next", "nemotron_h", "olmo3"])
def test_an_older_config_without_layer_types_has_the_same_cache(families, tmp_path, name):
    original = families / name / "original"
    config = json.loads((original / "config.json").read_text())
    older = {key: value for key, value in config.items() if key not in ("layer_types", "layers_block_type")}
    expected = inspector.info(original, context=10_000).memory.kv_cache
    assert inspector.info(with_config(original, older, tmp_path), context=10_000).memory.kv_cache == expected > 0


# From the `llama_kv_cache: size` lines of `llama-batched-bench -c 20000`, as benchmarks/fit.py reads them.
@pytest.mark.parametrize(
    ("name", "mebibytes"),
    {
        "llama": 2.47,
        "falcon-7b": 0.62,
        "gemma2": 1.23 + 0.28,
        "cohere2": 1.23 + 0.84,
        "gpt_oss": 1.23 + 0.05,
        "gemma4_text": 2.47 + 0.06,
        "llama4_text": 1.23 + 1.59,
        "deepseek_v3": 1.54,
        "glm4_moe": 2.47,
        "jamba": 1.23,
        "qwen3_5": 1.23,
        "falcon_mamba": 0,
    }.items(),
)
def test_the_cache_of_a_gguf_is_that_of_llama_cpp(families, name, mebibytes):
    found = inspector.info(families / name / "gguf/model.gguf", context=20_000).memory
    assert found.kv_cache / 2**20 == pytest.approx(mebibytes, abs=0.01)


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "deepseek_v3", "gpt_oss"])
def test_active_parameters_are_all_but_the_idle_experts(families, name):
    config = transformers.AutoConfig.from_pretrained(families / name / "original")
    with torch.device("meta"):
        tensors = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    active = sum((each[:2] if ".experts." in key else each).numel() for key, each in tensors.items())
    for form in ("original", "gguf/model.gguf"):
        found = inspector.info(families / name / form, context=8).memory
        assert found.active_parameters == active < found.parameters


def test_state_and_tied_copies_are_no_weights(tmp_path):
    tensors, config = tiny_llama(1)
    nbytes, parameters = sum(t.nbytes for t in tensors.values()), sum(t.numel() for t in tensors.values())
    table = tensors["model.embed_tokens.weight"]
    write_all(tmp_path / "copy", model_files(tensors | {"lm_head.weight": table.clone()}, config))
    assert inspector.info(tmp_path / "copy", context=8).memory.weights == nbytes
    untied = config | {"tie_word_embeddings": False}
    write_all(tmp_path / "untied", model_files(tensors | {"lm_head.weight": table.clone()}, untied))
    assert inspector.info(tmp_path / "untied", context=8).memory.weights == nbytes + table.nbytes

    state = {"state": {0: {"exp_avg": torch.ones(9, 9), "step": torch.tensor(3.0)}}}
    run = {"model": tensors | {"lm_head.weight": table}, "optimizer": state}
    found = inspector.info(write(tmp_path / "run.pt", torch_bytes(run)), context=8)
    assert (found.memory.weights, found.headline.parameters) == (nbytes, parameters)
    assert sum(share.parameters for share in found.dtypes) == parameters


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"model_type": "brand_new"}, "brand_new"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
        ({"num_key_value_heads": 4}, "k_proj"),
        ({"layer_types": ["indexed_attention"]}, "indexed_attention"),
        ({"num_hidden_layers": 10**9}, "more than 512"),
    ],
)
def test_a_cache_that_the_headers_do_not_decide_is_unknown(run, tmp_path, changes, why):
    tensors, config = tiny_llama(1)
    write_all(tmp_path, model_files(tensors, config | changes))
    found = run("info", tmp_path, "--context", 64, "--json").json["memory"]
    assert (found["kv_cache"], found["total"]) == (None, None)
    assert found["weights"] and why in " ".join(found["notes"])


def test_the_weights_are_unknown_without_a_shard(tmp_path):
    files = model_files(*tiny_llama(2), shards=2)
    write_all(tmp_path, {name: data for name, data in files.items() if "00002-of" not in name})
    found = inspector.info(tmp_path, context=8).memory
    assert (found.weights, found.total, found.kv_cache) == (None, None, 2 * 8 * 2 * 32 * 2)


def test_no_value_in_a_config_breaks_it(families, tmp_path):
    chance = random.Random(0)
    for name in ["gemma4_text", "llama4_text", "jamba", "deepseek_v3", "nemotron_h", "qwen2"] * 15:
        config = json.loads((families / name / "original/config.json").read_text())
        keys = [key for key in config if any(word in key for word in ("layer", "head", "window", "expert", "_size"))]
        config |= {key: chance.choice([None, 0, -1, "x", [], [[]], {"1": 2}, 1.5]) for key in chance.sample(keys, 3)}
        cache = inspector.info(with_config(families / name / "original", config, tmp_path), context=9).memory.kv_cache
        assert cache is None or (type(cache) is int and cache >= 0)


def test_a_repo_of_quants_gives_a_table(run, publish):
    paths = {name: DATA / f"conversion/llama-{name.lower()}.gguf" for name in ("BF16", "Q4_K_M")}
    files = {f"m-{name}.gguf": path.read_bytes() for name, path in paths.items()}
    repo = publish(files | {"mmproj-F16.gguf": files["m-BF16.gguf"], "m-Q2_K.gguf": b"GGUF and no more"})
    found = run("info", repo, "--context", "4k", "--json").json
    assert [each["path"] for each in found["quants"]] == ["m-Q4_K_M.gguf", "m-BF16.gguf", "m-Q2_K.gguf"]
    for row, name in zip(found["quants"], ("Q4_K_M", "BF16"), strict=False):
        assert row["memory"]["weights"] == sum(each.n_bytes for each in gguf.GGUFReader(paths[name]).tensors)
    assert found["quants"][2]["problem"] and found["memory"] is None
    assert "m-Q4_K_M.gguf" in run("info", repo, "--context", 4096).out
    assert run("info", f"{repo}:Q4_K_M", "--context", 4096, "--json").json["memory"] == found["quants"][0]["memory"]
    assert inspector.info(repo, context=4096).to_pandas().weights[0] == found["quants"][0]["memory"]["weights"]

    beside = inspector.info(publish(files | {"model.safetensors": save(tiny_llama(1)[0])}), context=8)
    assert beside.memory.weights and len(beside.quants) == 2


def test_a_quant_in_a_folder_says_that_the_projector_is_left_out(publish):
    model = (DATA / "conversion/llama-q4_k_m.gguf").read_bytes()
    repo = publish({"Q4_K_M/m-Q4_K_M.gguf": model, "MMPROJ-F16.gguf": model})
    assert "the projector in the mmproj file" in inspector.info(f"{repo}:Q4_K_M", context=8).memory.left_out


@pytest.mark.parametrize("context", [0, -1, "lots", 1.5, True, 10**10])
def test_a_context_that_is_no_length_is_refused(context):
    with pytest.raises(UsageError, match="such as 8192"):
        inspector.info("demo", context=context)
