"""Does `check` say of a GGUF what llama.cpp does? Tiny models, sound and spoilt, judged by `llama-simple` on PATH."""

import math
import os
import random
import shutil
import struct
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import inspector
from benchmarks.measure import Row
from inspector.formats.gguf.fields import Metadata
from inspector.models import families
from inspector.models.llama_cpp import gguf_keys
from inspector.models.llama_cpp.gguf_needs import GgufNeeds

JUDGE = "llama-simple"
NEEDS = {family.gguf: family.gguf_needs for family in families.FAMILIES if family.gguf and family.gguf_needs}
_CODES = {"u16": (2, "H"), "u32": (4, "I"), "i32": (5, "i"), "f32": (6, "f"), "bool": (7, "?"), "u64": (10, "Q")}
_CODES |= {"f64": (12, "d")}
_USUAL_TYPES = {int: "u32", float: "f32", bool: "bool", str: "string"}
_OTHER_TYPES = {int: ("i32", "u64", "f32"), float: ("f64",), bool: ("u32",)}
_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "ab"]
_STRAYS = ("attn_q_norm.weight", "attn_output.bias", "ffn_up.bias", "ffn_gate.weight", "attn_norm.bias", "extra.weight")
_ALIGNMENT = 32


@dataclass(frozen=True)
class Typed:
    kind: str
    value: Any


@dataclass
class TinyGguf:
    """Its weights are all zero, since only the header is judged."""

    architecture: str
    keys: dict[str, Any]
    tensors: dict[str, tuple[int, ...]]
    parts: int = 1
    lost_part: bool = False

    def set(self, key: str, value: object) -> None:
        self.keys[f"{self.architecture}.{key}"] = value

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        if self.parts == 1:
            return _write(folder / "model.gguf", self.keys, self.tensors)
        paths = [folder / f"model-{part + 1:05}-of-{self.parts:05}.gguf" for part in range(self.parts)]
        for part, path in enumerate(paths[: self.parts - self.lost_part]):
            keys = {"split.no": Typed("u16", part), "split.count": Typed("u16", self.parts)}
            keys["split.tensors.count"] = Typed("i32", len(self.tensors))
            _write(path, keys if part else keys | self.keys, dict(list(self.tensors.items())[part :: self.parts]))
        return paths[0]


def _encode(value: Any) -> tuple[int, bytes]:
    if isinstance(value, list):
        items = [_encode(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0] if items else 4, len(items)) + b"".join(data for _, data in items)
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    typed = value if isinstance(value, Typed) else Typed(_USUAL_TYPES[type(value)], value)
    number, code = _CODES[typed.kind]
    return number, struct.pack(f"<{code}", typed.value)


def _write(path: Path, keys: dict[str, Any], tensors: dict[str, tuple[int, ...]]) -> Path:
    """By hand, since the gguf package will not write much of what is wanted here."""
    header, end = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)), 0
    for key, value in keys.items():
        kind, data = _encode(value)
        header += _encode(key)[1] + struct.pack("<I", kind) + data
    for name, shape in tensors.items():
        header += _encode(name)[1] + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], 0, end)
        end += 4 * math.prod(shape)
        end += -end % _ALIGNMENT
    path.write_bytes(header + bytes(-len(header) % _ALIGNMENT + end))
    return path


def sound(architecture: str, experts: bool = False, head: int = 16, optional: bool = False) -> TinyGguf:
    """Made from our own record. If that is wrong, llama.cpp refuses the file, and the benchmark shows it."""
    needs = NEEDS[architecture]
    keys = {"general.architecture": architecture, "general.name": "tiny", "tokenizer.ggml.model": "llama"}
    model = TinyGguf(architecture, {**keys, gguf_keys.TOKENS: _TOKENS, gguf_keys.TOKEN_TYPE_COUNT: 2}, {})
    model.keys |= {"tokenizer.ggml.scores": [0.0] * len(_TOKENS), "tokenizer.ggml.bos_token_id": 1}
    model.keys["tokenizer.ggml.token_type"] = [Typed("i32", kind) for kind in (2, 3, 3, *[6] * 256, 1, 1, 1)]
    own: dict[str, object] = {"block_count": 2, "context_length": 512, "embedding_length": 64, "rope.freq_base": 1e4}
    own |= {"feed_forward_length": 96, "attention.head_count": 4}
    own |= {"attention.key_length": head, "attention.value_length": head}
    own["attention.head_count_kv"] = 4 if architecture in ("olmoe", "bert", "gpt2") else 2
    own |= dict.fromkeys(needs.keys, 0.5)
    own |= {key: 40 if kind == "u32" else 0.5 for key, kind in needs.optional_keys.items() if "temperature" not in key}
    if experts or "moe" in architecture:
        own |= {"expert_count": 6, "expert_used_count": 2}
    for key, value in own.items():
        model.set(key, value)
    sizes = gguf_keys.sizes(Metadata(model.keys, {}), architecture, needs)
    wanted = (each for each in needs.wanted(sizes) if "rope_factors" not in each[0])
    model.tensors = {name: shape for name, shape, required in wanted if required or optional}
    return model


