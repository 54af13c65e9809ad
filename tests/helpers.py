"""Files made with the formats' own libraries, and expected values from NumPy in float64."""

import io
import json
import struct
import zipfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from onnx import helper
from safetensors.torch import save

from inspector.checkpoint.stored import StoredValues
from inspector.core.bytefile import ByteFile, Link
from inspector.sources.http.ranges import RangedFile
from inspector.sources.spool import SpooledFile

ROOT = Path(__file__).parent.parent
DATA = Path(__file__).parent / "data"
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
FLOATS += [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]
INTEGERS = [torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32, torch.uint64, torch.int64]
TORCH_DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64]


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def random_bits(dtype, shape, seed=0):
    """Any bit pattern of the dtype, NaNs and infinities included."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    data = np.random.default_rng(seed).integers(
        0, 2 if dtype == torch.bool else 256, (*shape, dtype.itemsize), np.uint8
    )
    return torch.from_numpy(data).view(dtype).reshape(shape)


def bits(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert bits(actual) == bits(expected)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else save(content))
    return path


def write_all(folder, files):
    for name, content in files.items():
        write(folder / name, content)
    return folder


def as_json(content):
    return json.dumps(content).encode()


def raw_safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else as_json(header)
    return struct.pack("<Q", len(text)) + text + data


def sharded(tensors, count, stem="model"):
    files, weight_map = {}, {}
    for number, group in enumerate(np.array_split(list(tensors), count), 1):
        path = f"{stem}-{number:05}-of-{count:05}.safetensors"
        files[path] = save({str(name): tensors[name] for name in group})
        weight_map.update(dict.fromkeys(map(str, group), path))
    return {**files, f"{stem}.safetensors.index.json": as_json({"metadata": {}, "weight_map": weight_map})}


def as_float64(tensor):
    if isinstance(tensor, torch.Tensor):
        tensor = (tensor.to(torch.complex128).abs() if tensor.is_complex() else tensor.to(torch.float64)).numpy()
    return np.asarray(tensor, np.float64)


def assert_stats(stats, tensor, exact=True):
    values = as_float64(tensor).ravel()
    finite = values[np.isfinite(values)]
    assert (stats.count, stats.nan, stats.inf) == (values.size, np.isnan(values).sum(), np.isinf(values).sum())
    assert stats.zeros == (finite == 0).sum()
    if not finite.size:
        assert (stats.min, stats.max, stats.mean, stats.std) == (None, None, None, None)
        return
    # Scaled by a power of two, so that the reference itself cannot overflow.
    unit = 2.0 ** (np.frexp(np.abs(finite).max())[1] - 1)
    scaled = finite / unit
    assert (float(stats.min), float(stats.max)) == pytest.approx((finite.min(), finite.max()), rel=1e-15, abs=0)
    assert stats.mean / unit == pytest.approx(scaled.mean(), rel=1e-10, abs=1e-14)
    assert stats.l2 == pytest.approx(float(np.linalg.norm(scaled)) * float(unit), rel=1e-10, abs=0)
    assert stats.std == (pytest.approx(scaled.std(ddof=1) * unit, rel=1e-9, abs=0) if finite.size > 1 else None)
    if finite.min() == finite.max():
        assert stats.kurtosis is None
    else:
        assert stats.kurtosis == pytest.approx(((scaled - scaled.mean()) ** 4).mean() / scaled.var() ** 2, rel=1e-7)
    assert sum(stats.histogram.counts) == finite.size
    expected = np.percentile(finite / 2, [1, 25, 50, 75, 99]) * 2
    assert list(stats.percentiles.values()) == pytest.approx(expected, rel=1e-9 if exact else 0.01, abs=1e-320)
    assert bool(stats.approximate) != exact
    if exact and len(stats.histogram.counts) > 1:
        assert list(stats.histogram.counts) == list(np.histogram(finite, np.array(stats.histogram.edges))[0])


def public_sample(name):
    """Other projects' files, which are not ours to keep in the repository."""
    path = ROOT.parent / "shared/samples/public" / name
    if not path.exists():
        pytest.skip("the public sample files are not beside this checkout")
    return path


def torch_bytes(content, **options):
    buffer = io.BytesIO()
    torch.save(content, buffer, **options)
    return buffer.getvalue()


def deflated(archive):
    """The same zip archive with every member compressed."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return buffer.getvalue()


def write_gguf(path, tensors, architecture="llama", metadata=(), **options):
    """A tensor is an array, or its block bytes with their type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(metadata).items():
        add = {list: writer.add_array, str: writer.add_string, int: writer.add_uint32}[type(value)]
        add(key, value)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def onnx_model(initializers, nodes=(), inputs=(), outputs=()):
    return helper.make_model(helper.make_graph(list(nodes), "graph", list(inputs), list(outputs), list(initializers)))


def assert_windows(tensor, expected, rtol=0.0, count=12):
    """The contract of every format and layout: any window equals that slice of the whole, whatever the chunk size."""
    expected, random = as_float64(expected), np.random.default_rng(0)
    assert tensor.shape == expected.shape
    keys = [...]
    for _ in range(count if expected.size else 0):
        bounds = [sorted(random.integers(0, length + 1, 2)) for length in expected.shape]
        keys.append(tuple(slice(start, stop + 1, random.choice([1, 1, 3])) for start, stop in bounds))
    for key in keys:
        actual = tensor[key].numpy()
        np.testing.assert_allclose(as_float64(torch.from_numpy(actual.copy())), expected[key], rtol=rtol, atol=0)
    link = Link(workers=2, chunk_bytes=max(expected.size // 3, 8) | 1)
    with ExitStack() as stack:
        for kind in (ByteFile, SpooledFile, RangedFile):
            stack.enter_context(mock.patch.object(kind, "link", link))
        if isinstance(tensor.full, StoredValues):
            assert tensor.full.pace().chunk_values <= link.chunk_bytes
        np.testing.assert_allclose(as_float64(torch.from_numpy(tensor.numpy())), expected, rtol=rtol, atol=0)


def tiny_llama(layers=6, hidden=64, vocabulary=300):
    """Random weights under Llama's names, and the config that goes with them."""
    shapes = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.down_proj": (hidden, 160),
    }
    shapes |= {f"self_attn.{role}_proj": (hidden // 2, hidden) for role in "kv"}
    shapes |= {f"mlp.{role}_proj": (160, hidden) for role in ("gate", "up")}
    shapes |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    named = {f"model.layers.{layer}.{role}.weight": shape for layer in range(layers) for role, shape in shapes.items()}
    named |= {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    tensors = {
        name: (0.05 * randn(*shape, seed=seed) + (len(shape) == 1)).bfloat16()
        for seed, (name, shape) in enumerate(named.items())
    }
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": True}
    config["transformers.js_config"] = {"kv_cache_dtype": "float16"}
    config |= {"hidden_size": hidden, "intermediate_size": 160, "vocab_size": vocabulary, "num_hidden_layers": layers}
    return tensors, config | {"num_attention_heads": 4, "num_key_value_heads": 2}


def model_files(tensors, config=None, shards=1):
    weights = {"model.safetensors": save(tensors)} if shards == 1 else sharded(tensors, shards)
    return weights | ({"config.json": as_json(config)} if config else {})
