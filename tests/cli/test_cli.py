import io
import os
import signal
import subprocess
import sys
import time
import zipfile
from functools import partial

import pytest
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import save

from tests.helpers import ROOT, randn, write

COMMAND = [sys.executable, "-m", "inspector"]


def test_ls_and_show_follow_the_contract(tmp_path, run):
    values = torch.arange(200.0).reshape(20, 10)
    values[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    source = write(tmp_path / "m.safetensors", {"w": values, "step": torch.tensor(2**63 - 1)})
    listed = run("ls", source, "w", "--json").json
    assert listed["tensors"] == [
        {"name": "w", "shape": [20, 10], "dtype": "F32", "nbytes": 800, "file": "m.safetensors"}
    ]
    assert (listed["schema"], listed["source"], listed["findings"]) == (1, str(source), [])
    shown = run("show", source, "w", "--json").json
    assert shown["first"] == ["NaN", "Infinity", "-Infinity", *range(3, 100)]
    assert shown["last"] == list(range(190, 200))
    fields = "count min max mean std nan inf zeros unique sparsity l2 percentiles histogram approximate"
    assert set(fields.split()) <= set(shown["stats"])
    assert run("show", source, "w", "--slice", "-1, 8:", "--json").json["first"] == [198, 199]
    scalar = run("show", source, "step", "--json").json
    assert (scalar["stats"]["max"], scalar["stats"]["std"], scalar["first"]) == (2**63 - 1, None, [2**63 - 1])


def test_text_keeps_small_numbers_and_tames_names(tmp_path, run):
    name = "evil\x1b[2J\n[bold]x"
    source = write(tmp_path / "m", {name: torch.full((3,), 1e-8)})
    for outcome in (run("ls", source), run("show", source, name)):
        assert r"evil\x1b[2J\n[bold]x" in outcome.out
    assert "1e-08" in run("show", source, name).out
    assert "\x1b" not in run("show", source, "evil").err


def test_a_failure_is_one_message_and_status_2(run):
    outcome = run("show", "demo", "model.norm.weight", "--slice", "999", "--json")
    assert (outcome.status, outcome.out) == (2, "")
    assert outcome.err.splitlines()[-1].startswith("error: Index 999 is out of range")
    assert "synthetic" in outcome.err


def test_ls_loads_no_heavy_library(tmp_path):
    source = write(tmp_path / "m", {"w": randn(2)})
    code = f"import sys; from inspector import cli; cli.run(['ls', {str(source)!r}]); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).split())
    assert "inspector.formats" in loaded
    assert not loaded & {
        "torch",
        "gradio",
        "numba",
        "onnx",
        "gguf",
        "httpx2",
        "inspector.operations.diff",
        "inspector.operations.scan",
    }


def test_a_terminal_shows_progress_and_an_interrupt_exits_130(hub, publish, tmp_path):
    pty = pytest.importorskip("pty")
    hub.connection_rate = 300_000
    name = publish({"model.safetensors": save({"w": randn(3000, 1000)})})
    ours, theirs = pty.openpty()
    arguments = [*COMMAND, "export", name, "w", "-o", tmp_path / "w.pt"]
    # A test run in the background ignores SIGINT, and its children would too.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(arguments, stderr=theirs, cwd=ROOT, env=environment, preexec_fn=heed) as process:
        os.close(theirs)
        screen, deadline = b"", time.monotonic() + 60
        while b"of 12 MB" not in screen and time.monotonic() < deadline:
            screen += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    os.close(ours)
    assert b"B/s" in screen
    assert not list(tmp_path.iterdir())


def test_cache_clears_only_what_is_named_and_confirmed(hub, publish, run, monkeypatch, isolated):
    kept, dropped = (publish({"model.safetensors": save({"w": randn(3)})}) for _ in range(2))
    run("show", kept, "w")
    for name in (kept, dropped):
        hf_hub_download(name, "model.safetensors", endpoint=hub.endpoint)
    bystander = write(isolated / "assets/other-library/file", b"x")
    before = run("cache", "info", "--json").json
    assert {repo["repo"] for repo in before["repos"]} == {kept, dropped}
    assert before["cache"]["files"] == 2
    monkeypatch.setattr(sys, "stdin", io.StringIO(""))
    assert run("cache", "clear").status == 2
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    assert run("cache", "clear", "--repo", dropped).status == 0
    assert run("cache", "info", "--json").json["cache"]["files"] == 2
    assert run("cache", "clear", "--yes").status == 0
    after = run("cache", "info", "--json").json
    assert ([repo["repo"] for repo in after["repos"]], after["cache"]["files"]) == ([kept], 0)
    assert try_to_load_from_cache(kept, "model.safetensors")
    assert bystander.exists()


def test_the_wheel_works_outside_the_checkout(tmp_path):
    import shutil

    copy = tmp_path / "source"
    shutil.copytree(ROOT / "inspector", copy / "inspector", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=copy, check=True, capture_output=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    shipped = {path.relative_to(site) for path in (site / "inspector").rglob("*") if path.is_file()}
    assert shipped == {path.relative_to(copy) for path in (copy / "inspector").rglob("*") if path.is_file()}
    assert "model.norm.weight" in subprocess.check_output([*COMMAND, "ls", "demo"], cwd=site, text=True)
