"""Modules and mappings in memory, as sources."""

import copy
import random
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_model

import inspector
from inspector.core.job import Job
from inspector.errors import ChangedError, NoWeightsError, OutputError, SourceError
from tests.helpers import DATA, assert_same, assert_stats, randn

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def small():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8))
    model[2].weight = model[0].weight
    return model


def awkward():
    return {
        "turned": randn(7, 5, 3, dtype=torch.bfloat16).permute(2, 0, 1),
        "stepped": randn(9, 12)[1::2, 3::4],
        "column": randn(6, 4)[:, 1:2],
        "expanded": randn(1, 6).expand(4, 6),
        "fp8": randn(4, 4).to(torch.float8_e4m3fn).T,
        "conjugate": torch.complex(randn(3), randn(3, seed=1)).conj(),
        "flags": randn(5) > 0,
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 3),
    }


def test_any_bytes_of_any_layout_are_the_tensors_own():
    tensors = {
        name: each.resolve_conj().clone(memory_format=torch.contiguous_format) for name, each in awkward().items()
    }
    opened = inspector.open(awkward())
    for name, expected in tensors.items():
        assert_same(opened[name].torch(), expected)
    assert_stats(opened["turned"].stats(), tensors["turned"])
    whole = b"".join(bytes(each.reshape(-1).view(torch.uint8).tolist()) for each in tensors.values() if each.numel())
    chance, file = random.Random(0), opened["turned"].files[0]
    for _ in range(100):
        start, length = chance.randrange(len(whole)), chance.randrange(200)
        assert file.read(start, length, Job()) == whole[start : start + length]


def test_numpy_arrays_in_nested_mappings():
    values = np.arange(12).reshape(3, 4)
    arrays = {"big": values.astype(">f4").T, "bf16": values.astype(ml_dtypes.bfloat16), "scalar": np.float32(2)}
    opened = inspector.open({"params": arrays, "step": 3})
    assert list(opened) == ["params.bf16", "params.big", "params.scalar"]
    for name, expected in arrays.items():
        np.testing.assert_array_equal(opened[f"params.{name}"].numpy(), expected.astype(np.float32))
    with pytest.raises(NoWeightsError, match="no arrays"):
        inspector.open({"step": 3})
    with pytest.raises(SourceError, match="or a mapping"):
        inspector.scan(values)
    with pytest.raises(SourceError, match=r"both called a\.b"):
        inspector.open({"a.b": values, "a": {"b": values}})


def test_a_large_array_is_never_copied_whole():
    turned = np.ones((4096, 4096), np.float16).T
    tracemalloc.start()
    try:
        assert inspector.open({"w": turned})["w"][:64].stats().mean == 1
        assert tracemalloc.get_traced_memory()[1] < turned.nbytes / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("wrap", [lambda model: model, torch.nn.DataParallel, lambda model: model.state_dict()])
def test_did_my_weights_load(tmp_path, wrap):
    model = small()
    save_model(model, path := tmp_path / "saved.safetensors")
    assert inspector.diff(path, wrap(model)).passes
    assert inspector.info(wrap(model)).tied[0].tensors == ("0.weight", "2.weight")
    model[2].bias.data[3] += 1
    assert [pair.a for pair in inspector.diff(path, wrap(model)).pairs if pair.differs] == ["2.bias"]


def test_a_state_dict_that_is_no_copy_gives_no_all_clear():
    model = small()
    view, kept = model.state_dict(), copy.deepcopy(model.state_dict())
    assert not inspector.diff(kept, model).findings
    model[1].bias.data += 1
    result = inspector.diff(view, model)
    assert [each.check for each in result.findings] == ["same-memory"] and not result.verdict.startswith("Identical")
    assert inspector.diff(kept, model).findings[0].message.startswith("1.bias has changed from all zeros")


def test_a_head_that_came_untied_is_named():
    folder = DATA / "families/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight = torch.nn.Parameter(randn(*model.lm_head.weight.shape) * model.lm_head.weight.std())
    result = inspector.diff(folder, model)
    assert result.differs and "(B's lm_head.weight)" in result.findings[0].message


def test_a_compiled_module_has_its_own_names():
    model = small()
    names = set(model.state_dict())
    model[0] = torch.compile(model[0], backend="eager")
    assert set(inspector.open(torch.compile(model, backend="eager"))) == names


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_a_transformers_model_is_compared_as_it_would_be_saved(name):
    folder = DATA / "families" / name
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert set(inspector.open(model)) == set(model.state_dict())
    for result in (inspector.diff(folder, model), inspector.diff(model, folder)):
        assert result.verdict.startswith("Identical") and not result.findings
    max(model.parameters(), key=lambda each: each.ndim).data.view(-1)[-1] += 1
    assert inspector.diff(folder, model).differs


