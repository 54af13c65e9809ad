"""The command among pipes, closed streams, signals and links, and what it writes."""

import csv
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save

import inspector
from inspector.errors import OutputError
from tests.helpers import ROOT, as_json, assert_same, model_files, randn, tiny_llama, torch_bytes, write, write_all

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")
COMMAND = [sys.executable, "-m", "inspector"]


@pytest.fixture
def sound(tmp_path):
    return write(tmp_path / "m.safetensors", {"w": randn(4, 4)})


def shell(redirection, *arguments, **streams):
    line = f"exec {shlex.join(map(str, [*COMMAND, *arguments]))} {redirection}"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run(line, shell=True, cwd=ROOT, text=True, **streams)


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("scan {sound} -o {out}.json", 0),
        ("scan {broken} --json -o {out}.json", 1),
        ("diff {sound} {sound} -o {out}.json", 0),
        ("report {sound} -o {out}.json", 0),
        ("export {sound} w -o {out}.pt", 0),
    ],
)
def test_a_reader_that_leaves_changes_neither_file_nor_status(tmp_path, sound, line, status):
    broken = write(tmp_path / "broken.safetensors", {"w": torch.full((4, 4), torch.nan)})
    reader, writer = os.pipe()
    os.close(reader)
    arguments = line.format(sound=sound, broken=broken, out=tmp_path / "out").split()
    done = shell("2>&1", *arguments, stdout=writer)
    os.close(writer)
    (written,) = tmp_path.glob("out.*")
    assert done.returncode == status
    if written.suffix == ".pt":
        assert_same(torch.load(written), randn(4, 4))
    else:
        assert json.loads(written.read_text())["schema"] == 1


@pytest.mark.parametrize(("redirection", "cause"), [(">&-", "it is closed"), (">/dev/full", "No space left on device")])
def test_a_result_that_cannot_be_printed_is_a_plain_failure(tmp_path, sound, redirection, cause):
    if "full" in redirection and not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    for arguments in (["scan", sound, "-o", tmp_path / "r.json"], ["ls", "--help"]):
        done = shell(redirection, *arguments)
        assert done.returncode == 2
        assert done.stderr.endswith(f"error: Cannot write to standard output: {cause}. Send it somewhere else.\n")
    assert json.loads((tmp_path / "r.json").read_text())["coverage"] == 1


def test_a_closed_stderr_costs_only_the_messages(sound):
    done = shell("2>&-", "scan", sound, "--json")
    assert (done.returncode, json.loads(done.stdout)["coverage"]) == (0, 1)
    done = shell("2>&-", "show", sound, "absent")
    assert (done.returncode, done.stdout) == (2, "")


@pytest.mark.parametrize(("name", "ignored"), [("SIGTERM", False), ("SIGHUP", False), ("SIGHUP", True)])
def test_a_signal_leaves_no_partial_file(hub, publish, tmp_path, name, ignored):
    number, hub.connection_rate = getattr(signal, name), 100_000
    source = publish({"model.safetensors": save({"w": randn(100 if ignored else 3000, 300)})})
    inherit = partial(signal.signal, number, signal.SIG_IGN if ignored else signal.SIG_DFL)
    arguments = [*COMMAND, "export", source, "w", "-o", tmp_path / "w.pt"]
    with subprocess.Popen(arguments, cwd=ROOT, preexec_fn=inherit) as process:
        while not list(tmp_path.iterdir()) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(number)
        assert process.wait(30) == (0 if ignored else -number)
    assert os.listdir(tmp_path) == (["w.pt"] if ignored else [])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("way", ["itself", "dots", "linked folder", "symbolic link", "hard link"])
def test_an_export_never_replaces_its_source(tmp_path, sound, run, way):
    (tmp_path / "folder").symlink_to(tmp_path)
    (tmp_path / "soft.pt").symlink_to(sound)
    (tmp_path / "hard.pt").hardlink_to(sound)
    ways = {"itself": sound.name, "dots": f"../{tmp_path.name}/{sound.name}", "linked folder": f"folder/{sound.name}"}
    output, before = tmp_path / (ways | {"symbolic link": "soft.pt", "hard link": "hard.pt"})[way], sound.read_bytes()
    outcome = run("export", sound, "w", "--slice", "0", "-o", output, "--force")
    assert (outcome.status, "the source's own m.safetensors" in outcome.err) == (2, True)
    with sound.open("rb") as file:
        for source in (sound, tmp_path / "soft.pt", file):
            with pytest.raises(OutputError, match="source's own"):
                inspector.save(inspector.open(source)["w"][0], output, force=True)
    assert output.read_bytes() == sound.read_bytes() == before


