import io
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import save

import inspector
from inspector import errors
from inspector.engine.cluster import spreading
from inspector.engine.cluster.worker import Parcel
from inspector.engine.reducer import Planned
from tests.appserver import free_port
from tests.daskcluster import running_cluster
from tests.helpers import DATA, model_files, randn, write
from tests.s3server import S3Server
from tests.web.browser.steps import transfer_ended, wait_until

LARGE = model_files({f"layers.{number}.weight": randn(500, 600, seed=number) for number in range(16)}, shards=2)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("dask"), 3) as connected:
        yield connected


def same(first, second):
    return replace(first, bytes_read=0) == replace(second, bytes_read=0)


def once_bytes_flow(hub, act):
    before = hub.sent
    thread = threading.Thread(target=lambda: (wait_until(lambda: hub.sent > before + 3_000_000), act()))
    thread.start()
    return thread


@pytest.mark.parametrize(
    "source", ["demo-damaged", DATA / "quantised/bnb-nf4", DATA / "conversion/llama-q4_k_m.gguf"], ids=str
)
def test_a_scan_equals_the_local_one(client, source):
    assert same(inspector.scan(source, client=client), inspector.scan(source))


def test_a_diff_equals_the_local_one(client, publish, run, monkeypatch):
    monkeypatch.setenv("INSPECTOR_CACHE_MB", "0")
    sides = publish(DATA / "conversion/llama"), publish({"m.gguf": DATA / "conversion/llama-q4_k_m.gguf"})
    assert (
        run("diff", *sides, "--scheduler", client.address, "--json").json["pairs"]
        == run("diff", *sides, "--json").json["pairs"]
    )


