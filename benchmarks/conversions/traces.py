"""Sound and spoilt runs of SmolLM2-135M-Instruct in llama.cpp, as `trace compare` judges their logs.

It needs Linux, transformers, the Hub, and `c++`, `convert-hf-to-gguf`, `llama-quantize`, `llama-debug` and
`llama-eval-callback` on PATH. A run is spoilt if its logits move further from the sound file's than that file's are
from F32's. Lesser damage is not sound either, and is left out. A sound run counts as failed unless the trace clears it,
and a spoilt one as caught only if the right layer is named.
"""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

import inspector
from benchmarks.conversions.outcome import Outcome
from inspector.core.job import Job
from inspector.operations.trace import forward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOATS, QUANTISED = ("F32", "F16", "BF16"), ("Q8_0", "Q4_K_M")
PROMPTS = ("The capital of France is", "Water boils at 100", "import numpy as")
MATRICES = ((4, "ffn_down"), (20, "ffn_down"), (29, "ffn_up"))
ROPE_BASE = ("--override-kv", "llama.rope.freq_base=float:100")
FLUSH = "flush_log.so"


def run(*command: object) -> bytes:
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True).stdout


def build_flush(folder: Path) -> None:
    run("c++", "-shared", "-fPIC", Path(__file__).with_name("flush_log.cpp"), "-o", folder / FLUSH)


def whole_log(folder: Path, *arguments: object) -> bytes:
    return run("env", f"LD_PRELOAD={folder / FLUSH}", "llama-eval-callback", *arguments)


def in_llama_cpp(port: Path, prompt: str, *options: str) -> tuple[Path, np.ndarray]:
    """Its log, and its logits without their mean."""
    log, arguments = port.with_suffix(".log"), ("-m", port, "-p", prompt, "-t", 1, "-c", 256, "-fit", "off", *options)
    run("llama-debug", *arguments, "--save-logits", "--logits-output-dir", port.parent)
    logits = np.fromfile(port.with_name(f"llamacpp-{port.stem}.bin"), "<f4").astype(float)
    log.write_bytes(whole_log(port.parent, *arguments))
    return log, logits - logits.mean()


def recorded(model: str, folder: Path, prompt: str, weights: Path | None = None) -> Path:
    forward.record(forward.Request(model, folder, prompt, force=True, weights=weights and str(weights)), Job())
    return folder


def shuffled(port: Path, name: str) -> Path:
    spoilt = Path(shutil.copyfile(port, port.with_name("spoilt.gguf")))
    rows = next(each.data for each in gguf.GGUFReader(spoilt, "r+").tensors if each.name == name)
    rows[:] = np.random.default_rng(0).permutation(rows)
    rows.flush()
    return spoilt


def blamed_layer(reference: Path, log: Path) -> int | None:
    step = inspector.compare_traces(reference, log).first_divergence
    return step.layer if step else None


def outcomes(folder: Path) -> Iterator[Outcome]:
    build_flush(folder)
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    run("convert-hf-to-gguf", model, "--outtype", "f32", "--outfile", folder / "F32.gguf")
    for kind in (*FLOATS[1:], *QUANTISED):
        run("llama-quantize", folder / "F32.gguf", folder / f"{kind}.gguf", kind)
    for number, prompt in enumerate(PROMPTS):
        own, exact = recorded(model, folder / "own", prompt), None
        for place, kind in enumerate((*FLOATS, *QUANTISED)):
            port, label = folder / f"{kind}.gguf", f"trace of {kind} on {prompt!r}"
            reference = recorded(model, folder / "shared", prompt, port) if kind in QUANTISED else own
            log, sound = in_llama_cpp(port, prompt)
            exact = sound if exact is None else exact
            result = inspector.compare_traces(reference, log)
            yield Outcome(label, False, result.differs or bool(result.undecided))
            if kind in QUANTISED:
                yield Outcome(f"{label}, without --weights", False, inspector.compare_traces(own, log).differs)
            rounding = np.linalg.norm(sound - exact)
            layer, role = MATRICES[(number + place) % len(MATRICES)]
            spoilt = shuffled(port, f"blk.{layer}.{role}.weight")
            log, logits = in_llama_cpp(spoilt, prompt)
            if np.linalg.norm(logits - sound) > rounding:
                fault = f"{label}, {role} {layer} shuffled"
                yield Outcome(fault, True, blamed_layer(reference, log) == layer)
                if kind in QUANTISED and number == 0:
                    both = recorded(model, folder / "both", prompt, spoilt)
                    yield Outcome(f"{fault} in both runs", True, blamed_layer(both, log) == layer)
            if place % len(PROMPTS) == number:
                log, logits = in_llama_cpp(port, prompt, *ROPE_BASE)
                if np.linalg.norm(logits - sound) > rounding:
                    yield Outcome(f"{label}, another RoPE base", True, blamed_layer(reference, log) == 0)
