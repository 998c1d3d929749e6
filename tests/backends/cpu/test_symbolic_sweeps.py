"""One program of each sweep kernel serves every size."""

import numpy as np
import pytest
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw

from support import assert_same, ordinary

EXAMPLES = [(2, 2, 2), (40, 40, 40), (5, 300, 70)]


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_broadcast_and_strided_sums(example, dtype):
    def operands(a, b, c, n):
        x = guarded(ordinary((a, b, c), dtype), n)
        yield x, x
        yield x, guarded(ordinary((b, 1), dtype, 1), n)
        yield x[:, ::-1], guarded(ordinary((c,), dtype, 2), n)
        yield x, guarded(ordinary((a, c, b), dtype, 3), n).swapaxes(1, 2)

    with general_programs(at_most=4):
        for n, sizes in enumerate([example, *random_sizes(25, 3), (3, 2, 30011)]):
            for x, y in operands(*sizes, n):
                assert_same(kw.add(x, y), x + y)


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize("kernel", ["simd_rows", "simd_tiles"])
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_transposes(example, kernel, dtype):
    with general_programs(kernel=kernel):
        for n, sizes in enumerate([example, *random_sizes(25, 3), (2, 1201, 1100)]):
            x = guarded(ordinary(sizes, dtype), n)
            assert_same(kw.permute(x, (0, 2, 1)), x.transpose(0, 2, 1))


@pytest.mark.parametrize("axes", [(2, 0, 1), (0, 1, 2)])
def test_colour_channels(axes):
    mean = np.float32([1, 2, 3])
    with general_programs(kernel="simd_channels", varying={0: [axes.index(0), axes.index(1)]}):
        for n, (height, width) in enumerate(random_sizes(25, 2)):
            x = guarded(ordinary((height, width, 3), "u1"), n).transpose(axes)
            y = mean.reshape(1, 1, 3).transpose(axes)
            assert_same(kw.subtract(x, y), x - y)


def test_in_place_computes_no_element_twice():
    with general_programs():
        for n, (size,) in enumerate([*random_sizes(25, 1), (70001,)]):
            x = guarded(ordinary(size), n)
            expected = x + 1
            assert_same(kw.add(x, 1, out=x), expected)


def test_a_negative_exponent_is_found_at_any_size():
    with general_programs():
        assert_same(kw.power(np.arange(5), np.full(5, 2)), np.arange(5) ** 2)
        with pytest.raises(ValueError, match="negative"):
            kw.power(np.arange(999), np.arange(999)[::-1].copy() - 1)
