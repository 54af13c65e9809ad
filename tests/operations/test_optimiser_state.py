import copy
from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_model

import inspector
from tests import optimisers

Q, BIAS = 14, 15
"""The numbers of `h.1.q.weight` and `h.1.q.bias`."""


@cache
def trained(kind=torch.optim.AdamW, steps=4):
    torch.manual_seed(0)
    model = optimisers.Tiny()
    optimisers.train(model, optimiser := kind(model.parameters()), steps)
    return model, optimiser.state_dict()


def saved(path, model, state, spoil=lambda state: None):
    state = copy.deepcopy(state)
    spoil(state["state"])
    torch.save({"model": model.state_dict(), "optimizer": state, "best_val_loss": torch.tensor(2.5)}, path)
    return path


def faults(result):
    return [each for each in result.findings if each.severity != "note"]


@pytest.mark.parametrize(
    "kind",
    [
        partial(torch.optim.Adam, amsgrad=True, betas=(0.0, 0.999)),
        partial(torch.optim.AdamW, betas=(0.9, 0.95)),
        partial(torch.optim.SGD, momentum=0.9),
        torch.optim.Adafactor,
        torch.optim.NAdam,
        torch.optim.Adamax,
    ],
)
def test_sound_state_raises_nothing(tmp_path, kind):
    assert not faults(inspector.scan(saved(tmp_path / "ckpt.pt", *trained(kind))))


def swap(state):
    state[Q]["exp_avg"], state[Q]["exp_avg_sq"] = state[Q]["exp_avg_sq"], state[Q]["exp_avg"]


@pytest.mark.parametrize(
    ("code", "spoil"),
    [
        ("negative-moment", swap),
        ("non-finite", lambda state: state[Q]["exp_avg_sq"][3, 4].fill_(torch.inf)),
        ("impossible-moments", lambda state: state[Q]["exp_avg_sq"].zero_()),
        ("impossible-moments", lambda state: state[Q]["exp_avg_sq"][8:16].zero_()),
        ("impossible-moments", lambda state: state[BIAS]["exp_avg_sq"][16:].zero_()),
        ("impossible-moments", lambda state: state[Q]["exp_avg"].mul_(1024)),
        ("idle-state", lambda state: [state[Q][key].zero_() for key in ("exp_avg", "exp_avg_sq")]),
        ("idle-state", lambda state: state[Q]["exp_avg"].zero_()),
        ("uneven-steps", lambda state: state[Q]["step"].fill_(2)),
        ("uneven-steps", lambda state: state[Q]["step"].zero_()),
        ("state-shape", lambda state: state[Q].update(exp_avg_sq=state[Q]["exp_avg_sq"][:16].clone())),
        ("missing-moment", lambda state: state[Q].pop("exp_avg_sq")),
        ("missing-moment", lambda state: state[Q].pop("step")),
        ("impossible-moments", lambda state: state[Q]["exp_avg_sq"][:, 8:16].zero_()),
    ],
)
def test_spoilt_state_is_found_under_its_parameter_s_name(tmp_path, code, spoil):
    (finding,) = faults(inspector.scan(saved(tmp_path / "ckpt.pt", *trained(), spoil)))
    assert finding.check == code and finding.tensor.startswith("optimizer.state.h.1.q.")


@pytest.mark.parametrize("every", [1, 2])
def test_many_lost_moments_are_found_as_one_is(tmp_path, every):
    def lose(state):
        for number in list(state)[::every]:
            del state[number]["exp_avg_sq"]

    path = saved(tmp_path / "ckpt.pt", *trained(), lose)
    model = optimisers.Tiny()
    (optimiser := torch.optim.AdamW(model.parameters())).load_state_dict(torch.load(path)["optimizer"])
    with pytest.raises(KeyError, match="exp_avg_sq"):
        optimisers.train(model, optimiser)
    assert {each.check for each in faults(inspector.scan(path))} == {"missing-moment"}


def test_parameters_without_state_are_counted_in_a_note(tmp_path):
    result = inspector.scan(saved(tmp_path / "ckpt.pt", *trained(), lambda state: [state.pop(Q), state.pop(BIAS)]))
    (note,) = (each for each in result.findings if each.check == "missing-moment")
    assert note.severity == "note" and "nothing for 2 of the optimiser's 34" in note.message


def test_a_pattern_hides_no_moment(tmp_path):
    assert not inspector.scan(saved(tmp_path / "ckpt.pt", *trained()), "*.q.weight.exp_avg").findings


def test_a_layer_that_was_frozen_for_a_time_is_only_a_note(tmp_path):
    def thaw_late(state):
        for number in range(1, 12):
            state[number]["step"].fill_(2)

    result = inspector.scan(saved(tmp_path / "ckpt.pt", *trained(), thaw_late))
    assert not faults(result) and "uneven-steps" in {each.check for each in result.findings}


