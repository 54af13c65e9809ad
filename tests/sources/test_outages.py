"""Our failure is not the model's: it ends the job with its cause, gives no verdict, and is not remembered."""

import shutil
import threading

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download

import inspector
from inspector import errors
from tests.fakehub import Handler
from tests.helpers import DATA, assert_same, model_files, randn, sharded, write_all
from tests.sources.test_remote import plain_url

SOUND = {f"layers.{number}.weight": randn(40, 40, seed=number) for number in range(10)}
FILES = model_files(SOUND, {"model_type": "toy"}, shards=2)
SECOND = "model-00002-of-00002.safetensors"
OUTAGES = [503, 403, 401, 404, 429, "drop"]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("inspector.sources.http.client._PAUSES", (0, 0, 0))


def assert_sound(result):
    assert (result.findings, result.coverage) == ((), 1)


@pytest.mark.parametrize("outage", OUTAGES)
@pytest.mark.parametrize("moment", ["headers", "data"])
def test_an_outage_ends_the_job_and_the_same_checkpoint_works_afterwards(hub, publish, tmp_path, outage, moment):
    model, copy = inspector.open(publish(FILES)), write_all(tmp_path, FILES)
    jobs = [inspector.scan, lambda model: inspector.diff(copy, model), lambda model: model["layers.0.weight"].stats()]
    if moment == "data":
        inspector.info(model)
    else:
        jobs += [inspector.info, lambda model: model.listing()]
    hub.outage = {"cdn": outage, "resolve": outage}
    for job in jobs:
        with pytest.raises(errors.SourceError, match="connection" if outage == "drop" else rf"{outage}|rate limit"):
            job(model)
    hub.outage = {}
    assert (len(model.listing().tensors), model.findings, model.config) == (10, (), {"model_type": "toy"})
    assert_sound(inspector.scan(model))
    assert_sound(inspector.diff(copy, model))


@pytest.mark.parametrize("verb", ["scan", "diff", "info", "ls"])
@pytest.mark.parametrize("outage", [503, 403])
def test_the_command_line_ends_with_status_2_and_no_verdict(hub, publish, run, verb, outage):
    hub.outage = {"cdn": outage}
    outcome = run(verb, *(publish(FILES) for _ in range(2 if verb == "diff" else 1)))
    assert (outcome.status, outcome.out, f"HTTP {outage}" in outcome.err) == (2, "", True)


def test_one_refused_shard_of_many_is_no_finding(hub, publish):
    model = inspector.open(publish(FILES))
    hub.faults = [404]
    with pytest.raises(errors.NotFoundError):
        model.listing()
    assert_sound(inspector.scan(model))


def test_a_quantised_weight_is_not_left_unbound_by_an_outage(hub, publish):
    model = inspector.open(publish(DATA / "quantised/bnb-nf4"))
    hub.outage = {"cdn": 404}
    with pytest.raises(errors.NotFoundError):
        model.listing()
    hub.outage = {}
    assert model.listing().tensors == inspector.open(DATA / "quantised/bnb-nf4").listing().tensors


def test_a_large_model_is_given_up_as_soon_as_a_small_one(hub, publish):
    model = inspector.open(publish(model_files({f"t{n}": randn(600, 1000) for n in range(40)})))
    hub.outage = {"cdn": 503}
    with pytest.raises(errors.NetworkError):
        inspector.scan(model)
    assert len({each.range for each in hub.seen("cdn")}) <= 1 + 16


def test_the_first_failure_stops_the_other_threads_but_not_the_job():
    job, started, stopped = inspector.Job(), threading.Event(), threading.Event()

    def work(number):
        if number:
            started.wait(30)
            raise errors.NetworkError("down")
        started.set()
        with pytest.raises(errors.CancelledError):
            for _ in range(3000):
                job.sleep(0.01)
        stopped.set()

    with pytest.raises(errors.NetworkError):
        list(job.map(work, range(2), 2))
    assert stopped.wait(30)
    assert list(job.map(abs, [-1, -2], 2)) == [1, 2]


@pytest.mark.parametrize("headers_read", [False, True])
@pytest.mark.parametrize("change", ["saved again", "cut short", "deleted"])
def test_a_local_file_that_changes_is_not_damaged(tmp_path, headers_read, change):
    model = inspector.open(write_all(tmp_path, FILES))
    if headers_read:
        model.listing()

    class Changing(inspector.Job):
        def phase(self, *arguments, **options):
            (tmp_path / SECOND).unlink(missing_ok=True)
            if change != "deleted":
                (tmp_path / SECOND).write_bytes(FILES[SECOND][: 5000 if change == "cut short" else None])
            return super().phase(*arguments, **options)

    with pytest.raises(errors.ChangedError, match=SECOND):
        inspector.scan(model, job=Changing())
    with pytest.raises(errors.ChangedError, match=SECOND):
        inspector.diff(model, model)


def test_a_shard_that_arrives_later_is_not_still_called_missing(tmp_path):
    model = inspector.open(write_all(tmp_path, {path: data for path, data in FILES.items() if path != SECOND}))
    assert [each.check for each in inspector.scan(model).findings] == ["missing-shard"]
    write_all(tmp_path, {SECOND: FILES[SECOND]})
    with pytest.raises(errors.ChangedError):
        inspector.scan(model)


