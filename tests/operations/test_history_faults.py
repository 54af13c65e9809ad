"""Faults that show only across several steps or tensors, beside the sound runs that resemble them."""

import json
import math

import numpy as np
import pytest
import torch

import inspector
from inspector.operations.history import motion
from tests.helpers import randn, write
from tests.operations.test_history import UP, onset, saved, walk


def checks(result):
    return [(each.label, each.finding.check) for each in result.anomalies]


@pytest.mark.parametrize(("share", "code"), [(1, "starts-over"), (0.5, "update-surge")])
def test_new_random_weights_are_named_even_if_no_norm_changes(tmp_path, share, code):
    states, fresh = walk(paces=[4] * 7), walk(paces=[4] * 7, seed=1)
    names = [name for name in states[0] if int(name.split(".")[1]) < 4 * share]
    for at in range(4, 7):
        states[at] |= {name: fresh[at][name] for name in names}
    assert checks(inspector.history(saved(tmp_path, states))) == [("checkpoint-500", code)]


def test_a_far_later_step_may_have_nothing_in_common(tmp_path):
    saved(tmp_path, walk(paces=[4] * 4))
    assert inspector.history(saved(tmp_path, walk(1, seed=1), first=1000)).first_anomaly is None


def trained(zero_from, decay, dtype, names=(UP,), rate=lambda step: 1, every=15, more=None):
    """AdamW on random gradients, which are zero for `names` from some step on."""
    generator, state = torch.Generator().manual_seed(0), walk(1)[0] | (more or {})
    optimiser, states = torch.optim.AdamW(state.values(), 1e-3, weight_decay=decay), []
    for step in range(1, 9 * every + 1):
        for name, values in state.items():
            values.grad = torch.randn(values.shape, generator=generator) * (step < zero_from or name not in names)
        optimiser.param_groups[0]["lr"] = 1e-3 * rate(step)
        optimiser.step()
        if step % every == 0:
            states.append({name: values.to(dtype, copy=True) for name, values in state.items()})
    return states


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("decay", [0, 0.1, 1])
@pytest.mark.parametrize("zero_from", [61, 68, 74])
def test_a_gradient_of_zero_is_named_although_momentum_carries_on(tmp_path, zero_from, decay, dtype):
    label, *rest = onset(inspector.history(saved(tmp_path, trained(zero_from, decay, dtype))))
    assert label in ("checkpoint-500", "checkpoint-600", "checkpoint-700")
    assert rest == [UP, "stops-moving"]


@pytest.mark.parametrize("every", [15, 60])
@pytest.mark.parametrize("mean", [0, 1], ids=["bias", "gain"])
@pytest.mark.parametrize("zero_from", [4.1, 10])
def test_a_vector_that_only_decays_is_named_while_its_matrices_train(tmp_path, zero_from, mean, every):
    name = "layers.1.norm.weight"
    vector = {name: mean + 0.03 * randn(128)}
    result = inspector.history(
        saved(tmp_path, trained(zero_from * every, 0.1, torch.float32, [name], every=every, more=vector))
    )
    if zero_from == 10:
        assert result.first_anomaly is None
    else:
        assert onset(result) in [(f"checkpoint-{number}", name, "stops-moving") for number in (500, 600)]


@pytest.mark.parametrize("every", [5, 15, 60])
@pytest.mark.parametrize("decay", [0, 0.1])
def test_the_whole_model_loses_its_gradient_and_there_is_no_log(tmp_path, decay, every):
    states = trained(4.3 * every, decay, torch.float32, walk(1)[0], every=every)
    label, _, code = onset(inspector.history(saved(tmp_path, states)))
    assert (label, code) in [("checkpoint-500", "stops-moving"), ("checkpoint-600", "stops-moving")]


def test_a_run_that_only_ever_decays_is_named(tmp_path):
    states = trained(0, 0.1, torch.float32, walk(1)[0])
    assert checks(inspector.history(saved(tmp_path, states))) == [("checkpoint-200", "stops-moving")]


def test_momentum_that_never_dies_is_named(tmp_path):
    """As under Lion, which takes its sign."""
    states = walk()
    way = (states[3][UP] - states[2][UP]).sign() * 0.003
    for at in range(4, 7):
        states[at][UP] = states[at - 1][UP] + way
    assert onset(inspector.history(saved(tmp_path, states))) == ("checkpoint-500", UP, "stops-moving")


