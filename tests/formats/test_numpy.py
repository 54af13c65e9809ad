import io

import ml_dtypes
import numpy as np
import pytest

import inspector
from tests.helpers import assert_windows, randn

VALUES = randn(30, 4, 20).numpy() * 9
ARRAYS = {
    "plain": VALUES,
    "fortran": np.asfortranarray(VALUES),
    "big-endian": VALUES.astype(">i2"),
    "big-endian complex": VALUES.astype(">c8"),
    "bfloat16": VALUES.astype(ml_dtypes.bfloat16),
    "scalar": np.array(2.5),
    "empty": VALUES[:0],
}


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("case", ARRAYS)
def test_arrays(case, save):
    buffer, array = io.BytesIO(), ARRAYS[case]
    save(buffer, array)
    tensor = inspector.open(buffer)["tensor" if save is np.save else "arr_0"]
    assert_windows(tensor, np.abs(array) if "complex" in case else array)


def test_objects_are_flagged_and_never_unpickled():
    buffer = io.BytesIO()
    np.savez(buffer, objects=np.array([{}]), w=VALUES)
    model = inspector.open(buffer)
    assert [finding.tensor for finding in model.findings] == ["objects"]
    assert_windows(model["w"], VALUES)
