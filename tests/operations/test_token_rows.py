import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import inspector
from inspector.core import bytefile
from inspector.errors import UsageError
from tests.helpers import write_all, write_gguf

NAME = "model.embed_tokens.weight"
MARKUP = "<img src=x onerror=alert(1)>\x1b[2J"
DATA = Path(__file__).parent.parent / "data"


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(["cat, the cat and the dog\n\n café 日本語"], trainer)
    tokenizer.add_special_tokens(["<|é|>", MARKUP])
    return tokenizer


TOKENIZER = byte_level()
ROWS = TOKENIZER.get_vocab_size()
TABLE = np.random.default_rng(0).standard_normal((ROWS + 5, 8), np.float32)


def files(table=TABLE):
    tensors = {NAME: table, "model.norm.weight": table[0]}
    return {"model.safetensors": save(tensors), "tokenizer.json": TOKENIZER.to_str().encode()}


@pytest.fixture
def model(tmp_path):
    return write_all(tmp_path / "model", files())


@pytest.mark.parametrize("form", ["tokenizer.json", "vocab.json", "gguf"])
def test_byte_level_tokens_read_as_their_own_decoder_gives_them(tmp_path, form):
    pieces = [TOKENIZER.id_to_token(number) for number in range(ROWS - 2)]
    if form == "gguf":
        metadata = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": pieces}
        source = write_gguf(tmp_path / "m.gguf", {"token_embd.weight": TABLE}, metadata=metadata)
    else:
        text = TOKENIZER.to_str() if form == "tokenizer.json" else json.dumps(TOKENIZER.get_vocab())
        source = write_all(tmp_path, {"model.safetensors": save({NAME: TABLE}), form: text.encode()})
    rows = inspector.tokens(source)
    for number, piece in enumerate(pieces):
        decoded = TOKENIZER.decode([number])
        assert rows[number].piece == piece and rows.find(rows[number].text).id == number
        assert "\\x" in rows[number].text if "\ufffd" in decoded else rows[number].text == decoded
    assert rows[ROWS + 1].text is None


def test_sentence_pieces_and_word_pieces(tmp_path):
    weights = {"model.safetensors": save({NAME: np.ones((8, 2), np.float32)})}
    listed = write_all(tmp_path / "bert", weights | {"vocab.txt": "[PAD]\nĠ\n##é\n".encode()})
    assert [inspector.tokens(listed)[row].text for row in range(3)] == ["[PAD]", "Ġ", "##é"]
    metadata = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["<s>", "<0x0A>", "<0x41>", "A", "▁é"]}
    rows = inspector.tokens(write_gguf(tmp_path / "m.gguf", {"output.weight": TABLE[:5]}, metadata=metadata))
    assert [rows[row].label for row in range(5)] == ['"<s>"', '"\\n"', '"A"', '"A"', '" é"']
    assert [rows.find(text).id for text in ("A", "<0x41>", "é", "▁é", "\\n")] == [3, 2, 4, 4, 1]
    rows = inspector.tokens(DATA / "conversion" / "llama")
    spaced = next(rows[row] for row in range(rows.tensor.shape[0]) if rows[row].piece.startswith("▁t"))
    assert spaced.text == " " + spaced.piece[1:] and rows.find(spaced.text) == spaced


def test_finding_prefers_the_very_text(model):
    rows = inspector.tokens(model)
    for typed, piece in {"cat": "cat", " cat": "Ġcat", "Ġcat": "Ġcat", "dog": "Ġdog", "<|é|>": "<|é|>"}.items():
        assert rows.find(typed).id == TOKENIZER.token_to_id(piece)
    assert [each.text for each in rows.search(" cat")] == [" cat", "cat"]
    with pytest.raises(UsageError, match='Did you mean " dog"'):
        rows.find("DOG")


def test_nearest_tokens_are_numpys(tmp_path, monkeypatch):
    monkeypatch.setattr(bytefile.ByteFile, "link", bytefile.Link(2, 1000))
    table = TABLE.copy()
    table[3], table[4, 0], table[ROWS + 1], table[200] = 0, np.nan, table[50], 1e30 * table[50]
    rows = inspector.tokens(write_all(tmp_path, files(table)))
    others = [row for row in range(ROWS) if row not in (3, 4, 50)]
    wide = table.astype(np.float64)
    cosines = wide[others] @ wide[50] / np.linalg.norm(wide[others], axis=1) / np.linalg.norm(wide[50])
    order, found = np.argsort(-cosines), rows.nearest(50, 1000)
    assert [each.id for each in found] == [others[at] for at in order]
    assert [each.cosine for each in found] == pytest.approx(cosines[order], abs=1e-12)
    assert rows.nearest(50, 3) == found[:3]
    for row, message in ((3, "all zero"), (4, "not finite"), (9999, "no row 9999")):
        with pytest.raises(UsageError, match=message):
            rows.nearest(row)


def test_show_finds_a_row_and_its_neighbours_on_the_hub(publish, run):
    repo, row = publish(files()), TOKENIZER.token_to_id("Ġcat")
    found, again = (run("show", repo, NAME, "--token", " cat", "--nearest", 3, "--json").json for _ in range(2))
    assert found["tokens"] == [{"id": row, "text": " cat", "piece": "Ġcat"}] and found["first"] == TABLE[row].tolist()
    assert len(found["nearest"]) == 3 and again["nearest"] == found["nearest"]
    assert "tokens" not in run("show", repo, NAME, "--json").json


@pytest.mark.parametrize("part", ["-6:", "-6", "-6:, 2", "None, -6:-9:-1, :1", "-6, 0", "-6:-5"])
def test_labels_follow_the_slice_and_stay_text(model, run, part):
    said = run("show", model, NAME, f"--slice={part}").out
    line = said.partition("\nTokens\n")[2].splitlines()[0]
    assert line.startswith(f"  [{ROWS - 1}]") and line.endswith('alert(1)>\\x1b[2J"') and "\x1b" not in said


def test_values_are_shown_whatever_the_vocabulary(model, run):
    assert "Tokens" not in run("show", model, NAME, "--no-tokens").out
    assert run("show", model, NAME, "--slice", "0:0").status == 0
    (model / "tokenizer.json").write_text("{")
    shown = run("show", model, NAME)
    assert shown.status == 0 and "without their tokens" in shown.err
    assert run("show", model, NAME, "--tokens").status == 2


def test_questions_without_an_answer(model, run):
    assert f"Choose {NAME}" in run("show", model, "model.norm.weight", "--token", "a").err
    assert "Add --token" in run("show", model, NAME, "--nearest", 3).err
    write_all(model, files(TABLE[:10]))
    assert "not those tokens" in run("show", model, NAME, "--tokens").err
    (model / "tokenizer.json").unlink()
    assert "no vocabulary" in run("show", model, NAME, "--token", "a").err


@pytest.mark.parametrize("part", ["", "::-1", "5:, 2"])
def test_an_outlying_row_is_named_by_its_token(tmp_path, run, part):
    table, row = TABLE.copy(), TOKENIZER.token_to_id("Ġcat")
    table[row] = 50
    model = write_all(tmp_path, files(table))
    first = run("show", model, NAME, "--per", "row", "--slice", part).out.partition("slice\n")[2].splitlines()[0]
    assert first.split()[:2] == ["row", str(row)] and first.endswith('" cat"')
    if "," not in part:
        assert '"' not in run("show", model, NAME, "--per", "column").out.partition("slice\n")[2].split("\n\n")[0]
