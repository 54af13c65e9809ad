"""Nothing is lost: not the source, not an earlier output, and not the work of a run that was cut off."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
from safetensors.torch import load_file

import inspector
from inspector.errors import ChangedError, OutputError
from inspector.operations.convert.staging import Stage
from tests.helpers import ROOT, as_json, assert_same, model_files, randn, write, write_all

TENSORS = {f"w{number}": randn((1 + number) << 14, seed=number) for number in range(4)}
FILES = model_files(TENSORS, {"note": 1})
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals, links and limits")


@pytest.fixture
def source(tmp_path):
    return write_all(tmp_path / "models/in", FILES)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_whole(folder, tensors=TENSORS):
    found = {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    assert found.keys() == tensors.keys()
    for name, each in tensors.items():
        assert_same(found[name], each)
    assert not list(folder.parent.glob(".*"))


def child(source, output, **options):
    command = [sys.executable, "-m", "inspector", "convert", source, "-o", output, "--shard-size", "1", "--force"]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def resumed(result):
    return [each.name[6:11] for each in result.files if each.resumed]


@posix_only
@pytest.mark.parametrize(
    "output",
    [
        "models/in",
        "models/in/out",
        "models/in/../in",
        "models",
        "link",
        "link/out",
        "soft.safetensors",
        "hard.safetensors",
    ],
)
@pytest.mark.parametrize("named", ["models/in", "link"])
def test_the_source_is_never_written_into(run, source, tmp_path, output, named):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "soft.safetensors").symlink_to(source / "model.safetensors")
    (tmp_path / "hard.safetensors").hardlink_to(source / "model.safetensors")
    for options in ([], ["--set", "note=2"]):
        assert run("convert", tmp_path / named, "-o", tmp_path / output, "--force", *options).status == 2
    assert contents(source) == FILES


@posix_only
def test_nor_is_what_its_links_point_to_or_the_given_config(source, tmp_path):
    (tmp_path / "links").mkdir()
    for name in FILES:
        (tmp_path / "links" / name).symlink_to(source / name)
    other = write(tmp_path / "other.safetensors", TENSORS)
    for origin, options in ((tmp_path / "links", {}), (other, {"config": source})):
        with pytest.raises(OutputError, match="source"):
            inspector.convert(origin, source, force=True, **options)
    assert contents(source) == FILES


def test_force_replaces_a_model_and_nothing_else(source, tmp_path):
    out = inspector.convert(source, tmp_path / "out", shard_size=1).output
    with pytest.raises(OutputError, match="--force"):
        inspector.convert(source, out)
    with pytest.raises(OutputError, match="holds weights"):
        inspector.convert(source, out, set={"note": 2}, force=True)
    assert_whole(out)
    inspector.convert(source, out, force=True)
    assert contents(out).keys() == FILES.keys()
    for name in ("thesis.tex", "notes.txt", "scripts/train.py"):
        mine = write(out / name, b"mine")
        with pytest.raises(OutputError, match=name):
            inspector.convert(source, out, force=True)
        mine.unlink()


def test_an_output_is_on_disk_before_the_one_that_it_replaces_goes(source, tmp_path, monkeypatch):
    out, synced = write_all(tmp_path / "out", old := model_files({"old": randn(2)})), {}
    monkeypatch.setattr(os, "fsync", lambda file: synced.update({os.fstat(file).st_ino: contents(out)}))
    inspector.convert(source, out, force=True)
    assert synced == {(out / name).stat().st_ino: old for name in FILES}


def test_a_dry_run_refuses_a_place_that_the_real_one_could_not_write(source, tmp_path, monkeypatch):
    with pytest.raises(OutputError, match="shorter"):
        inspector.convert(source, tmp_path / ("x" * 300), dry_run=True)
    # Permissions do not bind root, who often runs the tests.
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)
    with pytest.raises(OutputError, match="cannot be written"):
        inspector.convert(source, tmp_path / "new/out", dry_run=True)


def test_a_dry_run_lists_what_the_real_one_does_and_writes_nothing(run, source, tmp_path):
    command = ("convert", source, "-o", tmp_path / "new/out", "--rename", "w=v", "--dtype", "bf16", "--shard-size", "1")
    text, dry = run(*command, "--dry-run").out, run(*command, "--dry-run", "--json").json
    assert not (tmp_path / "new").exists()
    assert all(f"{name} → v{name[1:]}" in text for name in TENSORS)
    real = run(*command, "--json")
    assert (dry["changes"], dry["files"]) == (real.json["changes"], real.json["files"])
    assert "Writing 328 KB" in real.err


def test_the_room_is_checked_first(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=600_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OutputError, match=r"needs 7\d\d KB.* 600 KB free"):
        inspector.convert(source, tmp_path / "out")
    assert os.listdir(tmp_path) == ["models"]


@posix_only
@pytest.mark.parametrize("meanwhile", ["nothing", "the source changes", "a finished shard changes"])
def test_a_write_that_the_system_refuses_keeps_the_old_output_and_resumes(source, tmp_path, meanwhile):
    import resource

    out, tensors = write_all(tmp_path / "out", old := model_files({"old": randn(2)})), TENSORS
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))
    try:
        with pytest.raises(OutputError, match="finished shards are kept"):
            inspector.convert(source, out, shard_size=1, force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(out) == old
    expected = ["00001", "00002"]
    if meanwhile == "the source changes":
        tensors, expected = {name: -each for name, each in TENSORS.items()}, []
        write(source / "model.safetensors", tensors)
    elif meanwhile != "nothing":
        write(min(Stage(out).folder.iterdir()), b"spoilt")
        expected = ["00002"]
    assert resumed(inspector.convert(source, out, shard_size=1, force=True)) == expected
    assert_whole(out, tensors)


@posix_only
@pytest.mark.parametrize(("ending", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_a_run_that_is_ended_leaves_no_output_and_resumes(publish, hub, tmp_path, ending, status):
    tensors = {"a": TENSORS["w0"], "b": randn(1 << 21)}
    repo, out = publish(model_files(tensors)), tmp_path / "out"
    hub.link_rate = 1e6
    with child(repo, out, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        try:
            while len(list(Stage(out).folder.glob("*"))) < 2:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            with pytest.raises(OutputError, match="Another run"):
                inspector.convert(repo, out)
            process.send_signal(getattr(signal, ending))
            assert process.wait(30) == status
        finally:
            process.kill()
    assert not out.exists()
    hub.link_rate = None
    assert resumed(inspector.convert(repo, out, shard_size=1)) == ["00001"]
    assert_whole(out, tensors)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("place", [20, -1])
def test_a_spoilt_shard_is_not_delivered(source, publish, tmp_path, monkeypatch, is_remote, place):
    def write_and_spoil(stage, file, real=Stage.write):
        note = real(stage, file)
        if "00002-of" in file.name:
            data = bytearray((stage.folder / file.name).read_bytes())
            data[place] ^= 1
            write(stage.folder / file.name, bytes(data))
        return note

    origin = publish(FILES) if is_remote else source
    with monkeypatch.context() as patch, pytest.raises(OutputError, match=r"differs .* model-00002"):
        patch.setattr(Stage, "write", write_and_spoil)
        inspector.convert(origin, tmp_path / "out", shard_size=1)
    assert not (tmp_path / "out").exists()
    assert resumed(inspector.convert(origin, tmp_path / "out", shard_size=1)) == ["00001", "00003", "00004"]


def test_shards_that_are_copied_side_by_side_have_stopped_when_one_fails(source, tmp_path, monkeypatch):
    started, ended = threading.Event(), []

    def write_or_fail(stage, file, real=Stage.write):
        if "00001-of" in file.name:
            assert started.wait(30)
            raise OSError(errno.ENOSPC, "No space left on device")
        started.set()
        time.sleep(0.1)
        ended.append(file.name)
        return real(stage, file)

    monkeypatch.setattr("inspector.operations.convert.delivery._WORTH_A_THREAD", 0)
    with monkeypatch.context() as patch, pytest.raises(OutputError, match="No space"):
        patch.setattr(Stage, "write", write_or_fail)
        inspector.convert(source, tmp_path / "out", shard_size=1)
    assert (ended, os.listdir(tmp_path)) == (["model-00002-of-00004.safetensors"], ["models"])
    assert_whole(inspector.convert(source, tmp_path / "out", shard_size=1).output)


def test_a_source_that_changes_meanwhile_gives_no_output(source, tmp_path, monkeypatch):
    def write_and_change(stage, file, real=Stage.write):
        note = real(stage, file)
        write(source / "config.json", as_json({"note": 22}))
        return note

    monkeypatch.setattr(Stage, "write", write_and_change)
    with pytest.raises(ChangedError):
        inspector.convert(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
