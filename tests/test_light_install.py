"""A process that can import only requirements-light.txt and its dependencies. `.ci/light` installs them for real."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import DATA, ROOT, assert_same
from tests.requirements import pinned, providers, with_dependencies

LLAMA, GGUF = DATA / "conversion/llama", DATA / "conversion/llama-q4_k_m.gguf"
LOG, TRACE = DATA / "conversion/llama-bf16.eval-callback.log", DATA / "released/trace"
NORM = "model.norm.weight"
COMMANDS = """
import contextlib, io, json
from inspector import cli
outcomes = []
for arguments in {commands!r}:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        outcomes.append([cli.run(arguments), out.getvalue() + err.getvalue()])
print(json.dumps(outcomes))
"""
LIBRARY = """
from inspector import *
for call in (open("demo")["model.norm.weight"].torch, lambda: record(None), lambda: scan("demo", client=object())):
    try:
        call()
    except InspectorError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def absent():
    light = with_dependencies(pinned("requirements-light.txt").values()) | {"weight-inspector"}
    modules = {module for module, packages in providers().items() if not packages & light}
    assert {"torch", "gradio", "transformers", "distributed"} <= modules
    return modules - {"tests", *sys.stdlib_module_names}


def light(absent, statements):
    command = [sys.executable, "-m", "tests.light_python", *absent]
    done = subprocess.run(command, input=statements, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def outcomes(absent, commands):
    commands = [list(map(str, arguments)) for arguments in commands]
    return zip(commands, json.loads(light(absent, COMMANDS.format(commands=commands))), strict=True)


def test_checkpoints_are_read_locally_and_from_the_hub(absent, publish, tmp_path):
    commands = [["rules"], ["cache", "info"], ["--help"], ["trace", "compare", TRACE, LOG]]
    commands += [["scan", path] for path in ("demo", DATA / "released/norms.pt", DATA / "makers/nbits-4-32.onnx")]
    for place, source in (("local", LLAMA), ("hub", publish(LLAMA))):
        commands += [["ls", source], ["show", source, NORM], ["info", source]]
        commands += [["report", source, "--stats", "-o", tmp_path / f"{place}.html"]]
        commands += [["scan", source, "-o", tmp_path / f"{place}-scan.html"]]
        commands += [["diff", source, GGUF, "-o", tmp_path / f"{place}-diff.html"]]
        commands += [
            ["export", source, NORM, "-o", tmp_path / f"{place}.{end}"] for end in ("pt", "safetensors", "npy")
        ]
    for arguments, (status, output) in outcomes(absent, commands):
        assert (status, bool(output)) == (0, True), (arguments, output)
    assert_same(torch.load(tmp_path / "hub.pt"), load_file(LLAMA / "model.safetensors")[NORM])


def test_the_other_commands_say_what_to_install(absent, tmp_path):
    needs = {
        ("serve",): ("gradio", "."),
        ("trace", "record", LLAMA, "--tokens", "1", "-o", tmp_path): ("transformers", "."),
        ("info", LLAMA, "--transformers"): ("transformers", "."),
        ("scan", LLAMA, "--scheduler", "tcp://127.0.0.1:1"): ("distributed", '".[dask]"'),
        ("diff", LLAMA, GGUF, "--scheduler", "tcp://127.0.0.1:1"): ("distributed", '".[dask]"'),
    }
    for (package, target), (_, (status, output)) in zip(needs.values(), outcomes(absent, needs), strict=True):
        assert (status, f"needs {package}." in output) == (2, True), output
        assert f"`pip install {target}`" in output.replace('".[trace]"', ".")


def test_the_library_says_what_to_install(absent):
    to_torch, record, cluster = light(absent, LIBRARY).splitlines()
    assert all("needs torch." in line and "`pip install .`" in line for line in (to_torch, record))
    assert '`pip install ".[dask]"`' in cluster


def test_transformers_without_torch_names_torch(run, monkeypatch):
    import transformers  # noqa: F401  Imported while it can still see torch, for the tests that follow.

    monkeypatch.setitem(sys.modules, "torch", None)
    assert "needs torch." in run("info", LLAMA, "--transformers").err
