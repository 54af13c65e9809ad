import socket
import threading
import time
from pathlib import Path
from urllib.parse import quote

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from safetensors.torch import save

import inspector
from inspector import errors
from inspector.checkpoint.checkpoint import Checkpoint
from inspector.sources.access import Access
from inspector.sources.cache import Cache
from tests.helpers import assert_same, assert_stats, randn, sharded

TENSORS = {"big": randn(3000, 1024), "small": randn(8, 8, seed=1), "other": randn(64, 64, seed=2)}
SINGLE = {"model.safetensors": save(TENSORS)}
SHARDED = {**sharded(TENSORS, 3), "config.json": b'{"model_type": "toy"}'}


def plain_url(hub, name, path="model.safetensors"):
    return f"{hub.cdn}/plain/{quote(name, safe='')}/{hub.repos[name].refs['main']}/{path}"


def open_public(source, token=None, **options):
    return Checkpoint.open(source, Access(token, public=True, **options), inspector.Job())


def test_one_tensor_costs_its_bytes_and_touches_its_shard_only(hub, publish):
    model = inspector.open(publish(SHARDED))
    assert sorted(model) == sorted(TENSORS)
    assert not hub.seen("resolve", ".safetensors") or all("index" in each.path for each in hub.seen("resolve"))
    assert_same(model["big"].torch(), TENSORS["big"])
    assert [each.range for each in hub.seen("resolve", "-of-")] == [None]
    assert len(hub.seen("cdn", "00001-of")) == len(hub.seen("cdn")) > 2
    assert model.bytes_read == hub.sent < TENSORS["big"].nbytes + 50_000


def test_slices_read_their_rows_over_reused_connections(hub, publish):
    tensor = inspector.open(publish(SINGLE))["big"]
    for key, requests, most in [(slice(100, 110), 1, 10), (slice(None, None, 500), 6, 6), (slice(0, 20, 2), 1, 19)]:
        hub.requests.clear()
        assert_same(tensor[key].torch(), TENSORS["big"][key])
        assert (len(hub.requests), hub.sent) == (requests, most * 4096)
    hub.requests.clear()
    for row in range(20):
        tensor[row].numpy()
    assert len({each.connection for each in hub.requests}) <= 6


def test_the_commit_stays_pinned(hub, publish):
    name = publish(SHARDED)
    model = inspector.open(name)
    hub.add(name, sharded({key: value + 1 for key, value in TENSORS.items()}, 3))
    assert_same(model["small"].torch(), TENSORS["small"])
    assert_same(inspector.open(model.source)["small"].torch(), TENSORS["small"])
    assert_same(inspector.open(name)["small"].torch(), TENSORS["small"] + 1)


@pytest.mark.parametrize(
    "faults", [["drop"] * 8, [429, 503, 500], ["expire"], ["shift"], ["drop", "expire", 502]], ids=str
)
def test_transfers_survive_faults_without_reading_twice(hub, publish, faults):
    log = []
    model = inspector.open(publish(SINGLE), job=inspector.Job(log.append))
    hub.faults = list(faults)
    assert_same(model["big"].torch(), TENSORS["big"])
    assert not hub.faults
    assert model.bytes_read < TENSORS["big"].nbytes + 50_000
    assert len(hub.seen("resolve")) == 1 + faults.count("expire")
    assert "SECRET" not in "".join(log)


def test_a_server_that_keeps_sending_the_wrong_range_is_refused(hub, publish, monkeypatch):
    monkeypatch.setattr("inspector.sources.http.client._PAUSES", (0, 0))
    tensor = inspector.open(publish(SINGLE))["small"]
    hub.faults = ["shift"] * 10
    with pytest.raises(errors.NetworkError, match="other bytes"):
        tensor.numpy()


def test_a_mirror_needs_no_redirects_or_sizes(hub, publish):
    hub.mirror = True
    assert_stats(inspector.open(publish(SHARDED))["other"].stats(), TENSORS["other"])


