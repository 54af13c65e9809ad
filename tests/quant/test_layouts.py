import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save

import inspector
from tests.helpers import (
    DATA,
    as_json,
    assert_same,
    assert_stats,
    assert_windows,
    randn,
    random_bits,
    sharded,
    write_all,
)

CASES = sorted(DATA.glob("*/*.expected.npz"))
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NAME = "model.layers.0.self_attn.o_proj"


@pytest.fixture
def model_of(tmp_path):
    def build(tensors, config=None, metadata=None):
        files = {"model.safetensors": save(tensors, metadata), "config.json": as_json({"quantization_config": config})}
        return inspector.open(write_all(tmp_path, files))

    return build


def expand(scale, shape, block):
    for axis, size in enumerate(block, len(shape) - len(block)):
        scale = scale.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return scale


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda path: path.name.split(".")[0])
def test_each_case_equals_what_its_maker_decodes(case, compiled, monkeypatch, tmp_path):
    monkeypatch.setattr("inspector.quant.weight.are_loaded", lambda: compiled)
    folder = case.with_name(case.name.split(".")[0])
    ((name, expected),) = np.load(case).items()
    model = inspector.open(folder)
    assert (list(model), model.findings, inspector.info(model).headline.parameters) == ([name], (), expected.size)
    if "mlx" in case.name:
        # MLX may fuse the multiplication with the addition.
        np.testing.assert_allclose(model[name].numpy(), expected, atol=1e-6)
        expected = model[name].numpy()
    assert_windows(model[name], expected, rtol=4e-3 if "nvfp4-compressed" in case.name else 1e-6)
    assert_stats(model[name].stats(), model[name].numpy())
    inspector.save(model[name], tmp_path / "w.pt")
    assert_same(torch.load(tmp_path / "w.pt"), model[name].torch())
    for part, stored in load_file(folder / "model.safetensors").items():
        assert_same(inspector.open(folder, raw=True)[part].torch(), stored)
        assert part == name or model[part].shape == stored.shape


@pytest.mark.parametrize(
    ("shape", "scale_shape", "block", "names"),
    [
        ((192, 576), (2, 5), (128, 128), ("weight", "weight_scale_inv")),
        ((3, 130, 70), (3, 2, 1), (128, 128), ("gate_up_proj", "gate_up_proj_scale_inv")),
        ((3, 13, 7), (3,), None, ("weight", "scale")),
        ((20, 30), (20,), None, ("weight", "weight_scale")),
        ((20, 30), (), None, ("weight", "scale_weight")),
    ],
)
def test_fp8_scales(model_of, shape, scale_shape, block, names):
    codes, scale = (randn(*shape) * 50).to(FP8), randn(*scale_shape).abs()
    model = model_of({f"a.{names[0]}": codes, f"a.{names[1]}": scale}, BLOCKS if block else None)
    factor = (
        expand(scale, shape, block) if block else scale.reshape(scale_shape + (1,) * (len(shape) - len(scale_shape)))
    )
    assert list(model) == [f"a.{names[0]}"]
    assert_windows(model[f"a.{names[0]}"], codes.float() * factor)


@pytest.mark.parametrize("stored", [torch.uint8, torch.float8_e8m0fnu])
def test_exponent_scales(model_of, stored):
    exponents = random_bits(torch.uint8, (2, 2)) % 20 + 110
    codes = (randn(200, 160) * 50).to(FP8)
    model = model_of({"a.weight": codes, "a.scale": exponents.view(stored)}, BLOCKS)
    assert_windows(model["a.weight"], codes.float() * expand(2.0 ** (exponents.float() - 127), (200, 160), (128, 128)))


@pytest.mark.parametrize(("name", "stored"), [("weight_packed", torch.uint8), ("weight", torch.int8)])
def test_mxfp4(model_of, name, stored):
    packed, exponents = random_bits(torch.uint8, (5, 32)), random_bits(torch.uint8, (5, 2)) % 20 + 110
    values = E2M1[torch.stack([packed & 15, packed >> 4], -1).reshape(5, 64).long()]
    model = model_of({f"a.{name}": packed.view(stored), "a.weight_scale": exponents})
    assert_windows(model["a.weight"], values * expand(2.0 ** (exponents.float() - 127), (5, 64), (32,)))


def test_comfyui_nvfp4_has_its_own_order_and_tiles(model_of):
    packed, scale = random_bits(torch.uint8, (130, 48)), randn(130, 6).abs().to(FP8)
    padded = torch.nn.functional.pad(scale.view(torch.uint8), (0, 2, 0, 126))
    tiled = padded.reshape(2, 4, 32, 2, 4).permute(0, 3, 2, 1, 4).reshape(256, 8).view(FP8)
    parts = {"a.weight": packed, "a.weight_scale": tiled, "a.weight_scale_2": torch.tensor(0.5)}
    model = model_of(parts, metadata={"_quantization_metadata": json.dumps({"layers": {"a": {"format": "nvfp4"}}})})
    values = E2M1[torch.stack([packed >> 4, packed & 15], -1).reshape(130, 96).long()]
    assert_windows(model["a.weight"], values * expand(scale.float() * 0.5, (130, 96), (16,)))


def test_gptq_v1_undoes_the_borrow_of_a_true_zero(model_of):
    zeros = [0, 3, 0, 0, 15, 1, 0, 7]
    word = (sum(zero << 4 * place for place, zero in enumerate(zeros)) - 0x11111111) % 2**32
    parts = {
        "a.qweight": torch.zeros(1, 8, dtype=torch.int32),
        "a.qzeros": torch.tensor([[word]]).to(torch.int32),
        "a.scales": torch.ones(1, 8),
    }
    model = model_of(parts, {"quant_method": "gptq", "bits": 4, "group_size": -1})
    assert model["a.weight"][:, 0].numpy().tolist() == [-zero for zero in zeros]


