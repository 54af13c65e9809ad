"""`overlap` and `gaps` are raised for exactly the files whose offsets the safetensors library refuses."""

import pytest
from safetensors import SafetensorError
from safetensors.numpy import load_file

import inspector
from tests.helpers import raw_safetensors, write

CASES = {
    "adjacent": ({"a": (0, 4), "b": (4, 8)}, []),
    "listed out of order": ({"a": (4, 8), "b": (0, 4)}, []),
    "an empty tensor between": ({"a": (0, 4), "empty": (4, 4), "b": (4, 8)}, []),
    "one byte shared": ({"a": (0, 4), "b": (3, 8)}, [("overlap", "error", "b")]),
    "all bytes shared": ({"a": (0, 4), "b": (0, 4)}, [("overlap", "error", "b")]),
    "two inside a third": ({"a": (0, 8), "b": (1, 2), "c": (5, 6)}, [("overlap", "error", name) for name in "bc"]),
    "one byte between": ({"a": (0, 4), "b": (5, 8)}, [("gaps", "warning", None)]),
    "bytes before the first": ({"a": (2, 4), "b": (4, 8)}, [("gaps", "warning", None)]),
}


@pytest.mark.parametrize("case", CASES)
def test_offsets(tmp_path, case):
    spans, expected = CASES[case]
    header = {
        name: {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}
        for name, (start, end) in spans.items()
    }
    path = write(
        tmp_path / "m.safetensors", raw_safetensors(header, bytes(range(max(end for _, end in spans.values()))))
    )
    if expected:
        with pytest.raises(SafetensorError, match="offset"):
            load_file(path)
    else:
        assert set(load_file(path)) == set(spans)
    model = inspector.open(path)
    assert [(finding.check, finding.severity, finding.tensor) for finding in model.findings] == expected
    for name, span in spans.items():
        assert model[name].numpy().tolist() == list(range(*span))
