"""The quick way through a sound safetensors header lets no flaw pass."""

import pytest
from safetensors import SafetensorError
from safetensors.torch import load

import inspector
from tests.helpers import raw_safetensors, write

SOUND = {"dtype": "F32", "shape": [1, 2], "data_offsets": [8, 16]}
CHANGES = [
    {},
    {"shape": [2]},
    *({"shape": shape} for shape in ([1, 2.0], [True, 2], [-1, -2], [1, 3], [[1], 2], "12", {}, None)),
    *({"data_offsets": pair} for pair in ([8.0, 16], [8, 16.0], [16, 8], [4, 12], [0, 8], [8], [8, 16, 16], "ab")),
    {"data_offsets": [8.0, 10**400]},
    *({"dtype": tag} for tag in ("F16", "F31", ["F32"], 4, None)),
]


@pytest.mark.parametrize("data_bytes", [12, 16, 20])
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: str(change)[:40])
def test_a_header_has_a_finding_just_when_safetensors_refuses_it(tmp_path, change, data_bytes):
    content = raw_safetensors({"a": SOUND | {"data_offsets": [0, 8]}, "b": SOUND | change}, bytes(data_bytes))
    findings = inspector.open(write(tmp_path / "model.safetensors", content)).findings
    try:
        load(content)
    except SafetensorError:
        assert findings
    else:
        assert not findings
