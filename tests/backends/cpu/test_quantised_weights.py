"""`kw.quantize`, and the kernels that decode its weights."""

import pickle
from functools import reduce

import ml_dtypes
import numpy as np
import pytest
from sampling import sweep
from size_streams import AWKWARD, general_programs, guarded

import kernelwise as kw
from kernelwise.dispatch.calls.op_function import functions
from kernelwise.graph.ir.constants import is_frozen
from kernelwise.ops import packed_codes

from support import against_unreadable_page, assert_same, assert_sums, ordinary

pytestmark = pytest.mark.usefixtures("simd")

LEVELS = np.float32(
    [-1, -0.7, -0.5, -0.4, -0.3, -0.2, -0.1, 0, 0.05, 0.15, 0.25, 0.35, 0.45, 0.6, 0.8, 1]
)


def level_of(bits):
    return reduce(lambda y, n: kw.where(bits == n, LEVELS[n], y), range(1, 16), LEVELS[0])


def nearest_level(value):
    return sum((value > edge).astype("uint8") for edge in (LEVELS[1:] + LEVELS[:-1]) / 2)


@pytest.fixture(scope="module", autouse=True)
def formats():
    kw.register_dtype("levels", np.dtype([("level", "u1")]), level_of, nearest_level)
    kw.register_dtype(
        "q3_5",
        np.dtype([("q3_5", "i1")]),
        lambda bits: bits.view("int8").astype("float32") / 32,
        lambda value: kw.rint(value * 32).astype("int8"),
    )
    kw.register_dtype(
        "whole_32",
        np.dtype([("whole", "i4")]),
        lambda bits: bits.view("int32"),
        lambda value: value,
    )


# The largest error of each, as a share of its block's largest magnitude.
ERRORS = {"int4": 1 / 14, "int8": 1 / 254, "levels": 0.15, "q3_5": 1 / 254}
ERRORS |= {"float16": 2**-11, "bfloat16": 2**-8, "whole_32": 2**-16}


def assert_linear(result, x, weight, bias=0):
    x, weight = np.asarray(x, "f8"), weight.astype("f8")
    sizes = abs(x) @ abs(weight).T + abs(bias)
    assert_sums(result, x @ weight.T + bias, sizes, weight.shape[1] + 2, "f4")


@pytest.mark.parametrize("dtype", ERRORS)
@pytest.mark.parametrize("block", [None, 16])
def test_each_weight_is_near_its_code(dtype, block):
    weight = ordinary((19, 44)) * np.geomspace(1e-30, 1e30, 19, dtype="f4")[:, None]
    weight[3], weight[4, :16] = 0, 0
    packed = kw.quantize(weight, dtype, block)
    starts = np.arange(0, 44, block or 44)
    largest = np.maximum.reduceat(abs(weight), starts, 1).repeat(block or 44, 1)[:, :44]
    assert packed.shape == weight.shape and packed.dequantize().dtype == "f4"
    assert (abs(packed.dequantize() - weight) <= largest * (ERRORS[dtype] + 1e-6)).all()


def test_the_codes_take_their_bits_and_no_more():
    weight, scales = ordinary((64, 256)), 64 * 8 * 4
    sizes = [kw.quantize(weight, name, 32).nbytes - scales for name in ("int4", "levels", "int8")]
    assert sizes == [weight.size // 2, weight.size // 2, weight.size]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_narrow_float_weight_loses_nothing_in_its_own_dtype(dtype):
    weight = np.vstack([ordinary((5, 16)), [65504, 2**-24] * 8, [1e-38] * 16]).astype(dtype)
    assert_same(kw.quantize(weight, dtype, 8).dequantize(), weight.astype("f4"))


def test_ties_round_to_even():
    weight = np.float32([[7, 0.5, 1.5, 2.5, -0.5, -3.5, -7, 0]])
    assert_same(kw.quantize(weight, "int4").dequantize(), np.rint(weight), signed_zeros=False)


@pytest.mark.parametrize("dtype", ERRORS)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "block"),
    [(1, 256, 48, 32), (2, 13, 5, None), (3, 100, 37, 24), (7, 9, 16, 8), (70, 803, 81, 128)],
)
@sweep(1 / 3, per=lambda dtype, **_: dtype)
def test_linear_is_that_of_the_dequantised_weight(dtype, rows, inputs, outputs, block):
    packed = kw.quantize(ordinary((outputs, inputs)), dtype, block)
    x, bias = against_unreadable_page(ordinary((rows, inputs), seed=1)), ordinary(outputs, seed=2)
    assert_linear(kw.linear(x, packed, bias), x, packed.dequantize(), bias)


