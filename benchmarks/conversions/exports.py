"""ONNX exports judged by onnxruntime against torch and against each other, and ports and token tables judged by torch.

Needs torch, transformers, onnx, onnxscript and onnxruntime.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from safetensors.torch import save_file

import inspector
from benchmarks.conversions import export_models, graph_edits
from benchmarks.conversions.export_models import FirstOutput, Inputs
from benchmarks.conversions.outcome import Outcome

State = dict[str, torch.Tensor]

_MOVED = 1e-4
"""Sound float32 exports come within 1e-5 of torch."""
_MOVED_WHEN_ROUNDED = 0.25
_PORT_WORDS = {
    "model.layers.": "blocks_",
    "model.embed_tokens": "tokens",
    "model.norm": "final",
    "lm_head": "unembed",
    "self_attn": "mixer",
    "mlp": "ff",
    "_proj": "",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "ln2",
    ".weight": "/kernel",
}


def outcomes(folder: Path) -> Iterator[Outcome]:
    for name, model, inputs in export_models.models():
        original = folder / name
        _save(model, original)
        yield from _exports(name, model, inputs, original)
        if name == "LlamaForCausalLM":
            yield from _ports(model, inputs, original)
            yield from _token_tables(model, original)


def _save(model: Any, folder: Path) -> None:
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
    else:
        folder.mkdir()
        save_file(model.state_dict(), folder / "model.safetensors")


def _fails(original: Path, converted: Path) -> bool:
    return inspector.diff(original, converted, weights_only=True).differs


def _has_moved(output: Any, expected: Any, limit: float = _MOVED) -> bool:
    if np.shape(output) != np.shape(expected):
        return True
    return not np.linalg.norm(np.asarray(output) - np.asarray(expected)) <= limit * np.linalg.norm(expected)


def _exports(name: str, model: torch.nn.Module, inputs: Inputs, original: Path) -> Iterator[Outcome]:
    wrapped, random = FirstOutput(model, list(inputs)).eval(), np.random.default_rng(0)
    with torch.no_grad():
        expected = wrapped(*inputs.values()).numpy()
    path = original.with_name(f"{name}.onnx")

    def judged(label: str, graph: onnx.ModelProto, limit: float = _MOVED) -> Outcome:
        onnx.save(graph, path)
        session = onnxruntime.InferenceSession(path)
        feed = {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
        return Outcome(
            f"{name}, {label}", _has_moved(session.run(None, feed)[0], expected, limit), _fails(original, path)
        )

    exported = {}
    # torch.export cannot trace T5.
    for exporter in ("TorchScript",) if name.startswith("T5") else ("TorchScript", "dynamo"):
        options = {"dynamo": exporter == "dynamo", "input_names": list(inputs), "external_data": False}
        torch.onnx.export(wrapped, tuple(inputs.values()), path, verbose=False, **options)
        exported[exporter] = sound = onnx.load(path)
        graphs = {exporter: sound}
        if exporter == "TorchScript":
            graphs["unnamed nodes"] = export_models.without_node_names(sound)
            halved = convert_float_to_float16(onnx.load(path), keep_io_types=True, op_block_list=["Cast"])
            quantize_dynamic(path, path, ["MatMul"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)
            yield judged("INT8", onnx.load(path), _MOVED_WHEN_ROUNDED)
            yield judged("float16", halved, _MOVED_WHEN_ROUNDED)
        for kind, graph in graphs.items():
            yield judged(kind, graph)
            yield from (judged(f"{kind}, {fault}", each) for fault, each in export_models.faults(graph, random))
    yield from _two_graphs(name, wrapped, inputs, exported, path)


def _two_graphs(
    name: str, model: torch.nn.Module, inputs: Inputs, exported: dict[str, onnx.ModelProto], path: Path
) -> Iterator[Outcome]:
    """A warning that the graphs differ counts as failing, for sound and spoilt alike."""
    first, random = path.with_name("first.onnx"), np.random.default_rng(0)

    def judged(label: str, limit: float = _MOVED, given: Inputs = inputs) -> Outcome:
        session = onnxruntime.InferenceSession(path)
        output = session.run(None, {each.name: given[each.name].numpy() for each in session.get_inputs()})[0]
        with torch.no_grad():
            moved = _has_moved(output, model(*given.values()).numpy(), limit)
        result = inspector.diff(first, path)
        failed = not result.passes or any(each.check == "graph-differs" for each in result.findings)
        return Outcome(f"{name}, two graphs, {label}", moved, failed)

    for exporter, sound in exported.items():
        onnx.save(sound, first)
        for label, is_rounded in graph_edits.save_copies(first, path):
            yield judged(f"{exporter}, {label}", _MOVED_WHEN_ROUNDED if is_rounded else _MOVED)
        for label, graph in graph_edits.faults(sound, random):
            onnx.save(graph, path)
            # An edit counts if it runs and moves the output. One that this input does not show is not thereby sound.
            with suppress(*graph_edits.REFUSALS):
                if (outcome := judged(f"{exporter}, {label}")).spoilt:
                    yield outcome
    onnx.save(exported["TorchScript"], first)
    if "dynamo" in exported:
        onnx.save(exported["dynamo"], path)
        yield judged("both exporters")
    larger = {key: torch.cat([each, each]) if each.ndim > 2 else each.repeat(2, 2) for key, each in inputs.items()}
    for label, given, opset in (("opset 14", inputs, 14), ("opset 17", inputs, 17), ("larger inputs", larger, None)):
        options = {"dynamo": False, "input_names": list(inputs), "opset_version": opset}
        torch.onnx.export(model, tuple(given.values()), path, **options)
        yield judged(label, given=given)


def _ports(model: torch.nn.Module, inputs: Inputs, original: Path) -> Iterator[Outcome]:
    """The port's runtime is the original model, loaded through the port's own table of names."""
    state = {name: value.clone() for name, value in model.state_dict().items()}
    worded = {name: re.sub("|".join(_PORT_WORDS), lambda word: _PORT_WORDS[word[0]], name) for name in state}
    numbered = {name: f"arr_{number}" for number, name in enumerate(state)}
    path = original.with_name("port.safetensors")
    with torch.no_grad():
        expected = model(**inputs)[0]
        for style, table in (("own words", worded), ("numbered through", numbered)):
            for fault, changed in _port_faults(state):
                turned = {name: value.T if "_proj" in name else value for name, value in changed.items()}
                save_file({table[name]: value.contiguous() for name, value in turned.items()}, path)
                output = torch.func.functional_call(model, changed, (), inputs)[0]
                yield Outcome(f"port, {style}, {fault}", _has_moved(output, expected), _fails(original, path))


def _port_faults(state: State) -> Iterator[tuple[str, State]]:
    def swapped(one: str, two: str) -> State:
        other = {one: two, two: one}
        return {name: state[re.sub(f"{one}|{two}", lambda word: other[word[0]], name)] for name in state}

    def transposed(part: str) -> State:
        return {name: value.T if part in name else value for name, value in state.items()}

    yield "as it is", state
    for one, two in (
        ("layers.0.", "layers.2."),
        ("0.mlp.up", "1.mlp.up"),
        ("1.self_attn.k", "1.self_attn.v"),
        ("2.mlp.gate", "2.mlp.up"),
        ("0.input_layernorm", "0.post_attention_layernorm"),
        ("gate_proj", "up_proj"),
    ):
        yield f"{one} swapped with {two}", swapped(one, two)
    for part in ("1.self_attn.q_proj", "o_proj"):
        yield f"{part} not transposed", transposed(part)


def _token_tables(model: torch.nn.Module, original: Path) -> Iterator[Outcome]:
    state, every_token = model.state_dict(), torch.arange(100)[None]
    changes = {
        "padded with zeros": lambda table: torch.cat([table, torch.zeros(28, 32)]),
        "padded with NaN": lambda table: torch.cat([table, torch.full((28, 32), torch.nan)]),
        "padded with large values": lambda table: torch.cat([table, 100 * table[:28]]),
        "last tokens cut": lambda table: table[:96],
    }
    folder = shutil.copytree(original, original.with_name("resized"))
    for label, change in changes.items():
        tables = {name: change(state[name]) for name in ("model.embed_tokens.weight", "lm_head.weight")}
        save_file(state | tables, folder / "model.safetensors")
        transformers.AutoConfig.from_pretrained(original, vocab_size=len(tables["lm_head.weight"])).save_pretrained(
            folder
        )
        try:
            with torch.no_grad():
                chosen = transformers.AutoModelForCausalLM.from_pretrained(folder)(every_token)[0].argmax(-1)
                spoilt = not torch.equal(chosen, model(every_token)[0].argmax(-1))
        except IndexError:
            spoilt = True
        yield Outcome(f"token tables, {label}", spoilt, _fails(original, folder))
