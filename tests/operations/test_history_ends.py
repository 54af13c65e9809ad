"""The awkward parts of a run: its final model, its first interval, a resumed run's names, and lost values."""

import json
import math

import numpy as np
import pytest
import torch
from huggingface_hub import HfApi
from safetensors.torch import save

import inspector
from inspector.errors import UsageError
from tests import fakehub
from tests.helpers import sharded, torch_bytes, write, write_all
from tests.operations.test_history import UP, labels, onset, saved, walk


def scaled(state, factor, name=UP):
    return state | {name: state[name] * factor}


@pytest.mark.parametrize(
    ("factor", "code"), [(math.nan, "turns-non-finite"), (6, "leaves-trend"), (0, "leaves-trend"), (1, None)]
)
@pytest.mark.parametrize("name", ["model.safetensors", "final/model.safetensors"])
def test_the_final_model_may_be_the_first_broken_one(tmp_path, name, factor, code):
    *states, final = walk(5, width=16)
    write(saved(tmp_path, states) / name, save(scaled(final, factor)))
    result = inspector.history(tmp_path)
    assert onset(result) == (code and (name.partition("/")[0], UP, code))
    assert result.passes == result.is_clear == (code is None)


def test_a_final_model_is_found_in_shards_above_the_steps_and_after_another_copy(tmp_path):
    *states, final = walk(5, width=16)
    saved(tmp_path / "checkpoints", states, "step_{}.pt")
    write(tmp_path / "checkpoints/last.pt", torch_bytes({"model": scaled(final, 1)}))
    write_all(tmp_path, sharded(scaled(final, 6), 2))
    result = inspector.history(tmp_path)
    assert labels(result)[4:] == ["last.pt", "../model.safetensors.index.json"]
    assert onset(result) == (labels(result)[5], UP, "leaves-trend")
    assert len(result.findings) == 1


@pytest.mark.parametrize("growth", [0.6, 1, 2])
def test_a_final_model_that_is_an_older_step_raises_no_alarm(tmp_path, growth):
    states = [scaled(state, growth**at if growth < 1 else at + 1) for at, state in enumerate(walk(6, width=16))]
    write(saved(tmp_path, states) / "model.safetensors", save(states[0]))
    assert inspector.history(tmp_path).is_clear


def test_a_named_final_model_may_be_from_much_later_and_has_no_logged_loss(tmp_path):
    *states, final = walk(5, width=16)
    write(saved(tmp_path, states) / "final/model.safetensors", save(scaled(final, 6)))
    log = [{"step": step, "loss": 2.0} for step in (400, 450)]
    write(tmp_path / "checkpoint-400/trainer_state.json", json.dumps({"log_history": log}).encode())
    result = inspector.history(sorted(tmp_path.iterdir()))
    assert (result.first_anomaly.label, result.first_anomaly.finding.severity) == ("final", "warning")
    assert [step.loss for step in result.steps[-2:]] == [2, None]


def test_a_blow_up_of_the_whole_model_in_the_first_interval(tmp_path):
    assert onset(inspector.history(saved(tmp_path, walk(paces=[1, 100, 100, 100]))))[0] == "checkpoint-200"


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "other."])
def test_a_blow_up_where_a_resumed_run_changes_its_names(tmp_path, prefix):
    states = walk(6, width=16)
    states[4:] = [{prefix + name: each for name, each in scaled(state, 6).items()} for state in states[4:]]
    result = inspector.history(saved(tmp_path, states))
    if prefix == "other.":
        assert "no tensor of checkpoint-500 could be compared" in result.verdict
    else:
        assert onset(result) == ("checkpoint-500", prefix + UP, "leaves-trend")
        assert (len(result.tensors), len(result.findings)) == (len(states[0]), 1)


def test_weights_that_were_saved_empty_are_an_error(tmp_path):
    states = walk(5, width=16)
    states[4][UP] = torch.zeros(0)
    saved(tmp_path, states)
    for _ in ("read", "cached"):
        result = inspector.history(tmp_path)
        assert [(each.severity, each.tensor) for each in result.findings] == [("error", UP)]


