"""Elementwise ops, casts and copies against NumPy."""

import numpy as np
import pytest
from gpu_kit import cuda_keys, every_kernel, forced, on_gpu, to_gpu, to_host, view_of
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import sweep

import kernelwise as kw
from kernelwise.functions.internal import gather

from support import DTYPES, FLOATS, assert_same, bfloat16, quietly, sample, views

SIZE = 4500  # whole blocks of the widest packs, and a remainder
EXACT = {
    kw.add: np.add,
    kw.subtract: np.subtract,
    kw.multiply: np.multiply,
    kw.divide: np.divide,
    kw.minimum: np.minimum,
    kw.maximum: np.maximum,
    kw.negative: np.negative,
    kw.abs: np.abs,
    kw.sqrt: np.sqrt,
    kw.floor: np.floor,
    kw.rint: np.rint,
}
ROUNDED = [kw.exp, kw.log, kw.tanh, kw.erf, kw.sigmoid, kw.silu, kw.gelu, kw.hardswish, kw.power]
UFUNCS = ["sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "arcsinh", "arccosh"]
UFUNCS += ["arctanh", "expm1", "log1p", "logaddexp", "sign", "isinf", "fmod"]


def name(function):
    return function.__name__


def by_reference(function, *args, **kwargs):
    with kw.config(kernel="reference"):
        return function(*args, **kwargs)


@pytest.mark.parametrize("function", EXACT, ids=name)
def test_exact_ops_give_numpys_bits(function):
    ufunc = EXACT[function]
    for dtype in DTYPES if function is kw.add else [*FLOATS, np.dtype("i2"), np.dtype("u8")]:
        arrays = [sample(dtype, SIZE, seed) for seed in range(ufunc.nin)]
        tied_zeros = ufunc in (np.minimum, np.maximum)
        assert_same(on_gpu(function, *arrays), quietly(ufunc, *arrays), not tied_zeros)


@pytest.mark.parametrize("function", ROUNDED, ids=name)
def test_other_functions_are_within_their_bounds_and_give_the_cpus_bits(function):
    for dtype in FLOATS if function is kw.exp else ["f4", "f8"]:
        arrays = [sample(dtype, 1500, seed) for seed in range(1 + (function is kw.power))]
        with kw.config(validate=True):
            result = on_gpu(function, *arrays)
        with kw.config(kernel="simd*"):
            assert_same(result, function(*arrays))


@pytest.mark.parametrize("row", UFUNCS)
@sweep(1 / 3)
def test_rows_without_a_function_give_the_cpus_bits(row):
    ufunc = getattr(np, row)
    function = kw.jit(lambda *arrays: ufunc(*arrays))
    for dtype in ("f4", "f8"):
        arrays = [sample(dtype, 1500, seed) for seed in range(ufunc.nin)]
        arrays[0][::7] = np.geomspace(1e5, np.finfo(dtype).max / 2, 215)
        result = on_gpu(function, *arrays)
        with kw.config(kernel="simd*"):
            assert_same(result, function(*arrays))


def test_selections_and_activations():
    x, lo, hi = (sample("f4", SIZE, seed) for seed in range(3))
    assert_same(on_gpu(kw.where, x > lo, x, hi), np.where(x > lo, x, hi))
    assert_same(on_gpu(kw.clamp, x, lo, hi), np.clip(x, lo, hi), signed_zeros=False)
    assert_same(on_gpu(kw.clamp, x, hi=0.5), np.minimum(x, 0.5))
    assert_same(on_gpu(kw.clamp, np.array([0, 255], "u1"), -1, 300), np.array([0, 255], "u1"))
    assert_same(on_gpu(kw.relu, x), np.maximum(x, 0), signed_zeros=False)
    with kw.config(validate=True):
        assert np.isfinite(on_gpu(kw.gelu, np.linspace(-9, 9, 99), approximate=True)).all()


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(source):
    x, first = sample(source, 2100), DTYPES.index(source)
    for target in [DTYPES[(first + step) % len(DTYPES)] for step in (1, 4, 6, 11)]:
        assert_same(on_gpu(kw.astype, x, target), by_reference(kw.astype, x, target))


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (kw.divide, (np.float32([2**-126]), 2), np.float32([2**-127])),
        (kw.multiply, (np.float32([1e-45]), 3.0), np.float32([1e-45]) * 3),
        (kw.divide, (np.array([49.0]), 49), np.array([1.0])),
        (kw.astype, (np.float32([1e-39]), bfloat16), np.float32([1e-39]).astype(bfloat16)),
        (kw.astype, (np.array([1 + 2**-11 + 2**-30]), "f2"), np.float16([1.0009765625])),
        (kw.astype, (np.float32([np.nan, 3e9, -3e9]), "i4"), np.int32([0, 2**31 - 1, -(2**31)])),
        (kw.power, (np.array([-0.0, -np.inf]), 0.5), np.array([0, np.inf])),
        (kw.power, (np.array([3, 2]), np.array([41, 64])), np.array([-420491770248316829, 0])),
        (kw.maximum, (np.zeros(69, "f4"), -np.zeros(69, "f4")), -np.zeros(69, "f4")),
        (kw.add, (np.array([1, 2], ">f4"), 1), np.float32([2, 3])),
        (kw.add, (np.uint64([1]), 2**63), np.uint64([2**63 + 1])),
        (kw.add, (np.float16([1]), np.float64(0.1)), np.array([1.1])),
        (kw.where, (True, np.int8([1]), -2), np.int8([1])),
        (kw.add, (np.array(1.5), np.array(2)), np.array(3.5)),
        (kw.add, (np.ones((3, 0)), 1), np.ones((3, 0))),
    ],
)
def test_edge_cases(function, args, expected):
    assert_same(on_gpu(function, *args), expected)


