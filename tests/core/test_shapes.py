import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kernelwise.core.arrays import shapes

from support import views

TWELVES = st.sampled_from([(12,), (3, 4), (4, 3), (2, 2, 3), (1, 6, 1, 2), (2, 3, 2), (12, 1)])


@given(st.data(), TWELVES, TWELVES)
def test_a_reshape_is_a_view_exactly_when_numpys_is(data, shape, target):
    x = data.draw(views(np.dtype("i4"), shape))
    expected, strides = x.reshape(target), shapes.reshaped_strides(x.shape, x.strides, target)
    assert (strides is not None) == np.shares_memory(x, expected)
    if strides is not None:
        np.testing.assert_array_equal(np.lib.stride_tricks.as_strided(x, target, strides), expected)