def _drop(model: TinyGguf, part: str) -> None:
    model.tensors = {name: shape for name, shape in model.tensors.items() if part not in name}


def _reshape(change: Callable[[tuple[int, ...]], tuple[int, ...]]) -> Callable[[TinyGguf, random.Random], None]:
    def spoil(model: TinyGguf, dice: random.Random) -> None:
        name = dice.choice(list(model.tensors))
        model.tensors[name] = change(model.tensors[name])

    return spoil


def _mistype(model: TinyGguf, dice: random.Random) -> None:
    key = dice.choice([key for key, value in model.keys.items() if type(value) in _OTHER_TYPES])
    model.keys[key] = Typed(dice.choice(_OTHER_TYPES[type(model.keys[key])]), model.keys[key])


def _resize(model: TinyGguf, dice: random.Random) -> None:
    key = dice.choice([key for key, value in model.keys.items() if type(value) is int and "tokenizer" not in key])
    model.keys[key] = dice.choice((model.keys[key] * 2, model.keys[key] // 2))


def _fuse(model: TinyGguf, _: random.Random) -> None:
    for name in [name for name in model.tensors if ".attn_q." in name]:
        shapes = [model.tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        model.tensors[name.replace("attn_q", "attn_qkv")] = (sum(shape[0] for shape in shapes), *shapes[0][1:])


def relabel(model: TinyGguf, architecture: str) -> None:
    model.keys = {key.replace(f"{model.architecture}.", f"{architecture}."): value for key, value in model.keys.items()}
    model.keys["general.architecture"] = architecture


def _byte_pairs(model: TinyGguf, pre: str, merges: bool = True) -> None:
    model.keys |= {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": pre}
    model.keys |= {gguf_keys.MERGES: ["a b"]} if merges else {}


def _split(model: TinyGguf, lost: bool = False, keys: dict[str, Any] | None = None) -> None:
    model.parts, model.lost_part = 3, lost
    model.keys |= keys or {}


def _strip_tokenizer(model: TinyGguf, _: random.Random) -> None:
    model.keys = {key: value for key, value in model.keys.items() if "token" not in key or key.endswith("_count")}


Spoiler = Callable[[TinyGguf, random.Random], object]
SPOILERS: dict[str, Spoiler] = {
    "sound": lambda model, dice: None,
    "a tensor lost": lambda model, dice: model.tensors.pop(dice.choice(list(model.tensors))),
    "a role lost": lambda model, dice: _drop(model, dice.choice(list(model.tensors)).removeprefix("blk.0")),
    "a layer lost": lambda model, dice: _drop(model, "blk.1."),
    "no head": lambda model, dice: model.tensors.pop("output.weight", None),
    "a head": lambda model, dice: model.tensors.update({"output.weight": model.tensors["token_embd.weight"]}),
    "a stray tensor": lambda model, dice: model.tensors.setdefault(f"blk.0.{dice.choice(_STRAYS)}", (64,)),
    "a longer axis": _reshape(lambda shape: (*shape[:-1], shape[-1] + 32)),
    "transposed": _reshape(lambda shape: shape[::-1]),
    "a leading axis of one": _reshape(lambda shape: (1, *shape)),
    "Q, K and V fused": _fuse,
    "a key lost": lambda model, dice: model.keys.pop(dice.choice(list(model.keys))),
    "a key mistyped": _mistype,
    "a size changed": _resize,
    "an unknown key": lambda model, dice: model.set("unheard_of", "text"),
    "sizes by layer": lambda model, dice: model.set("feed_forward_length", [96] * dice.choice((2, 3))),
    "part of each head rotated": lambda model, dice: model.set("rope.dimension_count", 8),
    "a RoPE scaling": lambda model, dice: model.set("rope.scaling.type", dice.choice(("llama3", "linear"))),
    "too many experts used": lambda model, dice: model.set("expert_used_count", 7),
    "another architecture": lambda model, dice: relabel(model, dice.choice(list(NEEDS))),
    "a token lost": lambda model, dice: model.keys.update({gguf_keys.TOKENS: _TOKENS[:-1]}),
    "a token repeated": lambda model, dice: model.keys.update({gguf_keys.TOKENS: [*_TOKENS[:-1], "a"]}),
    "too few scores": lambda model, dice: model.keys.update({"tokenizer.ggml.scores": [0.0] * 9}),
    "byte pairs": lambda model, dice: _byte_pairs(model, dice.choice(gguf_keys.PRE_TOKENIZERS)),
    "no merges": lambda model, dice: _byte_pairs(model, "qwen2", merges=False),
    "split": lambda model, dice: _split(model),
    "a part lost": lambda model, dice: _split(model, lost=True),
    "parts of two models": lambda model, dice: _split(model, keys={"split.tensors.count": Typed("i32", 5)}),
    "a part renamed": lambda model, dice: model.keys.update({"split.count": Typed("u16", 2)}),
}
UNDECIDABLE: dict[str, Spoiler] = {
    "an unknown architecture": lambda model, dice: relabel(model, "unheard-of"),
    "an unknown pre-tokenizer": lambda model, dice: _byte_pairs(model, "unheard-of"),
    "no tokenizer": _strip_tokenizer,
}
"""This llama.cpp refuses them, but a later one or another runtime may not. They must get no error, and no pass."""


@dataclass(frozen=True)
class Case:
    spoiler: str
    model: TinyGguf


@dataclass(frozen=True)
class Judgement:
    case: Case
    loads: bool
    has_error: bool
    is_passed: bool


def _variant(architecture: str, needs: GgufNeeds, dice: random.Random) -> TinyGguf:
    experts = bool(needs.sparse) and dice.random() < 0.4
    return sound(architecture, experts, 16 if needs.heads_fill_hidden else dice.choice((16, 32)), dice.random() < 0.5)


def cases(seed: int) -> Iterator[Case]:
    dice = random.Random(seed)
    for architecture, needs in NEEDS.items():
        for name, spoil in (SPOILERS | UNDECIDABLE).items():
            model = _variant(architecture, needs, dice)
            spoil(model, dice)
            yield Case(name, model)


def loads(path: Path) -> bool:
    """It builds its graph too, where more is refused. What goes wrong with a prompt after that does not count."""
    environment = os.environ | {"GGML_NO_BACKTRACE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([JUDGE, "-m", path, "-n", "0", "ab"], capture_output=True, env=environment, timeout=120)
    return b"graph splits" in done.stderr


def judge(case: Case, folder: Path) -> Judgement:
    path = case.model.write(folder)
    result = inspector.check(path)
    is_passed = any(each.aspect == "loading" and each.status == "passed" for each in result.checked)
    return Judgement(case, loads(path), result.count("error") > 0, is_passed)


def run(folder: Path) -> Iterator[Row]:
    if not shutil.which(JUDGE):
        yield Row("GGUFs judged by llama.cpp", f"not run: {JUDGE} is not on PATH", "98 %", False)
        return
    judged = [judge(case, folder / str(number)) for number, case in enumerate(cases(0))]
    refused = [each for each in judged if not each.loads and each.case.spoiler in SPOILERS]
    caught = sum(each.has_error for each in refused)
    work, share = f"GGUFs of {len(NEEDS)} architectures that llama.cpp refuses get an error", caught / len(refused)
    yield Row(work, f"{share:.1%} ({caught} of {len(refused)})", "98 %", share >= 0.98)
    loaded = [each for each in judged if each.loads]
    blamed = sum(each.has_error for each in loaded)
    yield Row("GGUFs that llama.cpp loads get an error", f"{blamed} of {len(loaded)}", "0", not blamed)
    foreign = [each for each in judged if each.case.spoiler in UNDECIDABLE]
    decided = sum(each.has_error or each.is_passed for each in foreign)
    work = "GGUFs that it refuses, but a later or another runtime may load, get an error or a pass"
    yield Row(work, f"{decided} of {len(foreign)}", "0", not decided)
