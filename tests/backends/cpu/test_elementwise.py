"""Generated elementwise kernels against NumPy, bit for bit."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sampling import examples

import kernelwise as kw

from support import (
    DTYPES,
    FLOATS,
    INTEGERS,
    THREADED,
    against_unreadable_page,
    assert_same,
    bfloat16,
    every_kernel,
    quietly,
    sample,
    views,
)

pytestmark = pytest.mark.usefixtures("simd")

BINARY = ["add", "subtract", "multiply", "divide", "minimum", "maximum"]
EXTENTS = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 70])
SHAPES = st.lists(EXTENTS, max_size=4).map(tuple).filter(lambda shape: np.prod(shape) < 40_000)


def check(op, *arguments):
    try:
        expected = quietly(getattr(np, op), *arguments)
    except (TypeError, OverflowError) as error:
        with pytest.raises(TypeError if isinstance(error, TypeError) else OverflowError) as ours:
            getattr(kw, op)(*arguments)
        assert isinstance(ours.value, kw.Error) and not isinstance(ours.value, kw.NoKernelError)
        return
    assert_same(
        getattr(kw, op)(*arguments), expected, signed_zeros=op not in ("minimum", "maximum")
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", BINARY)
def test_binary_ops_at_every_tail_length(op, dtype):
    for length in [*range(1, 11), 31, 32, 33, 127, 129, 1000, THREADED + 3]:
        check(op, sample(dtype, length, 1), sample(dtype, length, 2))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", ["negative", "abs", "sqrt", "floor", "rint"])
def test_exact_unary_ops(op, dtype):
    check(op, sample(dtype, 2003))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_relu_where_and_clamp(dtype):
    x, low, high = (sample(dtype, 1003, seed) for seed in range(3))
    assert_same(kw.relu(x), quietly(np.maximum, x, dtype.type(0)), signed_zeros=False)
    assert_same(kw.where(high, x, low), np.where(high.astype(bool), x, low))
    expected = quietly(lambda: np.minimum(np.maximum(x, low), high))
    assert_same(kw.clamp(x, low, high), expected, signed_zeros=False)


@pytest.mark.parametrize("first", DTYPES, ids=str)
def test_mixed_dtypes_promote_as_in_numpy(first):
    for second in DTYPES:
        check("multiply", sample(first, 77, 1), sample(second, 77, 2))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_python_scalars_take_the_arrays_dtype(dtype):
    x = sample(dtype, 50)
    for scalar in [True, 3, -3, 200, 70_000, 2**40 + 1, 2**63, 2**70, 0.1, -1e300]:
        if dtype != bfloat16 or abs(scalar) < 2**63:  # ml_dtypes has no answer for larger ints
            check("add", x, scalar)
    check("divide", 7, x)


def test_numpy_scalars_and_rank_zero_arrays_keep_their_dtype():
    x = sample("f4", 9)
    for other in (np.float64(0.1), np.array(0.1), np.int8(3)):
        check("add", x, other)
    for a, b in [(2, 3), (2.5, 3), (True, True), (np.float32(1), 2)]:
        assert type(kw.add(a, b)) is type(np.add(a, b))
        check("add", a, b)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_power_wraps(dtype):
    base, exponent = sample(dtype, 301), sample(dtype, 301, 1) & dtype.type(127)
    check("power", base, exponent)
    check("power", base, 5)


def saturated(x, dtype):
    limits = np.iinfo(dtype)
    bounded = [
        0 if v != v else int(max(limits.min, min(limits.max, v))) for v in x.astype("f8").tolist()
    ]
    return np.array(bounded, dtype)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_astype_between_all_dtypes(source):
    x = sample(source, 1500)
    if source in FLOATS:
        edges = [
            sign * 2.0**n + step
            for n in (7, 8, 15, 16, 31, 32, 63, 64)
            for sign in (1, -1)
            for step in (-1, -0.5, 0, 1)
        ]
        x = np.concatenate([x, quietly(np.array(edges).astype, source)])
    for target in DTYPES:
        saturates = source in FLOATS and target in INTEGERS
        expected = saturated(x, target) if saturates else quietly(x.astype, target)
        for kernel in ("simd*", "reference"):
            with kw.config(kernel=kernel):
                assert_same(kw.astype(x, target), expected)


@pytest.mark.parametrize("narrow", FLOATS[:2], ids=str)
def test_narrow_floats_round_once_at_every_tie(narrow):
    every = np.arange(65536, dtype=np.uint16).view(narrow)
    assert_same(kw.astype(every, "f4"), quietly(every.astype, "f4"))
    wide = quietly(every.astype, "f8")
    finite = np.unique(wide[np.isfinite(wide)])
    ties = (finite[1:] + finite[:-1]) / 2
    for dtype in ("f4", "f8"):
        exact = ties.astype(dtype)
        x = np.concatenate([exact, np.nextafter(exact, np.inf), np.nextafter(exact, -np.inf)])
        assert_same(kw.astype(x, narrow), x.astype(narrow))


@pytest.mark.parametrize("op", BINARY[:4])
def test_bfloat16_arithmetic_on_every_value(op):
    every = np.arange(65536, dtype=np.uint16).view(bfloat16)
    for other in (np.roll(every, 129), every[::-1].copy(), every[0x3FC0], sample(bfloat16, 65536)):
        check(op, every, other)


@pytest.mark.parametrize("function", [kw.exp, kw.log, kw.tanh, kw.gelu, kw.sqrt, kw.sigmoid])
def test_bfloat16_functions_round_their_float32_result(function):
    every = np.arange(65536, dtype=np.uint16).view(bfloat16)
    assert_same(function(every), quietly(function(quietly(every.astype, "f4")).astype, bfloat16))


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize("divisor", [255, 127.5, 3, 256, 0.1, -255, 1e30, 0])
def test_bytes_divided_by_a_constant(dtype, divisor):
    def scaled(x):
        return x.astype("f4") / divisor

    every = np.arange(256).astype(dtype)
    assert_same(kw.jit(scaled)(every), quietly(scaled, every))


def test_wide_integers_round_once_to_bfloat16():
    for dtype, top in (("i4", 30), ("u4", 31), ("i8", 62), ("u8", 63)):
        tie = 2**top + 2 ** (top - 8)
        result = kw.astype(np.array([tie - 1, tie, tie + 1], dtype), "bfloat16")
        assert result.astype("f8").tolist() == [2.0**top, 2.0**top, 2.0**top + 2.0 ** (top - 7)]


@st.composite
def broadcast_pairs(draw):
    shape = draw(SHAPES)
    other = tuple(n if draw(st.integers(0, 3)) else 1 for n in shape)[draw(st.integers(0, 1)) :]
    first = draw(st.sampled_from(DTYPES[1:]))
    second = draw(st.sampled_from([first, first, np.dtype("f4"), np.dtype("u1")]))
    return draw(st.permutations([draw(views(first, shape)), draw(views(second, other))]))


@examples(120)
@given(broadcast_pairs())
def test_every_kernel_on_any_strides_and_broadcast(pair):
    expected = quietly(np.subtract, *pair)
    for _, result in every_kernel(kw.subtract, *pair):
        assert_same(result, expected)
        moving = [axis for axis, n in enumerate(expected.shape) if n > 1]
        assert [result.strides[axis] for axis in moving] == [
            expected.strides[axis] for axis in moving
        ]


@examples(60)
@given(st.data(), SHAPES, st.sampled_from(["f4", "f8", "f2"]))
def test_out_may_be_any_view_and_nothing_around_it_changes(data, shape, dtype):
    a, b, out = (data.draw(views(np.dtype(d), shape)) for d in ("f4", "i2", dtype))
    whole = out if out.base is None else out.base
    before = whole.copy()
    quietly(np.add, a, b, out=out)
    expected, whole[...] = whole.copy(), before
    for _, result in every_kernel(kw.add, a, b, out=out):
        assert result is out
        assert_same(whole, expected)
        whole[...] = before


WINDOWS = st.tuples(
    st.integers(0, 2), st.integers(0, 2), st.booleans(), st.sampled_from([1, 1, -1])
)


@examples(80)
@given(st.sampled_from([3, 20, 70, 600]), st.lists(WINDOWS, min_size=3, max_size=3), st.booleans())
def test_out_may_overlap_the_inputs_in_any_way(side, windows, in_place):
    def operands(buffer):
        parts = [buffer[i : i + side, j : j + side][::step] for i, j, _, step in windows]
        a, b, out = (
            part.T if window[2] else part for part, window in zip(parts, windows, strict=True)
        )
        return a, b, a if in_place else out

    original = sample("i4", (side + 2, side + 2))
    expected, actual = original.copy(), original.copy()
    a, b, out = operands(expected)
    out[...] = a + b
    for _ in every_kernel(kw.add, *operands(actual)):
        assert_same(actual, expected)
        actual[...] = original


@pytest.mark.parametrize("shape", [(37, 29), (700, 500), (5000, 3)])
def test_in_place_with_another_input_transposed(shape):
    original, other = sample("i4", shape), sample("i4", shape[::-1], 1).T
    x = original.copy()
    for _ in every_kernel(kw.add, x, other, out=x):
        assert_same(x, original + other)
        x[...] = original


@pytest.mark.parametrize("channels", [2, 3, 4, 5, 8])
@pytest.mark.parametrize("dtype", ["?", "u1", "f2", "f4"])
def test_values_per_channel(channels, dtype):
    for pixels in (9, 100, 40_001):
        image, scale = sample(dtype, (pixels, channels)), sample("f4", channels, 1)
        results = dict(every_kernel(kw.multiply, image, scale))
        assert "simd_channels" in {key.variant for key in results}
        for result in results.values():
            assert_same(result, quietly(np.multiply, image, scale))


@pytest.mark.parametrize("offset", [0, 1, 4, 20, 60])
def test_streaming_into_an_output_at_any_address(offset):
    a, scale = sample("f4", (1001, 3)), np.float32([1, 2, 3])
    for b in (scale, sample("f4", a.shape, 1)):
        out = np.zeros(a.nbytes + 64, np.uint8)[offset:][: a.nbytes].view("f4").reshape(a.shape)
        streamed = False
        for key, _ in every_kernel(kw.multiply, a, b, out=out):
            assert_same(out, quietly(np.multiply, a, b))
            streamed |= key.params["stream"]
            out[...] = 0
        assert streamed


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
@pytest.mark.parametrize("at_end", [True, False])
def test_nothing_beyond_an_array_is_touched(dtype, at_end):
    ways = [
        lambda x: x,
        lambda x: x[::-1, ::-1],
        lambda x: x.T,
        lambda x: x[:, ::2],
        lambda x: x[:, ::-3],
    ]
    for shape, way in itertools.product([(1, 1), (1, 67), (33, 3), (19, 35), (131, 67)], ways):
        x = way(against_unreadable_page(sample(dtype, shape), at_end))
        out = against_unreadable_page(np.zeros(x.shape, dtype), at_end)
        for _ in every_kernel(kw.add, x, x[-1], out=out):
            assert_same(out, quietly(np.add, x, x[-1]))


@pytest.mark.usefixtures("four_cores")
def test_the_bits_do_not_depend_on_the_thread_count():
    x, y = sample("f4", (601, 703)), sample("f4", (703, 601), 1).T
    with kw.config(threads=1):
        expected = kw.power(x, y)
    for threads in (2, 3, 4):
        with kw.config(threads=threads):
            assert_same(kw.power(x, y), expected)


@pytest.mark.parametrize("step", [-1, 2, 3, 4])
def test_strided_bools(step):
    mask, x = sample("?", 5000)[::step], sample("f4", 1)
    assert_same(kw.where(mask, x, 0), np.where(mask, x, 0))
    assert_same(kw.add(mask, mask), mask.copy())
    assert_same(kw.max(sample("?", (700, abs(step))), 1), sample("?", (700, abs(step))).max(1))
