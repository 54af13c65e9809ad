"""GGUF to GGUF, judged by the gguf package and by llama.cpp."""

import random
import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest

import inspector
from tests.helpers import ROOT, write, write_gguf
from tests.operations.converting import few_children  # noqa: F401

MODEL = ROOT / "tests/data/conversion/llama-q4_k_m.gguf"
TEMPLATE = "{% for m in messages %}é={{ m.content }}\r\n</s>{% endfor %}\n"
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-simple"), reason="needs llama.cpp on PATH")


def contents(path):
    """Each key's types and value, and each tensor's type, shape and bytes."""
    reader = gguf.GGUFReader(path)
    keys = {
        key: ([kind.name for kind in field.types], field.contents())
        for key, field in reader.fields.items()
        if not key.startswith("GGUF.")
    }
    return keys, {each.name: (each.tensor_type, list(each.shape), each.data.tobytes()) for each in reader.tensors}


def small(path, seed=0, **options):
    generator = np.random.default_rng(seed)
    tensors = {f"t{n}": generator.standard_normal((3, generator.integers(1, 40))).astype("f4") for n in range(5)}
    metadata = {"general.name": "old", "llama.context_length": 64, "some.list": [1, 2]}
    return write_gguf(path, tensors, metadata=metadata, **options)


def generated(path):
    command = ["llama-simple", "-m", path, "-n", "8", "Hello"]
    return subprocess.run(command, capture_output=True, check=True, timeout=120)


def test_keys_keep_their_types_and_all_else_is_copied(run, tmp_path):
    template = write(tmp_path / "chat.jinja", TEMPLATE.encode())
    settings = [
        *("general.name=42", "llama.rope.freq_base=500000", "llama.context_length=4096", "general.version=1"),
        *(f"tokenizer.chat_template=@{template}", "general.author=@@me", 'general.tags=["a","é"]', "mine.on=true"),
        *("tokenizer.ggml.eot_token_id=2", "mine.offset=-3", "mine.sizes:u64[]=[1,2]", "mine.rate=0.5"),
    ]
    options = [part for each in settings for part in ("--set", each)]
    outcome = run("convert", MODEL, "-o", tmp_path / "out.gguf", *options, "--unset", "general.file_type", "--json")
    (keys, tensors), (new_keys, new_tensors) = contents(MODEL), contents(tmp_path / "out.gguf")
    del keys["general.file_type"]
    assert new_tensors == tensors
    assert new_keys == keys | {
        "general.name": (["STRING"], "42"),
        "llama.rope.freq_base": (["FLOAT32"], 500000),
        "llama.context_length": (["UINT32"], 4096),
        "general.version": (["STRING"], "1"),
        "tokenizer.chat_template": (["STRING"], TEMPLATE),
        "general.author": (["STRING"], "@me"),
        "general.tags": (["ARRAY", "STRING"], ["a", "é"]),
        "mine.on": (["BOOL"], True),
        "tokenizer.ggml.eot_token_id": (["UINT32"], 2),
        "mine.offset": (["INT32"], -3),
        "mine.sizes": (["ARRAY", "UINT64"], [1, 2]),
        "mine.rate": (["FLOAT32"], 0.5),
    }
    assert (outcome.status, len(outcome.json["changes"]), outcome.json["check"]["loads"]) == (0, 13, True)


