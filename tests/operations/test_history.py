"""Following a run: its steps, its figures, what it costs, and what is named."""

import csv
import json
import math
import os
import shutil
import time

import numpy as np
import pytest
import torch
from safetensors.torch import save

import inspector
from inspector.errors import AmbiguousSourceError, NetworkError, NoWeightsError, RevisionError, UsageError
from inspector.operations.history import motion
from tests.helpers import randn, sharded, torch_bytes, write, write_all

UP = "layers.2.up.weight"


def walk(count=7, paces=None, width=48, seed=0):
    """Weights that drift as trained ones do."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {f"layers.{n}.{role}.weight": (width, width) for n in range(4) for role in ("up", "down")}
    shapes |= {f"layers.{n}.up.bias": (width,) for n in range(4)}
    state = {name: torch.randn(shape, generator=generator) * 0.03 for name, shape in shapes.items()}
    states = []
    for pace in paces or [1] * count:
        state = {
            name: each + torch.randn(each.shape, generator=generator) * 0.003 * pace for name, each in state.items()
        }
        states.append(state)
    return states


def saved(folder, states, name="checkpoint-{}/model.safetensors", first=1):
    for number, state in enumerate(states, first):
        content = save(state) if name.endswith("safetensors") else torch_bytes(state)
        write(folder / name.format(100 * number), content)
    time.sleep(0.03)  # A file that was written this instant is not cached.
    return folder


def onset(result):
    first = result.first_anomaly
    return first and (first.label, first.tensor, first.finding.check)


def labels(result):
    return [step.label for step in result.steps]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_figures_are_those_of_torch(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(motion, "_CHUNK_VALUES", 500)
    states = [{name: each.to(dtype) for name, each in state.items()} for state in walk(3)]
    for track in inspector.history(saved(tmp_path, states)).tensors:
        values = torch.stack([state[track.name].double().flatten() for state in states])
        np.testing.assert_allclose(track.norm, values.norm(dim=1), rtol=1e-12)
        np.testing.assert_array_equal(track.max_abs, values.abs().amax(dim=1))
        np.testing.assert_allclose(track.update, [math.nan, *values.diff(dim=0).norm(dim=1)], rtol=1e-12)


def test_a_blow_up_is_named_before_it_is_nan(tmp_path, run):
    states = walk(6)
    for state, norm in zip(states, (1.6, 1.8, 2.2, 14.4, 125, math.nan), strict=True):
        state[UP] = state[UP] * norm / state[UP].norm()
    outcome = run("history", saved(tmp_path, states), "--json")
    first = outcome.json["first_anomaly"]
    assert (outcome.status, first["label"], first["tensor"]) == (1, "checkpoint-400", UP)
    assert "1.6, 1.8, 2.2, 14.4" in first["message"]
    assert [each["check"] for each in outcome.json["anomalies"]] == ["leaves-trend", "turns-non-finite"]
    assert outcome.json["steps"][0]["source"] == str(tmp_path / "checkpoint-100")


def spike(values):
    values = values.clone()
    values[3, 5] = 1
    return values


FAULTS = {
    "grows": (lambda states, at: states[at][UP] * 3, "leaves-trend"),
    "one value leaps": (lambda states, at: spike(states[at][UP]), "leaves-trend"),
    "zeroed": (lambda states, at: states[at][UP] * 0, "leaves-trend"),
    "infinite": (lambda states, at: states[at][UP] / 0, "turns-non-finite"),
    "initialised again": (lambda states, at: randn(48, 48, seed=5) * 0.03, "update-surge"),
    "stuck": (lambda states, at: states[3][UP], "stops-moving"),
    "only decays": (lambda states, at: states[3][UP] * 0.999 ** (at - 3), "stops-moving"),
    "stale": (lambda states, at: states[1][UP], "jumps-back"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_one_tensor_is_named_at_its_onset(tmp_path, fault):
    change, code = FAULTS[fault]
    states = walk()
    for at in range(4, 7):
        states[at][UP] = change(states, at)
    saved(tmp_path, states)
    if fault != "one value leaps":
        sampled = inspector.history(tmp_path, budget="1MB")
        assert sampled.coverage < 1
        assert onset(sampled) == ("checkpoint-500", UP, code)
    assert onset(inspector.history(tmp_path)) == ("checkpoint-500", UP, code)


@pytest.mark.parametrize(
    ("paces", "code"),
    [
        ([1, 1, 1, 1, 6, 6], "update-surge"),
        ([1, 1, 1, 1, 0, 0], "stops-moving"),
        ([1, 1, 3, 5, 7, 9, 9], None),
        ([1, 1, 0.8, 0.4, 0.1, 0], None),
        ([1, 1, 0.4, 0.1, 0, 0], "stops-moving"),
        ([1, 1, 0.4, 0.05, 1, 0.4, 0.05, 1], None),
        ([1, 0, 0, 1, 1, 1], None),
    ],
)
def test_schedules_are_told_from_faults_of_the_whole_model(tmp_path, paces, code):
    first = onset(inspector.history(saved(tmp_path, walk(paces=paces))))
    assert (first and first[::2]) == (code and ("checkpoint-500", code))


@pytest.mark.parametrize(
    ("norms", "label"),
    [
        ((0.0051, 0.0181, 0.0417, 0.089, 0.16, 0.25), None),  # PEFT's lora_B under the Trainer's warm-up
        ((0, 0, 0.001, 0.1, 0.2, 0.28), None),
        ((1.6, 1.7, 1.8, 1.9, 2.9, 5.5), "checkpoint-500"),
        ((1.6, 90, 95, 99, 100, 101), "checkpoint-200"),
    ],
)
def test_growth_from_zero_is_no_blow_up(tmp_path, norms, label):
    direction = randn(48, 48) / 48
    states = [state | {UP: direction * norm} for state, norm in zip(walk(6), norms, strict=True)]
    first = inspector.history(saved(tmp_path, states)).first_anomaly
    assert (first and first.label) == label


def test_a_run_that_went_back_and_trained_on_is_found_however_it_is_stored(tmp_path):
    states = walk(8)
    states[7] = {
        name: (each + randn(*each.shape, seed=9) * 0.003).t().contiguous().t() for name, each in states[1].items()
    }
    first = inspector.history(saved(tmp_path, states, "ckpt_{}.pt")).first_anomaly
    assert (first.label, first.finding.check) == ("ckpt_800.pt", "jumps-back")
    assert "nearer to ckpt_200.pt" in first.message


def test_state_masks_and_statistics_raise_no_alarm(tmp_path):
    states = [
        {
            "model": state | {"attn.mask": torch.full((8, 8), -math.inf), "bn.running_var": torch.ones(48) * 30.0**at},
            "optimizer": {"state": {0: {"exp_avg": randn(48, 48) * 30.0**at, "step": torch.tensor(1.0 * at)}}},
        }
        for at, state in enumerate(walk())
    ]
    result = inspector.history(saved(tmp_path, states, "epoch=1-step={}.ckpt"))
    assert result.is_clear
    assert not any("optimizer" in track.name for track in result.tensors)


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint-{}/model.safetensors",
        "checkpoints/step-{}/model.pt",
        "global_step{}/mp_rank_00_model_states.pt",
        "logs/version_0/checkpoints/epoch=1-step={}-val_loss=0.5.ckpt",
        "model_{}.pt",
        "{}/weights.pt",
    ],
)
def test_steps_are_found_in_order_and_copies_are_no_steps(tmp_path, name):
    states = walk(4, width=16)
    saved(tmp_path, states, name, first=8)
    home = (tmp_path / name.partition("{}")[0].rpartition("/")[0]).resolve()
    write_all(home, {"best.ckpt": torch_bytes(states[0]), "last.ckpt": torch_bytes(states[3])})
    write_all(home, {f"optimizer_{n}.pt": torch_bytes({}) for n in range(6)})
    result = inspector.history(tmp_path)
    assert [step.number for step in result.steps] == [800, 900, 1000, 1100, None]
    assert labels(result)[-1] == "last.ckpt"
    assert result.is_clear
    assert ": best.ckpt." in result.findings[0].message


def test_sources_from_a_shell_are_sorted_and_their_copies_come_last(tmp_path):
    states = walk(4)
    saved(tmp_path, states, first=8)
    for name, state in {"best": states[0], "final": states[3]}.items():
        write(tmp_path / name / "model.safetensors", save(state))
    result = inspector.history(sorted(tmp_path.glob("*/model.safetensors")))
    assert labels(result) == [*(f"checkpoint-{n}00" for n in range(8, 12)), "best", "final"]
    assert result.is_clear


def test_too_little_is_never_an_all_clear(tmp_path, run):
    saved(tmp_path, walk(3))
    write_all(tmp_path / "checkpoint-100", {f"rng_state_{n}.pth": torch_bytes({}) for n in range(4)})
    one = run("history", tmp_path / "checkpoint-100")
    assert (one.status, one.out.split(":")[0]) == (2, "Unchecked")
    three = inspector.history(tmp_path)
    assert "a trend takes 4 steps" in three.verdict
    assert three.passes
    assert not inspector.history(tmp_path, fail_on="warning").passes


def test_a_budget_is_kept_and_a_sample_says_so(tmp_path):
    saved(tmp_path, walk(5, width=200))
    result = inspector.history(tmp_path, budget="2MB")
    assert 1_500_000 < result.bytes_read <= 2_000_000
    assert not result.is_clear
    assert not result.first_anomaly
    assert "bytes were read" in result.verdict
    for sampled, whole in zip(result.tensors, inspector.history(tmp_path).tensors, strict=True):
        np.testing.assert_allclose(sampled.update, whole.update, rtol=0.1)


def test_a_budget_below_the_headers_is_refused(tmp_path):
    with pytest.raises(UsageError, match="too small"):
        inspector.history(saved(tmp_path, walk(3)), budget=2000)


@pytest.mark.parametrize(("lost", "status"), [(300, 1), (600, 0)])
@pytest.mark.parametrize("kept", [None, 0, 5000, "nothing", "state", "arguments"])
def test_an_unreadable_step_is_named_and_passed_over(tmp_path, run, lost, status, kept):
    states = walk(6)
    path = saved(tmp_path, states) / f"checkpoint-{lost}/model.safetensors"
    os.truncate(path, kept) if isinstance(kept, int) else path.unlink()
    left = {None: ["config.json"], "state": ["optimizer.pt", "training_args.bin"], "arguments": ["training_args.bin"]}
    write_all(path.parent, dict.fromkeys(left.get(kept, []), torch_bytes({})))
    outcome = run("history", tmp_path, "--json")
    assert (outcome.status, outcome.json["first_anomaly"]) == (status, None)
    assert f"checkpoint-{lost} could not be read" in outcome.json["verdict"]
    assert isinstance(kept, int) or "holds no weights" in outcome.json["findings"][0]["message"]
    track = next(each for each in outcome.json["tensors"] if each["name"] == UP)
    assert track["norm"][lost // 100 - 1] is None
    assert track["update"][3] == pytest.approx((states[3][UP] - states[1 if lost == 300 else 2][UP]).norm().item())


def test_a_tensor_that_disappears_is_reported(tmp_path):
    states = walk(5)
    del states[3][UP]
    result = inspector.history(saved(tmp_path, states))
    assert [(each.check, each.tensor) for each in result.findings] == [("tensors-change", UP)]


def test_what_is_no_run_is_refused(tmp_path):
    with pytest.raises(NoWeightsError):
        inspector.history(tmp_path)
    for name in ("one", "other"):
        saved(tmp_path / name, walk(2, width=8))
    with pytest.raises(AmbiguousSourceError, match="2 runs"):
        inspector.history(tmp_path)
    with pytest.raises(UsageError, match="one Hub repo"):
        inspector.history(tmp_path, revisions="*")


def test_a_new_step_costs_its_own_read_and_its_predecessors(tmp_path):
    states = walk(7, width=256)
    size = len(save(states[0]))
    assert inspector.history(saved(tmp_path, states[:6])).bytes_read < 2 * 6 * size
    assert inspector.history(tmp_path).bytes_read == 0
    assert 2 * size <= inspector.history(saved(tmp_path, states[6:], first=7)).bytes_read < 2.1 * size


def test_a_file_that_is_replaced_under_its_old_time_is_read_again(tmp_path):
    states = walk()
    assert inspector.history(saved(tmp_path, states)).is_clear
    path = tmp_path / "checkpoint-500/model.safetensors"
    status = path.stat()
    shutil.copyfile(tmp_path / "checkpoint-200/model.safetensors", path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    time.sleep(0.03)
    assert onset(inspector.history(tmp_path))[::2] == ("checkpoint-500", "jumps-back")


def test_branches_come_in_order_and_equal_hashes_cost_nothing(hub):
    states = [state | {"a.frozen.weight": randn(700, 700)} for state in walk(4)]
    commits = {}
    for name, state in zip(("step8", "step16", "step100", "step1000", "main"), [*states, states[3]], strict=True):
        files = {"one.safetensors": {"a.frozen.weight": state.pop("a.frozen.weight", randn(700, 700))}}
        files["two.safetensors"] = state
        index = {"weight_map": {key: file for file, part in files.items() for key in part}}
        contents = {file: save(part) for file, part in files.items()}
        commits[name] = hub.add(
            "runs/branches", contents | {"model.safetensors.index.json": json.dumps(index).encode()}, name
        )
    result = inspector.history("runs/branches", revisions="*")
    assert labels(result) == ["step8", "step16", "step100", "step1000", "main"]
    assert result.steps[1].source == f"runs/branches@{commits['step16']}"
    assert not result.first_anomaly
    assert result.bytes_read < 2 * 700 * 700 * 4
    assert not hub.seen("cdn", commits["main"])
    with pytest.raises(RevisionError, match="step8"):
        inspector.history("runs/branches", revisions="epoch*")


def test_commits_without_new_weights_are_no_steps_and_an_outage_is_no_finding(hub, monkeypatch):
    hub.add("runs/commits", {"README.md": b""}, title="initial commit")
    for number, state in enumerate(walk(4), 1):
        hub.add("runs/commits", sharded(state, 2), title=f"Training in progress, step {number}00")
        hub.add("runs/commits", sharded(state, 2) | {"README.md": b"new"}, title="Update README.md")
    hub.outage["cdn"] = 500
    with monkeypatch.context() as patch, pytest.raises(NetworkError):
        patch.setattr(inspector.Job, "sleep", lambda job, seconds: None)
        inspector.history("runs/commits", commits=True)
    hub.outage.clear()
    result = inspector.history("runs/commits", commits=True)
    assert [step.number for step in result.steps] == [100, 200, 300, 400]
    assert result.is_clear


def test_reports_show_the_log_and_keep_names_as_text(tmp_path, run):
    name = "=<img src=x>.weight"
    states = [state | {name: state[UP] * (1 if at < 4 else 50)} for at, state in enumerate(walk(5))]
    log = [{"step": step, "loss": 1000 / step, "grad_norm": step % 100 + 1} for step in range(50, 501, 50)]
    folder = saved(tmp_path / "run", states)
    write(folder / "checkpoint-500/trainer_state.json", json.dumps({"log_history": [*log, {"step": 500}, 7]}).encode())
    for suffix in ("html", "md", "csv", "json"):
        outcome = run("history", folder, "-o", tmp_path / f"report.{suffix}")
        assert outcome.status == 1
    assert outcome.out.startswith(f"First anomaly at checkpoint-500, in {name}.")
    assert "<img" not in (tmp_path / "report.html").read_text()
    assert "leaves-trend" in (tmp_path / "report.md").read_text()
    step = json.loads((tmp_path / "report.json").read_text())["steps"][1]
    assert (step["loss"], step["grad_norm"]) == (5, 51)
    rows = [row for row in csv.DictReader((tmp_path / "report.csv").read_text().splitlines()) if row["findings"]]
    assert [(row["name"], row["step"]) for row in rows] == [(f"'{name}", "checkpoint-500")]
    accepted = run("history", folder, "--accept", "leaves-trend", "--json")
    assert (accepted.status, accepted.json["first_anomaly"], accepted.json["findings"][0]["accepted"]) == (
        0,
        None,
        True,
    )
    for own in ("checkpoint-500/trainer_state.json", "checkpoint-100/config.json"):
        write(folder / own, b"{}")
        assert run("history", folder, "-o", folder / own, "--force").status == 2