def test_the_token_reaches_the_hub_and_nobody_else(hub, publish, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_alice\n")
    name = publish(SINGLE, private=True, readers=("alice",))
    inspector.open(name)["small"].numpy()
    inspector.open(plain_url(hub, name))["small"].numpy()
    assert {(each.kind, each.token) for each in hub.requests} == {
        ("api", "hf_alice"),
        ("resolve", "hf_alice"),
        ("cdn", None),
    }


@pytest.mark.parametrize("ignore_range", [False, True])
def test_a_plain_url_of_an_index(hub, publish, ignore_range):
    hub.ignore_range = ignore_range
    model = inspector.open(plain_url(hub, publish(SHARDED), "model.safetensors.index.json") + "?key=SECRET")
    assert_same(model["big"][5:].torch(), TENSORS["big"][5:])
    assert "SECRET" not in model.source


def test_a_stream_starts_over_after_a_drop(hub, publish):
    hub.ignore_range, hub.faults = True, [None, "drop"]
    assert_same(inspector.open(plain_url(hub, publish(SINGLE)))["small"].torch(), TENSORS["small"])


def test_without_range_the_one_shard_goes_to_the_hub_cache_except_in_public(hub, publish):
    hub.ignore_range, name = True, publish(SHARDED)
    assert_same(open_public(name)["big"].torch(), TENSORS["big"])
    assert not Path(constants.HF_HUB_CACHE).exists()
    assert_same(inspector.open(name)["big"].torch(), TENSORS["big"])
    cached = [path for path in SHARDED if try_to_load_from_cache(name, path)]
    assert cached == ["model-00001-of-00003.safetensors"]


def test_whole_shard_works_offline_afterwards(hub, publish, run, monkeypatch):
    name = publish(SHARDED)
    online = run("show", name, "small", "--whole-shard", "--json").json
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    offline = run("show", name, "small", "--json").json
    assert (offline["stats"], offline["source"], hub.requests) == (online["stats"], online["source"], [])
    assert "offline" in run("show", name, "big").err
    assert "offline" in run("ls", "owner/never-seen").err


def test_a_shard_that_another_tool_cached_is_used_but_never_in_public(hub, publish):
    name = publish(SINGLE, gated=True, readers=("alice",))
    path = hf_hub_download(name, "model.safetensors", endpoint=hub.endpoint, token="hf_alice")
    hub.requests.clear()
    for source in (name, path, Path(path).parent):
        assert_same(inspector.open(source, token="hf_alice")["small"].torch(), TENSORS["small"])
    assert not hub.seen("cdn")
    with pytest.raises(errors.GatedError):
        open_public(name)


def test_cached_results_need_no_bytes_but_do_need_access(hub, publish):
    name = publish(SHARDED, gated=True, readers=("alice",))
    first = inspector.open(name, token="hf_alice")["other"].stats()
    hub.requests.clear()
    assert inspector.open(name, token="hf_alice")["other"].stats() == first
    assert not hub.seen("cdn")
    with pytest.raises(errors.GatedError):
        inspector.open(name, token="hf_bob")


def test_damaged_cache_entries_are_misses(publish):
    name = publish(SHARDED)
    first = inspector.open(name)["other"].stats()
    entries = list(Cache().folder.iterdir())
    assert len(entries) >= 3
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-9] + b"123456789")
    assert inspector.open(name)["other"].stats() == first


def test_the_cache_stays_under_its_cap(tmp_path):
    cache = Cache(tmp_path, limit=10_000)
    for number in range(30):
        cache.put(str(number), bytes(1000))
    assert cache.usage()[1] <= 10_000
    assert cache.get("29") == bytes(1000)


def test_the_operators_token_opens_public_repos_only(publish, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_alice")
    private, gated = (publish(SINGLE, readers=("alice",), **{flag: True}) for flag in ("private", "gated"))
    assert len(open_public(publish(SINGLE))) == len(open_public(private, share_token=True)) == 3
    assert len(open_public(gated, "hf_alice")) == 3
    for source, error in (
        (private, errors.NotFoundError),
        (f"{private}@x", errors.NotFoundError),
        (gated, errors.GatedError),
    ):
        with pytest.raises(error):
            open_public(source)


def test_each_refusal_has_its_own_message(hub, publish):
    name = publish(SINGLE)
    cases = [
        (publish(SINGLE, gated=True), None, errors.GatedError, "is gated. Request access"),
        ("owner/nothing", None, errors.NotFoundError, "not found on the Hub, or is private"),
        (f"{name}@nope", None, errors.RevisionError, "no revision `nope`"),
        (f"{name}/model.safetensor", None, errors.NotFoundError, "Did you mean model.safetensors"),
        (name, "hf_wrong", errors.TokenError, "rejected the token"),
        (name, "hf_wrong\nline", errors.TokenError, "not a Hub token"),
    ]
    for source, token, error, message in cases:
        with pytest.raises(error, match=message) as raised:
            inspector.open(source, token=token)
        assert "hf_wrong" not in str(raised.value)
    hub.api_faults = [(429, {"RateLimit": '"api";r=0;t=240'})]
    with pytest.raises(errors.RateLimitError, match="Try again in 4 min"):
        inspector.open(name)


def test_an_unreachable_hub_reads_as_offline(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(errors.OfflineError, match="you may be offline"):
            inspector.open("owner/name")


@pytest.mark.parametrize("whole_shard", [False, True])
def test_cancelling_ends_the_transfer(hub, publish, whole_shard):
    tensor = inspector.open(publish(SINGLE))["big"]
    hub.connection_rate, before = 200_000, hub.sent

    def cancel_once_bytes_flow():
        for _ in range(600):
            if hub.sent > before + 50_000:
                break
            time.sleep(0.05)
        tensor.job.cancel()

    threading.Thread(target=cancel_once_bytes_flow).start()
    with pytest.raises(errors.CancelledError):
        tensor.keep_offline() if whole_shard else tensor.stats()
    time.sleep(0.5)
    sent = hub.sent
    time.sleep(0.3)
    assert hub.sent == sent < 2_000_000
    assert not list(Path(constants.HF_HUB_CACHE).rglob("*.incomplete"))


@pytest.mark.hub
@pytest.mark.parametrize(
    ("repo", "name"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.3.mlp.up_proj.weight"),
        ("openai-community/gpt2", "h.0.ln_1.weight"),
    ],
)
def test_real_models_equal_what_safetensors_loads(repo, name, tmp_path, real_file):
    from safetensors import safe_open

    model = inspector.open(repo)
    assert len(model.listing().tensors) > 100
    assert model.bytes_read < 300_000
    inspector.save(model[name], tmp_path / "w.pt")
    with safe_open(real_file(repo, "model.safetensors"), "pt") as reference:
        expected = reference.get_tensor(name)
    assert model.bytes_read < expected.nbytes + 300_000
    assert_same(torch.load(tmp_path / "w.pt", weights_only=True), expected)
    assert_stats(model[name].stats(), expected)


def test_a_cache_that_is_turned_off_is_not_read(tmp_path):
    Cache(tmp_path).put("key", b"kept")
    assert (Cache(tmp_path).get("key"), Cache(tmp_path, limit=0).get("key")) == (b"kept", None)
