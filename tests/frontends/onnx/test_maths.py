"""Activations, reductions, norms and grids: at the ends of the range, and at every size."""

import numpy as np
import pytest
from onnx import TensorProto, parser
from onnx.reference import ReferenceEvaluator
from onnx_graphs import assert_agrees, model_of, normal, one_node
from sampling import sweep
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw

from support import assert_same, quietly

inf, nan = np.inf, np.nan
WEIGHTS = {"first": [0], "second": [1], "ones": [1, 1], "one": np.int64(1)}
WEIGHTS |= {"zero": np.float32(0), "unit": np.float32(1), "step": np.float32(0.3)}
WEIGHTS |= {"planes": normal(1, 4, 1, 1), "four": normal(4), "theta": normal(1, 2, 3)}


def written(*lines, opset=23):
    """A model of x, float32[rows, columns], from nodes in ONNX's text form and from `WEIGHTS`."""
    nodes = [*map(parser.parse_node, lines)]
    return model_of(nodes, {"x": ["rows", "columns"]}, WEIGHTS, opset=opset)


def run(op, x, *weights, **attributes):
    with kw.config(kernel="simd*"):
        return kw.load_onnx(one_node(op, x, *weights, **{"opset": 28} | attributes))(x)


@pytest.mark.parametrize(
    ("op", "attributes", "exact"),
    [
        ("Elu", {"alpha": 0.5}, lambda x: np.where(x < 0, np.expm1(x) / 2, x)),
        ("Selu", {"alpha": 3.0, "gamma": 0.5}, lambda x: np.where(x < 0, 3 * np.expm1(x), x) / 2),
        ("Celu", {"alpha": 3.0}, lambda x: np.where(x < 0, 3 * np.expm1(x / 3), x)),
        ("Softplus", {}, lambda x: np.logaddexp(x, 0)),
        ("Softsign", {}, lambda x: np.sign(x) / (1 + 1 / abs(x))),
    ],
)
def test_activations_at_both_ends_of_the_range(op, attributes, exact):
    sizes = np.float32([0, 1e-30, 1e-7, 0.01, 1, 17, 80, 200, 3e38, inf, nan])
    x = np.concatenate([sizes, -sizes])
    expected = quietly(exact, x.astype("f8")).astype("f4")
    np.testing.assert_allclose(run(op, x, **attributes), expected, rtol=5e-7)


def test_log_sum_exp_is_stable_and_right_with_infinities():
    x = np.float32([[1e3, 1e3], [-1e3, -1e3], [-inf, -inf], [inf, 1e3], [inf, -inf], [nan, inf]])
    expected = [1e3 + np.log(2), np.log(2) - 1e3, -inf, inf, inf, nan]
    np.testing.assert_allclose(run("ReduceLogSumExp", x, [1], keepdims=0), expected, rtol=1e-7)


def test_a_product_does_not_overflow_on_the_way():
    x = np.float32([2.0**100] * 3 + [2.0**-100] * 3)
    assert_same(run("ReduceProd", x), np.float32([1]))


def test_lp_normalization_of_huge_tiny_and_zero_lines():
    x = np.float32([[3e37, -4e37], [3e-30, -4e-30], [0, 0]])
    np.testing.assert_allclose(run("LpNormalization", x), [[0.6, -0.8]] * 2 + [[0, 0]], rtol=1e-6)


def test_bit_cast_reads_the_declared_dtype():
    lines = ["h = Cast<to=10>(x)", "n = Neg(h)", "y = BitCast<to=4>(n)"]
    model, x = written(*lines, opset=26), normal(3, 5)
    assert_same(kw.load_onnx(model)(x), (-x.astype("f2")).view("u2"))


@pytest.mark.parametrize(
    ("op", "shape", "weights", "attributes", "message"),
    [
        ("AffineGrid", [2, 2, 3], [[3, 1, 4, 4]], {}, "with a matrix for each"),
        ("BitCast", [2], [], {"to": TensorProto.INT8}, "another size"),
        ("BitShift", (np.uint8, [2]), [np.uint8(1)], {"direction": "UP"}, "direction='UP'"),
        ("Celu", [2], [], {"alpha": 0.0}, "alpha=0"),
        ("CenterCropPad", [2, 3], [[4]], {}, "an extent for each of 2 axes"),
        ("EyeLike", [2, 3, 4], [], {}, "must be a matrix"),
        ("GroupNormalization", [1, 5, 2], [normal(5)] * 2, {"num_groups": 2}, "into 2 groups"),
        ("GroupNormalization", [1, 4, 2], [normal(2)] * 2, {"num_groups": 2}, "each channel"),
        ("LpNormalization", [2, 3], [], {"p": 3}, "p=3"),
        ("LpPool", [1, 1, 4], [], {"kernel_shape": [2], "p": 0}, "p=0"),
        ("RMSNormalization", [2, 3], [normal(4)], {}, "broadcast"),
        ("SpaceToDepth", [1, 1, 4, 5], [], {"blocksize": 2}, "that 2 divides"),
        ("Trilu", [3], [], {}, "needs matrices"),
    ],
)
def test_bad_nodes(op, shape, weights, attributes, message):
    with pytest.raises(kw.ModelError, match=message):
        kw.load_onnx(one_node(op, shape, *weights, opset=28, **attributes))


