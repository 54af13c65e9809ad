"""Against what llama.cpp's own converter wrote for each family."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import save_file

import inspector
from inspector.core.job import Job
from inspector.models import families
from inspector.models.family import PERMUTATION
from inspector.operations.diff.values.rearranged import Grouped, Picked
from tests.helpers import ROOT
from tests.models.conversions import Gguf, floats, unpack, untransformed
from tests.models.family_cases import CASES, IN_MLX

DROPPED = {
    "bert": "pooler",
    "bert-pretraining": r"pooler|^cls\.",
    "bert-classifier": "pooler",
    "roberta": "pooler",
    "nomic_bert": "pooler",
    "distilbert": "^vocab_",
    "deepseek_v3": r"layers\.2\.",
    "glm4_moe_lite": r"layers\.2\.",
    "qwen3_next": r"^mtp\.",
    "qwen3_5_text": r"^mtp\.",
    "gemma3": r"\.head\.",
    "glm4v": "visual",
    "llava": "vision_tower|projector",
}
"""Read off the converter's source."""
WARNED = {"bert-classifier": {"dropped-in-use"}, **{name: {"tower-not-compared"} for name in ("llava", "glm4v")}}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("converted"))


@cache
def read(path):
    return Gguf(path)


@cache
def sound(case):
    return compare(case / "original", case / "gguf/model.gguf")


def compare(a, b, **options):
    return inspector.diff(a, b, weights_only=True, **options)


def codes(result, *severities):
    return {finding.check for finding in result.findings if finding.severity in (severities or ("error", "warning"))}


def converted(case):
    return {name: each for path in (case / "gguf").iterdir() for name, each in read(path).tensors.items()}


def rewritten(case, folder, change):
    """`change` gives a tensor's new values, or None to drop it."""
    for path in (case / "gguf").iterdir():
        changed = {name: change(name, values) for name, values in read(path).tensors.items()}
        read(path).write(folder / path.name, {name: each for name, each in changed.items() if each is not None})
    return folder / "model.gguf"


