import json

import numpy as np
import pytest

import inspector
from inspector.errors import FormatError
from tests.helpers import ROOT, public_sample

MANIFEST = ROOT.parent / "shared/samples/public/manifest.json"
SAMPLES = json.loads(MANIFEST.read_text()) if MANIFEST.exists() else [{"file": "manifest.json"}]


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample["file"])
def test_a_sample_matches_its_manifest(sample, remote, publish, run, tmp_path):
    source = public_sample(sample["file"])
    if remote:
        repo = publish({name: public_sample(name) for name in (sample["file"], *sample.get("siblings", ()))})
        source = f"{repo}/{sample['file']}"
    model, counts = inspector.open(source, raw=True), sample.get("counts", {})
    assert inspector.info(model).files[0].format == sample["format"]
    stored = counts.get("data_storages", sample["tensor_count"])
    assert len(model) == stored + counts.get("pickled_numpy_arrays", 0) + counts.get("constant_storages", 0)
    assert bool(model.findings) == ("weightless" in sample["file"])
    for expected in sample["tensors"]:
        tensor = model[expected["name"] or "tensor"]
        assert list(tensor.shape) == expected["shape"]
        if expected["min"] is None:
            with pytest.raises(FormatError, match="no data"):
                tensor.stats()
            continue
        for field in ("min", "max", "mean", "nan", "inf", "zeros"):
            assert getattr(tensor.stats(), field) == pytest.approx(expected[field], rel=1e-9, abs=1e-15)
        np.testing.assert_array_equal(tensor.first(6), list(map(float, expected["first"])))
    for suffix in ("html", "json", "txt") if not remote else ():
        assert run("report", source, "--stats", "-o", tmp_path / f"report.{suffix}").status == 0
