"""DeepSpeed wrote these files on three ranks. `zero_to_fp32` and the live optimiser say what is in them."""

import math
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import inspector
from inspector.errors import FormatError, NotFoundError
from inspector.formats.split import zero_layout
from tests.formats.split.archived import expected, files, only_finding, unpacked
from tests.helpers import assert_same, assert_windows, write

CASES = ("stage1", "stage2", "round-robin", "aligned", "elastic", "stage3", "sub-groups", "bf16-optimizer")


def rank_file(run, rank, kind="optim", step=2):
    (path,) = (run / f"global_step{step}").glob(f"*zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt")
    return path


@pytest.mark.parametrize("case", CASES)
def test_parameters_and_moments_are_deepspeeds_own(case, tmp_path):
    checkpoint, truth = inspector.open(unpacked("zero", case, tmp_path)), expected("zero", case)
    assert checkpoint.findings == ()
    # `zero_to_fp32` leaves out stage 1's frozen parameters, and takes no BF16 optimiser.
    more = {"stage1": ["frozen"], "bf16-optimizer": ["frozen", "head", "shift", "count"]}.get(case, [])
    assert {name.split(".")[0] for name in checkpoint.keys() - truth.keys()} == set(more)
    for name, values in truth.items():
        # With round robin, the live optimiser hands out other parameters' moments. The next test judges those.
        if case == "round-robin" and name.startswith("optimizer."):
            continue
        found = checkpoint[name].torch()
        assert_same(found.float() if name == "shift" else found, values)
    assert checkpoint.files.shared_storage() == [("embed.weight", "head.weight")]


@pytest.mark.parametrize("case", CASES)
def test_the_moments_explain_the_step_between_two_saves(case, tmp_path):
    run = unpacked("zero", case, tmp_path)
    before, after = inspector.open(run / "global_step1"), inspector.open(run)
    for name in ("embed.weight", "conv.weight", "conv.bias", "norm.weight", "norm.bias", "out.weight", "gain"):
        mean, square = (after[f"optimizer.state.{name}.{key}"].torch() for key in ("exp_avg", "exp_avg_sq"))
        decayed = before[name].torch() * (1 - 0.001 * (mean.ndim > 1))
        step = 0.01 * mean / (1 - 0.9**2) / ((square / (1 - 0.999**2)).sqrt() + 1e-8)
        torch.testing.assert_close(after[name].torch(), decayed - step, atol=1e-6, rtol=0)


@pytest.mark.parametrize("case", ["aligned", "sub-groups"])
def test_windows(case, tmp_path):
    checkpoint, truth = inspector.open(unpacked("zero", case, tmp_path)), expected("zero", case)
    for name in ("conv.weight", "frozen.weight", "optimizer.state.embed.weight.exp_avg_sq"):
        assert_windows(checkpoint[name], truth[name])


