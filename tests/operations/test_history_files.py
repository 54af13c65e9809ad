"""Steps whose values can all be read, but which a loader would refuse."""

import pytest

import inspector
from tests.helpers import sharded, write, write_all
from tests.operations.test_history import saved, walk

INDEX, SHARD = "model.safetensors.index.json", "model-00001-of-00002.safetensors"
FLAWS = {
    "no index": lambda step: (step / INDEX).unlink(),
    "no config": lambda step: (step / "config.json").unlink(),
    "cut config": lambda step: write(step / "config.json", b'{"a": '),
    "empty config": lambda step: write(step / "config.json", b""),
    "byte-order mark": lambda step: write(step / INDEX, b"\xef\xbb\xbf" + (step / INDEX).read_bytes()),
    "trailing bytes": lambda step: write(step / SHARD, (step / SHARD).read_bytes() + b"rest"),
}


@pytest.fixture
def steps(tmp_path):
    folders = [tmp_path / f"checkpoint-{number}" for number in range(1, 6)]
    for folder, state in zip(folders, walk(5), strict=True):
        write_all(folder, sharded(state, 2) | {"config.json": b"{}"})
    return folders


def found(run):
    return [(each.check, each.severity, each.message.split()[0]) for each in inspector.history(run).findings]


@pytest.mark.parametrize("flaw", FLAWS)
@pytest.mark.parametrize(("at", "severity"), [(0, "error"), (2, "error"), (4, "warning")])
def test_a_step_that_would_not_load(tmp_path, steps, flaw, at, severity):
    assert found(tmp_path) == []
    FLAWS[flaw](steps[at])
    assert found(tmp_path) == found(tmp_path) == [("refused-step", severity, steps[at].name)]


def test_what_all_steps_lack_is_said_once_or_is_not_needed(tmp_path, steps):
    for step in steps:
        FLAWS["no config"](step)
    assert found(tmp_path) == []
    for step in steps:
        FLAWS["no index"](step)
    assert found(tmp_path) == [("refused-step", "warning", "No")]


def test_a_config_that_is_lost_for_good_is_missed(tmp_path, steps):
    for step in steps[1:]:
        FLAWS["no config"](step)
    assert [each[1:] for each in found(tmp_path)] == [("error", "checkpoint-2,"), ("warning", "checkpoint-5")]


def test_weights_that_load_without_a_config_need_none(tmp_path):
    write(saved(tmp_path, walk(4), "step-{}/model.pt") / "step-100/config.json", b"{}")
    assert found(tmp_path) == []