def test_workers_do_the_reading_within_the_budget_and_show_no_token(client, publish, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_alice")
    monkeypatch.setattr("inspector.operations.scan.profile.Profiler.examine", None)
    result = inspector.scan(publish(LARGE, private=True, readers=("alice",)), budget="9MB", client=client)
    assert 7e6 < result.bytes_read == hub.sent <= 9e6
    seen = client.run_on_scheduler(lambda dask_scheduler: repr(dask_scheduler.transition_log))
    assert "inspector-" in seen
    assert "hf_alice" not in seen + client.log.read_text() + repr(Parcel(b"hf_alice", None, ""))


@pytest.mark.parametrize("verb", [inspector.scan, inspector.diff])
def test_progress_moves_within_a_task_and_what_was_finished_outlasts_a_stop(client, publish, hub, verb):
    # Each worker's one task has a tensor of 0.2 MB, which finishes long before the two of 4 MB after it.
    sides = [
        publish(model_files({f"t{n}": randn(1040 if n % 3 else 50, 1000, seed=n + 9 * side) for n in range(9)}))
        for side in range(1 if verb is inspector.scan else 2)
    ]
    job, total = inspector.Job(), len(sides) * 25_560_000
    hub.connection_rate = 1_000_000
    stopper = threading.Thread(target=lambda: (wait_until(lambda: job.bytes_read > 12e6), job.cancel()))
    stopper.start()
    with pytest.raises(errors.CancelledError):
        verb(*sides, client=client, job=job)
    stopper.join()
    wait_until(lambda: transfer_ended(hub))
    assert hub.sent < 0.9 * total
    hub.connection_rate = None
    resumed = verb(*sides, client=client)
    assert (resumed.coverage, resumed.bytes_read < total - 190_000) == (1, True)


def test_an_outage_ends_the_job_and_the_workers_retries_are_shown(client, publish, hub):
    model, log = inspector.open(publish(LARGE)), []
    model.listing()
    hub.outage = {"cdn": 403}
    with pytest.raises(errors.NotFoundError, match="HTTP 403"):
        inspector.scan(model, client=client)
    hub.outage = {}
    wait_until(lambda: not any(client.processing().values()) and transfer_ended(hub))
    hub.faults = [503] * 3
    result = inspector.scan(model, client=client, job=inspector.Job(on_warning=log.append))
    assert (result.findings, result.coverage) == ((), 1)
    assert "HTTP 503; retrying" in log[0]


def test_all_tasks_of_a_diff_use_the_same_arithmetic(client, tmp_path, monkeypatch):
    monkeypatch.setattr("inspector.operations.diff.values.streaming._WORTH_COMPILING", 1_000_000)
    a, b = (write(tmp_path / str(side), {f"t{n}": randn(500, 600, seed=n + side) for n in range(6)}) for side in (0, 9))
    assert same(inspector.diff(a, b, client=client), inspector.diff(a, b))


@pytest.mark.parametrize("what", ["an open file", "compressed data"])
def test_what_only_this_process_can_read_is_read_here_with_a_warning(client, tmp_path, what):
    np.savez_compressed(tmp_path / "m.npz", v=np.arange(9.0), w=np.arange(9.0))
    source = tmp_path / "m.npz" if "data" in what else io.BufferedReader(io.BytesIO(save({"w": randn(9)})))
    log = []
    assert inspector.scan(source, client=client, job=inspector.Job(on_warning=log.append)).coverage == 1
    assert [what in line for line in log] == [True]


def test_a_shard_in_our_hub_cache_is_read_by_the_workers(client, publish, hub, monkeypatch):
    model = inspector.open(publish(model_files({"w": randn(500, 600)})))
    model.keep_offline(model["w"])
    expected, before = inspector.scan(model), hub.sent
    monkeypatch.setattr("inspector.operations.scan.profile.Profiler.examine", None)
    assert inspector.scan(model, client=client).tensors == expected.tensors
    assert hub.sent - before >= 4 * 500 * 600


def test_what_cannot_be_pickled_for_another_reason_is_an_error(client, tmp_path):
    model = inspector.open(write(tmp_path / "m", {"w": randn(9)}))
    with pytest.raises(errors.UsageError, match="cannot be sent"):
        list(spreading.spread(threading.local(), [Planned(0, model["w"], 1.0, 36)], inspector.Job(), client))


@pytest.mark.parametrize("case", sorted(DATA.glob("*/*.expected.npz")), ids=lambda path: path.name.split(".")[0])
def test_every_layout_goes_to_the_workers(client, case, monkeypatch):
    folder = case.with_name(case.name.split(".")[0])
    expected = inspector.diff(folder, folder)
    monkeypatch.setattr("inspector.operations.diff.values.streaming.Differencer.examine", None)
    assert same(inspector.diff(folder, folder, client=client), expected)


def test_a_path_that_a_worker_lacks(client, tmp_path, monkeypatch):
    path, pack = write(tmp_path / "m", {"w": randn(9)}), spreading.pack
    monkeypatch.setattr(spreading, "pack", lambda content: (pack(content), path.unlink())[0])
    with pytest.raises(errors.SourceError, match="worker does not have"):
        inspector.scan(path, client=client)


def test_workers_read_a_bucket_at_the_clients_endpoint(client, monkeypatch):
    monkeypatch.setenv("INSPECTOR_CACHE_MB", "0")
    with closing(S3Server()) as s3:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
        source = f"s3://{s3.add(model_files({f't{n}': randn(90, 90, seed=n) for n in range(4)}), public=True)}"
        expected = inspector.scan(source)
        monkeypatch.setattr("inspector.operations.scan.profile.Profiler.examine", None)
        assert same(inspector.scan(source, client=client), expected)


def test_an_unreachable_scheduler(run, monkeypatch):
    monkeypatch.setattr(spreading, "_CONNECT_SECONDS", 1)
    outcome = run("scan", "demo", "--scheduler", f"tcp://127.0.0.1:{free_port()}")
    assert (outcome.status, "No Dask scheduler answers" in outcome.err) == (2, True)


def test_a_killed_worker_changes_nothing(client, publish, hub):
    expected = inspector.scan(publish(LARGE))
    hub.connection_rate = 3_000_000
    killer = once_bytes_flow(hub, client.processes[0].kill)
    result = inspector.scan(publish(LARGE), client=client)
    killer.join()
    assert (result.tensors, result.findings, result.coverage) == (expected.tensors, expected.findings, 1)
    assert len(client.nthreads()) == 2