def test_a_last_step_with_a_word_added_to_its_name(tmp_path):
    *states, final = walk(5, width=16)
    saved(tmp_path, states)
    for name in ("checkpoint-430-interrupted", "checkpoint-200-merged", "checkpoint-500-tmp"):
        write(tmp_path / name / "model.safetensors", save(scaled(final, 6)))
    result = inspector.history(tmp_path)
    assert labels(result)[4:] == [onset(result)[0]] == ["checkpoint-430-interrupted"]


def test_a_second_model_in_each_step_is_not_passed_over(tmp_path):
    states = walk(4, width=8)
    for name, part in (("model", "unet"), ("model_1", "text_encoder")):
        saved(tmp_path / "accelerate", states, f"checkpoint_{{}}/{name}.safetensors")
        saved(tmp_path / "diffusers", states, f"checkpoint-{{}}/{part}/model.safetensors")
    result = inspector.history(tmp_path / "accelerate")
    assert not result.is_clear
    assert "also hold model_1.safetensors" in result.verdict
    with pytest.raises(UsageError, match=r"RUN/\*/text_encoder"):
        inspector.history(tmp_path / "diffusers")
    assert inspector.history(list(tmp_path.glob("diffusers/*/text_encoder"))).is_clear


def test_figures_are_over_finite_values_and_unknown_without_any(tmp_path):
    states = walk(4, width=16)
    states[1][UP][:8] = math.inf
    states[2][UP][:] = math.nan
    track = next(each for each in inspector.history(saved(tmp_path, states)).tensors if each.name == UP)
    first, half, _, last = (state[UP].double() for state in states)
    np.testing.assert_allclose(track.norm, [first.norm(), half[8:].norm(), math.nan, last.norm()])
    np.testing.assert_allclose(track.update, [math.nan, (half - first)[8:].norm(), math.nan, math.nan])
    assert math.isnan(track.max_abs[2])


def test_a_mask_is_no_part_of_the_norm_of_all_weights(tmp_path):
    states = walk(2, width=16)
    step = inspector.history(saved(tmp_path, [each | {"attn.masked_bias": torch.tensor(-1e9)} for each in states]))
    before, now = (torch.cat([each.double().flatten() for each in state.values()]) for state in states)
    expected = now.norm().item(), ((now - before).norm() / before.norm()).item()
    assert (step.steps[1].norm, step.steps[1].update) == pytest.approx(expected)


@pytest.mark.parametrize(
    "names",
    [
        {"weights.01-1.55.pt": 1, "weights.02-0.91.pt": 2, "weights.03-nan.pt": 3},
        {"model_800.pt": 800, "model_1k.pt": 1000, "model_1.5k.pt": 1500},
        {"tokens_500M.pt": 5 * 10**8, "tokens_1B.pt": 10**9},
    ],
)
def test_scores_and_units_in_names(tmp_path, names):
    write_all(tmp_path, dict(zip(names, map(torch_bytes, walk(3, width=4)), strict=False)))
    assert [(step.label, step.number) for step in inspector.history(tmp_path).steps] == list(names.items())


def test_tags_and_pages_of_commits_are_those_that_huggingface_hub_lists(hub, monkeypatch):
    monkeypatch.setattr(fakehub, "COMMITS_PAGE", 2)
    for number, state in enumerate(walk(5, width=8), 8):
        commit = hub.add("runs/tags", {"model.safetensors": save(state)}, title=f"step {number}")
        hub.repos["runs/tags"].tags[f"saved/step{number}"] = commit
    api = HfApi(hub.endpoint, token=False)
    sources = [f"runs/tags@{each.commit_id}" for each in api.list_repo_commits("runs/tags")][::-1]
    assert len(sources) == 5
    assert [step.source for step in inspector.history("runs/tags", commits=True).steps] == sources
    tagged = inspector.history("runs/tags", revisions="saved/*")
    assert labels(tagged) == [each.name for each in api.list_repo_refs("runs/tags").tags]
    assert [step.source for step in tagged.steps] == sources
