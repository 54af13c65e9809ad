"""What users of `inspector` rely on, as sets of one-line facts. It describes whichever version is imported."""

import contextlib
import csv
import inspect
import io
import json
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer
from gradio_client import Client

import inspector
from inspector import cli, errors

CONVERSION = Path(__file__).parent / "data/conversion"
LLAMA, GGUF, LOGITS = CONVERSION / "llama", CONVERSION / "llama-q4_k_m.gguf", CONVERSION / "logits"
LOG, TOKENS = CONVERSION / "llama-bf16.eval-callback.log", "1,261,318,259"
QUANTISED, LAYER = CONVERSION.parent / "quantised/awq", "model.layers.0.self_attn.o_proj.weight"
NORM = "model.norm.weight"
FUNCTIONS = ("open", "info", "scan", "diff", "record", "compare_traces", "save")
MEMBERS = {
    "Checkpoint": "listing select source config findings alternatives bytes_read close __enter__ __getitem__ __len__",
    "Tensor": "name shape dtype count nbytes file info stats first last torch numpy chunks __getitem__",
    "Job": "progress cancel",
    "Recorder": "tensors save __enter__",
}
JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


def command(*arguments):
    """The exit status and the output."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.run([str(argument) for argument in arguments])
    return status, output.getvalue()


def fields(value, path=""):
    """The path of every field of a JSON document, and its type where it is not null."""
    yield path
    if value is not None:
        yield f"{path} is {JSON_TYPES[type(value)]}"
    if isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from fields(item, f"{path}.{key}")


def _signature(name, function):
    for place, (word, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name} takes {word} at place {place}"
        if parameter.kind != parameter.POSITIONAL_ONLY:
            yield f"{name} takes {word} by name"
        required = parameter.default is parameter.empty
        yield f"{name} requires {word}" if required else f"{name}: {word}={parameter.default!r}"


def python_names():
    import torch

    yield from (f"inspector.{name}" for name in inspector.__all__ if hasattr(inspector, name))
    for name in (*FUNCTIONS, "Job"):
        yield from _signature(name, getattr(inspector, name))
    model = inspector.open(LLAMA)
    examples = (model, model[NORM], inspector.Job(), inspector.record(torch.nn.ReLU()))
    for (kind, members), example in zip(MEMBERS.items(), examples, strict=True):
        for name in members.split():
            if hasattr(example, name):
                yield f"{kind}.{name}"
                if inspect.ismethod(method := getattr(example, name)) and not name.startswith("_"):
                    yield from _signature(f"{kind}.{name}", method)
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        yield from (f"errors.{name} is a {base.__name__}" for base in kind.__mro__)


def result_fields():
    """The manual promises results the fields of their JSON."""
    scan, diff = inspector.scan("demo-damaged"), inspector.diff("demo", "demo-damaged")
    scanned, compared = _json("scan", "demo-damaged"), _json("diff", "demo", "demo-damaged")
    results = {
        "Scan": (scan, scanned),
        "Scan.tensors[]": (scan.tensors[0], scanned["tensors"][0]),
        "Stats": (scan.tensors[0].stats, scanned["tensors"][0]["stats"]),
        "Finding": (scan.findings[0], scanned["findings"][0]),
        "Diff": (diff, compared),
        "Diff.pairs[]": (diff.pairs[0], compared["pairs"][0]),
        "Overview": (inspector.info(LLAMA), _json("info", LLAMA)),
        "Tensor.info": (inspector.open(QUANTISED)[LAYER].info, _json("ls", QUANTISED)["tensors"][0]),
        "TraceDiff": (inspector.compare_traces(LOGITS, LOGITS), _json("trace", "compare", LOGITS, LOGITS)),
    }
    for kind, (result, document) in results.items():
        yield from (f"{kind}.{name}" for name in document if hasattr(result, name))


def _json(*arguments):
    return json.loads(command(*arguments, "--json")[1])


def _choices(annotation):
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def verbs_and_flags(verb=None, name="weight-inspector"):
    verb = verb or typer.main.get_command(cli.build())
    yield name
    arguments = [each for each in verb.params if each.param_type_name == "argument"]
    for each in verb.params:
        labels = [f"argument {arguments.index(each)}"] if each in arguments else each.opts
        for label in labels:
            kind = "a switch" if getattr(each, "is_flag", False) else "a value"
            yield f"{name} takes {label} as {kind}"
            yield from (f"{name} {label} may be {choice}" for choice in _choices(each.type_descriptor.annotation))
        if each.required:
            yield f"{name} requires {labels[0]}"
        if each.envvar:
            yield f"{name} reads {each.envvar}"
    for word, inner in getattr(verb, "commands", {}).items():
        yield from verbs_and_flags(inner, f"{name} {word}")


def json_fields(folder):
    cases = {
        "ls": ("ls", QUANTISED),
        "show": ("show", LLAMA, NORM, "--slice", "2:9"),
        "show quantised": ("show", QUANTISED, LAYER),
        "export": ("export", LLAMA, NORM, "-o", folder / "norm.pt"),
        "info": ("info", LLAMA, "--transformers"),
        "info gguf": ("info", GGUF),
        "report": ("report", LLAMA, "-o", folder / "report.txt"),
        "scan": ("scan", "demo-damaged"),
        "diff": ("diff", "demo", "demo-damaged", "--singular-values", 2),
        "diff gguf": ("diff", LLAMA, GGUF),
        "trace record": ("trace", "record", LLAMA, "--tokens", TOKENS, "-o", folder / "trace"),
        "trace compare logits": ("trace", "compare", folder / "trace", LOGITS),
        "trace compare log": ("trace", "compare", folder / "trace", LOG, "--tolerance", 1e-9),
        "cache info": ("cache", "info"),
        "cache clear": ("cache", "clear", "--yes"),
    }
    for case, arguments in cases.items():
        status, output = command(*arguments, "--json")
        document = json.loads(output)
        yield f"{case} exits with {status}, in schema {document['schema']}"
        yield from fields(document, f"{case}: ")


def api(url):
    calls = {
        "/list_tensors": ["demo"],
        "/tensor_stats": ["demo", NORM],
        "/scan": ["demo-damaged"],
        "/diff": ["demo", "demo-damaged"],
    }
    with contextlib.closing(Client(url, verbose=False, analytics_enabled=False)) as client:
        for route, about in client.view_api(print_info=False, return_format="dict")["named_endpoints"].items():
            for place, parameter in enumerate(about["parameters"]):
                name = parameter["parameter_name"]
                yield f"{route} takes {name} at place {place}"
                default = f"{route}: {name}={parameter['parameter_default']!r}"
                yield default if parameter["parameter_has_default"] else f"{route} requires {name}"
        for route, arguments in calls.items():
            yield from fields(client.predict(*arguments, api_name=route), f"{route}: ")


def write_reports(folder):
    for name in ("report.json", "report.txt", "report.html"):
        assert command("report", LLAMA, "--stats", "-o", folder / name)[0] == 0
    for suffix in ("json", "csv"):
        assert command("scan", LLAMA, "-o", folder / f"scan.{suffix}")[0] == 0
        assert command("diff", LLAMA, GGUF, "-o", folder / f"diff.{suffix}")[0] == 0


def rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def breaches(released, current):
    """What was promised and is gone, and what an old call would now have to add. Anything else may be added."""
    released, current = set(released), set(current)
    gone = {fact for fact in released - current if " requires " not in fact}
    known = {fact.split(" takes ")[0] for fact in released}
    demanded = {fact for fact in current - released if " requires " in fact and fact.split(" requires ")[0] in known}
    return sorted(gone | demanded)
