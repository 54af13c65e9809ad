"""Buckets, against moto on loopback. tests/conftest.py switches the instance-metadata lookup off."""

import sys
import threading
import time
import traceback
from contextlib import ExitStack

import botocore.session
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save
from werkzeug.wrappers import Response

import inspector
from inspector import errors
from inspector.core.job import Job
from inspector.engine.cluster import packing
from inspector.sources import open_source
from inspector.sources.access import Access
from inspector.sources.cloud import address, aws
from inspector.sources.cloud.address import CloudAddress
from inspector.sources.cloud.stamps import Stamp, files_in_state, state_of
from tests.helpers import DATA, as_json, assert_same, assert_stats, randn, sharded, write_all
from tests.s3server import KEY, SECRET, TOKEN, S3Server, refusal

TENSORS = {f"layers.{number}.weight": randn(200, 300, seed=number) for number in range(4)}
NAME = "layers.2.weight"
FILE = {"run/model.safetensors": save(TENSORS)}
OTHER = save({name: -tensor for name, tensor in TENSORS.items()})
AWS_KEYS = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_SESSION_TOKEN": TOKEN}


@pytest.fixture(scope="module")
def server():
    started = S3Server()
    yield started
    started.close()


@pytest.fixture
def s3(server, monkeypatch):
    server.reset()
    endpoints = dict.fromkeys(("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"), server.endpoint)
    for name, value in (AWS_KEYS | endpoints).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("inspector.sources.http.client._PAUSES", (0.001,) * 5)
    return server


@pytest.fixture
def signed_out(s3, monkeypatch):
    for name in AWS_KEYS:
        monkeypatch.delenv(name)


def failure(kind, action, *arguments):
    """The message, once it is certain that no part of the error holds a secret."""
    with pytest.raises(kind) as caught:
        action(*arguments)
    error = caught.value
    assert "hushhush" not in "".join(traceback.format_exception(type(error), error, None)).lower()
    return str(error)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://b", CloudAddress("s3", "b")),
        ("S3A://b/run 1/a%20b#c?/", CloudAddress("s3", "b", "run 1/a%20b#c?")),
        ("s3://b/lr=1/m.pt?versionId=a%2Bb%2Fc", CloudAddress("s3", "b", "lr=1/m.pt", "a+b/c")),
        ("gs://b.c/m.pt#1700000000000000", CloudAddress("gs", "b.c", "m.pt", "1700000000000000")),
        ("abfss://c@acct.dfs.core.windows.net/m.pt", CloudAddress("az", "c", "m.pt", account="acct")),
    ],
)
def test_addresses(text, expected):
    assert address.parse(text) == expected == address.parse(expected.of(expected.key, expected.version))


@pytest.mark.parametrize(
    "text",
    ["s3://", "s3://key:hushhush@b/m", "s3://key:hushhush/x@b/m", "az://c/m?sv=1&sig=hushhush", "gs://b/a/../hushhush"],
)
def test_a_malformed_address_is_not_quoted(s3, text):
    failure(errors.SourceError, inspector.open, text)
    assert not s3.seen


@pytest.mark.parametrize("folder", ["run", "a run/lr=1e-4+é%20#[1]"])
def test_a_slice_of_a_sharded_folder_reads_only_its_bytes(s3, folder):
    bucket = s3.add({f"{folder}/{name}": content for name, content in sharded(TENSORS, 2).items()})
    checkpoint = inspector.open(f"s3://{bucket}/{folder}/")
    assert (list(checkpoint), checkpoint.source) == (list(TENSORS), f"s3://{bucket}/{folder}")
    tensor = checkpoint[NAME]
    before = s3.sent
    assert_same(tensor[100:110].torch(), TENSORS[NAME][100:110])
    assert s3.sent - before == 10 * 300 * 4
    assert checkpoint.bytes_read == s3.sent


def test_a_real_model_is_judged_as_on_disk(s3):
    folder = DATA / "conversion/llama"
    bucket = s3.add({path.name: path.read_bytes() for path in folder.iterdir()})
    remote, local = inspector.scan(f"s3://{bucket}"), inspector.scan(folder)
    assert (remote.tensors, remote.findings, remote.checked) == (local.tensors, local.findings, local.checked)