def saved(folder, tensors, config=None):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def config_of(case):
    return json.loads((case / "original/config.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_sound_conversion_is_identical(cases, name):
    case = cases / name
    forward = sound(case)
    # The benchmark takes every naming in both directions. Here the way back is taken where it has something new.
    forms = [case / "original"] if name in ("llama", "bloom", "roberta", "mamba2", "gpt2") else case.glob("loaded")
    for result in (forward, *(compare(case / "gguf/model.gguf", form) for form in forms)):
        assert (result.differs, {pair.verdict for pair in result.pairs}) == (False, {"identical"})
        assert "paired-by-values" not in codes(result, "note")
        assert codes(result) - {"mtp-not-compared"} == WARNED.get(name, set())
    assert codes(forward) == WARNED.get(name, set())
    held = {each for each in converted(case) if not each.startswith("rope_")}
    assert {pair.b for pair in forward.pairs} >= held
    dropped = {each for each in floats(case / "original") if re.search(DROPPED.get(name, "^$"), each)}
    assert {each for each in forward.expected if not each.startswith("rope_")} == dropped


def with_last_value_off(values):
    spoilt = values.copy()
    spoilt.flat[-1] += 0.5
    return spoilt


@pytest.mark.parametrize("name", CASES)
def test_each_spoilt_or_lost_tensor_is_caught(cases, tmp_path, name):
    """Every third tensor is lost. The others have a transform omitted, if they have one, or else one value wrong."""
    case = cases / name
    pairs = sound(case).pairs
    naive = untransformed(converted(case), floats(case / "original"), pairs)
    lost = set(sorted({pair.b for pair in pairs} - naive.keys() - {"token_embd.weight"})[::3])

    def change(tensor, values):
        return None if tensor in lost else naive.get(tensor, with_last_value_off(values))

    result = compare(case / "original", rewritten(case, tmp_path, change))
    assert {pair.b for pair in result.pairs if pair.differs} | set(result.only_b) >= {pair.b for pair in pairs} - lost
    missed = {each.partition(" (")[0] for each in result.only_a} | {pair.a for pair in result.pairs if pair.differs}
    assert missed >= {pair.a for pair in pairs if pair.b in lost}
    assert set(result.expected) == set(sound(case).expected)


def test_every_record_has_a_case(cases):
    written = [(read(path).architecture, config_of(path.parent.parent)) for path in cases.glob("*/gguf/model.gguf")]
    covered = {(architecture, config["model_type"]) for architecture, config in written}
    records = [family for family in families.FAMILIES if family.gguf]
    assert [each.gguf for each in records if not any((each.gguf, kind) in covered for kind in each.model_types)] == []
    projectors = {read(path).keys["clip.projector_type"][0] for path in cases.glob("*/gguf/mmproj.gguf")}
    assert projectors == {family.tower.projector for family in families.FAMILIES if family.tower}
    assert len({family.gguf for family in records}) >= 45


def row_of(family):
    undone = {PERMUTATION: family.permutes_qk, "norm + 1": family.norms_less_one}
    undone["Conv1D transpose"] = any(role.transposed for role in family.roles)
    undone["experts stored [in, out]"] = family.experts_transposed
    undone["gate and up interleaved"] = family.gate_up_interleaved
    labels = [*(label for label, applies in undone.items() if applies), *(each.label for each in family.transforms)]
    dropped = [each.label for each in family.drops] + (["the MTP layers"] if family.drops_mtp else [])
    return family.gguf, family.model_types, labels, dropped


def table_rows():
    rows = [row_of(family) for family in families.FAMILIES if family.gguf]
    rows.sort(key=lambda row: row[0])
    for tower in dict.fromkeys(family.tower for family in families.FAMILIES if family.tower):
        kinds = [kind for family in families.FAMILIES if family.tower == tower for kind in family.model_types]
        labels = ([each.label for each in listed] for listed in (tower.transforms, tower.drops))
        rows.append((tower.projector, kinds, *labels))
    for name, kinds, *lists in rows:
        kinds = [kind for kind in kinds if not kind.endswith("_text") or kind.removesuffix("_text") not in kinds]
        yield f"| `{name}` | {', '.join(kinds)} | {' | '.join('; '.join(dict.fromkeys(each)) for each in lists)} |"


def test_the_manuals_tables_are_the_records():
    lines = (ROOT / "docs/gguf.md").read_text().partition("## Architectures")[2].splitlines()
    assert [line for line in lines if line.startswith("| `")] == list(table_rows())


@pytest.mark.parametrize(
    "name", ["bloom", "deepseek_v2", "mamba2", "qwen3_5_moe", "gpt_oss", "granitemoehybrid", "mistral3"]
)
def test_without_a_config_the_gguf_gives_the_sizes(cases, tmp_path, name):
    shutil.copy(cases / name / "original/model.safetensors", tmp_path)
    assert not compare(tmp_path, cases / name / "gguf/model.gguf").differs


def test_a_size_that_does_not_fit_is_said(cases, tmp_path):
    case = cases / "bloom"
    original = saved(tmp_path / "m", floats(case / "original"), config_of(case) | {"n_head": 5})
    result = compare(original, case / "gguf/model.gguf")
    assert (result.differs, codes(result, "warning")) == (True, {"transform-not-repeated"})


def test_only_the_familys_own_drops_are_forgiven(cases, tmp_path):
    case, stray = cases / "qwen2", {"pooler.dense.weight": np.ones((3, 3), "f"), "mtp.fc.weight": np.ones((3, 5), "f")}
    original = saved(tmp_path / "m", floats(case / "original") | stray, config_of(case))
    assert set(compare(original, case / "gguf/model.gguf").only_a) == set(stray)


@pytest.mark.parametrize(("name", "layer"), [("glm4_moe", 2), ("deepseek_v3", 1), ("qwen3_next", 1)])
def test_a_lost_last_layer_is_no_mtp_layer(cases, tmp_path, name, layer):
    spoilt = rewritten(cases / name, tmp_path, lambda tensor, values: None if f"blk.{layer}." in tensor else values)
    assert "unpaired-a" in codes(compare(cases / name / "original", spoilt))


def test_an_early_deepseek_keeps_kv_b_whole(cases, tmp_path):
    case = cases / "deepseek_v2"
    model, original = read(case / "gguf/model.gguf"), floats(case / "original")
    tensors = {name: each for name, each in model.tensors.items() if not re.search("attn_[kv]_b", name)}
    tensors |= {f"blk.{n}.attn_kv_b.weight": original[f"model.layers.{n}.self_attn.kv_b_proj.weight"] for n in (0, 1)}
    assert not compare(case / "original", model.write(tmp_path / "m.gguf", tensors)).differs


def with_tokens(case, folder, tokens):
    shutil.copytree(case / "original", folder)
    vocabulary = {"model": {"type": "WordLevel", "vocab": tokens, "unk_token": next(iter(tokens))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    return folder


@pytest.mark.parametrize("rows", [[7, 3], [3, 7]])
def test_a_rerankers_head_is_its_rows_for_yes_and_no(cases, tmp_path, rows):
    model = read(cases / "qwen3/gguf/model.gguf")
    tensors = dict(model.tensors)
    tensors["cls.output.weight"] = tensors.pop("output.weight")[rows]
    original = with_tokens(cases / "qwen3", tmp_path / "m", {"no": 3, "yes": 7})
    assert compare(original, model.write(tmp_path / "m.gguf", tensors)).differs == (rows != [7, 3])


@pytest.mark.parametrize("row", [5, 6])
def test_pixtrals_break_token_is_a_row_of_the_embedding(cases, tmp_path, row):
    case = cases / "mistral3"
    mmproj, embedding = read(case / "gguf/mmproj.gguf"), converted(case)["token_embd.weight"]
    mmproj.write(tmp_path / "mmproj.gguf", mmproj.tensors | {"v.token_embd.img_break": embedding[row]})
    original = with_tokens(case, tmp_path / "m", {"[IMG_BREAK]": 5})
    for target in (shutil.copy(case / "gguf/model.gguf", tmp_path), tmp_path / "mmproj.gguf"):
        assert compare(original, target).differs == (row != 5)


@pytest.mark.parametrize("beside", [None, "damaged", "gemma3", "qwen3_vl"])
def test_a_tower_without_its_file_is_not_compared_and_fails_nothing(cases, tmp_path, beside):
    if beside == "damaged":
        (tmp_path / "mmproj.gguf").write_bytes(b"GGUF\3\0\0\0 cut short")
    elif beside:
        shutil.copy(cases / beside / "gguf/mmproj.gguf", tmp_path)
    result = compare(cases / "qwen2_vl/original", shutil.copy(cases / "qwen2_vl/gguf/model.gguf", tmp_path))
    assert (result.differs, codes(result)) == (False, {"tower-not-compared"})
    assert set(result.expected) == {name for name in floats(cases / "qwen2_vl/original") if "visual" in name}
    assert next(each.status for each in result.checked if each.aspect == "values") != "passed"


def test_mistrals_own_tower_is_already_in_ggufs_order(cases, tmp_path):
    stored = converted(cases / "mistral3")
    spellings = {
        "blk.0.attn_q.weight": "layers.0.attention.wq.weight",
        "v.blk.0.attn_q.weight": "vision_encoder.transformer.layers.0.attention.wq.weight",
        "mm.1.weight": "vision_language_adapter.w_in.weight",
    }
    original = saved(tmp_path / "m", {native: stored[name] for name, native in spellings.items()})
    pairs = compare(original, cases / "mistral3/gguf/model.gguf").pairs
    assert {pair.b: pair.a for pair in pairs if (pair.verdict, pair.transform) == ("identical", None)} == spellings


def test_a_pattern_outside_the_tower_does_not_miss_it(cases):
    result = compare(cases / "llava/original", cases / "llava/gguf/model.gguf", pattern="embed_tokens")
    assert (len(result.pairs), codes(result)) == (1, set())


def test_the_mmproj_is_chosen_by_its_name_and_found_at_the_top_of_a_repo(cases, tmp_path, publish):
    case = cases / "gemma3"
    mmproj = read(case / "gguf/mmproj.gguf")
    mmproj.write(tmp_path / "mmproj-other-F32.gguf", {name: -each for name, each in mmproj.tensors.items()})
    mmproj.write(tmp_path / "mmproj-tiny-F32.gguf")
    model = read(case / "gguf/model.gguf").write(tmp_path / "tiny-BF16.gguf")
    files = {path.name: path.read_bytes() for path in tmp_path.glob("mmproj*")} | {"BF16/tiny.gguf": model.read_bytes()}
    for source in (model, publish(files) + ":BF16"):
        result = compare(case / "original", source)
        assert (result.differs, codes(result)) == (False, set())


def test_an_mmproj_named_alone_is_compared_with_the_tower(cases):
    result = compare(cases / "qwen3_vl/original", cases / "qwen3_vl/gguf/mmproj.gguf")
    assert (result.differs, codes(result)) == (False, {"tower-not-compared"})
    assert {pair.b for pair in result.pairs} == set(read(cases / "qwen3_vl/gguf/mmproj.gguf").tensors)


@pytest.mark.parametrize(("name", "is_mended"), [("gemma3", True), ("qwen3_vl", False)])
def test_swapped_mlp_names_pass_where_llama_cpp_mends_them(cases, tmp_path, name, is_mended):
    tensors, other = converted(cases / name), {"up": "down", "down": "up"}

    def swap(tensor, _):
        return tensors[re.sub(r"^(v\.blk.*ffn_)(up|down)", lambda found: found[1] + other[found[2]], tensor)]

    assert compare(cases / name / "original", rewritten(cases / name, tmp_path, swap)).differs != is_mended


@pytest.mark.parametrize("name", IN_MLX)
def test_mlxs_experts_are_not_transposed(cases, name):
    """They are square, so only their values can tell."""
    for other in (cases / name / "original", cases / name / "gguf/model.gguf"):
        result = compare(other, cases / name / "mlx")
        assert (result.differs, {pair.verdict for pair in result.pairs}) == (False, {"identical"})


def test_an_mlx_conversion_that_forgot_to_transpose_is_caught(cases, tmp_path):
    case, name = cases / "llama4", "language_model.model.layers.0.feed_forward.experts.down_proj.weight"
    tensors = floats(case / "mlx")
    spoilt = saved(tmp_path / "m", tensors | {name: tensors[name].swapaxes(1, 2).copy()}, config_of(case))
    assert {(pair.b, pair.cause) for pair in compare(case / "original", spoilt).pairs if pair.differs} == {
        (name, "transposed")
    }


def test_qwen3_vls_experts_are_the_same_either_way(cases):
    assert not compare(cases / "qwen3_vl_moe/original", cases / "qwen3_vl_moe/loaded").differs


def test_any_window_of_a_rearranged_tensor_is_that_slice_of_the_whole(tmp_path):
    random = np.random.default_rng(0)
    whole = random.normal(size=(12, 6, 900)).astype("f")
    base = inspector.open(saved(tmp_path / "m", {"w": whole}))["w"].values
    runs = (range(4, 6), range(0, 4, 3), range(1, 3))
    places = [place for run in runs for place in run]
    views = [(Picked(base, axis, runs), whole.take(places, axis)) for axis in range(3)]
    for view, expected in (*views, (Grouped(base, 3), whole.reshape(3, 4, 6, 900))):
        assert (view.shape, sorted(view.pace().order)) == (expected.shape, list(range(expected.ndim)))
        for _ in range(20):
            cuts = [slice(*sorted(random.choice(n + 1, 2, replace=False)), random.integers(1, 4)) for n in view.shape]
            window = tuple(range(n)[cut] for n, cut in zip(view.shape, cuts, strict=True))
            np.testing.assert_array_equal(view.read(window, Job()), expected[tuple(cuts)])