def test_at_a_plain_url_only_a_shard_that_was_never_there_is_missing(hub, publish):
    name = publish({path: data for path, data in FILES.items() if path != SECOND})
    model = inspector.open(plain_url(hub, name, "model.safetensors.index.json"))
    hub.outage = {"cdn": 403}
    with pytest.raises(errors.NotFoundError, match="403"):
        _ = model.config
    hub.outage = {}
    assert ([each.check for each in model.findings], model.config) == (["missing-shard"], {"model_type": "toy"})
    hub.outage = {"cdn": 404}
    with pytest.raises(errors.ChangedError):
        inspector.scan(model)


@pytest.mark.parametrize(("kind", "headers_read"), [("resolve", False), ("cdn", False), ("cdn", True)])
def test_a_hang_shows_as_retries_and_ends(hub, publish, monkeypatch, kind, headers_read):
    log, files = [], model_files({f"t{n}": randn(600, 1000) for n in range(8)}, shards=2)
    model = inspector.open(publish(files))
    if headers_read:
        model.listing()
    hub.outage = {kind: "hang"}
    with monkeypatch.context() as patch:
        patch.setattr(model.catalog.source._client, "_range_timeout", 0.2)
        patch.setattr(model.catalog.source._client, "_other_timeout", 0.2)
        with pytest.raises(errors.NetworkError, match="timed out"):
            inspector.scan(model, job=inspector.Job(log.append))
    assert any("timed out; retrying" in line for line in log)
    hub.outage = {}
    assert inspector.scan(model).coverage == 1


def test_threads_that_wait_for_a_new_link_share_its_failure(hub, publish, monkeypatch):
    model = inspector.open(publish(model_files({"w": randn(8000, 1000)})))
    monkeypatch.setattr(model.catalog.source._client, "_other_timeout", 0.5)
    hub.epoch, hub.outage = 1, {"resolve": "hang"}
    with pytest.raises(errors.NetworkError, match="timed out"):
        inspector.scan(model)
    assert len(hub.seen("resolve")) <= 1 + 2 * 3


def test_the_hubs_timeout_settings_are_honoured(hub, publish, monkeypatch):
    monkeypatch.setattr("inspector.sources.http.client._SILENT_SECONDS", 0.02)
    name, hub.latency = publish(model_files(SOUND)), 0.3
    variables = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
    for variable in variables:
        monkeypatch.delenv(variable, raising=False)
    for variable in variables:
        with pytest.raises(errors.NetworkError, match=f"timed out.*{variable}"):
            inspector.open(name)
        monkeypatch.setenv(variable, "30")
    assert len(inspector.open(name)) == 10


def test_a_full_temporary_disk_is_no_damage(tmp_path):
    resource = pytest.importorskip("resource")
    np.savez_compressed(tmp_path / "m.npz", w=np.tile(randn(1000).numpy(), (8000, 1)))
    model, limits = inspector.open(tmp_path / "m.npz"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, limits[1]))
    try:
        with pytest.raises(errors.OutputError, match="temporary"):
            inspector.scan(model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert inspector.scan(model).coverage == 1


def test_a_trace_on_the_hub_gets_no_verdict_in_an_outage(hub, publish, run):
    traces = [publish({"pytorch-toy.bin": randn(50).numpy().tobytes()}) for _ in range(2)]
    hub.outage = {"cdn": 503}
    outcome = run("trace", "compare", *traces)
    assert (outcome.status, outcome.out, "HTTP 503" in outcome.err) == (2, "", True)


def cached(hub, name, *paths):
    for path in paths:
        hf_hub_download(name, path, endpoint=hub.endpoint)
    hub.requests.clear()
    return name


def test_a_partly_cached_repo_is_not_judged_by_its_cached_part(hub, publish):
    name = cached(hub, publish(FILES), *FILES.keys() - {SECOND})
    config_only = cached(hub, publish(FILES), "config.json")
    hub.outage = dict.fromkeys(("api", "resolve"), 503)
    with pytest.raises(errors.NetworkError, match="HTTP 503"):
        inspector.open(config_only)
    model = inspector.open(name)
    assert_same(model["layers.0.weight"].torch(), SOUND["layers.0.weight"])
    with pytest.raises(errors.NetworkError, match="HTTP 503"):
        inspector.scan(model)
    hub.outage = {}
    assert_sound(inspector.scan(model))


@pytest.mark.parametrize("cached_by", ["another tool", "us"])
def test_a_repo_cleared_from_the_hubs_cache_is_read_from_the_hub_again(hub, publish, cached_by):
    model = inspector.open(cached(hub, publish(FILES), *(FILES if cached_by == "another tool" else ())))
    tensor = model["layers.0.weight"]
    model.keep_offline(tensor)
    hub.requests.clear()
    assert_same(tensor.torch(), SOUND["layers.0.weight"])
    assert not hub.requests
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert_same(tensor.torch(), SOUND["layers.0.weight"])
    assert_sound(inspector.scan(model))


@pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json", "model-00002-of-00002.safetensors"])
@pytest.mark.parametrize("page", [b"<html>Sign in to this network</html>", b""])
def test_a_login_page_in_place_of_a_file_gives_no_verdict_and_is_not_cached(hub, publish, monkeypatch, run, file, page):
    name, serve = publish(sharded(SOUND, 2) | {"config.json": b"{}"}), Handler.serve

    def intercepted(self, *arguments, **options):
        if self.record.path.endswith(file):
            return self.reply(200, {"Content-Type": "text/html"}, page)
        return serve(self, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Handler, "serve", intercepted)
        outcome = run("scan", name)
        assert (outcome.status, outcome.out) == (2, "")
    assert run("scan", name).status == 0
