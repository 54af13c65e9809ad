import pytest
import torch
from safetensors.torch import save

import inspector
from inspector.errors import AmbiguousSourceError, NoWeightsError, SourceError, TensorNotFoundError
from tests.helpers import as_json, sharded, write, write_all


def holding(name):
    return save({name: torch.ones(2)})


VARIANT = {"model.fp16-00001-of-00001.safetensors": holding("half")}
VARIANT_MAP = as_json({"weight_map": {"half": "model.fp16-00001-of-00001.safetensors"}})
CASES = {
    "default over variant": ({"model.safetensors": holding("a"), "model.fp16.safetensors": holding("b")}, ["a"], 1),
    "safetensors over bin": ({"pytorch_model.bin": b"x", **sharded({"a": torch.ones(1)}, 1)}, ["a"], 1),
    "shards over consolidated": (
        {"consolidated.safetensors": holding("b"), **sharded({"a": torch.ones(1)}, 1)},
        ["a"],
        1,
    ),
    "variant index": ({**VARIANT, "model.safetensors.index.fp16.json": VARIANT_MAP}, ["half"], 0),
    "old variant index": ({**VARIANT, "model.safetensors.fp16.index.json": VARIANT_MAP}, ["half"], 0),
    "adapter": ({"adapter_model.safetensors": holding("a"), "training_args.bin": b"x"}, ["a"], 0),
    "only in a subfolder": ({"deep/weights.safetensors": holding("a"), "README.md": b""}, ["a"], 0),
    "no index": ({f"model-0000{n}-of-00002.safetensors": holding(f"t{n}") for n in (1, 2)}, ["t1", "t2"], 0),
    "pipeline": (
        {
            "model_index.json": b"{}",
            "all-in-one.safetensors": holding("c"),
            "unet/diffusion_pytorch_model.safetensors": holding("w"),
            "unet/diffusion_pytorch_model.fp16.safetensors": holding("b"),
            "text_encoder/model.fp16.safetensors": holding("w"),
        },
        ["text_encoder.w", "unet.w"],
        2,
    ),
}


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_natural_checkpoint_is_chosen(tmp_path, publish, case, remote):
    files, expected, others = CASES[case]
    model = inspector.open(publish(files) if remote else write_all(tmp_path, files))
    assert (list(model), len(model.alternatives), model.findings) == (expected, others, ())
    assert model[expected[0]].stats().max == 1


def test_without_a_natural_choice_each_offer_opens(publish):
    with pytest.raises(AmbiguousSourceError, match=r"a\.safetensors  \(\d+ B\)") as raised:
        inspector.open(publish({"a.safetensors": holding("a"), "b.safetensors": holding("b")}))
    assert [list(inspector.open(source)) for source, _ in raised.value.choices] == [["a"], ["b"]]


def test_no_weights(publish):
    with pytest.raises(NoWeightsError, match=r"no weights.*README\.md"):
        inspector.open(publish({"README.md": b"hello"}))


@pytest.mark.parametrize("path", ["../secret.safetensors", "/tmp/secret.safetensors", "a/../../secret.safetensors"])
def test_an_index_cannot_leave_its_folder(tmp_path, path):
    write(tmp_path / "secret.safetensors", holding("w"))
    index = write(tmp_path / "model/model.safetensors.index.json", as_json({"weight_map": {"w": path}}))
    with pytest.raises(SourceError, match="outside its folder"):
        inspector.open(index)


def test_it_is_a_mapping_in_natural_order_that_suggests_names(tmp_path):
    names = [f"layers.{number}.mlp.weight" for number in (0, 2, 10)]
    model = inspector.open(write(tmp_path / "m", {name: torch.ones(1) for name in names}))
    assert (list(model), model.get("x"), "x" in model) == (names, None, False)
    with pytest.raises(TensorNotFoundError, match=r"Did you mean layers\.2\.mlp\.weight"):
        model["layers.2.mlp.wieght"]


def test_a_file_that_changes_is_not_misread(tmp_path):
    model = inspector.open(write(tmp_path / "m", {"w": torch.ones(4)}))
    write(tmp_path / "m", {"another": torch.zeros(40)})
    with pytest.raises(SourceError, match="changed since it was opened"):
        model["w"].numpy()
