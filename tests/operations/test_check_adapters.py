import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

import inspector
from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.job import Job
from inspector.models import patterns
from inspector.operations.check import checker
from inspector.sources.access import Access
from tests.helpers import DATA, model_files, write, write_all
from tests.operations.adapter_cases import BASE, CASES, PREFIX, files, lora

BASE_FILES = {path.name: path.read_bytes() for path in BASE.iterdir()}


def found(result):
    return {(finding.severity, finding.check) for finding in result.findings}


def checked(folder, *arguments, **options):
    write_all(folder, files(*arguments, **options))
    return inspector.check(folder)


@pytest.mark.parametrize("name", CASES)
def test_what_peft_would_do(tmp_path, name):
    tensors, changes, finding = CASES[name]
    result = checked(tmp_path, tensors(), changes)
    assert found(result) == ({finding} if finding else set())
    assert result.loads is (not finding or finding[0] != "error")


@pytest.mark.parametrize("alpha", [0, ...])
def test_a_lost_alpha_is_a_warning(tmp_path, alpha):
    assert found(checked(tmp_path, lora(), {"lora_alpha": alpha})) == {("warning", "adapter-config")}


def test_a_base_without_a_head_gains_a_prefix(tmp_path):
    config = {"model_type": "bert", "architectures": ["BertModel"], "hidden_size": 8, "num_attention_heads": 1}
    query = "encoder.layer.0.attention.self.query"
    base = write_all(
        tmp_path / "base", model_files({f"{query}.weight": torch.ones(8, 8)}, config | {"num_hidden_layers": 1})
    )
    tensors = {
        f"{PREFIX}bert.{query}.lora_{side}.weight": torch.ones(shape) for side, shape in (("A", (4, 8)), ("B", (8, 4)))
    }
    result = checked(tmp_path / "adapter", tensors, {"target_modules": ["query"], "task_type": "SEQ_CLS"}, base=base)
    assert (result.findings, result.loads) == ((), True)


def test_an_adapter_that_peft_saved_is_quiet():
    (config,) = (DATA / "rslora").rglob("adapter_config.json")
    assert not inspector.check(config.parent).findings


def test_a_base_on_the_hub_is_read(publish):
    base = publish(BASE_FILES)
    assert inspector.check(publish(files(lora(), base=base))).loads
    wider = CASES["a wider base"][0]()
    assert found(inspector.check(publish(files(wider, base=base)))) == {("error", "adapter-base")}


@pytest.mark.parametrize("base", ["", "owner/absent", "/no/such/folder", "demo", "a\0b"])
def test_a_base_out_of_reach_is_skipped(hub, tmp_path, base):
    result = checked(tmp_path, lora(), base=base)
    assert (result.findings, result.loads) == ((), None)


def test_only_a_local_adapter_may_name_a_folder(publish, tmp_path, monkeypatch):
    monkeypatch.chdir(BASE.parent.parent)
    for base in (BASE, "families/llama"):
        assert checked(tmp_path / "adapter", lora(), base=base).loads
        assert inspector.check(publish(files(lora(), base=base))).loads is None
        for public in (True, False):
            upload = Checkpoint.open("upload:adapter", Access(public=public, uploads=tmp_path), Job())
            assert checker.check(upload).loads is None


def test_a_pattern_that_never_ends_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.3)
    result = checked(tmp_path, lora(), {"target_modules": "((.*)*)*!"})
    assert (result.findings, result.loads) == ((), None)


@pytest.mark.parametrize(
    ("module", "down", "up"),
    [
        ("lora_unet_mid_block_proj_in", "lora_down.weight", "lora_up.weight"),
        ("unet.mid_block.attn1.to_q", "lora.down.weight", "lora.up.weight"),
        ("transformer.blocks.0.attn.to_q", "lora_A.weight", "lora_B.weight"),
    ],
)
def test_factors_without_a_config(tmp_path, module, down, up):
    def outcome(**shapes):
        named = {f"{module}.{ {'down': down, 'up': up}.get(key, key) }": shape for key, shape in shapes.items()}
        content = save({name: torch.ones(shape) for name, shape in named.items()})
        result = inspector.check(write(tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors", content))
        return found(result), result.loads

    assert outcome(down=(4, 16), up=(8, 4), alpha=()) == (set(), None)
    assert outcome(down=(4, 16, 3, 3), up=(8, 4, 1, 1)) == (set(), None)
    assert outcome(down=(4, 16), up=(8, 2)) == ({("error", "adapter-rank")}, False)
    assert outcome(down=(4, 16), up=(8, 4), alpha=(2,)) == ({("error", "adapter-rank")}, False)
    assert outcome(down=(4, 16)) == ({("error", "missing-tensor")}, False)


KEYS = "peft_type r lora_alpha rank_pattern alpha_pattern target_modules exclude_modules modules_to_save use_dora"
KEYS += " layers_to_transform task_type revision"
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("qv_proj.*(", max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("v.(", max_size=2), inner, max_size=2),
    max_leaves=3,
)


@given(st.dictionaries(st.sampled_from(KEYS.split()), VALUES, max_size=2), st.lists(st.integers(0, 4), max_size=3))
def test_any_config_and_shape_gives_a_verdict(tmp_path_factory, changes, shape):
    tensors = lora() | {f"{PREFIX}model.layers.0.self_attn.v_proj.lora_A.weight": torch.ones(shape)}
    assert checked(tmp_path_factory.mktemp("any"), tensors, changes).loads is not True
