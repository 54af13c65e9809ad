import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import inspector
from inspector.errors import FormatError
from tests.helpers import assert_windows, randn, write_gguf

DECODED = [kind for kind in Type if hasattr(gguf.quants, kind.name)]
VALUES = randn(6, 64).numpy()


def retyped(path, old, new):
    """Change the type id of the one tensor called `odd`."""
    data = path.read_bytes()
    place = data.index(b"odd") + 3 + 4 + 2 * 8
    assert data[place : place + 4] == struct.pack("<I", old)
    path.write_bytes(data[:place] + struct.pack("<I", new) + data[place + 4 :])
    return path


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", DECODED, ids=lambda kind: kind.name)
def test_every_block_type_equals_the_library(tmp_path, kind):
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (2, 5, 512 // values * size), np.uint8)
    tensor = inspector.open(write_gguf(tmp_path / "m", {"w": (blocks, kind)}))["w"]
    assert (tensor.dtype, tensor.nbytes) == (kind.name, blocks.size)
    assert_windows(tensor, gguf.dequantize(blocks, kind))


def test_blocks_that_the_library_lacks(tmp_path):
    half = np.float16(0.5).tobytes()
    cases = [
        (41, half + b"\x05" + bytes(15), 128, [0.5, -0.5, 0.5, -0.5]),
        (42, half + bytes([0b11100100]) + bytes(15), 64, [-0.5, 0, 0.5, 1]),
        (9, half * 2 + bytes([1, 254]) + bytes(30), 32, [0.5, -1, 0, 0]),
        (15, struct.pack("<f", 2) + bytes([3, 255]) + bytes(286), 256, [6, -2, 0, 0]),
    ]
    for type_id, block, count, expected in cases:
        padded = np.frombuffer(block.ljust(4 * count, b"\0"), np.float32).reshape(1, count)
        path = retyped(write_gguf(tmp_path / "m", {"odd": padded}), 0, type_id)
        assert inspector.open(path)["odd"].first(4).tolist() == expected


def test_big_endian(tmp_path):
    blocks = gguf.quantize(VALUES, Type.Q8_0)
    swapped = blocks.reshape(-1, 34).copy()
    swapped[:, :2] = swapped[:, 1::-1]
    tensors = {"f": VALUES.copy(), "h": VALUES.astype(np.float16), "q": (swapped.reshape(blocks.shape), Type.Q8_0)}
    model = inspector.open(write_gguf(tmp_path / "m", tensors, endianess=gguf.GGUFEndian.BIG))
    assert_windows(model["f"], VALUES)
    assert_windows(model["h"], VALUES.astype(np.float16))
    assert_windows(model["q"], gguf.dequantize(blocks, Type.Q8_0))


def test_an_unknown_block_type_marks_that_tensor_only(tmp_path):
    model = inspector.open(retyped(write_gguf(tmp_path / "m", {"odd": VALUES, "fine": VALUES}), 0, 999))
    assert [(finding.check, finding.tensor) for finding in model.findings] == [("unknown-dtype", "odd")]
    assert_windows(model["fine"], VALUES)
    with pytest.raises(FormatError, match="GGML type 999"):
        model["odd"].stats()


def test_any_part_of_a_split_opens_all_of_it(tmp_path):
    write_gguf(tmp_path / "m.gguf", {f"t{n}": VALUES + n for n in range(3)}, split_max_tensors=1)
    for source in (tmp_path, tmp_path / "m-00002-of-00003.gguf"):
        assert_windows(inspector.open(source)["t2"], VALUES + 2)
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    assert [finding.check for finding in inspector.open(tmp_path).findings] == ["missing-shard"]


def test_metadata_is_folded_and_a_small_tensor_reads_little(tmp_path, publish, run):
    metadata = {
        "tokenizer.ggml.tokens": [f"t{n}" for n in range(30_000)],
        "tokenizer.chat_template": "{{ a }}\n{{ b }}",
    }
    path = write_gguf(tmp_path / "m.gguf", {"big": np.zeros((3000, 1000), np.float32), "w": VALUES}, metadata=metadata)
    source = publish({"m.gguf": path})
    assert run("show", source, "w", "--json").json["bytes_read"] < path.stat().st_size / 10
    info = run("info", source, "--json").json
    assert info["metadata"]["tokenizer.ggml.tokens"] == {"length": 30_000, "first": [f"t{n}" for n in range(8)]}
    assert "  {{ a }}\n  {{ b }}" in run("info", source).out
