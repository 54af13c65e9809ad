"""Real logs of sound F32 ports, of families that the two programs lay out differently (make_traces.py)."""

import tarfile

import pytest

import inspector
from tests.helpers import DATA, write
from tests.models.conversions import unpack
from tests.operations.test_trace import record
from tests.operations.test_trace_verdicts import negated_from

ARCHIVE = DATA / "traces.tar.xz"
FAMILIES = {
    "bloom": "blk.0.attn_output",
    "gpt_neox": "blk.0.attn_output",
    "glm4v": "blk.0.attn_v",
    "exaone4": "blk.0.attn_q_norm",
    "gemma4_text": "blk.0.attn_k_norm",
    "llama4_text": "blk.0.ffn_gate_inp",
    "qwen3_5_text": "blk.0.ssm_out",
    "mistral3": "blk.0.attn_q",
    "cohere": "blk.0.attn_q",
}
"""With a weight at or just after the unusual step."""


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def spoilt(case, marker, folder):
    return write(folder / "spoilt.log", negated_from((case / "port.log").read_text(), marker).encode())


@pytest.mark.parametrize(("family", "weight"), FAMILIES.items())
def test_a_sound_port_agrees_and_a_spoilt_one_is_named(cases, tmp_path, family, weight):
    case = cases / family
    sound = inspector.compare_traces(case, case / "port.log")
    assert sound.findings == () and max(step.error for step in sound.steps) < 0.01
    assert inspector.compare_traces(case, spoilt(case, f"{weight}.weight", tmp_path)).first_divergence.weight == weight


def test_a_fault_after_the_head_shows_in_the_logits(cases, tmp_path):
    case = cases / "cohere"
    assert inspector.compare_traces(case, spoilt(case, "result_output =", tmp_path)).first_divergence.name == "logits"


def test_a_vision_language_model_is_recorded_on_text(tmp_path):
    trace = record(unpack(tmp_path / "cases") / "llava/original", tmp_path / "trace", tokens="1,5,6")
    assert inspector.open(trace)["lm_head.output"].shape[:2] == (1, 3)
    assert inspector.open(trace).files.manifests[0].metadata["model_type"] == "llama"