def test_a_zero_weight_adds_nothing_however_large_x_is():
    weight, x = np.eye(16, 32, dtype="f4"), np.float32([[1e-3] * 16 + [1e20] * 16])
    packed = kw.quantize(weight, "int4", 32)
    assert_linear(kw.linear(x, packed), x, packed.dequantize())


@pytest.mark.parametrize("shape", [(24,), (5, 24), (2, 3, 24)])
def test_matmul_takes_it_on_either_side(shape):
    packed, x = kw.quantize(ordinary((10, 24)), "int4", 8), ordinary(shape)
    weight, columns = packed.dequantize(), x.mT if x.ndim > 1 else x
    assert_linear(kw.matmul(x, packed.T), x, weight)
    assert_linear(x @ packed.T, x, weight)
    result = packed @ columns
    assert result.flags.c_contiguous
    assert_linear(result.mT if x.ndim > 1 else result, x, weight)
    assert_linear(kw.matmul(x[..., :10], packed), x[..., :10], weight.T)


def test_any_x_and_out():
    packed, x = kw.quantize(ordinary((10, 24)), "int8"), ordinary((6, 48))
    weight, out = packed.dequantize(), np.zeros((10, 6), "f4").T
    for own in x[:, ::2], x[:, :24].astype("f2"), x[:, :24].astype(">f4"), x[:0, :24]:
        assert_linear(kw.linear(own, packed), own, weight)
    assert kw.linear(x[:, :24], weight=packed, out=out) is out
    assert_linear(out, x[:, :24], weight)
    assert_same(kw.linear(wide := x[:, :24].astype("f8"), packed), kw.linear(wide, weight))
    assert_linear(kw.linear(x[:, :24], pickle.loads(pickle.dumps(packed))), x[:, :24], weight)
    assert kw.linear(x[:, :0], kw.quantize(weight[:, :0])).tolist() == [[0] * 10] * 6


def test_an_unpickled_weight_is_a_constant_and_needs_its_format():
    packed = pickle.loads(pickle.dumps(kw.quantize(ordinary((10, 24)), "levels").T))
    assert packed.shape == (24, 10) and is_frozen(packed._codes)
    unknown = pickle.loads(pickle.dumps(packed).replace(b"levels", b"absent"))
    with pytest.raises(kw.DTypeError, match="'absent' has no decoder; call register_dtype"):
        ordinary(24) @ unknown


def test_under_jit_one_step_has_the_product_and_its_epilogue():
    packed, bias, x = kw.quantize(ordinary((40, 24)), "int4", 8), ordinary(40), ordinary((5, 24))
    closed = kw.jit(lambda x: -kw.linear(x, packed, bias))
    given = kw.jit(lambda x, weight: -(x @ weight.T + bias))
    for function, *others in (closed,), (given, packed):
        (step,) = kw.explain(function, x, *others).steps
        assert step.op == "quantised_linear"
        assert_linear(-function(x, *others), x, packed.dequantize(), bias)
    assert kw.explain(kw.linear, x, packed).steps[0].op == "quantised_linear"


def test_a_transpose_as_an_argument_is_traced_once(traces):
    x = ordinary((5, 8))
    first, second = (kw.quantize(ordinary((8, 8), seed=seed)) for seed in (1, 2))
    function = kw.jit(lambda x, weight: x @ weight)
    for weight in first.T, first.T, first, first.T.T, second.T, first.T:
        assert_linear(function(x, weight), x, weight.dequantize().T)
    assert len(traces) == 3


def test_one_program_serves_any_number_of_rows():
    packed = kw.quantize(ordinary((70, 40)), "int4", 16)
    function = kw.jit(lambda x: kw.linear(x, packed))
    with general_programs(varying={0: (0,)}):
        for rows in (*AWKWARD, 600):
            x = guarded(ordinary((rows, 40)))
            assert_linear(function(x), x, packed.dequantize())


