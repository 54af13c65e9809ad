import os
import random
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import inspector
from benchmarks import truth_gguf
from benchmarks.truth_gguf import NEEDS, SPOILERS, UNDECIDABLE, Case, Typed, sound
from tests.helpers import DATA, public_sample

with_llama_cpp = pytest.mark.skipif(
    not shutil.which(truth_gguf.JUDGE) and os.environ.get("INSPECTOR_TEST_LLAMA") != "1",
    reason="needs llama.cpp on PATH; INSPECTOR_TEST_LLAMA=1 requires it",
)


def faults(result):
    return {
        (each.severity, each.check)
        for each in result.findings
        if each.severity != "note" and each.aspect in ("files", "loading")
    }


def spoilt(folder, spoiler):
    model = sound("qwen3")
    (SPOILERS | UNDECIDABLE)[spoiler](model, random.Random(1))
    return inspector.check(model.write(folder))


@pytest.mark.parametrize("name", ["llama-bf16.gguf", "llama-q4_k_m.gguf"])
def test_what_llama_cpp_made_loads(name):
    result = inspector.check(DATA / "conversion" / name)
    assert (faults(result), result.loads) == (set(), True)


@pytest.mark.parametrize("path", sorted((DATA / "families").glob("*.gguf")), ids=lambda path: path.stem)
def test_the_converters_output_lacks_only_its_tokenizer(path):
    result = inspector.check(path)
    assert ([(each.severity, each.check) for each in result.findings], result.loads) == (
        [("note", "missing-key")],
        None,
    )


@pytest.mark.parametrize(
    ("spoiler", "code"),
    {
        "a role lost": "missing-tensor",
        "a layer lost": "missing-layer",
        "a stray tensor": "surplus-tensor",
        "a longer axis": "config-mismatch",
        "no merges": "missing-key",
        "a part lost": "missing-shard",
        "a part renamed": "missing-shard",
        **dict.fromkeys(("a key mistyped", "a token repeated", "too few scores", "parts of two models"), "bad-key"),
        **dict.fromkeys(("part of each head rotated", "too many experts used"), "bad-key"),
    }.items(),
)
def test_what_llama_cpp_refuses_is_an_error(tmp_path, spoiler, code):
    result = spoilt(tmp_path, spoiler)
    assert ("error", code) in faults(result)
    assert result.loads is False


@pytest.mark.parametrize("spoiler", ["a head", "a leading axis of one", "Q, K and V fused", "an unknown key", "split"])
def test_what_it_forgives_is_quiet(tmp_path, spoiler):
    result = spoilt(tmp_path, spoiler)
    assert (faults(result), result.loads) == (set(), True)


@pytest.mark.parametrize("spoiler", UNDECIDABLE)
def test_what_may_be_for_another_runtime_is_skipped(tmp_path, spoiler):
    result = spoilt(tmp_path, spoiler)
    assert (faults(result), result.loads) == (set(), None)


@pytest.mark.parametrize("kind", ["adapter", "imatrix", "mmproj"])
def test_a_companion_of_a_model_is_skipped(tmp_path, kind):
    model = sound("llama")
    model.keys["general.type"], model.tensors = kind, {"other.weight": (4, 4)}
    result = inspector.check(model.write(tmp_path))
    assert (faults(result), result.loads) == (set(), None)


@pytest.mark.parametrize("name", ["gguf_little_endian.gguf", "stories260k_v1.gguf"])
def test_other_projects_files_are_skipped(name):
    result = inspector.check(public_sample(name))
    assert (faults(result), result.loads) == (set(), None)


def test_without_a_record_only_keys_are_judged(tmp_path):
    model = sound("llama")
    truth_gguf.relabel(model, "falcon")
    assert inspector.check(model.write(tmp_path / "sound")).loads is None
    del model.keys["falcon.context_length"]
    assert faults(inspector.check(model.write(tmp_path / "spoilt"))) == {("error", "missing-key")}


def test_a_bias_that_one_layer_lost_is_a_warning(tmp_path):
    model = sound("qwen2", optional=True)
    del model.tensors["blk.1.attn_k.bias"]
    assert faults(inspector.check(model.write(tmp_path))) == {("warning", "missing-tensor")}


KEYS = [*sound("qwen2moe").keys, "split.count", "general.type", "tokenizer.ggml.pre", "qwen2moe.rope.scaling.type"]
SCALARS = (
    st.sampled_from([0, 1, 600, 2**32 - 1, Typed("i32", -1), Typed("u16", 2), Typed("u64", 2**63), True, "", "gpt2"])
    | st.floats(width=32)
    | st.just([1])
)


@given(
    st.dictionaries(
        st.sampled_from(KEYS),
        SCALARS | st.builds(lambda item, count: [item] * count, SCALARS, st.sampled_from([0, 2, 300])),
        min_size=1,
        max_size=3,
    )
)
def test_any_metadata_gives_a_verdict(tmp_path_factory, changes):
    model = sound("qwen2moe")
    model.keys |= changes
    del model.tensors["output_norm.weight"]
    assert inspector.check(model.write(tmp_path_factory.mktemp("any"))).loads is not True


@with_llama_cpp
def test_llama_cpp_agrees_on_a_small_alignment(tmp_path, monkeypatch):
    monkeypatch.setattr(truth_gguf, "_ALIGNMENT", 8)
    judged = []
    for length in range(0, 32, 8):
        model = sound("llama")
        model.keys |= {"general.alignment": 8, "general.name": "x" * length}
        judged.append(truth_gguf.judge(Case("aligned", model), tmp_path / str(length)))
    assert sorted((each.loads, each.has_error) for each in judged) == [(False, True)] * 3 + [(True, False)]


@with_llama_cpp
def test_llama_cpp_loads_what_each_record_describes(tmp_path):
    for architecture in NEEDS:
        judged = truth_gguf.judge(Case("sound", sound(architecture, optional=True)), tmp_path / architecture)
        assert (architecture, judged.loads, judged.is_passed) == (architecture, True, True)


@with_llama_cpp
def test_llama_cpp_agrees_on_a_sample(tmp_path):
    # The count of tokens is the tokenizer's aspect, which has its own tests.
    decidable = [case for case in truth_gguf.cases(0) if case.spoiler in SPOILERS.keys() - {"a token lost"}]
    sample = random.Random(0).sample(decidable, 40)
    judged = [truth_gguf.judge(case, tmp_path / str(number)) for number, case in enumerate(sample)]
    assert [(each.case.model.architecture, each.case.spoiler) for each in judged if each.loads == each.has_error] == []
    assert {each.loads for each in judged} == {True, False}
