import pytest

from inspector.models.training import training_state
from inspector.models.training.training_state import Kind


@pytest.mark.parametrize(
    ("name", "kind", "parameter"),
    [
        ("state.35.exp_avg", Kind.FIRST_MOMENT, "35"),
        ("optimizer_states.0.state.2.step", Kind.STEP, "2"),
        ("app.optim.state.layers.0.q.weight.exp_avg_sq", Kind.SECOND_MOMENT, "layers.0.q.weight"),
        ("state.optimizers.AdamW.state.fc.bias.exp_avg", Kind.FIRST_MOMENT, "fc.bias"),
        ("optimizer.state.ssm.state.weight.momentum_buffer", Kind.MOMENTUM, "ssm.state.weight"),
        ("state.0.__bnb_optimizer_quant_state__.absmax1", Kind.OTHER, "0"),
        ("opt_state.0.nu.Dense_0.kernel", Kind.SECOND_MOMENT, "Dense_0.kernel"),
        ("opt_state.0.count", Kind.STEP, None),
        ("optimizer.opt_state.0.count.value", Kind.STEP, None),
        ("model.layers.2.rngs.key.value", Kind.PROGRESS, None),
        ("optimizer.vars.3", Kind.OTHER, None),
        ("optimizer.param_groups.0.lr", Kind.OTHER, None),
        ("best_val_loss", Kind.PROGRESS, None),
        ("cuda_rng_state.0", Kind.PROGRESS, None),
    ],
)
def test_state_is_known_by_its_name(name, kind, parameter):
    assert training_state.of(name)[:2] == (kind, parameter)


@pytest.mark.parametrize(
    "name",
    [
        "opt.decoder.layers.0.fc1.weight",
        "state.model.fc.weight",
        "state_dict.bn.running_var",
        "state.params.norm.variance",
        "time_step.weight",
        "loss.weight",
        "scheduler.proj.weight",
        "train_state.params.Dense_0.scale",
    ],
)
def test_weights_are_not_state(name):
    assert training_state.of(name) is None