@pytest.mark.parametrize(
    ("zeros", "found"),
    [
        (range(630, 701), ["checkpoint-700"]),
        (range(310, 450), ["checkpoint-400"]),
        (range(310, 360), []),
        (range(50, 701), ["checkpoint-100"]),
        (range(701), []),
        ([*range(20, 600, 20), *range(660, 701)], []),
    ],
    ids=["to the end", "for an interval", "for some batches", "before the first step", "not measured", "by chance"],
)
def test_a_logged_gradient_norm_of_zero(tmp_path, zeros, found):
    log = [{"step": n, "loss": 1, "learning_rate": 1, "grad_norm": float(n not in zeros)} for n in range(10, 701, 10)]
    write(saved(tmp_path, walk()) / "checkpoint-700/trainer_state.json", json.dumps({"log_history": log}).encode())
    assert checks(inspector.history(tmp_path)) == [(label, "stops-moving") for label in found]


@pytest.mark.parametrize("cause", ["lost gradients", "schedule", "fitted"])
def test_the_log_tells_why_the_whole_model_slows(tmp_path, cause):
    def fall(step, of):
        return 0.9 ** max(step - 60, 0) if cause == of else 1

    zero_from = math.inf if cause == "schedule" else 61
    saved(tmp_path, trained(zero_from, 0, torch.float32, walk(1)[0], lambda step: fall(step, "schedule")))
    log = [
        {"step": step * 100 // 15, "loss": fall(step, "fitted"), "learning_rate": fall(step, "schedule")}
        for step in range(1, 136)
    ]
    write(tmp_path / "checkpoint-900/trainer_state.json", json.dumps({"log_history": log}).encode())
    found = {code for _, code in checks(inspector.history(tmp_path))}
    assert found == ({"stops-moving"} if cause == "lost gradients" else set())


@pytest.mark.parametrize("paces", [[0.01] * 5, [0.55, 0.24, 0.11, 0.13, 0.035]], ids=["rate drops", "LoRA settles"])
def test_a_matrix_may_slow_down_alone(tmp_path, paces):
    states, slowed = walk(9), walk(paces=[1] * 4 + paces)
    assert inspector.history(saved(tmp_path, [a | {UP: b[UP]} for a, b in zip(states, slowed, strict=True)])).is_clear


def test_columns_from_an_older_step_are_named(tmp_path):
    states = walk(paces=[1, 1, 2, 2, 2, 2, 1.5, 1, 1])
    for name, values in states[-1].items():
        values.chunk(2, -1)[1].copy_(states[1][name].chunk(2, -1)[1])
    result = inspector.history(saved(tmp_path, states))
    assert checks(result) == [("checkpoint-900", "jumps-back")]
    assert "partly gone back" in result.first_anomaly.message


def test_a_restart_that_is_mostly_weight_decay_is_no_stale_shard(tmp_path):
    start, sizes = walk(paces=[1, 1, 1, 1, 0.1, 0.1]), (1, 1.3, 1.6, 1.8, 1.8, 1.72)
    states = [{name: each * size for name, each in state.items()} for state, size in zip(start, sizes, strict=True)]
    assert "jumps-back" not in {code for _, code in checks(inspector.history(saved(tmp_path, states)))}


@pytest.mark.parametrize("at", [1, 3])
def test_a_step_of_another_run_is_the_only_one_blamed(tmp_path, at):
    states = walk()
    states[at] = walk(1, seed=1)[0]
    assert {label for label, _ in checks(inspector.history(saved(tmp_path, states)))} == {f"checkpoint-{at + 1}00"}


def test_a_first_step_of_another_run_is_found(tmp_path):
    result = inspector.history(saved(tmp_path, [*walk(1, seed=1), *walk()]))
    assert checks(result) == [("checkpoint-200", "starts-over")]
    assert "nothing in common with its values of checkpoint-100" in result.first_anomaly.message


def test_a_matrix_is_replaced_in_the_first_interval(tmp_path):
    states = walk()
    states[0][UP] = randn(40, 48, seed=5) * 0.03
    assert onset(inspector.history(saved(tmp_path, states))) == ("checkpoint-200", UP, "update-surge")


@pytest.mark.parametrize("at", [0, 1, 4, 6])
def test_one_row_of_zeros_is_named_however_fast_the_run_moves(tmp_path, at):
    states = walk(paces=[4] * 7)
    states[at][UP][7] = 0
    assert checks(inspector.history(saved(tmp_path, states))) == [(f"checkpoint-{at + 1}00", "turns-zero")]


def test_a_block_of_zeros_in_every_matrix_is_no_pruning(tmp_path):
    states = walk(paces=[4] * 7)
    for values in states[6].values():
        values[..., 6:12] = 0
    assert ("checkpoint-700", "turns-zero") in checks(inspector.history(saved(tmp_path, states)))


@pytest.mark.parametrize("share", [0.25, 0.75, 1])
@pytest.mark.parametrize(("factor", "named"), [(0, "checkpoint-100"), (10, "checkpoint-200")])
def test_a_damaged_first_step_is_found(tmp_path, factor, named, share):
    states = walk(paces=[0.3] * 6)
    states[0] = {
        name: each * (factor if int(name.split(".")[1]) < 4 * share else 1) for name, each in states[0].items()
    }
    assert [label for label, _ in checks(inspector.history(saved(tmp_path, states)))] == [named]


def test_a_matrix_is_random_at_the_second_step_only(tmp_path):
    states = walk(paces=[3] * 6)
    states[1][UP] = randn(48, 48, seed=5) * 0.03
    assert onset(inspector.history(saved(tmp_path, states)))[:2] == ("checkpoint-200", UP)


def test_a_run_that_never_moves_is_named_unless_only_a_part_is_read(tmp_path):
    assert checks(inspector.history(saved(tmp_path, walk(1) * 4))) == [("checkpoint-200", "stops-moving")]
    assert checks(inspector.history(tmp_path, pattern="layers.1.*")) == []


def test_pruning_is_no_hole(tmp_path):
    states = walk(paces=[4] * 7)
    for values in (each for state in states[4:] for each in state.values()):
        values[values.abs() < values.abs().quantile(0.3)] = 0
    assert inspector.history(saved(tmp_path, states)).is_clear


def test_a_damaged_step_is_blamed_and_not_the_sound_one_after_it(tmp_path):
    states = walk(paces=[6] * 4 + [0.3] * 4)
    states[4][UP] = states[4][UP].clone()
    states[4][UP][:6] = 0
    assert checks(inspector.history(saved(tmp_path, states))) == [("checkpoint-500", "stray-step")]


@pytest.mark.parametrize(("axis", "more"), [(0, 7), (1, 7), (0, 300)])
@pytest.mark.parametrize("is_wiped", [False, True])
def test_a_tensor_that_grows_is_compared_where_it_was(tmp_path, monkeypatch, axis, more, is_wiped):
    monkeypatch.setattr(motion, "_CHUNK_VALUES", 200)
    states, added = walk(), randn(more, 48, seed=3).movedim(0, axis) * 0.03
    old = [state[UP] for state in (*states[:4], *(walk(seed=1) if is_wiped else states)[4:])]
    for state, values in zip(states[4:], old[4:], strict=True):
        state[UP] = torch.cat([values, added], axis)
    result = inspector.history(saved(tmp_path, states))
    track = next(each for each in result.tensors if each.name == UP)
    updates = torch.stack(old).double().diff(dim=0).norm(dim=(1, 2))
    np.testing.assert_allclose(track.update[1:], updates, rtol=1e-12)
    assert track.relative_update[4] == pytest.approx((updates[3] / old[3].double().norm()).item())
    assert onset(result) == (("checkpoint-500", UP, "update-surge") if is_wiped else None)
    assert result.is_clear != is_wiped
    assert "has grown from [48, 48]" in result.findings[-1].message


def test_a_damaged_log_is_noted(tmp_path):
    write(saved(tmp_path, walk(4)) / "checkpoint-400/trainer_state.json", b'{"log_history": [')
    assert [(each.check, each.severity) for each in inspector.history(tmp_path).findings] == [
        ("unreadable-log", "note")
    ]


@pytest.mark.parametrize(("norms", "label"), [((2.4, 3.2), None), ((2.4, 3.2, 4.4), "checkpoint-1300")])
def test_growing_by_a_third_is_sound_once_but_not_twice(tmp_path, norms, label):
    norms, direction = [*np.linspace(1, 1.85, 10), *norms], randn(48, 48) / 48
    states = [state | {UP: direction * norm} for state, norm in zip(walk(len(norms)), norms, strict=True)]
    errors = [each.label for each in inspector.history(saved(tmp_path, states)).anomalies if "trend" in each.message]
    assert errors == ([label] if label else [])


@pytest.mark.parametrize(("share", "code"), [(0.25, "update-surge"), (1, "leaves-trend")])
def test_a_modest_growth_is_an_error_only_in_most_matrices(tmp_path, share, code):
    states = walk()
    for name in (name for name in states[-1] if int(name.split(".")[1]) < 4 * share):
        states[-1][name] *= 1.45
    assert checks(inspector.history(saved(tmp_path, states)))[0] == ("checkpoint-700", code)


def test_adalora_may_prune_its_adapters(tmp_path):
    states = walk()
    for state, rank in zip(states, (8, 8, 8, 5, 0, 0, 0), strict=True):
        state |= {"q.lora_A": randn(8, 48)[:rank], "q.lora_E": randn(8, 1)[:rank]}
    assert {each.severity for each in inspector.history(saved(tmp_path, states)).findings} == {"note"}