@pytest.mark.parametrize("rows", [1, 2, 9, 300])
@pytest.mark.parametrize(("inputs", "block", "group"), [(96, 64, 32), (40, 16, 8)])
@pytest.mark.parametrize("has_zeros", [False, True])
@sweep(1 / 3)
def test_rounded_activations_are_multiplied_exactly(rows, inputs, block, group, has_zeros):
    """Each group's step is 2, so rounding x is `rint`, and every sum is exact in float32."""
    draw, blocks = np.random.default_rng(rows), -(-inputs // block)
    codes, zeros = (draw.integers(0, 16, (21, n), np.uint8) for n in (inputs, blocks))
    counts = draw.integers(-254, 255, (rows, inputs)) / 2
    codes[0], counts[0], counts[:, ::group] = 15, 127, -127
    scales = np.float32(2.0 ** draw.integers(-1, 2, (21, blocks)))
    weight = codes.astype("f8") - (zeros.repeat(block, 1)[:, :inputs] if has_zeros else 8)
    expected = 2 * np.rint(counts) @ (weight * scales.repeat(block, 1)[:, :inputs]).T
    x = np.float32(2 * counts)
    x[1:2, 3], x[2:3, -1], expected[1:3] = np.nan, np.inf, np.nan
    result = functions()["quantised_linear"](
        *(x, packed_codes.pack_nibbles(codes), packed_codes.in_panels(scales)),
        packed_codes.in_panels(zeros) if has_zeros else None,
        outputs=21,
        block=block,
        code_dtype="u" * has_zeros + "int4",
        rounds_x=True,
    )
    np.testing.assert_array_equal(result, expected)


W = ordinary((4, 32))


def with_element(value, dtype="f4"):
    weight = W.astype(dtype)
    weight[2, 5] = value
    return weight


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((with_element(np.nan), "int4"), r"weight\[2, 5\] is NaN or infinite"),
        ((with_element(-np.inf), "levels"), r"weight\[2, 5\] is NaN or infinite"),
        ((with_element(1e300, "f8"),), r"weight\[2, 5\] is NaN or infinite in float32"),
        *(((W, "int4", block), "block must be") for block in (0, -8, 12, 2.5, True, "8")),
        ((W, "int3"), "'int3' has no decoder"),
        ((W, ml_dtypes.float8_e4m3fnuz), "has no decoder"),
        ((W[0],), r"shape \(32,\) but must be \(outputs, inputs\)"),
        ((W + 0j,), "must hold real numbers"),
        ((np.ma.masked_array(W),), "masked array"),
        ((None,), "must be an array"),
    ],
)
def test_a_weight_that_cannot_be_quantised_is_refused(arguments, message):
    with pytest.raises(kw.Error, match=message):
        kw.quantize(*arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda packed: kw.linear(W[:, :8], packed), r"linear: x has shape \(4, 8\) but weight"),
        (lambda packed: kw.linear(W, packed, W[0]), "linear: bias has shape"),
        (lambda packed: kw.matmul(W, packed), "matmul: a has 32 columns"),
        (lambda packed: kw.linear(W, packed, out=packed), "linear: out must be an array"),
        (lambda packed: kw.jit(lambda x: -x)(W, out=packed), "out must be an array"),
        (lambda packed: kw.linear(W[0], packed, out=np.zeros((4, 4))), "but out has shape"),
        (lambda packed: kw.matmul(packed, W.T, out=np.zeros(4)), "matmul: the result has shape"),
        (lambda packed: kw.linear(packed, W), "can only be the weight of linear"),
        (lambda packed: kw.matmul(packed, packed.T), "can only be the weight of linear"),
        (lambda packed: kw.add(W, packed), "can only be the weight of linear"),
        (lambda _: kw.jit(lambda x: kw.quantize(x), strict=True)(W), "whose values are known"),
    ],
)
def test_a_wrong_call_names_its_cause(call, message):
    with pytest.raises(kw.Error, match=message):
        call(kw.quantize(W))
