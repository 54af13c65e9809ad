"""Quantised checkpoints whose parts or config were tampered with give a result or an InspectorError."""

import copy
import json
import random
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save

import inspector
from tests.helpers import DATA, as_json, write_all

CASES = sorted(path.parent for folder in ("quantised", "makers") for path in DATA.glob(f"{folder}/*/config.json"))
ODD_SETTINGS = [None, 0, -1, 1, 3, 7, 2**40, 1.5, True, "", "x", [], [0], [1, 2, 3], [[1]], {}, {"a": 1}]
ODD_DTYPES = [torch.uint8, torch.int8, torch.int32, torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.float64]


def odd_part(part, draw):
    changes = [
        lambda: part.reshape(-1),
        lambda: part[None],
        lambda: part.reshape(-1)[:1].reshape(()),
        lambda: part[:0],
        lambda: part[1:],
        lambda: part[..., 1:],
        lambda: part[..., :1],
        lambda: part.swapaxes(0, -1),
        lambda: part.to(draw.choice(ODD_DTYPES)),
        lambda: part.view(draw.choice(ODD_DTYPES)),
        lambda: torch.full_like(part.view(torch.uint8), draw.choice([0, 127, 255])).view(part.dtype),
    ]
    with suppress(RuntimeError, IndexError):
        return draw.choice(changes)().contiguous().clone()
    return part


def spoil_config(config, draw):
    while config:
        key = draw.choice(sorted(config))
        if isinstance(config[key], dict) and draw.random() < 0.9:
            config = config[key]
        else:
            config[key] = copy.deepcopy(draw.choice(ODD_SETTINGS))
            return


def exercise_mutant(case, seed, folder):
    draw, parts = random.Random(seed), load_file(case / "model.safetensors")
    config = json.loads((case / "config.json").read_text())
    for _ in range(draw.choice([1, 1, 2, 4])):
        name, roll = draw.choice(sorted(parts)), draw.random()
        if roll < 0.6:
            parts[name] = odd_part(parts[name], draw)
        elif roll < 0.65 and len(parts) > 1:
            del parts[name]
        else:
            spoil_config(config, draw)
    model = inspector.open(write_all(folder, {"model.safetensors": save(parts), "config.json": as_json(config)}))
    for name in model:
        with suppress(inspector.InspectorError):
            assert model[name].numpy().shape == model[name].shape
            assert model[name].survey().stats.count == model[name].count
    assert {each.name for each in inspector.scan(model).tensors} == set(model)
    with suppress(inspector.InspectorError):
        inspector.info(model), inspector.diff(case, model)


@pytest.mark.parametrize("case", CASES, ids=lambda path: path.name)
def test_mutants(case, tmp_path):
    for seed in range(6):
        exercise_mutant(case, f"{case.name} {seed}", tmp_path / str(seed))