def test_without_an_edit_the_copy_is_the_same_file_even_with_broken_text_or_a_new_type(publish, tmp_path):
    data = small(tmp_path / "in.gguf").read_bytes().replace(b"old", b"\xff\xfe\0")
    place = data.index(b"t2") + 2 + 4 + 16
    data = data[:place] + struct.pack("<I", 999) + data[place + 4 :]
    inspector.convert(publish({"model.gguf": data}), tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == data


@pytest.mark.parametrize("seed", range(6))
def test_any_byte_order_alignment_and_length_of_header(tmp_path, seed):
    chance, order = random.Random(seed), [gguf.GGUFEndian.LITTLE, gguf.GGUFEndian.BIG][seed % 2]
    path = small(tmp_path / "in.gguf", seed, endianess=order)
    keys, tensors = contents(path)
    for step in range(3):
        name, alignment, numbers = "x" * chance.randrange(300), 1 << chance.randrange(5, 11), [step, -seed]
        edits = {"general.name": name, "general.alignment": alignment, "some.list": numbers}
        path = inspector.convert(path, tmp_path / f"{step}.gguf", set=edits).output
        new = {"general.name": (["STRING"], name), "general.alignment": (["UINT32"], alignment)}
        assert contents(path) == (keys | new | {"some.list": (["ARRAY", "INT32"], numbers)}, tensors)
        assert all(each.data_offset % alignment == 0 for each in gguf.GGUFReader(path).tensors)


def test_a_split_file_keeps_its_parts_or_is_joined(run, tmp_path):
    (tmp_path / "in").mkdir()
    small(tmp_path / "in/m.gguf", split_max_tensors=2)
    first, *others = sorted((tmp_path / "in").iterdir())
    inspector.convert(others[0], tmp_path / "parts", set={"general.name": "new"})
    keys, tensors = contents(first)
    keys["general.name"] = (["STRING"], "new")
    assert contents(tmp_path / "parts" / first.name) == (keys, tensors)
    assert all((tmp_path / "parts" / each.name).read_bytes() == each.read_bytes() for each in others)
    inspector.convert(first, tmp_path / "one.gguf", set={"general.name": "new"})
    keys = {key: value for key, value in keys.items() if not key.startswith("split.")}
    assert contents(tmp_path / "one.gguf") == (keys, tensors | contents(others[0])[1] | contents(others[1])[1])
    others[1].unlink()
    assert run("convert", first, "-o", tmp_path / "lost.gguf").status == 2


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--set", "llama.context_lenght=1"], "llama.context_length"),
        (["--set", "context_length=1"], "llama.context_length"),
        (["--set", "qwen2.context_length=1"], "llama.context_length"),
        (["--set", "tokenizer.chat_templte=x"], "tokenizer.chat_template"),
        (["--set", "llama.context_length=-1"], "u32"),
        (["--set", "llama.context_length=1.5"], "u32"),
        (["--set", "llama.context_length=true"], "u32"),
        (["--set", "llama.rope.freq_base=1e40"], "f32"),
        (["--set", "llama.rope.freq_base=1e-60"], "f32"),
        (["--set", "some.list=[1,"], "JSON"),
        (["--set", 'some.list=["a"]'], "array of i32"),
        (["--set", "general.alignment=48"], "power of two"),
        (["--set", "general.alignment=16"], "from 32"),
        (["--set", "split.count=2"], "how it is stored"),
        (["--set", "general.name=@/no/such/file"], "@@"),
        (["--set", "general.name"], "--unset"),
        (["--unset", "general.nam"], "general.name"),
        (["--dtype", "float16"], "llama-quantize"),
        (["--shard-size", "1MB"], "llama-gguf-split"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out(run, tmp_path, options, said):
    outcome = run("convert", small(tmp_path / "in.gguf"), "-o", tmp_path / "out.gguf", *options)
    assert (outcome.status, said in outcome.err) == (2, True), outcome.err
    assert [each.name for each in tmp_path.iterdir()] == ["in.gguf"]


def test_other_formats_and_damaged_files_are_refused(run, tmp_path):
    for source, output in ((MODEL, "folder"), (MODEL, "a.safetensors"), (MODEL.parent / "llama", "a.gguf")):
        outcome = run("convert", source, "-o", tmp_path / output)
        assert (outcome.status, "convert_hf_to_gguf.py" in outcome.err) == (2, True)
    cut = write(tmp_path / "cut.gguf", MODEL.read_bytes()[:-1000])
    assert "truncated" in run("convert", cut, "-o", tmp_path / "a.gguf").err
    assert list(tmp_path.iterdir()) == [cut]


def test_a_spoilt_copy_is_not_delivered(tmp_path, monkeypatch):
    from inspector.operations.convert.staging import Stage

    def write_and_spoil(stage, file, real=Stage.write):
        note = real(stage, file)
        write(stage.folder / file.name, (stage.folder / file.name).read_bytes()[:-1] + b"!")
        return note

    monkeypatch.setattr(Stage, "write", write_and_spoil)
    with pytest.raises(inspector.InspectorError, match="differs"):
        inspector.convert(small(tmp_path / "in.gguf"), tmp_path / "out.gguf")
    assert not (tmp_path / "out.gguf").exists()


@pytest.fixture
def faulty(tmp_path):
    """With a key of the wrong type, trailing bytes, and turns that end in token 300."""
    sound = gguf.GGUFReader(MODEL)
    tokens = sound.fields["tokenizer.ggml.tokens"].contents()
    kinds = sound.fields["tokenizer.ggml.token_type"].contents()
    tokens[300], kinds[300] = "<|end_turn|>", 3
    edits = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": kinds, "llama.context_length:i32": 512}
    edits["tokenizer.chat_template"] = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end_turn|>{% endfor %}"
    path = inspector.convert(MODEL, tmp_path / "faulty.gguf", set=edits).output
    return write(path, path.read_bytes() + b"junk" * 25)


def test_fix_mends_a_type_a_stop_token_and_trailing_bytes(faulty, tmp_path):
    offered = {each.check: each.fix for each in inspector.check(faulty).findings if each.fix}
    command = f"weight-inspector convert {faulty} --fix -o fixed.gguf"
    assert offered == dict.fromkeys(("bad-key", "turn-end-ignored", "trailing-bytes"), command)
    assert inspector.convert(faulty, tmp_path / "kept.gguf").output.read_bytes() == faulty.read_bytes()
    result = inspector.convert(faulty, tmp_path / "fixed.gguf", fix=True)
    keys, tensors = contents(faulty)
    keys |= {"llama.context_length": (["UINT32"], 512), "tokenizer.ggml.eot_token_id": (["UINT32"], 300)}
    assert contents(result.output) == (keys, tensors)
    assert result.check.is_clear
    assert b"junk" not in result.output.read_bytes()


@needs_llama_cpp
def test_llama_cpp_runs_what_was_edited_or_mended(faulty, tmp_path):
    edits = {"general.name": "Renamed", "general.alignment": 256, "tokenizer.chat_template": TEMPLATE}
    edited = generated(inspector.convert(MODEL, tmp_path / "out.gguf", set=edits).output)
    assert (edited.stdout, b"Renamed" in edited.stderr) == (generated(MODEL).stdout, True)
    with pytest.raises(subprocess.CalledProcessError):
        generated(faulty)
    log = generated(inspector.convert(faulty, tmp_path / "fixed.gguf", fix=True).output).stderr
    assert any(b"EOG" in line and b"<|end_turn|>" in line for line in log.splitlines())
