import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save

import inspector
from inspector.models import families
from inspector.models.family import Family, Role
from tests.helpers import DATA, model_files, randn, write, write_all, write_gguf

SIZES = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
LENGTHS = SIZES | {"queries": 64, "keys": 32}
CONVERTED = [(family, model_type) for family in families.FAMILIES if family.gguf for model_type in family.model_types]
WITH_ROLES = [(family, name) for family, name in CONVERTED if family.roles and name != "gemma3"]  # That has two towers.


def each_of(records):
    return pytest.mark.parametrize(("family", "model_type"), records, ids=[name for _, name in records])


def found(result):
    return {(finding.check, finding.tensor) for finding in result.findings}


def trace_of(folder, model_type, module, values):
    about = {"model_type": model_type, "num_attention_heads": "1"}
    return write(folder / "activations.safetensors", save({f"{module}.output": values[None]}, about))


def log_of(path, weight, values):
    """One node as llama.cpp's debug callback prints it."""
    row = ", ".join(f"{value:.4f}" for value in values[0])
    node = f"Qcur-0 = (f32) MUL_MAT({weight}.weight{{4, 4, 1, 1}}, norm-0{{4, 1, 1, 1}}}}) = {{4, 1, 1, 1}}"
    return write(path, f"ggml_debug: {node}\n[\n[\n[ {row}],\n],\n]\nsum = {values.sum():.4f}\n".encode())


def interleaved(values):
    """The `permute` of llama.cpp's converter, for one head."""
    return values.reshape(2, len(values) // 2, *values.shape[1:]).swapaxes(0, 1).reshape(values.shape)


@each_of(CONVERTED)
def test_both_names_are_real_and_lead_to_the_record(family, model_type):
    assert family.gguf in gguf.MODEL_ARCH_NAMES.values()
    assert model_type in transformers.CONFIG_MAPPING or model_type == "deepseek"  # That brings its own code.
    # Where one model type has two architectures, the GGUF's name leads to the second record.
    assert family in (families.of(model_type), families.of(family.gguf))
    assert model_type in families.of(model_type).model_types
    twin = families.of(family.gguf)
    assert (twin.permutes_qk, twin.norms_less_one) == (family.permutes_qk, family.norms_less_one)
    assert set(family.roles) <= set(twin.roles)


@each_of(WITH_ROLES)
def test_roles_are_those_of_transformers_and_gguf(family, model_type):
    config = transformers.AutoConfig.for_model(model_type, **SIZES, mlp_only_layers=[0], pad_token_id=0)
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.gguf)
    # A table leaves out what llama.cpp cannot run, such as an untied head in Gemma.
    table, usual = (gguf.get_tensor_name_map(each, 1) for each in (architecture, gguf.MODEL_ARCH.LLAMA))
    for role in family.roles:
        name = role.name.replace("*", "0")
        assert (table.get_name(name) or usual.get_name(name)) == role.gguf.replace("*", "0")
        shape = weights[f"{name}.weight"].shape
        assert not role.axes or list(shape) == [LENGTHS[axis] for axis in role.axes]


@each_of([(family, name) for family, name in CONVERTED if family.roles or family.permutes_qk or family.gguf_needs])
def test_a_trace_sees_every_record(tmp_path, family, model_type):
    values = randn(1, 4)
    module = "transformer.h.0.attn.c_attn" if model_type == "gpt2" else "model.layers.0.self_attn.q_proj"
    weight = "blk.0.attn_qkv" if model_type == "gpt2" else "blk.0.attn_q"
    log = log_of(tmp_path / "log", weight, interleaved(values.T).T if family.permutes_qk else values)
    result = inspector.compare_traces(trace_of(tmp_path / "t", model_type, module, values), log)
    assert (len(result.steps), result.first_divergence) == (1, None)
    assert ("unknown-architecture", None) not in found(result)


@each_of([(family, name) for family, name in WITH_ROLES if name != "gpt2"])
def test_shapes_are_checked_under_both_names(tmp_path, family, model_type):
    name, wrong = "model.layers.0.self_attn.q_proj.weight", randn(48, 32)
    folder = write_all(tmp_path / "m", model_files({name: wrong}, SIZES | {"model_type": model_type}))
    assert ("config-mismatch", name) in found(inspector.scan(folder))
    sizes = {f"{family.gguf}.embedding_length": 32, f"{family.gguf}.attention.head_count": 4}
    converted = write_gguf(tmp_path / "m.gguf", {"blk.0.attn_q.weight": wrong.numpy()}, family.gguf, sizes)
    assert ("config-mismatch", "blk.0.attn_q.weight") in found(inspector.scan(converted))


@pytest.mark.parametrize("path", sorted(DATA.glob("families/*.gguf")), ids=lambda path: path.stem)
def test_what_the_converter_wrote_fits_its_record(path):
    assert not {check for check, _ in found(inspector.scan(path))} & {"config-mismatch", "missing-tensor"}


@pytest.mark.parametrize("architecture", ["toy", "llama"])
def test_one_record_is_seen_by_scan_diff_and_trace(tmp_path, monkeypatch, architecture):
    roles = (Role("toy.words", "token_embd"), Role("toy.floors.*.ask", "blk.*.attn_q", ("queries", "hidden_size")))
    toy = Family(architecture, ("toy_lm",), roles, {"breadth": "hidden_size"}, permutes_qk=True)
    monkeypatch.setattr(families, "FAMILIES", (*families.FAMILIES, toy))
    config = {"model_type": "toy_lm", "breadth": 8, "num_attention_heads": 1, "vocab_size": 20}
    tensors = {"toy.words.weight": randn(20, 8), "toy.floors.0.ask.weight": randn(8, 8, seed=1)}
    model = write_all(tmp_path / "m", model_files(tensors, config))
    assert not inspector.scan(model).findings
    wider = write_all(tmp_path / "wider", model_files(tensors, config | {"breadth": 16}))
    assert found(inspector.scan(wider)) == {("config-mismatch", name) for name in tensors}

    words, query = (tensor.numpy() for tensor in tensors.values())
    converted = {"token_embd.weight": words, "blk.0.attn_q.weight": np.ascontiguousarray(interleaved(query))}
    difference = inspector.diff(model, write_gguf(tmp_path / "m.gguf", converted, architecture))
    assert (difference.differs, difference.findings) == (False, ())

    values = randn(1, 4)
    log = log_of(tmp_path / "log", "blk.0.attn_q", interleaved(values.T).T)
    traced = inspector.compare_traces(trace_of(tmp_path / "t", "toy_lm", "toy.floors.0.ask", values), log)
    assert (len(traced.steps), traced.first_divergence) == (1, None)
