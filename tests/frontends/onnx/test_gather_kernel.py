import numpy as np
import pytest

import kernelwise as kw
from kernelwise.functions.internal import gather

from support import assert_same, sample

VIEWS = [np.asarray, np.asfortranarray, lambda x: x[::-1, ::2, ::-1], lambda x: x.swapaxes(1, 2)]


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "float64"])
@pytest.mark.parametrize("axis", range(3))
def test_against_numpy(dtype, axis, simd, four_cores):
    draw = np.random.default_rng(axis)
    for shape, count in [((1, 1, 1), 1), ((3, 7, 5), 0), ((4, 9, 3), 11), ((40, 90, 131), 77)]:
        for view in VIEWS:
            x = view(sample(dtype, shape))
            indices = draw.integers(0, x.shape[axis], 2 * count)[::-2]
            assert_same(gather(x, indices, axis), np.take(x, indices, axis))


def test_no_index_reads_outside(each_kind_of_kernel):
    x = np.arange(5.0)
    assert gather(x, np.array([5, 2**62, 1])).tolist() == [4, 4, 1]
    with pytest.raises(kw.Error, match="out of bounds"):
        gather(x, np.array([1, -1]))
