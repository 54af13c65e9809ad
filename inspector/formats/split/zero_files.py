"""What DeepSpeed's two kinds of file say: the model's, and each rank's of the optimiser."""

import re
import struct
from dataclasses import dataclass
from typing import Any

from inspector.core.manifest import Entry, ParameterGroup, Shape
from inspector.errors import FormatError
from inspector.formats import checks
from inspector.formats.pytorch.optimisers import settings_of
from inspector.formats.split.saved_rank import RankReader, SavedRank, mapping, sequence
from inspector.sources.header import HeaderReader

WEIGHTS = ""
"""The key of the FP32 weights, among those of the optimiser's state."""
_TOP = "optimizer_state_dict"
_ELEMENTWISE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum")
_STATE = re.compile(rf"{_TOP}\.(?:base_optimizer_state|{_TOP})\.(?:state\.)?(?P<group>\d{{1,6}})\.(?P<key>\w+)")
_WEIGHTS = re.compile(rf"{_TOP}\.(?:single_partition_of_fp32_groups|fp32_flat_groups)\.(?P<group>\d{{1,6}})")
_NUMBERS = {"F32": "<f", "F64": "<d", "I32": "<i", "I64": "<q"}


@dataclass(frozen=True, eq=False)
class ModelFile:
    """`groups` has the trained parameters of each group, in the order in which they were flattened."""

    file: SavedRank
    state: dict[Any, Any]
    groups: list[dict[str, Shape]]
    frozen: dict[str, Shape]

    @property
    def marks(self) -> dict[str, Any]:
        """The same in all the model files of one save."""
        counts = {key: self.state.get(key) for key in ("global_steps", "global_samples", "skipped_steps")}
        return {key: count for key, count in counts.items() if _is_number(count)}

    @property
    def shared(self) -> dict[str, str]:
        pairs = mapping(self.state.get("shared_params")).items()
        return {name: target for name, target in pairs if isinstance(name, str) and isinstance(target, str)}

    @property
    def unsupported(self) -> str | None:
        state = self.state
        degrees = [state.get("mp_world_size"), *mapping(state.get("checkpoint_parallel_dimensions")).values()]
        zero = mapping(mapping(state.get("ds_config")).get("zero_optimization"))
        if any(type(degree) is int and degree > 1 for degree in degrees):
            return "it is tensor or pipeline parallel"
        if state.get("num_experts") or state.get("ds_autoep_layers") or state.get("autoep_layers"):
            return "its experts are spread over ranks"
        if mapping(zero.get("offload_optimizer")).get("device") == "nvme":
            return "its optimiser was offloaded to NVMe"
        return None if self.groups else "it does not list the shapes of its parameter groups"


@dataclass(frozen=True, eq=False)
class OptimiserFile:
    """`flats` has, for each key and group, this rank's flat partition. `marks` are the same in all of one save."""

    file: SavedRank
    flats: dict[str, dict[int, Entry]]
    paddings: list[list[Any]]
    marks: dict[str, Any]
    other_keys: frozenset[str]
    groups: tuple[ParameterGroup, ...]


def read_model(ranks: RankReader, reader: HeaderReader) -> ModelFile:
    file = ranks.read(reader)
    state = mapping(file.root)
    if "module" not in state:
        raise FormatError(f"{reader.name} does not hold DeepSpeed's model states.")
    groups = [_shapes(group, reader.name) for group in sequence(state.get("param_shapes"))]
    reader.save()
    return ModelFile(file, state, groups, _shapes(state.get("frozen_param_shapes"), reader.name))


def _shapes(value: Any, file: str) -> dict[str, Shape]:
    shapes = {name: tuple(sequence(shape)) for name, shape in mapping(value).items()}
    if not all(isinstance(name, str) and checks.is_shape(shape) for name, shape in shapes.items()):
        raise FormatError(f"{file} has a malformed list of parameters.")
    return shapes


def read_optimiser(ranks: RankReader, reader: HeaderReader) -> OptimiserFile:
    file = ranks.read(reader)
    state = mapping(mapping(file.root).get(_TOP))
    counts = sequence(state.get("partition_count")) or [state.get("partition_count")]
    if not all(type(count) is int and count > 0 for count in counts):
        raise FormatError(f"{reader.name} does not hold a partition of DeepSpeed's optimiser.")
    inner = mapping(state.get("base_optimizer_state", state.get(_TOP)))
    groups = list(map(mapping, sequence(inner.get("param_groups"))))
    # Muon keeps its momentum by whole matrices, which is another layout.
    elementwise = set(_ELEMENTWISE) - ({"momentum_buffer"} if any(each.get("use_muon") for each in groups) else set())
    flats: dict[str, dict[int, Entry]] = {WEIGHTS: {}}
    others, step = set(), None
    for name, entry in file.entries.items():
        if match := _WEIGHTS.fullmatch(name):
            flats[WEIGHTS][int(match["group"])] = file.placed(entry)
        elif (match := _STATE.fullmatch(name)) and match["key"] in elementwise:
            flats.setdefault(match["key"], {})[int(match["group"])] = file.placed(entry)
        elif match and match["key"] != "step":
            others.add(match["key"])
        elif match and step is None:
            step = _number(file, entry)
    first_state = next(iter(mapping(inner.get("state")).values()), None)
    plain_steps = (mapping(first_state).get("step"), *(each.get("step") for each in groups))
    step = next(
        (each for each in (step, *plain_steps, state.get("base_optimizer_state_step")) if _is_number(each)), None
    )
    rate = next((each.get("lr") for each in groups), None)
    version = mapping(file.root).get("ds_version")
    stage = 3 if "fp32_flat_groups" in state else 2 if _enum(state.get("zero_stage")) == 2 else 1
    marks = {
        "ranks": max(counts),
        "zero_stage": stage,
        "optimizer_step": step,
        "learning_rate": rate if _is_number(rate) else None,
        "ds_version": version[:40] if isinstance(version, str) else None,
    }
    paddings = list(map(sequence, sequence(state.get("param_alignment_paddings"))))
    reader.save()
    described = (ParameterGroup("optimizer.", (), betas=_betas(each), settings=settings_of(each)) for each in groups)
    return OptimiserFile(file, flats, paddings, marks, frozenset(others), tuple(described))


def _betas(group: dict[Any, Any]) -> tuple[float, ...]:
    betas = tuple(sequence(group.get("betas")))
    return betas if len(betas) == 2 and all(_is_number(beta) and 0 <= beta < 1 for beta in betas) else ()


def _enum(value: Any) -> Any:
    return next(iter(sequence(getattr(value, "arguments", None))), value)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63


def _number(file: SavedRank, entry: Entry) -> float | None:
    code, data = _NUMBERS.get(entry.dtype.name), file.first_bytes(entry, 8)
    if not code or not data or len(data) != struct.calcsize(code) or entry.big_endian:
        return None
    value = float(struct.unpack(code, data)[0])
    return int(value) if value.is_integer() else value
