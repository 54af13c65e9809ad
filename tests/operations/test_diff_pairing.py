import random
import re

import pytest
import torch

import inspector
from tests.helpers import as_json, model_files, randn, tiny_llama, write_all

EMBEDDING = "model.embed_tokens.weight"
WORDS = {"model.layers.": "block", "self_attn.": "mix/", "mlp.": "ff/", "_proj.weight": "", "model.": "top/"}
STYLES = {
    "words": lambda name, number: re.sub("|".join(WORDS), lambda word: WORDS[word[0]], name),
    "from one": lambda name, number: re.sub(r"model.layers.(\d+)", lambda at: f"h{int(at[1]) + 1}", name),
    "numbered through": lambda name, number: f"arr_{number}",
}


@pytest.fixture
def compare(tmp_path_factory):
    def run(a, b, config=None, config_b=None, files=({}, {})):
        folders = [
            write_all(
                tmp_path_factory.mktemp("side"),
                model_files({name: value.contiguous().clone() for name, value in tensors.items()}, settings) | more,
            )
            for tensors, settings, more in zip((a, b), (config, config_b), files, strict=True)
        ]
        return inspector.diff(*folders, weights_only=True)

    return run


def faulty(result):
    return {pair.a: pair.cause for pair in result.pairs if pair.differs}


def serious(result):
    return {(each.check, each.severity) for each in result.findings if each.severity != "note"}


def ported(tensors, style):
    return {
        STYLES[style](name, number): value.T if "_proj" in name else value
        for number, (name, value) in enumerate(tensors.items())
    }


def swapped(tensors, one, two):
    other = {one: two, two: one}
    return {name: tensors[re.sub(f"{one}|{two}", lambda word: other[word[0]], name)] for name in tensors}


@pytest.mark.parametrize(("style", "layers"), [("words", 1), ("from one", 2), ("numbered through", 3)])
def test_a_sound_port_is_quiet_in_either_order(compare, style, layers):
    tensors, _ = tiny_llama(layers, 16, 50)
    fresh = {name: torch.ones_like(value) if value.ndim == 1 else value for name, value in tensors.items()}
    for sides in ((tensors, ported(tensors, style)), (ported(fresh, style), fresh)):
        result = compare(*sides)
        assert (faulty(result), serious(result), len(result.pairs)) == ({}, set(), len(tensors))


def test_names_that_follow_no_pattern_raise_no_alarm(compare):
    tensors = {name: value for name, value in tiny_llama(11, 16, 50)[0].items() if "layernorm" in name}
    for names in (sorted(tensors), *(random.Random(seed).sample(list(tensors), len(tensors)) for seed in range(2))):
        assert not compare(tensors, ported({name: tensors[name] for name in names}, "numbered through")).differs


@pytest.mark.parametrize("seed", range(12))
def test_the_exceptions_to_a_ports_pattern_are_found(compare, seed):
    dice = random.Random(seed)
    layers, style = dice.randint(3, 4), list(STYLES)[seed % 3]
    tensors, _ = tiny_llama(layers, 16, 50)
    one, two = dice.sample(range(layers), 2)
    if seed % 4 == 3:
        name = f"model.layers.{one}.{dice.choice(['self_attn.q', 'self_attn.o', 'mlp.up'])}_proj.weight"
        spoilt, cause = tensors | {name: tensors[name].T}, "transposed"
    else:
        swaps = [(f"s.{one}.", f"s.{two}."), (f"{one}.mlp.up", f"{two}.mlp.up"), (f"{one}.mlp.up", f"{one}.mlp.gate")]
        spoilt, cause = swapped(tensors, *swaps[seed % 4]), "swapped"
    expected = {name: cause for name in tensors if not torch.equal(tensors[name], spoilt[name])}
    assert faulty(compare(tensors, ported(spoilt, style))) == expected


def test_faults_that_have_the_majority_on_their_side(compare):
    tensors, _ = tiny_llama(2, 16, 50)
    squares = tensors | {name: value.T for name, value in tensors.items() if "o_proj" in name}
    for spoilt in (swapped(tensors, "s.0.", "s.1."), swapped(tensors, "k_proj", "v_proj"), squares):
        expected = {name for name in tensors if not torch.equal(tensors[name], spoilt[name])}
        assert faulty(compare(tensors, ported(spoilt, "words"))).keys() == expected
    oblong = tensors | {name: value.T for name, value in tensors.items() if "up_proj" in name}
    assert serious(compare(tensors, ported(oblong, "words"))) == {("mixed-orientation", "warning")}


