"""The Hub as it is: mirrors, long listings, buckets, tags, and the names that real repos give their files."""

import json
import os
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter
from safetensors.torch import save

import inspector
from inspector import errors
from inspector.core import processor
from inspector.sources.base import sibling
from inspector.sources.http import client
from inspector.sources.hub import hub_download
from tests.fakehub import FakeHub
from tests.helpers import as_json, assert_same, model_files, randn, write_all, write_gguf
from tests.sources.test_remote import SHARDED, SINGLE, TENSORS, open_public


@pytest.fixture
def mirror(hub, monkeypatch):
    with closing(FakeHub()) as server:
        server.moved_to = hub.endpoint
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        yield server


def test_a_mirror_that_redirects_to_the_hub(hub, publish, mirror):
    assert_same(inspector.open(publish(SINGLE), token="hf_alice")["big"].torch(), TENSORS["big"])
    assert [each.range for each in hub.seen("resolve")] == [None]
    assert {each.token for each in hub.requests} == {None}


def test_the_token_follows_a_mirror_to_the_hub_itself(hub, publish, mirror, monkeypatch):
    monkeypatch.setattr(client, "_HUB", client.origin(hub.endpoint))
    model = inspector.open(publish(SINGLE, gated=True, readers=("alice",)), token="hf_alice")
    assert_same(model["big"].torch(), TENSORS["big"])
    assert {each.token for each in hub.seen("cdn")} == {None}


@pytest.mark.parametrize("kind", ["api", "resolve"])
def test_a_403_keeps_the_hubs_reason(hub, publish, kind):
    hub.outage = {kind: 403}
    with pytest.raises(errors.SourceError, match=r"HTTP 403\)\. It says: Out of order\."):
        inspector.open(publish(SINGLE))


def test_masked_hashes_prove_nothing(hub, publish):
    hub.masked_hashes = True
    result = inspector.diff(*(publish(model_files({"w": randn(9, 9, seed=seed)})) for seed in (1, 2)))
    assert result.pairs[0].verdict != "identical"
    assert result.rel_error > 0.5


@pytest.mark.parametrize(("path", "pages"), [("", 3), ("/run", 1), ("/run/model.safetensors.index.json", 1)])
def test_a_long_listing_comes_from_the_paged_tree(hub, publish, path, pages):
    files = {"run/notes.txt": b""} | {f"logs/{number}.txt": b"" for number in range(2100)}
    model = inspector.open(publish(files | {f"run/{name}": data for name, data in SHARDED.items()}) + path)
    assert (len(model.listing().tensors), model.findings, len(hub.seen("api", "/tree/"))) == (3, (), pages)


def test_a_bucket_opens_and_an_overwritten_file_is_not_mixed_with_the_old(hub, publish):
    name = publish({f"run/{path}": data for path, data in SHARDED.items()})
    model = inspector.open(f"{hub.endpoint}/buckets/{name}/tree/run")
    assert (model.source, model.config) == (f"hf://buckets/{name}/run", {"model_type": "toy"})
    before = model["small"].stats()
    newer = model_files({key: value + 1 for key, value in TENSORS.items()}, shards=3)
    hub.add(name, {f"run/{path}": data for path, data in newer.items()})
    assert inspector.open(model.source)["small"].stats().mean == pytest.approx(before.mean + 1)
    hub.epoch += 1
    with pytest.raises(errors.ChangedError):
        model["small"].numpy()


