"""The payloads are harmless, and no file that holds one is ever given to pickle or torch."""

import argparse
import collections
import io
import pickle
import zipfile

import numpy as np
import pytest
import torch
from torch import _weights_only_unpickler

import inspector
from inspector.core.manifest import Import
from inspector.formats.pytorch import imports
from tests.helpers import as_json, model_files, public_sample, randn, tiny_llama, torch_bytes, write, write_all


def text(value):
    return b"V" + value.encode() + b"\n"


def named(module, name):
    return f"c{module}\n{name}\n".encode()


def call(function, *arguments):
    return function + b"(" + b"".join(arguments) + b"tR"


TRUE, GETATTR = text("true"), named("__builtin__", "getattr")
SYSTEM = call(named("posix", "system"), TRUE)
PAYLOADS = {
    **{
        path: call(named(*path.split()), TRUE)
        for path in (
            "os system",
            "nt system",
            "__builtin__ eval",
            "builtins exec.__call__",
            "subprocess run",
            "_socket socket",
            "runpy _run_code",
            "importlib import_module",
            "torch serialization.os.system",
            "random _os.system",
        )
    },
    "STACK_GLOBAL": call(text("os") + text("system") + b"\x93", TRUE),
    "INST": b"(" + TRUE + b"ios\nsystem\n",
    "passed on": call(named("functools", "partial"), named("os", "system")),
    "getattr": call(call(GETATTR, call(GETATTR, named("torch", "serialization"), text("os")), text("system")), TRUE),
    "attrgetter": call(call(named("operator", "attrgetter"), text("os.system")), named("torch", "serialization")),
    "globals": call(GETATTR, call(named("argparse", "Namespace")), text("__globals__")),
}


def spliced(pickled, payload):
    """Runs first, and leaves nothing on the stack."""
    return pickled[:2] + payload + b"0" + pickled[2:]


def rezipped(archive, ending, payload):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(buffer, "w") as new:
        for name in old.namelist():
            new.writestr(name, spliced(old.read(name), payload) if name.endswith(ending) else old.read(name))
    return buffer.getvalue()


def found(source, operation=inspector.check):
    return [(each.check, each.severity) for each in operation(source).findings]


@pytest.mark.parametrize("case", PAYLOADS)
def test_each_road_to_a_command_is_an_error(tmp_path, case):
    content = rezipped(torch_bytes({"w": randn(4)}), "data.pkl", PAYLOADS[case])
    assert found(write(tmp_path / "m.pt", content)) == [("dangerous-pickle", "error")]


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_in_every_container_and_in_a_scan(tmp_path):
    legacy = torch_bytes({"w": randn(4)}, _use_new_zipfile_serialization=False)
    script, array, archive = io.BytesIO(), io.BytesIO(), io.BytesIO()
    torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), randn(2)), script)
    np.save(array, {"w": np.ones(4)})
    npy = array.getvalue()[:128] + spliced(array.getvalue()[128:], SYSTEM)
    with zipfile.ZipFile(archive, "w") as npz:
        npz.writestr("a.npy", npy)
    files = {"legacy.pt": legacy[:15] + spliced(legacy[15:], SYSTEM), "m.npy": npy, "m.npz": archive.getvalue()}
    files["script.pt"] = rezipped(script.getvalue(), "constants.pkl", SYSTEM)
    for name, content in files.items():
        assert found(write(tmp_path / name, content), inspector.scan) == [("dangerous-pickle", "error")], name
    assert found(write(tmp_path / "sound.pt", script.getvalue())) == []


def test_a_payload_is_named_without_tensors_and_before_damage(tmp_path):
    assert ("dangerous-pickle", "error") in found(write(tmp_path / "bare.pt", b"\x80\x02" + SYSTEM + b"."))
    with pytest.raises(inspector.InspectorError, match=r"posix\.system"):
        inspector.check(write(tmp_path / "broken.pt", b"\x80\x02" + SYSTEM + b"\xff"))


def test_a_training_checkpoint_gets_a_note_that_lists_its_imports(tmp_path):
    content = {"w": randn(4), "args": argparse.Namespace(out=tmp_path), "best": np.float64(1), "f": str.join}
    (note,) = inspector.check(write(tmp_path / "m.ckpt", torch_bytes(content))).findings
    assert (note.check, note.severity, "argparse.Namespace" in note.message) == ("unknown-imports", "note", True)
    assert not imports.is_dangerous(Import("project.socket", "Model"))


def test_no_public_sample_is_called_dangerous():
    folder = public_sample("manifest.json").parent
    paths = [path for path in folder.iterdir() if path.suffix in (".pt", ".pth", ".ckpt", ".jit", ".bin", ".npz")]
    assert paths
    for path in paths:
        assert ("dangerous-pickle", "error") not in found(path), path.name


def test_all_that_torch_admits_is_admitted():
    admitted = [Import(*path.rsplit(".", 1)) for path in _weights_only_unpickler._get_allowed_globals()]
    assert [each for each in admitted if not imports.passes_weights_only(each) or imports.is_dangerous(each)] == []


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize(
    ("extra", "options"),
    [
        ({1, 2}, {}),
        (collections.Counter("a"), {"_use_new_zipfile_serialization": False}),
        (None, {"pickle_protocol": 3}),
        (None, {"pickle_protocol": 4}),
        (np.float32(1), {}),
        (argparse.Namespace(), {"_use_new_zipfile_serialization": False}),
    ],
)
def test_refused_exactly_when_torch_refuses(tmp_path, extra, options):
    tensors, config = tiny_llama()
    path = write(tmp_path / "pytorch_model.bin", torch_bytes(tensors | {"extra": extra}, **options))
    write(tmp_path / "config.json", as_json(config))
    try:
        expected = torch.load(path, weights_only=True) and []
    except pickle.UnpicklingError:
        expected = [("refused-pickle", "error")]
    assert (found(tmp_path), inspector.check(tmp_path).loads) == (expected, not expected)
    write_all(tmp_path, model_files(tensors, config))
    assert ("refused-pickle", "error") not in found(path)