def sample(case):
    return load_file(DATA / "quantised" / case / "model.safetensors")


def without(tensors, ending):
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(ending)}


NOT_GUESSED = {
    "no block size": (sample("fp8-block"), None, "weight"),
    "wrong block size": (sample("fp8-block"), {**BLOCKS, "weight_block_size": [64, 64]}, "weight"),
    "no scale": (without(sample("fp8-block"), "scale_inv"), BLOCKS, "weight"),
    "unknown method": (sample("int8-channel"), {"quant_method": "novel"}, "weight"),
    "v1 or v2": (sample("gptq-act-order"), None, "qweight"),
    "marlin": (sample("gptq-v2"), {"quant_method": "gptq", "checkpoint_format": "marlin"}, "qweight"),
    "wrong bits": (sample("gptq-v2"), {"quant_method": "gptq", "bits": 4, "group_size": 64}, "qweight"),
    "gemv": (sample("awq"), {"quant_method": "awq", "version": "gemv", "group_size": 64}, "qweight"),
    "no zeros": (without(sample("awq"), "qzeros"), {"quant_method": "awq", "group_size": 64}, "qweight"),
    "no scales": (without(sample("awq"), "scales"), {"quant_method": "awq", "group_size": 64}, "qweight"),
    "whose NVFP4": (sample("nvfp4-modelopt"), None, "weight"),
    "MLX width": (sample("mlx-affine"), None, "weight"),
    "no state": (without(sample("bnb-nf4"), "__nf4"), None, "weight"),
}


@pytest.mark.parametrize("case", NOT_GUESSED)
def test_what_cannot_be_known_is_shown_as_stored_and_says_so(model_of, run, case):
    tensors, config, codes = NOT_GUESSED[case]
    model = model_of(tensors, config)
    assert sorted(model) == sorted(tensors)
    assert [finding.tensor for finding in model.findings] == [f"{NAME}.{codes}"]
    assert_same(model[f"{NAME}.{codes}"].torch(), tensors[f"{NAME}.{codes}"])
    assert "not with its real values" in run("show", model.source, f"{NAME}.{codes}").out


def test_a_block_size_written_as_a_float(model_of):
    expected = np.load(DATA / "quantised/fp8-block.expected.npz")[f"{NAME}.weight"]
    assert_windows(
        model_of(sample("fp8-block"), {**BLOCKS, "weight_block_size": [128.0, 128.0]})[f"{NAME}.weight"], expected, 1e-6
    )


def test_an_ordinary_tensor_called_scale_is_left_alone(model_of):
    model = model_of({"a.weight": randn(4, 4), "a.scale": randn(1), "logit": randn(2), "logit_scale": randn(1)})
    assert (len(model), model.findings) == (4, ())
    assert_same(model["a.weight"].torch(), randn(4, 4))


def test_a_scale_in_another_shard_and_a_window_from_few_bytes(publish, hub, run):
    codes, scale = (randn(4096, 2048) * 50).to(FP8), randn(32, 16).abs()
    files = sharded({"a.weight": codes, "other": randn(3), "a.weight_scale_inv": scale}, 3)
    repo = publish({**files, "config.json": as_json({"quantization_config": BLOCKS})})
    model, expected = inspector.open(repo), codes.float() * expand(scale, codes.shape, (128, 128))
    assert list(model) == ["a.weight", "other"]
    assert_same(model["a.weight"][300:302].torch(), expected[300:302])
    assert model.bytes_read < 50_000 and not hub.seen("resolve", "00002-of")
    assert_stats(model["a.weight"].stats(), expected, exact=False)
    usage = run("show", repo, "a.weight", "--json").json["quantisation"]
    assert (usage["scheme"], usage["scale_max"]) == ("FP8 E4M3, 128 × 128 blocks", scale.max().item())
    assert dict(map(tuple, usage["codes"]))[16.0] == (codes.float() == 16).sum()
    assert usage["flushed"] == (expected == 0).sum().item() / expected.numel()
    assert run("show", repo, "a.weight", "--raw", "--json").json["stats"]["max"] == codes.float().max()


@pytest.mark.parametrize(("word", "right", "wrong"), [(0x77777777, "gptq", "gptq_v2"), (0x88888888, "gptq_v2", "gptq")])
def test_symmetric_gptq_under_the_other_versions_name_is_refused(model_of, word, right, wrong):
    parts = {"l.qweight": torch.zeros(4, 8, dtype=torch.int32), "l.scales": torch.ones(1, 8)}
    parts["l.qzeros"] = torch.tensor([[word]]).int()
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
    assert model_of(parts, config | {"checkpoint_format": right})["l.weight"].stats().mean == -8
    (finding,) = inspector.scan(model_of(parts, config | {"checkpoint_format": wrong})).findings
    assert f"Set checkpoint_format to {right}," in finding.message


def test_codes_into_a_codebook_are_not_taken_for_mxfp4(model_of):
    parts = {
        name: torch.ones(4, size, dtype=torch.uint8) for name, size in (("packed", 16), ("scale", 1), ("codebook", 8))
    }
    model = model_of({f"l.weight_{name}": part for name, part in parts.items()}, {"quant_method": "compressed-tensors"})
    assert ("l.weight" in model, "codebook" in model.findings[0].message) == (False, True)