def test_a_negative_integer_exponent_is_refused_before_anything_is_written():
    exponents, out = np.ones(40_000, "i4"), to_gpu(np.full(40_000, 7, "i4"))
    assert (on_gpu(kw.power, 3 * exponents, exponents) == 3).all()
    exponents[-3] = -1
    for exponent in (to_gpu(exponents), np.int32(-2), -2):
        with pytest.raises(ValueError, match="negative integer powers"):
            kw.power(to_gpu(3 * exponents), exponent, out=out)
    assert (to_host(out) == 7).all()


@pytest.mark.parametrize("offset", [1, 2, 4, 8])
def test_arrays_at_any_address(offset):
    x = sample("f4", (33, 140))
    for array in (x, x.T):
        out = to_gpu(np.zeros(array.shape, "f4"), 16 - offset)
        assert_same(on_gpu(kw.negative, to_gpu(array, offset), out=out), -array)


def test_a_launch_with_too_many_arguments_is_the_kernels_reason_to_decline(monkeypatch):
    monkeypatch.setattr("kernelwise.codegen.language.gpu.MAX_WORDS", 2)
    with pytest.raises(kw.NoKernelError, match=r"negative/cuda_rows.*: the arrays have too many"):
        kw.negative(to_gpu(np.ones((3, 5))))


def test_a_field_of_a_packed_record():
    records = np.zeros(3, "u1,f8")
    records["f1"] = 1, 2, 3
    assert_same(on_gpu(kw.multiply, records["f1"], 2), np.array([2.0, 4, 6]))


@pytest.mark.parametrize(
    ("shape", "other"), [((30, 50, 3), (3,)), ((4, 24, 7, 7), (24, 1, 1)), ((70, 1), (64,))]
)
def test_broadcasts(shape, other):
    a, b = sample("u1", shape), sample("f4", other)
    for result in every_kernel(kw.multiply, a, b):
        assert_same(result, quietly(np.multiply, a, b))


