import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
from safetensors.torch import save

import inspector
from inspector.errors import FormatError, LimitError
from inspector.sources.header import FIRST_READ_BYTES
from tests.formats.exercise import exercise
from tests.formats.seeds import TENSORS, seeds
from tests.helpers import DATA, as_json, assert_same, randn, raw_safetensors, sharded, torch_bytes, write, write_all

FORMATS = ["safetensors", "gguf", "pytorch-zip", "pytorch-legacy", "onnx", "npz", "deflated", "npy"]
ENTRY = {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}


def checks(model):
    return sorted({finding.check for finding in model.findings})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\r\noid sha256:ab\r\nsize 5\r\n", "Git LFS pointer.*git lfs pull"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "HTML page"),
        ("<html>".encode("utf-16"), "HTML page"),
        (b"Entry not found", "server's error message"),
        (b"just some text", "none of the formats"),
    ],
)
def test_impostors_are_named(tmp_path, publish, content, message):
    for source in (write(tmp_path / "model.safetensors", content), publish({"model.safetensors": content})):
        with pytest.raises(FormatError, match=message):
            inspector.open(source)


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("npy", "pytorch-legacy")])
def test_a_truncated_file_keeps_its_whole_tensors(name):
    model = inspector.open(io.BytesIO(seeds()[name][:-3000]))
    assert checks(model) == ["truncated"]
    assert_same(model["first"].torch(), TENSORS["first"])
    with pytest.raises(inspector.InspectorError):
        model["last"].stats()


def test_a_truncated_legacy_file_says_so():
    assert checks(inspector.open(io.BytesIO(seeds()["pytorch-legacy"][:-30]))) == ["truncated"]


@pytest.mark.parametrize("name", ["safetensors", "gguf"])
def test_trailing_bytes(name):
    model = inspector.open(io.BytesIO(seeds()[name] + b"x" * 99))
    assert checks(model) == ["trailing-bytes"]
    assert_same(model["last"].torch(), TENSORS["last"])


@pytest.mark.parametrize("extra", [-9, -8, -7, 0, 1])
def test_a_header_that_ends_at_the_first_reads_boundary(publish, extra):
    content = raw_safetensors(as_json({"w": ENTRY}).ljust(FIRST_READ_BYTES + extra), b"\1\2")
    assert inspector.open(publish({"model.safetensors": content}))["w"].numpy().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("dtype", "code"), [("F7", "unknown-dtype"), *((odd, "bad-entry") for odd in ("", None, 3, ["F32"]))]
)
def test_one_bad_dtype_spares_the_others(dtype, code):
    header = {"w": ENTRY, "odd": {"dtype": dtype, "shape": [1], "data_offsets": [2, 3]}}
    model = inspector.open(io.BytesIO(raw_safetensors(header, b"\1\2\3")))
    assert [(finding.check, finding.tensor) for finding in model.findings] == [(code, "odd")]
    assert model["w"].stats().max == 2


def test_a_repeated_metadata_key():
    header = b'{"__metadata__":{"a":"1","a":"2"},"w":' + as_json(ENTRY) + b"}"
    model = inspector.open(io.BytesIO(raw_safetensors(header, b"\1\2")))
    assert (checks(model), list(model)) == (["duplicate-key"], ["w"])


def test_content_wins_over_the_name(tmp_path):
    assert list(inspector.open(write(tmp_path / "model.safetensors", torch_bytes(TENSORS)))) == ["first", "last"]


INDEX, ONE, TWO = "model.safetensors.index.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
STALE = sharded({**TENSORS, "x": randn(1)}, 3)[INDEX]
BROKEN_INDEXES = {
    "stale": ({INDEX: STALE}, ["index-mismatch"]),
    "wrong shard": ({INDEX: as_json({"weight_map": {"first": TWO, "last": ONE}})}, ["index-mismatch"]),
    "BOM": ({INDEX: b"\xef\xbb\xbf" + sharded(TENSORS, 2)[INDEX]}, ["index-encoding"]),
    "UTF-16": ({INDEX: json.dumps({"weight_map": {"first": ONE, "last": TWO}}).encode("utf-16")}, ["index-encoding"]),
    "cut off": ({INDEX: b'{"weight_map": {"fi'}, ["bad-index"]),
    "absent tensor": ({INDEX: as_json({"weight_map": {"first": ONE, "last": TWO, "x": TWO}})}, ["missing-tensor"]),
    "unlisted tensor": ({TWO: save({"last": TENSORS["last"], "x": randn(1)})}, ["index-mismatch"]),
    "pointer for a shard": ({TWO: b"version https://git-lfs"}, ["unreadable-file"]),
    "absent shard": ({TWO: None}, ["missing-shard"]),
}


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("case", BROKEN_INDEXES)
def test_what_exists_is_read_and_the_mismatch_reported(tmp_path, publish, case, remote):
    changes, expected = BROKEN_INDEXES[case]
    files = {name: content for name, content in (sharded(TENSORS, 2) | changes).items() if content}
    model = inspector.open(publish(files) if remote else write_all(tmp_path, files))
    assert_same(model["first"].torch(), TENSORS["first"])
    assert checks(model) == expected


def zipped(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def claiming(data, size):
    place = data.rindex(b"PK\1\2") + 24
    return data[:place] + struct.pack("<I", size) + data[place + 4 :]


PAST_A_LIMIT = {
    "header": struct.pack("<Q", 1 << 40) + b'{"a"',
    "tensors": b"GGUF" + struct.pack("<IQQ", 3, 1 << 50, 0),
    "string": b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 50),
    "nested arrays": b"GGUF" + struct.pack("<IQQQI", 3, 0, 1, 0, 9) + struct.pack("<IQ", 9, 1) * 999,
    "nested lists": b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".",
    "pickled bytes": b"\x80\x04\x8e" + struct.pack("<Q", 1 << 50),
    "pickle size": claiming(zipped("a/data.pkl", pickle.dumps({})), 4_000_000_000),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_claims_past_a_limit_are_refused(case):
    with pytest.raises(LimitError, match="the limit is"):
        inspector.open(io.BytesIO(PAST_A_LIMIT[case]))


def test_a_pickle_cannot_make_us_hash_or_walk_forever():
    doubling = b"\x80\x02}K\x01" + b"2\x86" * 60 + b"q\x00h\x00s."
    assert exercise(doubling) is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::SyntaxWarning")
@pytest.mark.parametrize("name", FORMATS)
def test_mutations_give_a_result_or_a_clear_error(name):
    random, original = np.random.default_rng(0), seeds()[name]
    outcomes = set()
    for _ in range(250):
        data = bytearray(original)
        for _ in range(random.integers(1, 4)):
            place = int(random.integers(-400, 600)) % len(data)
            change = [bytes([random.integers(256)]), b"\xff" * 8, b"", b"\0\0\0\0"][random.integers(4)]
            data[place : place + (len(change) or 5)] = change
        outcomes.add(exercise(bytes(data[: random.integers(len(data))] if random.random() < 0.1 else data)) is None)
    assert outcomes == {True, False}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::SyntaxWarning")
def test_inputs_that_a_fuzzer_found():
    found = list((DATA / "fuzzed").iterdir())
    assert found
    for path in found:
        assert exercise(path.read_bytes()) in (None, *range(100))