def test_a_run_folder_lists_as_on_disk(s3, tmp_path):
    names = ["c-1/m.pt", "c-1/.metadata", "c-1/._m.pt", "c-10/deep/m.pt", ".cache/x.pt", "state.json"]
    files = {name: name.encode() for name in names}
    bucket = s3.add({f"run/{name}": content for name, content in files.items()} | {"run/c-1/": b"", "run2/x": b"x"})
    remote, local = (open_source(each, Access(), Job()) for each in (f"s3://{bucket}/run", write_all(tmp_path, files)))
    for folder in ("", "c-1", "c-10", "none"):
        for deep in (False, True):
            assert remote.listing(folder, deep=deep) == local.listing(folder, deep=deep)
    assert [each.method for each in s3.seen] == ["HEAD", "GET", "HEAD"]
    assert remote.address("c-1") == f"s3://{bucket}/run/c-1"


def test_too_many_files(s3, monkeypatch):
    monkeypatch.setattr("inspector.sources.cloud.bucket.MOST_FILES", 2)
    bucket = s3.add(dict.fromkeys("abc", b"x"))
    assert "more than 2 files" in failure(errors.SourceError, inspector.open, f"s3://{bucket}")


def test_a_lost_shard_is_a_finding(s3):
    files = sharded(TENSORS, 2)
    del files["model-00002-of-00002.safetensors"]
    findings = inspector.scan(f"s3://{s3.add(files)}").findings
    assert any(each.severity == "error" and "00002-of" in each.message for each in findings)


@pytest.mark.parametrize("change", ["overwritten", "deleted", "unnoticed by the server"])
def test_a_changed_object(s3, change):
    bucket = s3.add(FILE)
    tensor = inspector.open(f"s3://{bucket}/run")[NAME]
    if change == "deleted":
        s3.client.delete_object(Bucket=bucket, Key="run/model.safetensors")
    else:
        s3.client.put_object(Bucket=bucket, Key="run/model.safetensors", Body=OTHER)
    if change == "unnoticed by the server":
        s3.meddle = lambda request, answer: request.environ.pop("HTTP_IF_MATCH") and answer()
    failure(errors.ChangedError, tensor.torch)


def test_a_result_names_the_version_that_opens_the_same_bytes(s3):
    bucket = s3.add(FILE, versioned=True)
    plain = f"s3://{bucket}/run/model.safetensors"
    version = s3.client.head_object(Bucket=bucket, Key="run/model.safetensors")["VersionId"]
    pinned = inspector.scan(plain).source
    assert pinned == f"{plain}?versionId={version}"
    s3.client.put_object(Bucket=bucket, Key="run/model.safetensors", Body=OTHER)
    assert_same(inspector.open(pinned)[NAME].torch(), TENSORS[NAME])
    assert_stats(inspector.open(plain)[NAME].stats(), -TENSORS[NAME])
    failure(errors.RevisionError, inspector.open, f"{plain}?versionId=gone")


@pytest.mark.parametrize("named", ["run", "run/model.safetensors.index.json"])
def test_a_sharded_result_names_the_state_that_opens_the_same_bytes(s3, named):
    old, new = sharded(TENSORS, 2), sharded({name: -tensor for name, tensor in TENSORS.items()}, 2)
    bucket = s3.add({f"run/{name}": data for name, data in (old | {"notes.txt": b"a"}).items()}, versioned=True)
    pinned = inspector.open(f"s3://{bucket}/{named}").source
    assert inspector.open(pinned).source == pinned
    assert not any("versions" in each.query for each in s3.seen)
    time.sleep(1)  # S3 dates its versions by the second.
    for name, content in new.items():
        s3.client.put_object(Bucket=bucket, Key=f"run/{name}", Body=content)
    s3.client.delete_object(Bucket=bucket, Key="run/model.safetensors.index.json")
    again = inspector.open(pinned)
    assert again.source == pinned
    shard = again.files.source.address("model-00002-of-00002.safetensors")
    assert_same(inspector.open(shard)[NAME].torch(), TENSORS[NAME])
    assert_same(again[NAME].torch(), TENSORS[NAME])
    assert_same(inspector.open(f"s3://{bucket}/run")[NAME].torch(), -TENSORS[NAME])
    s3.meddle = lambda request, answer: refusal(403, "AccessDenied") if "versions" in request.args else answer()
    assert "earlier versions" in failure(errors.CredentialsError, inspector.open, pinned)
    s3.reset()
    oldest = s3.client.list_object_versions(Bucket=bucket, Prefix="run/model-00002")["Versions"][-1]
    s3.client.delete_object(Bucket=bucket, Key=oldest["Key"], VersionId=oldest["VersionId"])
    assert "no longer has" in failure(errors.RevisionError, inspector.open, pinned)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 3)), min_size=1), st.data())
