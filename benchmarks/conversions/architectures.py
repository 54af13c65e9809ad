"""The tiny model of every family, converted by llama.cpp's converter and then spoilt, as llama.cpp and `diff` judge it.

It needs `llama-debug` and `llama-quantize` on PATH. Each GGUF is widened to F32, in which runs repeat exactly, so a
change is spoilt if llama.cpp refuses it or the output moves at all. A Q8_0 is spoilt if the output moves by a tenth.
Left out are the models that this llama.cpp cannot run, and changes that one prompt's output does not show, such as
those in an MTP layer: they are neither sound nor shown to be spoilt. Run as a module, it lists what it left out.
"""

import random
import shutil
import string
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from gguf import GGUFValueType as Type

import inspector
from benchmarks.conversions.outcome import Outcome
from inspector.core.dtypes import Array
from tests.models.conversions import Gguf, floats, unpack, untransformed

PROMPT = "thequickbrownfox"
MOST_ROUNDING, LEAST_MOVE = 0.1, 1e-6
_ENCODERS = ("bert", "nomic-bert", "modern-bert", "gemma-embedding", "t5encoder")


def give_tokens(model: Gguf) -> None:
    """The converter wrote none. Single letters are enough for a prompt."""
    rows = len(model.tensors["token_embd.weight"])
    tokens = ["<unk>", "<s>", "</s>", "▁", "<0x0A>", *string.ascii_letters][:rows]
    model.keys["tokenizer.ggml.model"] = ("llama", Type.STRING)
    model.keys["tokenizer.ggml.tokens"] = (tokens, Type.ARRAY, Type.STRING)
    if (types := model.tensors.get("token_types.weight")) is not None or model.architecture in _ENCODERS:
        model.keys["tokenizer.ggml.token_type_count"] = (1 if types is None else len(np.atleast_2d(types)), Type.UINT32)


def output_of(path: Path, architecture: str) -> Array | None:
    """Its logits or its embedding. None if llama.cpp refuses it."""
    options = ["--embedding", "--pooling", "mean"] if architecture in _ENCODERS else []
    with tempfile.TemporaryDirectory() as folder:
        command = ["llama-debug", "-m", str(path), "-p", PROMPT, "-t", "1", "-c", "64", "-fit", "off", "--no-warmup"]
        subprocess.run([*command, *options, "--save-logits", "--logits-output-dir", folder], capture_output=True)
        saved = [each for each in Path(folder).glob("*.bin") if "tokens" not in each.name]
        return np.fromfile(saved[0], "<f4").astype(float) if saved else None


def moved(output: Array | None, reference: Array) -> float:
    if output is None or output.shape != reference.shape or not np.isfinite(output).all():
        return np.inf
    return float(np.linalg.norm(output - reference) / np.linalg.norm(reference))


def changes(case: Path, model: Gguf, dice: random.Random) -> Iterator[tuple[str, dict[str, Array]]]:
    tensors = model.tensors
    pairs = inspector.diff(case / "original", case / "gguf/model.gguf", weights_only=True).pairs
    naive = untransformed(tensors, floats(case / "original"), pairs)
    for name in dice.sample(sorted(naive), min(len(naive), 2)):
        yield f"{name} not transformed", tensors | {name: naive[name]}
    lost, reversed_ = dice.sample(sorted({pair.b for pair in pairs} & tensors.keys()), 2)
    yield f"{lost} lost", {name: each for name, each in tensors.items() if name != lost}
    yield f"{reversed_} reversed", tensors | {reversed_: tensors[reversed_][..., ::-1]}


def judged(case: Path, folder: Path, leave_out: Callable[[str], object]) -> Iterator[Outcome]:
    def fails(a: Path, b: Path) -> bool:
        return inspector.diff(a, b, weights_only=True).differs

    model, original = Gguf(case / "gguf/model.gguf"), case / "original"
    give_tokens(model)
    sound = model.write(folder / "sound.gguf")
    for mmproj in case.glob("gguf/mmproj.gguf"):
        shutil.copy(mmproj, folder)
    if (reference := output_of(sound, model.architecture)) is None or not np.isfinite(reference).all():
        leave_out(f"{case.name}: llama.cpp does not run it")
        return
    for form in (original, *case.glob("loaded")):
        yield Outcome(f"{case.name}, {form.name}", False, fails(form, sound) or fails(case / "gguf/model.gguf", form))
    rounded = folder / "Q8_0.gguf"
    if not subprocess.run(["llama-quantize", sound, rounded, "Q8_0", "1"], capture_output=True).returncode:
        distance = moved(output_of(rounded, model.architecture), reference)
        yield Outcome(f"{case.name}, Q8_0", distance > MOST_ROUNDING, fails(original, rounded))
    for label, tensors in changes(case, model, random.Random(case.name)):
        changed = model.write(folder / "changed.gguf", tensors)
        if moved(output_of(changed, model.architecture), reference) > LEAST_MOVE:
            yield Outcome(f"{case.name}, {label}", True, fails(original, changed))
        else:
            leave_out(f"{case.name}, {label}: the output does not move")


def outcomes(folder: Path, leave_out: Callable[[str], object] = lambda why: None) -> Iterator[Outcome]:
    for case in sorted(unpack(folder / "cases").iterdir()):
        yield from judged(case, folder / "runs" / case.name, leave_out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for outcome in outcomes(Path(scratch), print):
            print(outcome, flush=True)
