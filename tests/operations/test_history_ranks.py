"""A rank whose share of the weights is out of step with the others'."""

import numpy as np
import pytest
import torch

import inspector
from inspector.engine.driver import Driver
from inspector.operations.history import motion
from tests.helpers import randn, torch_bytes, write
from tests.operations.test_history import UP, saved, walk
from tests.operations.test_history_faults import checks


def resumed(states, at, ranks, rank, values):
    """At the step `at` one rank has other `values`, and trains on from them."""
    shifts = {name: values[name] - each for name, each in states[at].items()}
    for state in states[at:]:
        for name, each in state.items():
            each.chunk(ranks)[rank].add_(shifts[name].chunk(ranks)[rank])
    return states


@pytest.mark.parametrize("at", [6, 8])
@pytest.mark.parametrize(("ranks", "rank"), [(2, 0), (2, 1), (4, 1), (8, 7), (32, 20)])
def test_a_stale_share_is_named_with_its_rows(tmp_path, ranks, rank, at):
    states = walk(9, width=128)
    result = inspector.history(saved(tmp_path, resumed(states, at, ranks, rank, states[1])))
    assert checks(result) == [(f"checkpoint-{at + 1}00", "rank-out-of-step")]
    assert f"rows {128 * rank // ranks}:{128 * (rank + 1) // ranks} of 128" in result.first_anomaly.message


@pytest.mark.parametrize(("ranks", "budget"), [(3, None), (6, None), (64, None), (4, "50MB")])
def test_any_number_of_ranks_and_a_sample(tmp_path, ranks, budget):
    states = walk(9, width=384)
    result = inspector.history(saved(tmp_path, resumed(states, 7, ranks, 1, states[0])), budget=budget)
    assert checks(result)[0] == ("checkpoint-800", "rank-out-of-step")


def test_the_step_after_a_stale_file_is_not_blamed(tmp_path):
    states = walk(paces=[1] * 5 + [0.3] * 3, width=64)
    for name, values in states[5].items():
        # One matrix shows it only on the way back.
        values[16:32] = states[3][name][16:32] if name != UP else values[16:32]
    for name, values in states[6].items():
        values[16:32] += 3 * (values[16:32] - states[5][name][16:32])
    assert ("checkpoint-700", "rank-out-of-step") not in checks(inspector.history(saved(tmp_path, states[:7])))


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("since", [0, 3])
def test_a_share_that_stands_still(tmp_path, ranks, since):
    states = walk(width=64)
    for state in states[since + 1 :]:
        for name, values in state.items():
            values.chunk(ranks)[1].copy_(states[since][name].chunk(ranks)[1])
    result = inspector.history(saved(tmp_path, states))
    assert checks(result) == [(f"checkpoint-{since + 2}00", "rank-out-of-step")]
    assert f"rows {64 // ranks}:{128 // ranks} of 64 stood still" in result.first_anomaly.message


@pytest.mark.parametrize("seed", range(5))
def test_rows_may_each_have_a_pace_of_their_own(tmp_path, seed):
    states, generator = walk(1, seed=seed), torch.Generator().manual_seed(seed + 9)
    for _ in range(12):
        paces = {name: torch.randn(48, generator=generator).exp() * 0.001 for name in states[0]}
        noise = {name: torch.randn(each.shape, generator=generator) for name, each in states[0].items()}
        states.append({name: each + (noise[name].t() * paces[name]).t() for name, each in states[-1].items()})
    assert "rank-out-of-step" not in {code for _, code in checks(inspector.history(saved(tmp_path, states)))}


def test_whole_experts_do_not_outvote_the_rest(tmp_path):
    states = walk()
    for seed in (1, 2):
        for state, more in zip(states, walk(seed=seed), strict=True):
            state |= {f"experts.{seed}.{name}": values for name, values in more.items()}
    for name in (name for name in states[0] if "experts" not in name):
        states[6][name][:12] = states[5][name][:12]
    assert checks(inspector.history(saved(tmp_path, states))) == [("checkpoint-700", "rank-out-of-step")]


def test_the_parts_of_a_fused_projection_have_paces_of_their_own(tmp_path):
    states = [
        {name.replace("up", "attn.qkv").replace("down", "cross.qkv"): each for name, each in state.items()}
        for state in walk()
    ]
    for name, values in states[6].items():
        values[32:] = states[5][name][32:].lerp(values[32:], 0.3)
    assert inspector.history(saved(tmp_path, states)).is_clear


def test_a_recurrent_layers_gates_have_paces_of_their_own(tmp_path):
    states = [{f"rnn.weight_hh_l{n}": randn(128, 32, seed=n) * 0.03 for n in range(6)}]
    for step in range(5):
        paces = torch.tensor([1, 1, 1 if step else 5, 1]).repeat_interleave(32)[:, None] * 0.001
        noise = randn(6, 128, 32, seed=step + 9) * paces
        states.append({name: each + more for (name, each), more in zip(states[-1].items(), noise, strict=True)})
    assert inspector.history(saved(tmp_path, states)).is_clear


def test_stacked_layers_may_be_unfrozen(tmp_path):
    start = {f"scanned.{n}.kernel": randn(4, 32, 32, seed=n) * 0.03 for n in range(6)}
    states = [start]
    for step in range(6):
        paces = torch.tensor([float(step > 2), 1, 1, 1])[:, None, None] * 0.003
        states.append(
            {k: v + randn(4, 32, 32, seed=10 * step + n + 9) * paces for n, (k, v) in enumerate(states[-1].items())}
        )
    assert inspector.history(saved(tmp_path, states)).is_clear


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("shape", [(37, 29), (3, 5), (300, 500)])
def test_bands_are_those_of_numpy_however_the_tensor_is_stored(tmp_path, monkeypatch, shape, is_transposed):
    monkeypatch.setattr(motion, "_CHUNK_VALUES", 400 if shape[0] < 100 else 1 << 20)
    values = [randn(*shape, seed=seed) for seed in (0, 1)]
    values[0][1] = 0
    stored = [each.t().contiguous().t() if is_transposed else each for each in values]
    opened = [inspector.open(write(tmp_path / f"{n}.pt", torch_bytes({"w": each}))) for n, each in enumerate(stored)]
    pair = motion.Pair(opened[0]["w"], opened[1]["w"])
    ((_, found),) = Driver(motion.Tracker, {0: pair}, opened, None, None).run()
    squares = (values[0].double() - values[1].double()).numpy().ravel() ** 2
    bands = np.arange(len(squares)) * motion.BANDS // len(squares)
    expected = [np.bincount(bands, weights, motion.BANDS) for weights in (squares, None)]
    np.testing.assert_allclose(motion.Motion.from_bytes(found.to_bytes()).bands, expected, rtol=1e-12)
    assert found.squares_erased == pytest.approx(values[1][1].double().square().sum().item())
