"""Inputs on which other libraries have failed, on generated kernels and the references alike."""

import numpy as np
import pytest

import kernelwise as kw

from support import THREADED, assert_same, bfloat16

pytestmark = pytest.mark.usefixtures("each_kind_of_kernel")
nan, inf = np.nan, np.inf


@pytest.fixture(params=[1, THREADED], ids=["small", "threaded"])
def many(request):
    """Repeats values, to below and above the size at which threads start."""
    return lambda values, dtype="f8": np.tile(np.array(values, dtype), request.param)


@pytest.mark.parametrize("op", [kw.maximum, kw.minimum])
def test_a_tie_of_zeros_has_one_sign_at_every_length(op):
    lengths = [*range(1, 70), THREADED]
    signs = np.concatenate([np.signbit(op(np.zeros(n, "f4"), -np.zeros(n, "f4"))) for n in lengths])
    assert signs.all() or not signs.any()


@pytest.mark.parametrize("op", [kw.maximum, kw.minimum])
@pytest.mark.parametrize("dtype", ["f2", bfloat16, "f4", "f8"], ids=str)
def test_a_nan_at_each_position_comes_through(op, dtype):
    ones = np.ones(69, dtype)
    for position in range(69):
        holed = ones.copy()
        holed[position] = nan
        assert_same(op(holed, ones), holed)
        assert_same(op(ones, holed), holed)


def test_clamp(many):
    assert np.isnan(kw.clamp(many([nan, 5, 5]), many([0, nan, 0]), many([1, 1, nan]))).all()
    assert_same(kw.clamp(many([0, 3, 9], "i8"), 5, 1), many([1, 1, 1], "i8"))
    assert_same(kw.clamp(many([0, 255], "u1"), -1, 300), many([0, 255], "u1"))
    assert_same(kw.clamp(many([0, 255], "u1"), hi=7), many([0, 7], "u1"))
    assert_same(kw.clamp(many([0, 255], "u1")), many([0, 255], "u1"))
    assert_same(kw.clamp(many([0, 3], bfloat16), 1.0, 2), many([1, 2], bfloat16))


def test_a_python_int_that_does_not_fit_overflows(many):
    assert_same(kw.add(many([0], "u1"), 255), many([255], "u1"))
    with pytest.raises(OverflowError, match="300 does not fit uint8"):
        kw.add(many([0], "u1"), 300)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_power_of_a_half_is_not_a_square_root(many, dtype):
    for exponent in (many([0.5, 0.5], dtype), 0.5, np.dtype(dtype).type(0.5)):
        assert_same(kw.power(many([-0.0, -inf], dtype), exponent), many([0.0, inf], dtype))


def test_integer_power(many):
    assert_same(
        kw.power(many([3, 2], "i8"), many([41, 64], "i8")), many([-420491770248316829, 0], "i8")
    )
    base, exponent, out = many([3, 2], "i8"), many([1, 1], "i8"), many([7, 7], "i8")
    exponent[-1] = -1
    for negative in (exponent, -1, np.int8(-1)):
        with pytest.raises(ValueError, match="negative integer powers"):
            kw.power(base, negative, out=out)
    assert (out == 7).all()


def test_divide(many):
    assert_same(kw.divide(many([49.0]), 49), many([1.0]))
    assert_same(
        kw.divide(many([-(2**31), 1, 0], "i4"), many([-1, 0, 0], "i4")),
        many([2147483648, inf, nan]),
    )


def test_a_fused_chain_rounds_at_every_step(many):
    x = many([4097], "f4")
    assert_same(kw.jit(lambda a, b, c, d: a * b - c * d)(x, x, x, x), many([0], "f4"))
    assert_same(kw.jit(lambda x: x * x / x)(many([300], "f2")), many([inf], "f2"))


def test_rounding_and_subnormals(many):
    assert_same(kw.astype(many([1 + 2**-11 + 2**-30]), "f2"), many([1.0009765625], "f2"))
    assert_same(kw.divide(many([2**-126], "f4"), 2), many([5.877472e-39], "f4"))
    np.testing.assert_allclose(
        kw.astype(many([1e-39], "f4"), "bfloat16").astype("f8"), 1.01019e-39, rtol=1e-5
    )
    np.testing.assert_allclose(kw.exp(many([88.5], "f4")), 2.7231e38, rtol=1e-4)


def test_a_reversed_view():
    assert_same(
        kw.subtract(np.arange(12.0).reshape(3, 2, 2)[::-1, :, 0], 1),
        np.array([[7.0, 9], [3, 5], [-1, 1]]),
    )


def test_a_field_of_a_packed_record(many):
    records = np.zeros(many([1, 2, 3]).size, "u1,f8")
    records["f1"] = many([1, 2, 3])
    assert_same(kw.multiply(records["f1"], 2), many([2, 4, 6]))
    kw.multiply(records["f1"], 2, out=records["f1"])
    assert_same(records["f1"], many([2, 4, 6]))
    assert not records["f0"].any()


def test_big_endian(many):
    assert_same(kw.add(many([1, 2], ">f4"), 1), many([2, 3], "=f4"))
    assert_same(kw.add(many([1, 2], ">i2"), 1, out=many([0, 0], ">f8")), many([2, 3], ">f8"))


def test_read_only(many):
    frozen = many([1, 2])
    kw.add(frozen, 1, out=frozen)  # the same call, cached while it is still allowed
    frozen.flags.writeable = False
    assert_same(kw.add(frozen, 1), many([3, 4]))
    with pytest.raises(ValueError, match="read-only"):
        kw.add(frozen, 1, out=frozen)


@pytest.mark.parametrize("shape", [(0,), (3, 0, 2), (), (1, 2) * 8 + (1,) * 16])
def test_unusual_ranks_and_no_elements(shape):
    x = np.arange(np.prod(shape, dtype=int), dtype="f4").reshape(shape)
    assert_same(kw.add(x.T, x.T), x.T + x.T)
    assert_same(kw.permute(x, None), x.T)
    assert type(kw.add(x, 1)) is type(x + 1)


@pytest.mark.parametrize("length", [20_000, THREADED])
def test_out_shifted_over_its_input(length):
    x = np.ones(length)
    kw.add(x[1:], x[:-1], out=x[1:])
    assert x[0] == 1 and (x[1:] == 2).all()