def test_every_state_of_a_folder_is_found_in_its_history(writes, data):
    history = [(path, Stamp(1, str(content), 0, None) if content else None) for path, content in writes]
    then = dict(history[: data.draw(st.integers(1, len(history)))])
    files = {path: stamp for path, stamp in then.items() if stamp}
    assert files_in_state(state_of(files), history) == files
    assert files_in_state(state_of(files | {"d": Stamp(1, "1", 0, None)}), history) is None


def test_the_cache_serves_the_same_object_only_and_holds_no_secret(s3, isolated):
    bucket = s3.add(FILE)
    first, second = inspector.scan(f"s3://{bucket}/run"), inspector.scan(f"s3://{bucket}/run")
    assert (second.tensors, second.bytes_read) == (first.tensors, 1)
    assert not [path for path in isolated.rglob("*") if path.is_file() and b"hushhush" in path.read_bytes().lower()]
    s3.meddle = lambda request, answer: refusal(403, "AccessDenied") if request.range else answer()
    failure(errors.CredentialsError, inspector.scan, f"s3://{bucket}/run")
    s3.reset()
    s3.client.put_object(Bucket=bucket, Key="run/model.safetensors", Body=OTHER)
    assert inspector.scan(f"s3://{bucket}/run").bytes_read >= len(OTHER)


def test_debug_logs_hold_no_secret(s3, caplog):
    bucket = s3.add(FILE, versioned=True)
    pinned = inspector.scan(f"s3://{bucket}/run").sources
    s3.client.put_object(Bucket=bucket, Key="run/model.safetensors", Body=OTHER)
    with caplog.at_level("DEBUG"):
        assert_same(inspector.open(pinned)[NAME].torch(), TENSORS[NAME])
        assert "hushhush" not in caplog.text.lower()
        s3.client.list_buckets()
    assert KEY in caplog.text, "the user's own calls are logged as before"


def test_a_budget_holds(s3):
    result = inspector.scan(f"s3://{s3.add(FILE)}/run", budget="400KB")
    assert 100_000 < result.bytes_read == s3.sent <= 400_000


def test_failures_are_retried_and_a_dropped_reply_is_resumed(s3):
    tensor = inspector.open(f"s3://{s3.add({'m.safetensors': save({'w': (wanted := randn(600, 500))})})}")["w"]
    troubles, starts = [refusal(503, "SlowDown"), "drop", refusal(500, "InternalError")], []

    def meddle(request, answer):
        starts.append(request.range.ranges[0][0])
        trouble = troubles.pop(0) if troubles else answer()
        if trouble == "drop":
            trouble = answer()
            trouble.response = [trouble.get_data()[:700_000]]
        return trouble

    s3.meddle = meddle
    assert_same(tensor.torch(), wanted)
    assert starts[0] == starts[1] < starts[2] == starts[3]


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (500, "InternalError", "failing with HTTP 500"),
        (503, "SlowDown", "limiting requests"),
        (403, "AccessDenied", "is denied to the AWS keys in the environment"),
        (400, "ExpiredToken", "rejects the AWS keys"),
        (403, "InvalidObjectState", "is archived"),
        (200, "ALoginPage", "does not answer as an object store"),
    ],
)
def test_an_outage_is_no_finding(s3, run, status, code, said):
    bucket = s3.add(sharded(TENSORS, 2))
    s3.meddle = lambda request, answer: refusal(status, code) if "00002-of" in request.path else answer()
    outcome = run("scan", f"s3://{bucket}")
    assert (outcome.status, outcome.out) == (2, "")
    assert said in " ".join(outcome.err.split())
    assert "hushhush" not in outcome.err.lower()