def test_settings_count_and_what_is_never_loaded_does_not():
    folder = DATA / "families/llama"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, rms_norm_eps=0.5)
    assert "rms_norm_eps" in [each.key for each in inspector.diff(folder, model).config]
    saved = load_file(folder / "model.safetensors") | {"mtp.fc.weight": randn(4, 4)}
    assert inspector.diff(saved, model).only_a == ("mtp.fc.weight",)
    model._keys_to_ignore_on_load_unexpected = {r"^mtp\."}
    assert inspector.diff(saved, model).expected == ("mtp.fc.weight",)


def test_a_layer_that_predicts_further_tokens_is_not_missed():
    folder = DATA / "families/llama"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    saved = load_file(folder / "model.safetensors") | {f"model.layers.{n}.eh_proj.weight": randn(4, 4) for n in (2, 3)}
    model.config.num_nextn_predict_layers = 1
    result = inspector.diff(saved, model)
    assert (result.expected, result.only_a) == (("model.layers.2.eh_proj.weight",), ("model.layers.3.eh_proj.weight",))


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "modules_to_save": ["norm"]}])
def test_a_peft_model_is_compared_with_its_adapter_or_its_base(tmp_path, options):
    peft, base = pytest.importorskip("peft"), DATA / "families/llama"
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(tmp_path)
    assert inspector.diff(tmp_path, model).verdict.startswith("Identical")
    with_base = inspector.diff(base, model)
    assert with_base.only_b and not with_base.only_a and not any(pair.differs for pair in with_base.pairs)
    next(each for name, each in model.named_parameters() if "lora_B" in name).data.zero_()
    assert inspector.diff(tmp_path, model).differs


def test_a_tensor_on_the_meta_device_is_never_fine():
    model = small()
    model[2].bias = torch.nn.Parameter(torch.empty(8, device="meta"))
    for result in (inspector.scan(model), inspector.diff(small(), model)):
        assert not result.passes
        assert any(each.tensor == "2.bias" and "meta device" in each.message for each in result.findings)


@pytest.mark.parametrize("left", [None, 0.0, 3e-41, 7e22, float("nan")])
def test_a_buffer_that_loading_does_not_fill_is_never_fine(left):
    folder = DATA / "families/llama"
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(loaded.config)
    if left is not None:
        model.to_empty(device="cpu").model.rotary_emb.inv_freq.fill_(left)
    model.load_state_dict(loaded.state_dict(), assign=True)
    for result in (inspector.scan(model), inspector.diff(folder, model)):
        assert not result.passes and not result.verdict.startswith(("Identical", "Healthy"))
        assert "model.rotary_emb.inv_freq" in result.findings[0].message
    model.model.rotary_emb = loaded.model.rotary_emb
    assert inspector.scan(model).passes and inspector.diff(folder, model).passes


@pytest.mark.parametrize(
    "change",
    [
        lambda model: torch.nn.init.zeros_(model[0].bias),
        lambda model: model.bfloat16(),
        lambda model: model.load_state_dict(small().state_dict(), assign=True),
    ],
)
def test_an_opened_module_never_gives_old_values(change):
    opened = inspector.open(model := small())
    before = opened["0.bias"].stats().mean
    model[0].bias.data += 1
    assert opened["0.bias"].stats().mean == pytest.approx(before + 1)
    change(model)
    for read in (opened["0.bias"].stats, lambda: inspector.scan(opened)):
        with pytest.raises(ChangedError, match="Open the model again"):
            read()


@pytest.mark.parametrize(("suffix", "load"), [(".safetensors", load_file), (".pt", torch.load)])
def test_save_takes_a_mapping(tmp_path, suffix, load):
    demo = inspector.open("demo")
    lazy, tensors = demo["model.norm.weight"][:4], awkward() | small().state_dict()
    saved = load(inspector.save(tensors | {"renamed": lazy, "array": np.eye(2)}, tmp_path / f"a{suffix}").path)
    expected = tensors | {"renamed": lazy.torch(), "array": torch.eye(2, dtype=torch.float64)}
    assert saved.keys() == expected.keys()
    for name, each in expected.items():
        assert_same(saved[name], each.resolve_conj().clone(memory_format=torch.contiguous_format))
    assert load(inspector.save(demo, tmp_path / f"b{suffix}").path).keys() == demo.keys()
    for unfit in ({"w": np.eye(2), "step": 3}, np.eye(2), {}):
        with pytest.raises(OutputError):
            inspector.save(unfit, tmp_path / f"c{suffix}")