LAYOUTS = {
    "shards": model_files({"a": randn(2), "b": randn(3)}, shards=2),
    "named by the index": {
        "model.safetensors.index.json": as_json({"weight_map": {"a": "x.safetensors", "b": "y.safetensors"}}),
        "x.safetensors": {"a": randn(2)},
        "y.safetensors": {"b": randn(3)},
    },
    "pipeline": {
        "model_index.json": b"{}",
        "a/model.safetensors": {"w": randn(2)},
        "b/model.safetensors": {"w": randn(3)},
    },
    "loose files": {"a.pt": torch_bytes(randn(2)), "b.pt": torch_bytes(randn(3))},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nor_another_file_of_the_same_checkpoint(tmp_path, run, layout):
    model, before = inspector.open(write_all(tmp_path, LAYOUTS[layout])), contents(tmp_path)
    first, other = model.values()
    assert run("export", tmp_path, first.name, "-o", tmp_path / other.file, "--force").status == 2
    with pytest.raises(OutputError, match="source's own"):
        inspector.save(first, tmp_path / other.file, force=True)
    assert contents(tmp_path) == before


def test_an_earlier_export_beside_the_source_is_replaced(tmp_path, run):
    source = write(tmp_path / "m.pt", torch_bytes({"w": randn(4, 4)}))
    for row in range(2):
        assert run("export", source, "w", "--slice", row, "-o", tmp_path / "w.pt", "--force").status == 0
        assert_same(torch.load(tmp_path / "w.pt"), randn(4, 4)[row])


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "tokenizer.json"])
def test_a_report_never_replaces_a_file_of_the_model(tmp_path, run, name):
    write_all(tmp_path, model_files(*tiny_llama(layers=1), shards=2) | {"tokenizer.json": b"{}", "r.json": b""})
    before = contents(tmp_path)
    for verb in (["scan"], ["report"], ["diff", "demo"]):
        outcome = run(*verb, tmp_path, "-o", tmp_path / name, "--force")
        assert (outcome.status, f"the source's own {name}" in outcome.err) == (2, True)
    assert contents(tmp_path) == before
    assert run("report", tmp_path, "-o", tmp_path / "r.json", "--force").status != 2
    assert (tmp_path / "r.json").read_bytes().startswith(b"{")


@pytest.mark.parametrize("name", ["__metadata__", "half\ud800"], ids=["reserved", "not UTF-8"])
def test_a_name_that_safetensors_cannot_hold_is_refused_with_the_way_out(tmp_path, name):
    model = inspector.open(write(tmp_path / "m.pt", torch_bytes({name: randn(3), "a.__metadata__": randn(2)})))
    with pytest.raises(OutputError, match=r"Export to \.pt"):
        inspector.save(model[name], tmp_path / "out.safetensors")
    assert_same(torch.load(inspector.save(model[name], tmp_path / "out.pt").path), randn(3))
    saved = inspector.save(model["a.__metadata__"], tmp_path / "out.safetensors")
    assert_same(load_file(saved.path)["a.__metadata__"], randn(2))


@pytest.mark.parametrize("verb", ["scan", "diff"])
def test_a_csv_holds_every_finding(tmp_path, run, verb):
    tensors, config = tiny_llama()
    original = write_all(tmp_path / "a", model_files(tensors, config))
    del tensors["model.layers.3.mlp.up_proj.weight"]
    tensors["model.norm.weight"][0] = torch.nan
    files = model_files(tensors, config)
    files["model.safetensors"] += b"trailing"
    sources = [original, write_all(tmp_path / "b", files)] if verb == "diff" else [write_all(tmp_path / "b", files)]
    findings = run(verb, *sources, "--json", "-o", tmp_path / "r.csv").json["findings"]
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert len(findings) >= 3 and any(finding["tensor"] is None for finding in findings)
    for finding in findings:
        (row,) = (row for row in rows if f"{finding['severity']}: {finding['message']}" in row["messages"])
        assert row["name" if verb == "scan" else "a"] == (finding["tensor"] or "")
        assert finding["check"] in row["findings"]
