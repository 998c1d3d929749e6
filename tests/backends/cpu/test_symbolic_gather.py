"""One gather program serves every size."""

import numpy as np
import pytest
from size_streams import general_programs, guarded, random_sizes

from kernelwise.functions.internal import gather

from support import assert_same, ordinary


@pytest.mark.parametrize("example", [(2, 2, 2, 2), (5, 300, 70, 300)])
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_any_table_and_number_of_indices(example, axis, dtype):
    sizes = [example, *random_sizes(25, 4), (2, 3, 30011, 5), (3, 2, 5, 30011)]
    with general_programs():
        for n, (*shape, count) in enumerate(sizes):
            x = guarded(ordinary(shape, dtype), n)
            indices = guarded(np.random.default_rng(n).integers(0, shape[axis] + 2, count), n)
            expected = np.take(x, indices, axis, mode="clip")
            assert_same(gather(x, indices, axis, guarded(np.zeros_like(expected), n)), expected)


def test_a_negative_index_is_found_at_any_size():
    x = ordinary((9, 384))
    with general_programs(varying={1: [0]}):
        assert_same(gather(x, np.arange(3)), x[:3])
        with pytest.raises(ValueError, match="out of bounds"):
            gather(x, np.arange(998, -2, -1))