def test_the_operators_token_opens_no_private_bucket(publish, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_alice")
    bucket = f"hf://buckets/{publish(SINGLE, private=True, readers=('alice',))}"
    assert len(open_public(bucket, "hf_alice")) == 3
    with pytest.raises(errors.NotFoundError):
        open_public(bucket)


def test_paths_with_a_colon(publish):
    name = publish({f"run 12:30/{path}": data for path, data in SHARDED.items()})
    assert_same(inspector.open(inspector.open(f"{name}/run 12:30").source)["small"].torch(), TENSORS["small"])
    for outside in ("C:\\x", "c:x", "./C:/x", "\\x", "https://example.org/x", "../x"):
        assert sibling("model.onnx", outside) is None


@pytest.fixture
def gguf(tmp_path):
    write_gguf(tmp_path / "m.gguf", {"w": randn(2, 32).numpy()})
    return (tmp_path / "m.gguf").read_bytes()


def test_a_quant_by_its_tag(publish, gguf):
    paths = ["m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q2_K_XL.gguf", "m-BF16.gguf", "m.f16.gguf"]
    split = "Q8_0/m-00001-of-00001.gguf"
    name = publish(dict.fromkeys([*paths, split, "mmproj-F16.gguf"], gguf))
    tags = ["Q4_K", "q4_k_m", "UD-Q4_K_M", "Q2_K_XL", "BF16", "F16", "Q8_0"]
    for tag, path in zip(tags, [*paths, split], strict=True):
        model = inspector.open(f"{name}:{tag}")
        assert (list(model.catalog.sets), model.source.endswith(path)) == ([path], True)
    with pytest.raises(errors.NotFoundError, match=r"has no Q5_0\. It has .*m-Q4_K_M\.gguf"):
        inspector.open(f"{name}:Q5_0")


def test_a_companion_at_the_root_is_not_the_model(publish, gguf):
    for companion in ("m-imatrix.gguf", "mmproj-F16.gguf"):
        files = dict.fromkeys([companion, "Q4_0/m-Q4_0.gguf"], gguf)
        assert list(inspector.open(publish(files)).catalog.sets) == ["Q4_0/m-Q4_0.gguf"]
        with pytest.raises(errors.AmbiguousSourceError):
            inspector.open(publish(files | {"Q8_0/m-Q8_0.gguf": gguf}))
        assert len(inspector.open(publish({companion: gguf}))) == 1


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("form", ["model-{}-of-12.safetensors", "model.safetensors-{:05}-of-00012.safetensors"])
def test_shards_with_other_names_are_one_checkpoint(publish, form, indexed):
    homes = {f"t{number}": form.format(number) for number in range(1, 13)}
    files = {file: save({name: randn(2)}) for name, file in homes.items()}
    if indexed:
        files["model.safetensors.index.json"] = as_json({"weight_map": homes})
    model = inspector.open(publish(files))
    assert (len(model), model.alternatives, model.findings) == (12, (), ())


def test_folds_are_not_shards(tmp_path):
    files = {f"fold-{number}-of-5.pt": save({"w": randn(2)}) for number in (1, 2)}
    assert list(inspector.open(write_all(tmp_path, files))) == ["fold-1-of-5.w", "fold-2-of-5.w"]


def test_a_tensor_that_the_index_leaves_out_opens(tmp_path, run):
    index = json.loads(SHARDED["model.safetensors.index.json"])
    del index["weight_map"]["small"]
    index["weight_map"]["absent"] = "model-00002-of-00003.safetensors"
    write_all(tmp_path, SHARDED | {"model.safetensors.index.json": as_json(index)})
    assert_same(inspector.open(tmp_path)["small"].torch(), TENSORS["small"])
    assert [tensor.name for tensor in inspector.open(tmp_path).select("sm*")] == ["small"]
    assert [each["name"] for each in run("ls", tmp_path, "small", "--json").json["tensors"]] == ["small"]
    with pytest.raises(errors.TensorNotFoundError, match="Did you mean small"):
        inspector.open(tmp_path)["smal"]


def test_hf_home_being_a_file_costs_only_the_caches(publish, tmp_path):
    (tmp_path / "home").touch()
    command = [sys.executable, "-m", "inspector", "show", publish(SINGLE), "small"]
    environment = os.environ | {"HF_HOME": str(tmp_path / "home")}
    assert subprocess.run(command, env=environment, capture_output=True).returncode == 0
    refused = subprocess.run([*command, "--whole-shard"], env=environment, capture_output=True, text=True)
    assert "that HF_HOME is a folder" in refused.stderr


def test_an_unreadable_saved_login(publish):
    os.mkdir(constants.HF_TOKEN_PATH)
    with pytest.raises(errors.TokenError, match="saved login"):
        inspector.open(publish(SINGLE))


def test_a_space_uses_its_own_share_of_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for share, cores in (("2", 2), ("0.5", 1), ("999", 64), ("many", 64)):
        monkeypatch.setenv("CPU_CORES", share)
        assert processor.usable_cores() == cores


def test_xet_progress_counts_each_byte_once(capsys):
    report = SimpleNamespace(
        total_bytes=1000,
        total_bytes_completed=1000,
        total_bytes_completion_rate=1.0,
        total_transfer_bytes=900,
        total_transfer_bytes_completed=900,
        total_transfer_bytes_completion_rate=1.0,
    )
    with XetDownloadProgressReporter(
        reconstruction_desc="file", transfer_desc="wire", total=1000, log_level=30, tqdm_class=hub_download._Relay
    ) as reporter:
        reporter.update_progress(report, {})
    assert sum(json.loads(line)["bytes"] for line in capsys.readouterr().out.splitlines()) == 1000


def test_a_mistyped_path_is_told_from_a_lost_repo(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(errors.NotFoundError, match=r"^runs/two was not found on the Hub"):
        inspector.open("runs/two")
    (tmp_path / "runs").mkdir()
    with pytest.raises(errors.NotFoundError, match=r"^The folder runs has no two\. runs/two was not found on the Hub"):
        inspector.history("runs/two")
