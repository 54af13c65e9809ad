"""Is `check` right? Tiny models of many families, sound and spoilt, judged by `from_pretrained`."""

import io
import json
import random
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save

import inspector
from benchmarks.measure import Row
from benchmarks.tiny_models import FAMILIES, save_tiny
from inspector.models.authority import Transformers
from inspector.operations.check import checker


@dataclass
class Model:
    """`files` replace those that the tensors and the config would be saved as."""

    tensors: dict[str, torch.Tensor]
    config: dict[str, Any]
    random: random.Random
    files: dict[str, bytes | None] = field(default_factory=dict)

    def pick(self, pattern: str = "", fits: Callable[[torch.Tensor], bool] = lambda tensor: True) -> str:
        return self.random.choice(
            [name for name in sorted(self.tensors) if re.search(pattern, name) and fits(self.tensors[name])]
        )

    def role(self, name: str) -> list[str]:
        return [other for other in self.tensors if re.sub(r"\d+", "", other) == re.sub(r"\d+", "", name)]

    def drop(self, names: Iterable[str]) -> None:
        for name in list(names):
            del self.tensors[name]

    def rename(self, change: Callable[[str], str]) -> None:
        self.tensors = {change(name): tensor for name, tensor in self.tensors.items()}

    def change(self, keys: str, change: Callable[[Any], Any]) -> None:
        config = self.config.get("text_config", self.config)
        key = self.random.choice([key for key in keys.split() if config.get(key) is not None])
        config[key] = change(config[key])

    def shard(self, with_index: bool) -> None:
        homes = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(self.tensors)}
        for file in set(homes.values()):
            self.files[file] = save({name: self.tensors[name] for name in homes if homes[name] == file})
        index = json.dumps({"metadata": {}, "weight_map": homes}).encode() if with_index else None
        self.files |= {"model.safetensors": None, "model.safetensors.index.json": index}

    def write(self, folder: Path) -> None:
        usual = {"model.safetensors": save(self.tensors), "config.json": json.dumps(self.config).encode()}
        folder.mkdir()
        for name, content in (usual | self.files).items():
            if content is not None:
                (folder / name).write_bytes(content)


def _transpose_a_role(model: Model) -> None:
    for name in model.role(model.pick(r"\d", lambda tensor: tensor.ndim == 2 and len(set(tensor.shape)) == 2)):
        model.tensors[name] = model.tensors[name].T.contiguous()


def _rename_a_role(model: Model) -> None:
    role = set(model.role(model.pick(r"\d")))
    model.rename(
        lambda name: name.replace(".weight", "_old.weight").replace(".bias", "_old.bias") if name in role else name
    )


def _lose_a_layer(model: Model) -> None:
    prefix = re.match(r".*?\.\d+\.", model.pick(r"\.\d+\."))[0]
    model.drop(name for name in model.tensors if name.startswith(prefix))


def _lose_a_tower(model: Model) -> None:
    tower = re.match(r".*?(vision|encoder|decoder)\w*\.", model.pick(r"(vision|encoder|decoder)\w*\."))[0]
    model.drop(name for name in model.tensors if name.startswith(tower))


def _lose_experts(model: Model) -> None:
    model.pick("experts")
    model.drop(name for name in model.tensors if re.search(r"experts\.[23]\.", name))
    stacked = [name for name in model.tensors if re.search(r"\.experts\.\D", name)]
    model.tensors |= {name: model.tensors[name][:2].clone() for name in stacked}