SHAPE, IMAGE = "s = Shape(x)", "i = Mul(x, planes)"
COLUMNS = [SHAPE, "c = Gather(s, one)", "f = Cast<to=1>(c)"]
CASES = {
    "affine grid": [SHAPE, "z = Concat<axis=0>(ones, s)", "y = AffineGrid(theta, z)"],
    "crop": ["y = CenterCropPad<axes=[1]>(x, second)"],
    "depth and space": [
        *(IMAGE, 'd = DepthToSpace<blocksize=2, mode="CRD">(i)'),
        *("e = Sin(d)", "y = SpaceToDepth<blocksize=2>(e)"),
    ],
    "eye": ["y = EyeLike<k=1>(x)"],
    "global lp pool": [IMAGE, "y = GlobalLpPool<p=3>(i)"],
    "group norm": [IMAGE, "y = GroupNormalization<num_groups=2>(i, four, four)"],
    "largest extent": [SHAPE, "m = ReduceMax(s)", "y = ConstantOfShape(m)"],
    "log sum exp": ["y = ReduceLogSumExp(x, second)"],
    "lp normalization": ["y = LpNormalization<axis=0>(x)"],
    "lp pool": [IMAGE, "y = LpPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(i)"],
    "mean and variance": [IMAGE, "y = MeanVarianceNormalization(i)"],
    "product": ["y = ReduceProd(x, first)"],
    "product of a shape": [SHAPE, "n = ReduceProd(s)", "y = Reshape(x, n)"],
    "range of fractions": [*COLUMNS, "y = Range(zero, f, step)"],
    "range of whole floats": [*COLUMNS, "y = Range(zero, f, unit)"],
    "rms norm": ["y = RMSNormalization(x, step)"],
    "tile": ["t = Transpose(x)", "s = Shape(t)", "y = Tile(x, s)"],
    "triangle": [*COLUMNS, "k = Sub(one, c)", "y = Trilu(x, k)"],
}


@pytest.mark.parametrize("name", CASES)
@sweep(1 / 3)
def test_one_program_serves_every_size(name):
    proto = written(*CASES[name])
    model, reference = kw.load_onnx(proto), ReferenceEvaluator(proto)
    with general_programs():
        for n, shape in enumerate([(3, 3), *random_sizes(8, 2, choices=(2, 3, 5, 16, 17, 33))]):
            x = guarded(normal(*shape), n)
            assert_agrees(model(x), *reference.run(None, {"x": x}))


def test_simplified_layer_normalization_gives_the_inverse_rms():
    x, scale = normal(2, 3, 5), normal(3, 5)
    model = one_node("SimplifiedLayerNormalization", x, scale, axis=1, outputs=("y", "inverse"))
    inverse = 1 / np.sqrt(np.square(x).mean((1, 2), keepdims=True) + 1e-5)
    y, given = kw.load_onnx(model).run(None, {"x": x})
    assert_agrees(given, inverse, 1e-6)
    assert_agrees(y, x * inverse * scale, 1e-6)


def test_the_first_group_normalization_scales_each_group():
    x, scale, bias = normal(2, 6, 5), normal(3), normal(3, seed=1)
    groups = x.reshape(2, 3, 10)
    normalised = (groups - groups.mean(2, keepdims=True)) / groups.std(2, keepdims=True)
    result = run("GroupNormalization", x, scale, bias, num_groups=3, epsilon=0.0, opset=18)
    assert_agrees(result, (normalised * scale[:, None] + bias[:, None]).reshape(x.shape), 1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_running_log_sum_exp(axis):
    x = 50 * normal(19, 37)
    x[:2, :2], x[9, 9], x[11, 11] = -inf, inf, nan
    expected = quietly(np.logaddexp.accumulate, x.astype("f8"), axis)
    np.testing.assert_allclose(run("LogCumSumExp", x, axis=axis, opset=29), expected, 1e-6, 1e-6)
