"""Views and frames in a notebook."""

import re
import sys

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from safetensors.numpy import save

import inspector
from inspector.errors import LimitError, UsageError
from inspector.operations.closer.loss import quantisation_loss
from inspector.operations.closer.spectrum import spectrum
from tests.helpers import DATA, ROOT, model_files, tiny_llama, write_all

HOSTILE = '<img src=x onerror="alert(1)">'


def test_the_example_runs_in_a_real_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = NotebookClient(nbformat.read(ROOT / "docs/example.ipynb", as_version=4), timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    # A view that fails does not stop the cell: it adds an output.
    assert [output.output_type for output in outputs] == ["execute_result"] * 7
    expected = ("model.norm.weight", "Heatmap", "KV cache", "Damaged", "<table", "classifier.weight")
    for output, text in zip(outputs, expected, strict=False):
        assert text in output.data["text/html"]
    assert "Identical" in outputs[-1].data["text/plain"]


def test_every_result_has_a_view_and_a_frame(tmp_path):
    tensors, config = tiny_llama(1)
    for step in (1, 2):
        moved = {name: each * (1 + step / 50) for name, each in tensors.items()} | {
            HOSTILE: tensors["model.norm.weight"]
        }
        write_all(tmp_path / f"checkpoint-{step}", model_files(moved, config))
    model = inspector.open(tmp_path / "checkpoint-1")
    results = [model, model.listing(), model[HOSTILE], model[HOSTILE].stats(), inspector.scan(model)]
    results += [inspector.check(model), inspector.diff(model, tensors), inspector.history(tmp_path)]
    results += [inspector.info(model, context=8), inspector.info(model, context=8).memory]
    results += [inspector.compare_traces(DATA / "released/trace", DATA / "conversion/llama-bf16.eval-callback.log")]
    matrix = model["model.layers.0.self_attn.q_proj.weight"]
    results += [spectrum(matrix, 4), quantisation_loss(matrix)]
    results += [inspector.convert(model, tmp_path / "converted", rename={"norm": HOSTILE})]
    for result in results:
        page = result._repr_html_()
        assert not re.search(r"<script|<link|<img src=x|https?://", page)
        assert len(result.to_pandas()), type(result)
    assert "&lt;img src=x" in model._repr_html_()
    assert "<button" not in results[-1]._repr_html_()


def test_no_style_reaches_the_page():
    style = re.search("<style>(.*)</style>", inspector.open("demo")._repr_html_())[1]
    selectors = [each for rule in re.findall(r"([^{}]+)\{", style) for each in re.sub(r"\(.*?\)", "", rule).split(",")]
    assert len(selectors) > 100
    assert [each for each in selectors if not each.strip().startswith(("div.wi-notebook .wi", "@media", "@cont"))] == []


def test_showing_a_large_remote_tensor_reads_little(publish):
    model = inspector.open(publish({"model.safetensors": save({"w": np.ones((4096, 2048), np.float32)})}))
    for tensor, most in ((model["w"], 200_000), (model["w"][:, 0], 9 << 20)):
        before = model.bytes_read
        assert "not read unasked" in tensor._repr_html_()
        assert model.bytes_read - before < most
    assert "Heatmap" in model["w"][:8]._repr_html_()


def test_frames_hold_the_numbers():
    values = np.random.default_rng(0).normal(size=(4, 6, 5))
    model = inspector.open({"w": values, "lost": values[0, 0]})
    frame = model["w"][1:3, 2, ::-2].to_pandas()
    assert len(frame) == 6
    np.testing.assert_array_equal(frame.value, values[frame.axis_0, frame.axis_1, frame.axis_2])
    assert inspector.scan(model).to_pandas().set_index("name").loc["w", "std"] == pytest.approx(values.std(ddof=1))
    pairs = inspector.diff(model, {"w": 1.5 * values, "new": np.eye(3)}).to_pandas()
    assert list(pairs.verdict[1:]) == ["only in A", "only in B"]
    assert pairs.rel_error[0] == pytest.approx(0.5)
    with pytest.raises(UsageError, match="tensors and findings"):
        model.to_pandas("pairs")
    with pytest.raises(LimitError, match="Take a slice"):
        inspector.open({"w": np.broadcast_to(np.int8(0), (1 << 25,))})["w"].to_pandas()


def test_without_pandas_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(UsageError, match=r"pip install .*\[pandas\]"):
        inspector.open("demo").to_pandas()