def test_a_scan_resumes_after_an_outage(s3):
    # 3 MB each, so that they are not fetched as one batch.
    bucket = s3.add(sharded({f"w{number}": randn(750, 1000, seed=number) for number in range(2)}, 2))
    job = Job()
    job.most_workers = 1

    def meddle(request, answer):
        is_data = "00002-of" in request.path and request.range.ranges[0][1] > 100_000
        return refusal(500, "InternalError") if is_data else answer()

    s3.meddle = lambda request, answer: meddle(request, answer) if request.range else answer()
    failure(errors.NetworkError, lambda: inspector.scan(f"s3://{bucket}", job=job))
    s3.reset()
    result = inspector.scan(f"s3://{bucket}")
    assert result.coverage == 1
    assert 3e6 <= result.bytes_read < 3.1e6


def test_a_silent_server_is_given_up(s3, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    released = threading.Event()
    s3.meddle = lambda request, answer: (released.wait(30), Response(status=500))[-1]
    assert "timed out" in failure(errors.NetworkError, inspector.open, "s3://runs/run")
    released.set()


def test_a_silent_server_does_not_hold_up_a_stop(s3):
    job, released = Job(), threading.Event()
    s3.meddle = lambda request, answer: (job.cancel(), released.wait(10), Response(status=500))[-1]
    started = time.monotonic()
    with pytest.raises(errors.CancelledError):
        inspector.open("s3://runs/run", job=job)
    assert time.monotonic() - started < 8
    released.set()


def test_what_is_not_there(s3):
    assert "no bucket nowhere" in failure(errors.NotFoundError, inspector.open, "s3://nowhere/run")
    assert "no file or folder at" in failure(errors.NotFoundError, inspector.open, f"s3://{s3.add(FILE)}/ru")


def test_files_that_may_be_read_but_not_listed(s3):
    bucket = s3.add(sharded(TENSORS, 2))

    def meddle(request, answer):
        reply = answer()
        return refusal(403, "AccessDenied") if "list-type" in request.args or reply.status_code == 404 else reply

    s3.meddle = meddle
    result = inspector.scan(f"s3://{bucket}/model.safetensors.index.json")
    assert (len(result.tensors), result.coverage) == (4, 1)
    assert "may list" in failure(errors.CredentialsError, inspector.open, f"s3://{bucket}")


def test_a_bucket_in_another_region(s3):
    bucket = s3.add(FILE)
    moved = refusal(301, "PermanentRedirect", x_amz_bucket_region="eu-north-1")
    s3.meddle = lambda request, answer: (
        answer() if "/eu-north-1/" in request.headers.get("Authorization", "") else moved
    )
    assert_same(inspector.open(f"s3://{bucket}/run")[NAME].torch(), TENSORS[NAME])


def test_a_profile_gives_keys_region_and_endpoint(s3, signed_out, tmp_path, monkeypatch):
    bucket = s3.add(FILE)
    (tmp_path / "config").write_text(f"[profile r2]\nregion = auto\nendpoint_url = {s3.endpoint}\n")
    (tmp_path / "keys").write_text(f"[r2]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "r3")
    assert "no AWS profile 'r3'" in failure(errors.CredentialsError, inspector.open, f"s3://{bucket}")
    monkeypatch.setenv("AWS_PROFILE", "r2")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert aws._place(botocore.session.Session(), bucket).endpoint == f"{s3.endpoint}/{bucket}"
    assert list(inspector.open(f"s3://{bucket}")) == list(TENSORS)
    assert all(KEY in each.headers["Authorization"] and "/auto/s3" in each.headers["Authorization"] for each in s3.seen)


def test_a_public_bucket_needs_no_credentials(s3, signed_out):
    assert_same(inspector.open(f"s3://{s3.add(FILE, public=True)}/run")[NAME].torch(), TENSORS[NAME])
    assert not any("Authorization" in each.headers for each in s3.seen)


@pytest.mark.parametrize("source", ["s3://runs/m", "gs://runs/m", "az://runs@acct/m"])
def test_without_credentials_no_metadata_service_is_asked(s3, signed_out, monkeypatch, source):
    """Each cloud's machine is announced, with its metadata service at our own server."""
    for name in ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT", "AWS_CONTAINER_CREDENTIALS_FULL_URI"):
        monkeypatch.setenv(name, f"{s3.endpoint}/metadata")
    for name in ("IDENTITY_ENDPOINT", "AZURE_MSI_ENDPOINT"):
        monkeypatch.setenv(name, f"{s3.endpoint}/metadata")
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, s3.endpoint.removeprefix("http://"))
    s3.meddle = lambda request, answer: refusal(403, "AccessDenied")
    assert "no credentials are in use" in failure(errors.CredentialsError, inspector.open, source)
    assert {each.path.split("/")[1] for each in s3.seen} == {"runs"}


@pytest.mark.parametrize(
    ("source", "name", "value", "sent"),
    [
        ("gs://runs/m", "GOOGLE_BEARER_TOKEN", "hushhush", "Bearer hushhush"),
        ("az://runs@acct/m", "AZURE_STORAGE_SAS_TOKEN", "?sv=1&sig=hushhush", "sig=hushhush"),
        ("az://runs/m", "AZURE_STORAGE_CONNECTION_STRING", "AccountName=acct;AccountKey=hushhush", "SharedKey acct:"),
    ],
)
def test_the_other_clouds_credentials_reach_the_server_and_no_message(s3, monkeypatch, source, name, value, sent):
    monkeypatch.setenv(name, value)
    s3.meddle = lambda request, answer: refusal(500, "InternalError")
    log = []
    failure(errors.NetworkError, lambda: inspector.open(source, job=Job(log.append)))
    assert sent in repr(s3.seen[0])
    assert log
    assert "hushhush" not in "".join(log)


@pytest.mark.parametrize(
    ("source", "name", "value"),
    [
        ("s3://runs", "AWS_SESSION_TOKEN", "hush\nhushhush"),
        ("s3://runs", "AWS_ENDPOINT_URL", "http://me:hushhush@127.0.0.1:1"),
        ("gs://runs", "GOOGLE_SERVICE_ACCOUNT_KEY", '{"private_key": ["hushhush"]}'),
        ("az://runs@acct", "AZURE_STORAGE_KEY", "hushhush!"),
    ],
)
def test_malformed_settings(s3, monkeypatch, capfd, source, name, value):
    monkeypatch.setenv(name, value)
    failure((errors.CredentialsError, errors.UsageError), inspector.open, source)
    assert (s3.seen, capfd.readouterr().err) == ([], "")


def test_a_packed_tensor_holds_no_credentials_and_reads_elsewhere(s3, monkeypatch):
    packed = packing.pack(inspector.open(f"s3://{s3.add(FILE)}/run")[NAME])
    assert b"hushhush" not in packed.lower()
    with ExitStack() as stack:
        assert_same(packing.unpack(packed, Job(), stack).torch(), TENSORS[NAME])


@pytest.mark.parametrize("source", ["s3://runs/m", " 'GS://runs/m' ", "az://runs@acct/m", "s3://a:b@c"])
def test_a_public_server_refuses_before_it_looks_for_credentials(s3, monkeypatch, source):
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert "public server" in failure(errors.SourceError, open_source, source, Access(public=True), Job())
    assert not s3.seen


def test_an_adapter_cannot_point_at_a_bucket(s3, tmp_path):
    config = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 2,
        "target_modules": ["q"],
        "base_model_name_or_path": f"s3://{s3.add(FILE)}/run",
    }
    factors = {"base_model.model.q.lora_A.weight": randn(2, 8), "base_model.model.q.lora_B.weight": randn(8, 2)}
    write_all(tmp_path, {"adapter_config.json": as_json(config), "adapter_model.safetensors": factors})
    result = inspector.check(tmp_path)
    loading = next(each for each in result.checked if each.aspect == "loading")
    assert (loading.status, s3.seen) == ("skipped", []), result.findings


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert 'pip install ".[cloud]"' in failure(errors.UsageError, inspector.open, "gs://runs/m")
