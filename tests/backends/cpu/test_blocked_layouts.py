import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sampling import examples

import kernelwise as kw

from support import assert_same, sample

BLOCKS = st.sampled_from([None, 1, 4, 6, 8, 16])
ORDERS = st.sampled_from(["NCHW", "NHWC", "CWHN"])


def in_layout(planes, order, block, padding=0):
    """An NCHW array in another layout, one channel at a time."""
    count = planes.shape[1]
    size = block or 1
    blocked = np.full(
        (len(planes), -(-count // size), *planes.shape[2:], size), padding, planes.dtype
    )
    for channel in range(count):
        blocked[:, channel // size, :, :, channel % size] = planes[:, channel]
    blocked = np.einsum(f"NCHWc->{order}c", blocked)
    return (blocked.copy(), f"{order}{block}c") if block else (blocked[..., 0].copy(), order)


@examples(50)
@given(
    st.sampled_from([0, 1, 3, 16, 20, 53]),
    ORDERS,
    BLOCKS,
    ORDERS,
    BLOCKS,
    st.sampled_from(["u1", "f4"]),
)
def test_between_any_blocks(channels, first, first_block, second, second_block, dtype):
    planes = sample(dtype, (2, channels, 5, 9))
    x, source = in_layout(planes, first, first_block, padding=7)
    expected, target = in_layout(planes, second, second_block)

    def convert(x):
        return kw.convert_layout(x, source, target, channels=channels)

    for kernel in ("simd*", "reference"):
        with kw.config(kernel=kernel):
            for result in (convert(x), kw.jit(convert)(x)):
                assert result.flags.c_contiguous
                assert_same(result, expected)


def test_large_and_into_another_dtype(simd, four_cores):
    planes = sample("u1", (2, 35, 70, 90))
    expected, target = in_layout(planes.astype("f4"), "NCHW", 16)
    assert_same(
        kw.convert_layout(planes, "NCHW", target, out=np.full_like(expected, np.nan)), expected
    )
    assert kw.convert_layout(expected, target, "NCHW").shape == (2, 48, 70, 90)
    assert kw.convert_layout(expected, target, target) is expected


def test_objects_go_to_numpy():
    assert kw.convert_layout(np.array([*"abc"], object), "C", "C2c").tolist() == [
        ["a", "b"],
        ["c", 0],
    ]


@pytest.mark.parametrize(
    ("source", "channels", "message"),
    [
        ("NC8c", 8, "channels=8 does not fit"),
        ("NC8c", 17, "room for 16"),
        ("NCL", 3, "room for 2"),
        ("NC4c", None, "ends in 4"),
    ],
)
def test_errors(source, channels, message):
    with pytest.raises(kw.Error, match=message):
        kw.convert_layout(np.ones((1, 2, 8)), source, source.rstrip("48c"), channels=channels)


def test_conversion_cost_follows_size_and_measurement():
    small, large = np.ones((1, 8, 8, 8), "f4"), np.ones((4, 64, 57, 57), "f4")
    assert kw.conversion_cost(large, "NCHW", kw.Layout("NCHW")) == 0.0
    assert 0 < kw.conversion_cost(small, "NCHW", "NHWC") < kw.conversion_cost(large, "NCHW", "NHWC")
    (step,) = kw.tune(kw.convert_layout, large, "NCHW", "NCHW8c").conversions
    assert step.measured and kw.conversion_cost(large, "NCHW", "NCHW8c") == step.seconds