def test_a_port_may_copy_a_tied_head_and_reorder_kernels(compare):
    tensors = {EMBEDDING: randn(50, 16), "conv.weight": randn(8, 4, 3, 5, seed=1)}
    port = {"tok": tensors[EMBEDDING], "out": tensors[EMBEDDING].T, "k": tensors["conv.weight"].permute(2, 3, 1, 0)}
    assert not compare(tensors, port).differs
    assert compare(tensors, port | {"k": port["k"].flip(0)}).differs


def tokenizer(count):
    vocabulary = {f"t{token}": token for token in range(count)}
    return {"tokenizer.json": as_json({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}})}


TABLE = randn(100, 8)
RESIZED = {
    "tokens cut": (TABLE[:90], 95, 90, {("tokens-cut", "error")}),
    "padding cut": (TABLE[:95], 95, 95, set()),
    "cut, with nothing to tell": (TABLE[:95], 0, 0, {("tokens-cut", "error")}),
    "cut with its tokenizer": (TABLE[:95], 0, 95, {("tokens-cut", "error")}),
    "zeros": (torch.cat([TABLE, torch.zeros(28, 8)]), 0, 0, set()),
    "random padding": (torch.cat([TABLE, randn(28, 8, seed=1)]), 100, 100, set()),
    "tokens added": (torch.cat([TABLE, randn(2, 8, seed=1)]), 100, 102, {("token-rows-added", "warning")}),
    "NaN": (torch.cat([TABLE, torch.full((28, 8), torch.nan)]), 100, 100, {("bad-padding", "error")}),
    "huge": (torch.cat([TABLE, 1e3 * TABLE[:28]]), 100, 100, {("bad-padding", "error")}),
}


@pytest.mark.parametrize("case", RESIZED)
def test_only_rows_past_the_vocabulary_are_padding(compare, case):
    table, in_a, in_b, expected = RESIZED[case]
    files = [tokenizer(count) if count else {} for count in (in_a, in_b)]
    result = compare({EMBEDDING: TABLE, "x": randn(3)}, {EMBEDDING: table, "x": randn(3)}, files=files)
    assert (serious(result), faulty(result)) == (expected, {})
    assert expected or [each.check for each in result.findings] == ["padded-vocabulary"]


def test_the_config_can_vouch_for_padding(compare):
    sides = {EMBEDDING: TABLE, "x": randn(3)}, {EMBEDDING: TABLE[:95], "x": randn(3)}
    assert [compare(*sides, {"vocab_size": size}).differs for size in (95, 96)] == [False, True]


def test_a_head_is_tied_only_where_the_configs_allow_it(compare):
    body, untied = {EMBEDDING: TABLE, "x": randn(3)}, {"tie_word_embeddings": False}
    own, copy = body | {"lm_head.weight": randn(100, 8, seed=1)}, body | {"lm_head.weight": TABLE}
    assert compare(own, body, untied).only_a == ("lm_head.weight",)
    assert compare(copy, body, untied, untied).only_a == ("lm_head.weight",)
    assert not compare(body, copy, {"tie_word_embeddings": True}, untied).differs


def test_a_wrappers_prefix_is_an_error_where_transformers_would_load_the_file(compare):
    tensors, config = tiny_llama(1, 16, 50)
    wrapped = {f"_orig_mod.{name}": value for name, value in tensors.items()}
    assert serious(compare(tensors, wrapped, config, config)) == {("wrapper-in-names", "error")}
    result = compare(wrapped, tensors, config, config)
    assert (result.differs, all("_orig_mod." in pair.transform for pair in result.pairs)) == (False, True)


def test_axes_of_length_one_are_said(compare):
    a = {"w": randn(4, 6), "x": randn(3)}
    assert serious(compare(a, a | {"w": a["w"][..., None]})) == {("extra-axes", "warning")}


def test_a_learned_tensor_is_not_excused_by_its_name(compare):
    kept = {"x": randn(3), "y": randn(4), "l.0.fc.input_scale": torch.tensor(0.5)}
    computed = {"h.0.attn.bias": torch.ones(1, 1, 9, 9).tril(), "rotary.inv_freq": randn(5)}
    learned = {"h.1.attn.bias": randn(9, 9), "position_ids_proj.weight": randn(5), "l.1.fc.input_scale": randn(1)}
    result = compare(kept | computed | learned, kept)
    assert (set(result.expected), set(result.only_a)) == (computed.keys(), learned.keys())