@given(st.lists(st.lists(st.integers(0, 5), max_size=3).map(tuple), min_size=1, max_size=5), st.integers(1, 9))
def test_runs_are_where_torch_puts_the_values(shapes, ranks):
    named = {str(number): shape for number, shape in enumerate(shapes)}
    total = sum(map(math.prod, shapes))
    values = torch.arange(total).split(list(map(math.prod, shapes)))

    def dealt(flat, multiple):
        padded = torch.nn.functional.pad(flat, (0, -len(flat) % multiple), value=-1)
        return padded.view(ranks, len(padded) // ranks)

    by_parameter = torch.cat([dealt(each, ranks) for each in values], 1)
    for layout, partitions in (
        (zero_layout.by_group([named], [], ranks, "file"), dealt(torch.arange(total), 2 * ranks)),
        (zero_layout.by_parameter(named, [by_parameter.shape[1]], ranks, "file"), by_parameter),
    ):
        for runs, wanted in zip(layout.runs.values(), values, strict=True):
            found = [partitions[run.rank, run.offset : run.offset + run.length].tolist() for run in runs]
            assert [value for part in found for value in part] == wanted.tolist()


def test_latest_chooses_the_save_unless_weights_lie_beside_it(tmp_path):
    run = unpacked("zero", "stage2", tmp_path)
    assert inspector.info(run).metadata["global_steps"] == 2
    (run / "latest").write_text("global_step1\n")
    torch.save({"state": torch.zeros(3)}, run / "rng_state_0.pth")
    assert inspector.info(run).metadata["optimizer_step"] == 1
    (run / "latest").write_text("global_step3")
    with pytest.raises(NotFoundError, match=r"names the save 'global_step3'.*global_step1"):
        inspector.open(run)
    write(run / "model.safetensors", {"merged": torch.ones(2)})
    checkpoint = inspector.open(run)
    assert list(checkpoint) == ["merged"]
    assert str(run / "global_step2") in [each.source for each in checkpoint.alternatives]


@pytest.mark.parametrize("case", ["stage2", "stage3"])
@pytest.mark.parametrize("rank", [0, 1, 2])
@pytest.mark.parametrize("cut", [False, True])
def test_a_lost_rank_spoils_exactly_its_tensors(case, rank, cut, tmp_path):
    path, truth = rank_file(run := unpacked("zero", case, tmp_path), rank), expected("zero", case)
    path.write_bytes(path.read_bytes()[:-700]) if cut else path.unlink()
    checkpoint, finding = inspector.open(run), only_finding(run)
    assert (finding.check, finding.severity) == ("lost-rank", "error")
    assert path.name in finding.message
    assert finding.others[0] in finding.message
    assert checkpoint.keys() == truth.keys()
    for name in truth.keys() - {"shift"}:
        if name in finding.others:
            with pytest.raises(FormatError, match=path.name):
                checkpoint[name].torch()
        else:
            assert_same(checkpoint[name].torch(), truth[name])


def test_a_slice_that_avoids_the_lost_rank_opens(tmp_path):
    rank_file(run := unpacked("zero", "stage3", tmp_path), 2).unlink()
    assert_same(inspector.open(run)["embed.weight"][:8].torch(), expected("zero", "stage3")["embed.weight"][:8])


def test_lost_model_files(tmp_path):
    rank_file(run := unpacked("zero", "stage3", tmp_path), 2, "model").unlink()
    finding = only_finding(run)
    assert (finding.check, finding.others) == ("lost-rank", ("frozen.weight", "frozen.bias"))
    ((run := unpacked("zero", "stage2", tmp_path)) / "global_step2/mp_rank_00_model_states.pt").unlink()
    assert "mp_rank_00_model_states.pt is missing" in only_finding(run).message


@pytest.mark.parametrize(
    ("case", "kind", "sign"),
    [
        ("stage2", "optim", "optimizer_step is 1"),
        ("elastic", "optim", "optimizer_step is 1"),
        ("stage3", "optim", "optimizer_step is 1"),
        ("stage3", "model", "global_steps is 1"),
    ],
)
def test_a_rank_from_an_earlier_save(case, kind, sign, tmp_path):
    run = unpacked("zero", case, tmp_path)
    shutil.copy(rank_file(run, 0, kind, step=1), stale := rank_file(run, 0, kind))
    finding = only_finding(run)
    assert (finding.check, finding.severity) == ("mixed-saves", "error")
    assert f"{stale.name} is from another save: its {sign}" in finding.message
    with pytest.raises(FormatError, match="another save"):
        inspector.open(run)[finding.others[0]].numpy()


def test_ranks_that_are_renamed_left_over_or_of_another_layout(tmp_path):
    run = unpacked("zero", "stage2", tmp_path)
    shutil.copy(path := rank_file(run, 1), spare := path.with_name(path.name.replace("rank_1", "rank_3")))
    assert f"{spare.name} is left over: the save had 3 ranks" in only_finding(run).message
    spare.replace(rank_file(run, 0))
    assert "was written by rank 1" in only_finding(run).message
    shutil.copy(rank_file(unpacked("zero", "aligned", tmp_path), 1), rank_file(unpacked("zero", "stage2", tmp_path), 1))
    assert only_finding(run).check == "mixed-saves"


def test_a_lone_piece_is_never_green(tmp_path, run):
    path = rank_file(folder := unpacked("zero", "stage2", tmp_path), 0)
    for source in (path, write(tmp_path / "alone" / path.name, path.read_bytes())):
        assert "lone-piece" in [each.check for each in inspector.open(source).findings]
        assert "Healthy" not in run("scan", source).out
    assert inspector.open(folder / "global_step2/mp_rank_00_model_states.pt").findings == ()


def test_what_is_not_put_together_says_so(tmp_path, run):
    finding = only_finding(pipeline := unpacked("zero", "pipeline", tmp_path))
    assert finding.check == "unjoined-pieces"
    assert "pipeline parallel" in finding.message
    assert "layer_01-model_states.weight" in inspector.open(pipeline)
    assert "Healthy" not in run("scan", pipeline).out
    for added, why in (
        ("layer_0_expert_0_mp_rank_00_model_states.pt", "experts"),
        ("mp_rank_01_model_states.pt", "tensor or pipeline"),
        ("zero/gain/fp32.pt", "universal"),
    ):
        save = unpacked("zero", "stage1", tmp_path / why) / "global_step2"
        write(save / added, (save / "mp_rank_00_model_states.pt").read_bytes())
        assert why in only_finding(save).message


def test_a_save_without_zero_is_a_plain_file(tmp_path):
    checkpoint = inspector.open(unpacked("zero", "stage0", tmp_path))
    assert_same(checkpoint["module.conv.weight"].torch(), expected("zero", "stage0")["conv.weight"])


def test_verbs_on_the_hub(publish, tmp_path, run):
    repo, truth = publish(files("zero", "sub-groups")), expected("zero", "sub-groups")
    merged = write(tmp_path / "merged.safetensors", truth)
    assert {pair["verdict"] for pair in run("diff", repo, merged, "--json").json["pairs"]} == {"identical"}
    assert run("scan", repo).status == 0