def test_diff_leaves_out_the_state_of_one_side_and_says_so(tmp_path):
    model, state = trained()
    save_model(model, tmp_path / "plain.safetensors")
    sides = saved(tmp_path / "ckpt.pt", model, state), tmp_path / "plain.safetensors"
    for label, result in (("A", inspector.diff(*sides)), ("B", inspector.diff(*sides[::-1]))):
        assert not faults(result) and not result.only_a and not result.only_b and result.coverage == 1
        (note,) = (each for each in result.findings if each.check == "state-left-out")
        assert note.message.startswith(f"Only {label}") and len(note.others) == 3 * len(state["state"]) + 1
    assert len(inspector.diff(*sides, "*.exp_avg").only_a) == len(state["state"])


def test_state_does_not_drown_the_overall_error_of_the_weights(tmp_path):
    models = [trained(steps=steps) for steps in (4, 12)]
    one, two = (torch.cat([each.double().flatten() for each in model.parameters()]) for model, _ in models)
    for name, (model, state) in zip("ab", models, strict=True):
        torch.save({"model": dict(model.named_parameters()), "optimizer": state}, tmp_path / name)
    assert inspector.diff(tmp_path / "a", tmp_path / "b").rel_error == pytest.approx(
        ((two - one).norm() / one.norm()).item()
    )


def test_diff_compares_the_state_of_both_sides_wherever_they_keep_it(tmp_path):
    model, state = trained()
    other = copy.deepcopy(state)
    other["state"][Q]["exp_avg"].neg_()
    torch.save({"app": {"model": model.state_dict()}, "optimizer_states": [other]}, tmp_path / "b.ckpt")
    result = inspector.diff(saved(tmp_path / "a.pt", model, state), tmp_path / "b.ckpt")
    assert not result.only_a and not result.only_b
    assert [pair.a for pair in result.pairs if pair.rel_error] == ["optimizer.state.h.1.q.weight.exp_avg"]


def with_settings(path, **settings):
    """A `path` without a suffix becomes a distributed checkpoint."""
    model, state = trained()
    state = state | {"param_groups": [group | settings for group in state["param_groups"]]}
    if path.suffix:
        return saved(path, model, state)
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"model": model.state_dict(), "optimizer": state}, checkpoint_id=path, no_dist=True)
    return path


@pytest.mark.parametrize(
    ("file", "key", "value", "severity"),
    [
        ("a.pt", "lr", torch.nan, "error"),
        ("a.pt", "lr", torch.inf, "error"),
        ("a.pt", "lr", -1e-5, "warning"),
        ("a.pt", "lr", np.float64("nan"), "error"),
        ("a.pt", "lr", torch.tensor(-0.1), "warning"),
        ("a.pt", "betas", (0.9, torch.nan), "error"),
        ("a.pt", "betas", [0.9, 1.0], "warning"),
        ("a.pt", "betas", (-0.9, 0.999), "warning"),
        ("a.pt", "eps", -1e-15, "warning"),
        ("a.pt", "weight_decay", -torch.inf, "error"),
        ("distributed", "lr", torch.nan, "error"),
    ],
)
def test_a_setting_that_no_step_can_use_is_found(tmp_path, file, key, value, severity):
    (finding,) = faults(inspector.scan(with_settings(tmp_path / file, **{key: value})))
    assert (finding.check, finding.severity) == ("bad-optimiser-setting", severity)
    assert finding.message.startswith(f"optimizer.param_groups.0.{key} is ")


def test_the_end_of_a_schedule_is_sound(tmp_path):
    settings = {"lr": -1e-20, "eps": 0, "betas": (0.0, 0.999), "max_grad_norm": torch.inf}
    assert not faults(inspector.scan(with_settings(tmp_path / "a.pt", **settings)))


def test_diff_says_when_only_the_learning_rate_differs(tmp_path):
    sides = with_settings(tmp_path / "a.pt", lr=0.001), with_settings(tmp_path / "b.pt", lr=0.0003)
    result = inspector.diff(*sides)
    assert result.verdict.startswith("The tensors are identical, yet there is 1 warning about the settings")
    assert [each.message for each in faults(result)] == [
        "The optimiser's lr differs: 0.001 in A and 0.0003 in B, in optimizer.param_groups.0."
    ]
    assert not faults(inspector.diff(*sides, weights_only=True))


def test_diff_reads_the_settings_of_a_distributed_checkpoint(tmp_path):
    sides = with_settings(tmp_path / "a"), with_settings(tmp_path / "b", betas=(0.9, 0.95))
    for budget, severity in ((None, "warning"), ("10MB", "note")):
        findings = inspector.diff(*sides, budget=budget).findings
        assert [each.severity for each in findings if each.check == "optimiser-settings"] == [severity]


def test_settings_that_train_alike_are_no_difference(tmp_path):
    a = with_settings(tmp_path / "a.pt", lr=0.5, weight_decay=0, betas=(0.9, 0.99), foreach=True)
    b = with_settings(tmp_path / "b.pt", lr=np.float64(0.5), weight_decay=0.0, betas=[0.9, 0.99], foreach=None)
    assert inspector.diff(a, b).verdict.startswith("Identical")
