"""A run whose steps are split over ranks, packed, or in a bucket."""

import io
import tarfile

import pytest
import torch.distributed.checkpoint as dcp
from safetensors.torch import save

import inspector
from inspector.core.job import Job
from inspector.errors import QuotaError, SourceError
from inspector.operations.history import follower
from inspector.operations.history.reading import Options
from inspector.sources.access import Access
from tests.formats.split.archived import unpacked
from tests.operations.test_history import UP, labels, onset, saved, walk
from tests.sources.test_cloud import s3, server  # noqa: F401


def blown_up():
    states = walk(5, width=16)
    states[4][UP] = states[4][UP] * 9
    return states


def test_deepspeeds_steps(tmp_path):
    run = unpacked("zero", "aligned", tmp_path)
    result = inspector.history(run)
    assert labels(result) == ["global_step1", "global_step2"]
    before, after = (inspector.open(run / label)["out.weight"].torch().double() for label in labels(result))
    track = next(each for each in result.tensors if each.name == "out.weight")
    assert track.update[1] == pytest.approx((after - before).norm().item())
    assert not result.findings


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torchs_distributed_steps_with_the_newest_unfinished(tmp_path):
    states = blown_up()
    for number, state in enumerate([*states, states[0]], 1):
        dcp.save(state, checkpoint_id=tmp_path / f"step-{number}", no_dist=True)
    (tmp_path / "step-6/.metadata").unlink()
    result = inspector.history(tmp_path)
    assert onset(result) == ("step-5", UP, "leaves-trend")
    assert [bool(step.problem) for step in result.steps] == [False] * 5 + [True]
    assert labels(inspector.history(tmp_path / "step-1")) == ["step-1"]


def test_a_tar_for_each_step(tmp_path):
    for number, state in enumerate(blown_up(), 1):
        with tarfile.open(tmp_path / f"step-{number}.tar", "w") as archive:
            member = tarfile.TarInfo("model.safetensors")
            member.size = len(content := save(state))
            archive.addfile(member, io.BytesIO(content))
    assert onset(inspector.history(tmp_path)) == ("step-5.tar", UP, "leaves-trend")


def test_a_bucket(s3):  # noqa: F811
    bucket = s3.add({f"run/checkpoint-{n}/model.safetensors": save(each) for n, each in enumerate(blown_up(), 1)})
    assert onset(inspector.history(f"s3://{bucket}/run")) == ("checkpoint-5", UP, "leaves-trend")
    assert inspector.history(f"s3://{bucket}/run").bytes_read < 100


def test_steps_keep_the_state_of_a_versioned_bucket(s3, run):  # noqa: F811
    files = {f"run/model_{n}/model.safetensors": save(each) for n, each in enumerate(blown_up()[2:], 1)}
    bucket = s3.add(files, versioned=True)
    sources = [step["source"] for step in run("history", f"s3://{bucket}/run", "--json").json["steps"]]
    assert all("?state=" in source for source in sources)
    s3.client.put_object(Bucket=bucket, Key="run/model_3/model.safetensors", Body=save(walk(1, width=16)[0]))
    again = inspector.history(sources[::-1])
    assert [step.source for step in again.steps] == sources
    assert onset(again) == ("model_3", UP, "leaves-trend")


def test_a_public_server_keeps_its_limits(tmp_path, publish):
    repo, job = publish(saved(tmp_path, walk(5, width=128))), Job()
    with pytest.raises(SourceError, match="public server"):
        follower.follow([str(tmp_path)], None, False, Options(), Access(public=True), job)
    job.ceiling = 2_000_000
    with pytest.raises(QuotaError):
        follower.follow([repo], None, False, Options(), Access(public=True), job)
    assert job.bytes_read < 100_000
