import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.numpy import save

import inspector
from inspector.errors import SliceError


def lazy(values):
    return inspector.open(io.BytesIO(save({"w": values})))["w"]


@given(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6), st.data())
def test_indexing_twice_equals_numpy(shape, data):
    expected = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    tensor = lazy(expected)
    for newaxis in (False, True):
        key = data.draw(arrays.basic_indices(expected.shape, allow_newaxis=newaxis))
        expected, tensor = np.asarray(expected[key]), tensor[key]
        np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)
    assert tensor.first(7).tolist() == expected.ravel()[:7].tolist()
    assert tensor.last(5).tolist() == expected.ravel()[-5:].tolist()


@pytest.mark.parametrize(
    ("text", "key"),
    [("0:4, 8:", np.s_[0:4, 8:]), ("[-1]", -1), (" ..., ::-3 ", np.s_[..., ::-3]), ("2,", 2), ("5:999", np.s_[5:999])],
)
def test_text_reads_as_numpy_does(text, key):
    values = np.arange(120.0).reshape(10, 12)
    sliced = lazy(values)[text]
    np.testing.assert_array_equal(sliced.numpy(), values[key], strict=True)
    np.testing.assert_array_equal(lazy(values)[str(sliced.indices)].numpy(), values[key], strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0, 12", "Index 12 is out of range for axis 1, of size 12"),
        ("0, 0, 0", "3 indices, but the tensor has 2 axes"),
        ("::0", "step on axis 0 is zero"),
        ("1.5", "Cannot read `1.5`"),
        ("__import__('os')", "Cannot read"),
        ("..., ...", "only one"),
        ("1:2:3:4", "Cannot read"),
    ],
)
def test_a_bad_slice_says_why(text, message):
    with pytest.raises(SliceError, match=message):
        lazy(np.zeros((10, 12)))[text]
