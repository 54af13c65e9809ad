"""What the released version offered still holds. `make_released.py` recorded it; additions are free."""

import json
import re

import httpx
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import inspector
from tests import surface
from tests.appserver import running_app
from tests.helpers import DATA, assert_same
from tests.surface import LLAMA, LOG, LOGITS, NORM, breaches

RELEASED = DATA / "released"
CONTRACT = json.loads((RELEASED / "contract.json").read_text())
WEIGHTS = load_file(LLAMA / "model.safetensors")


@pytest.fixture(scope="module")
def app(hub_server, tmp_path_factory):
    with running_app(tmp_path_factory.mktemp("app"), HF_ENDPOINT=hub_server.endpoint) as process:
        yield process


def test_python_names_signatures_and_errors():
    assert breaches(CONTRACT["python"], surface.python_names()) == []


def test_result_fields():
    assert breaches(CONTRACT["results"], surface.result_fields()) == []


def test_verbs_and_flags():
    assert breaches(CONTRACT["cli"], surface.verbs_and_flags()) == []


def test_json_fields_and_exit_statuses(tmp_path):
    assert breaches(CONTRACT["json"], surface.json_fields(tmp_path)) == []
    recorded = inspector.compare_traces(RELEASED / "trace", tmp_path / "trace")
    assert (recorded.differs, recorded.findings) == (False, ())
    assert set(inspector.open(RELEASED / "trace")) <= set(inspector.open(tmp_path / "trace"))


def test_finding_codes():
    assert breaches(CONTRACT["codes"], (rule.code for rule in inspector.rules())) == []


def test_api_endpoints(app):
    assert breaches(CONTRACT["api"], surface.api(app.url)) == []


def test_the_page_keeps_its_address_parameters(app):
    kept = re.search(r'const settings = .*?parameters\\?": \[(.*?)\]', httpx.get(app.url).text)
    assert breaches(CONTRACT["page"], re.findall(r"\w+", kept[1])) == []


@pytest.mark.parametrize(
    ("replacement", "is_breach"),
    [
        (lambda a, b, *, tolerance=None, added=1: None, False),
        (lambda a, b=None, tolerance=None: None, False),
        (lambda a, b, *, tolerance=None, added: None, True),
        (lambda a, b, *, limit=None: None, True),
        (lambda a, b, *, tolerance=0.5: None, True),
        (lambda b, a, *, tolerance=None: None, True),
        (lambda a, b: None, True),
    ],
    ids=["added", "loosened", "demanded", "renamed", "new default", "reordered", "removed"],
)
def test_only_additions_keep_the_contract(monkeypatch, replacement, is_breach):
    monkeypatch.setattr(inspector, "compare_traces", replacement)
    assert bool(breaches(CONTRACT["python"], surface.python_names())) == is_breach


def assert_opens_whole(path, expected):
    model = inspector.open(path)
    assert (set(model), model.findings) == (set(expected), ())
    for name, tensor in expected.items():
        assert_same(model[name].torch(), tensor)


def test_a_released_trace_opens_and_agrees_with_llama_cpp():
    assert_opens_whole(RELEASED / "trace", load_file(RELEASED / "trace/activations.safetensors"))
    steps, outputs = (inspector.compare_traces(RELEASED / "trace", other) for other in (LOG, LOGITS))
    assert (steps.findings, steps.tokens_match, len(steps.steps)) == ((), True, 31)
    assert (outputs.findings, outputs.tokens_match, outputs.nmse < 1e-3) == ((), True, True)


@pytest.mark.parametrize("suffix", ["pt", "safetensors", "npy"])
def test_a_released_slice_opens(suffix):
    (tensor,) = inspector.open(RELEASED / f"slice.{suffix}").values()
    np.testing.assert_array_equal(tensor.numpy(), WEIGHTS[NORM][2:90].to(torch.float32).numpy(), strict=True)


@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_a_released_export_of_many_opens(suffix):
    assert_opens_whole(RELEASED / f"norms.{suffix}", {name: each for name, each in WEIGHTS.items() if "norm" in name})


def assert_same_cell(new, old):
    assert new == old or float(new) == pytest.approx(float(old), rel=1e-6)


def test_reports_hold_what_the_released_ones_did(tmp_path):
    surface.write_reports(tmp_path)
    for name in ("report.json", "scan.json", "diff.json"):
        old, new = (json.loads((folder / name).read_text(encoding="utf-8")) for folder in (RELEASED, tmp_path))
        assert breaches(surface.fields(old), surface.fields(new)) == []
    for name in ("scan.csv", "diff.csv"):
        for old, new in zip(surface.rows(RELEASED / name), surface.rows(tmp_path / name), strict=True):
            assert list(new)[: len(old)] == list(old)
            for column in old.keys() - {"transform", "messages"}:  # Those are wording.
                assert_same_cell(new[column], old[column])
    for name in ("report.txt", "report.html"):
        old, new = ((folder / name).read_text(encoding="utf-8") for folder in (RELEASED, tmp_path))
        assert {each for each in WEIGHTS if each in new} == {each for each in WEIGHTS if each in old} == set(WEIGHTS)