@settings(max_examples=50)
@given(st.data())
def test_any_strides(data):
    extents = st.sampled_from([1, 2, 3, 4, 8, 12, 33, 64])
    shape = data.draw(st.lists(extents, max_size=4).filter(lambda s: np.prod(s) < 20_000))
    dtype = data.draw(st.sampled_from(["u1", "f2", "f4", "i8"]))
    a, out = data.draw(views(dtype, shape)), data.draw(views(dtype, shape))
    b = data.draw(views(dtype, [data.draw(st.sampled_from([n, n, 1])) for n in shape]))
    key = data.draw(st.sampled_from(cuda_keys("subtract")))
    try:
        result = forced(key, kw.subtract, a, b, out=out)
    except kw.NoKernelError:
        assert key.variant == "cuda_tiles"
        result = forced("cuda_rows", kw.subtract, a, b, out=out)
    assert_same(result, quietly(np.subtract, a, b))


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((2, 64, 9, 12), (0, 2, 3, 1), "f4"),
        ((2, 7, 7, 70), (0, 3, 1, 2), "f4"),
        ((40, 52, 3), (2, 0, 1), "u1"),
        ((2, 3, 40, 52), (0, 2, 3, 1), "u1"),
        ((2, 3, 31, 33), (0, 2, 3, 1), "f4"),
        ((3, 72, 136), (0, 2, 1), "f2"),
        ((67, 131), (1, 0), "f8"),
        ((5, 6, 4, 7, 9), (3, 0, 4, 2, 1), "i2"),
    ],
)
def test_permutations_through_tiles(shape, axes, dtype):
    x = sample(dtype, shape)
    for key in cuda_keys("permute", "cuda_tiles"):
        result = forced(key, kw.permute, x, axes)
        assert result.flags.c_contiguous
        assert_same(result, x.transpose(axes))


@pytest.mark.parametrize("dtype", ["c16", "S3", "u1,f8"])
def test_copies_take_any_item(dtype):
    x = sample("u1", (9, 11, np.dtype(dtype).itemsize)).view(dtype)[::-1, :, 0].T
    assert on_gpu(kw.copy, x).tobytes() == x.tobytes()


def test_two_inputs_are_staged_beside_one_that_is_not():
    condition, a, b = sample(bool, (72, 40)).T, sample("f8", (72, 40)).T, sample("f4", (40, 72))
    result = forced("cuda_tiles", kw.where, condition, a, b, out=np.zeros((40, 72)))
    assert_same(result, np.where(condition, a, b))


def test_layouts():
    x = sample("f4", (2, 19, 5, 6))
    assert_same(on_gpu(kw.convert_layout, x, "NCHW", "NHWC"), x.transpose(0, 2, 3, 1))
    padded = np.pad(x, [(0, 0), (0, 5), (0, 0), (0, 0)])
    blocked = padded.reshape(2, 3, 8, 5, 6).transpose(0, 1, 3, 4, 2)
    assert_same(forced("cuda_blocks", kw.convert_layout, x, "NCHW", "NCHW8c"), blocked)
    assert_same(on_gpu(kw.convert_layout, blocked, "NCHW8c", "NCHW", channels=19), x)
    same = to_gpu(x)
    assert kw.convert_layout(same, "NCHW", "NCHW") is same


def test_out_may_be_an_input_or_overlap_one():
    x = to_gpu(np.ones(20_000))
    assert kw.add(x, 1, out=x) is x
    later = view_of(x, lambda x: x[1:])
    kw.add(later, view_of(x, lambda x: x[:-1]), out=later)
    assert_same(to_host(x), np.r_[2.0, np.full(19_999, 4)])
    square = to_gpu(sample("i4", (70, 70)))
    kw.copy(view_of(square, np.transpose), out=square)
    assert_same(to_host(square), sample("i4", (70, 70)).T)


def test_a_users_dtype():
    fixed = np.dtype([("gpu_q8_8", "i2")])
    kw.register_dtype(
        "gpu_q8_8",
        fixed,
        decode=lambda bits: bits.view("i2").astype("f4") / 256,
        encode=lambda value: kw.rint(value * 256).astype("i2").view("u2"),
    )
    a, b = (np.random.default_rng(seed).integers(-999, 999, SIZE, "i2") for seed in range(2))
    result = on_gpu(kw.multiply, a.view(fixed), b.view(fixed))
    assert result.dtype == fixed
    assert_same(result.view("i2"), np.rint(a.astype("f8") * b / 256).astype("i2"))


@pytest.mark.parametrize(("axis", "dtype"), [(0, "i8"), (1, "u1"), (2, "i4")])
def test_gather(axis, dtype):
    x, indices = sample("f4", (9, 35, 6)).swapaxes(1, 2), np.array([5, 0, 0, 99, 3], dtype)
    assert_same(on_gpu(gather, x, indices, axis), np.take(x, indices, axis, mode="clip"))
    with pytest.raises(ValueError, match="out of bounds"):
        on_gpu(gather, x, np.int16([1, -1]), axis)
