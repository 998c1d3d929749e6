"""One program of each convolution kernel serves every batch and every image size."""

import float64_references as exact
import numpy as np
import pytest
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw
from kernelwise.ops.windows import SPATIAL

from support import ordinary


def whole_numbers(*shape, seed=0):
    """With these, every order of summing gives the same result."""
    return np.rint(ordinary(shape, seed=seed) * 2)


def layout_of(rank, last):
    return f"N{SPATIAL[rank]}C" if last else f"NC{SPATIAL[rank]}"


def image_shapes(example, rank):
    """Batches and extents: the example, the least, awkward ones, and each axis very long."""
    choices = (2, 3, 4, 5, 7, 9, 13, 17, 31, 33, 65)[: {1: 11, 2: 11, 3: 6}[rank]]
    drawn = random_sizes(12, rank, choices=choices)
    long = [tuple(1201 if axis == n else 2 for axis in range(rank)) for n in range(rank)]
    extents = [(2,) * rank, *drawn, *long]
    return [(2, *[example] * rank), *((2 + n % 3, *each) for n, each in enumerate(extents))]


def padding_of(padding, extents, window, stride, dilation):
    if padding != "same":
        return [padding] * len(extents)
    reach = (window - 1) * dilation + 1
    totals = [max(0, (-(-n // stride) - 1) * stride + reach - n) for n in extents]
    return [(total // 2, total - total // 2) for total in totals]


# rank, input and output channels in a group, groups, window, stride, dilation, padding
CASES = {
    "plain": (2, 5, 24, 1, 3, 1, 1, (1, 1)),
    "stem": (2, 3, 16, 1, 3, 2, 1, (1, 1)),
    "same and grouped": (2, 4, 7, 2, 3, 2, 1, "same"),
    "one tap": (1, 12, 20, 1, 1, 2, 1, "same"),
    "dilated": (1, 3, 5, 1, 3, 3, 17, (20, 14)),
    "volume": (3, 2, 9, 1, 2, 1, 1, (0, 0)),
}
KERNELS = [
    ("simd_direct", False),
    ("simd_direct", True),
    ("simd_indirect", True),
    ("simd_narrow", False),
]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("kernel", "last"), KERNELS)
@pytest.mark.parametrize("example", [2, 24])
def test_conv(four_cores, name, kernel, last, example):
    rank, inputs, outputs, groups, window, stride, dilation, padding = CASES[name]
    outputs = min(outputs, 7) if kernel == "simd_narrow" else outputs
    weight = whole_numbers(outputs * groups, inputs, *[window] * rank, seed=1)
    bias, layout = whole_numbers(len(weight), seed=2), layout_of(rank, last)
    options = {"stride": stride, "dilation": dilation, "groups": groups, "layout": layout}
    options["padding"] = padding if padding == "same" else (padding,) * rank
    varying = {0: [axis for axis, letter in enumerate(layout) if letter != "C"]}
    with general_programs(kernel=kernel, varying=varying):
        for n, (batch, *extents) in enumerate(image_shapes(example, rank)):
            x = whole_numbers(batch, inputs * groups, *extents, seed=n)
            result = kw.conv(
                guarded(np.moveaxis(x, 1, -1) if last else x, n), weight, bias, **options
            )
            pads = padding_of(padding, extents, window, stride, dilation)
            expected = exact.conv(x, weight, [stride] * rank, pads, [dilation] * rank, groups)
            result = result if last else np.moveaxis(result, 1, -1)
            np.testing.assert_array_equal(result, np.moveaxis(expected, 1, -1) + bias)