def _one_ranks_piece(model: Model) -> None:
    name = model.pick("weight", lambda tensor: tensor.ndim == 2)
    model.tensors[name] = model.tensors[name].flatten()[: model.tensors[name].numel() // 2].clone()


def _as_pickle(model: Model) -> None:
    torch.save(model.tensors, buffer := io.BytesIO())
    model.files |= {"model.safetensors": None, "pytorch_model.bin": buffer.getvalue()}


_LAYERS = "num_hidden_layers n_layer n_layers num_layers decoder_layers"
# Some are harmless, at least in some families: the judge decides. One that cannot apply raises IndexError.
CHANGES: dict[str, Callable[[Model], object]] = {
    "sound": lambda model: None,
    "a tensor lost": lambda model: model.drop([model.pick()]),
    "a role lost in every layer": lambda model: model.drop(model.role(model.pick(r"\d"))),
    "a layer lost": _lose_a_layer,
    "a tower lost": _lose_a_tower,
    "experts lost": _lose_experts,
    "no tensors": lambda model: model.drop(model.tensors),
    "compiled prefix": lambda model: model.rename("_orig_mod.{}".format),
    "parallel prefix": lambda model: model.rename("module.{}".format),
    "first part of names cut": lambda model: model.rename(
        lambda name: name.removeprefix("model.").removeprefix("transformer.")
    ),
    "a role renamed": _rename_a_role,
    "a role transposed": _transpose_a_role,
    "one rank's flat piece": _one_ranks_piece,
    "an extra head": lambda model: model.tensors.update({"value_head.weight": torch.ones(1, 32)}),
    "half precision": lambda model: model.tensors.update({name: each.half() for name, each in model.tensors.items()}),
    "config: another vocabulary": lambda model: model.change("vocab_size", lambda size: size + 4),
    "config: another width": lambda model: model.change(
        "hidden_size d_model n_embd dim intermediate_size", lambda size: 2 * size
    ),
    "config: a layer more": lambda model: model.change(_LAYERS, lambda count: count + 1),
    "config: a layer fewer": lambda model: model.change(_LAYERS, lambda count: count - 1),
    "config: other KV heads": lambda model: model.change("num_key_value_heads", lambda count: 1),
    "config: tying flipped": lambda model: model.change("tie_word_embeddings", lambda tied: not tied),
    "config: a number as text": lambda model: model.change("vocab_size max_position_embeddings rms_norm_eps", str),
    "config: unknown activation": lambda model: model.change("hidden_act activation_function", lambda _: "swiglu2"),
    "config: padding id past the rows": lambda model: model.change("pad_token_id", lambda _: 5000),
    "config: a trailing comma": lambda model: model.files.update(
        {"config.json": json.dumps(model.config)[:-1].encode() + b",}"}
    ),
    "trailing bytes": lambda model: model.files.update({"model.safetensors": save(model.tensors) + b"\n"}),
    "sharded": lambda model: model.shard(with_index=True),
    "shards without their index": lambda model: model.shard(with_index=False),
    "as a pickle": _as_pickle,
}


@dataclass(frozen=True)
class Case:
    family: str
    change: str
    loads: bool
    result: inspector.Check | None
    """None if the checkpoint did not even open, which a user sees as an error too."""

    @property
    def has_error(self) -> bool:
        return self.result is None or bool(self.result.count("error"))


def loads(folder: Path, family: str) -> bool:
    """Without an exception, and without a weight that is made up at random."""
    try:
        _, report = getattr(transformers, FAMILIES[family]).from_pretrained(folder, output_loading_info=True)
    except Exception:
        return False
    return not report["missing_keys"]


def cases(folder: Path, families: Iterable[str], seed: int, authority: Transformers) -> Iterator[Case]:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    for family in families:
        sound = save_tiny(family, folder / family, seed)
        for name, change in CHANGES.items():
            config = json.loads((sound / "config.json").read_text())
            model = Model(load_file(sound / "model.safetensors"), config, random.Random(f"{seed} {family} {name}"))
            try:
                change(model)
            except IndexError:
                continue
            model.write(spoilt := folder / "spoilt")
            try:
                result = checker.check(inspector.open(spoilt), authority)
            except inspector.InspectorError:
                result = None
            yield Case(family, name, loads(spoilt, family), result)
            shutil.rmtree(spoilt)


def run(folder: Path) -> Iterator[Row]:
    with Transformers() as authority:
        found = list(cases(folder, FAMILIES, 0, authority))
    counts = Counter((case.loads, case.has_error) for case in found)
    failing, loading = counts[False, True] + counts[False, False], counts[True, True] + counts[True, False]
    share = counts[False, True] / failing
    work = f"`check` of {failing:,} checkpoints that transformers cannot load, in {len(FAMILIES)} families"
    yield Row(work, f"an error for {share:.1%}", "98 %", share >= 0.98)
    yield Row(
        f"`check` of {loading:,} that it loads", f"an error for {counts[True, True]}", "none", not counts[True, True]
    )
