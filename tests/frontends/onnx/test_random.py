"""The random ops: their generator, and the statistics of their distributions.

The models are seeded, so a test's outcome is fixed. A bound is about five standard errors.
"""

import math

import numpy as np
import pytest
from onnx import TensorProto
from onnx_graphs import model_of, node, one_node
from size_streams import general_programs

import kernelwise as kw
from kernelwise.frontends.onnx.operators.random import random_bits

COUNT = 200_000
FLOATS = {"f2": TensorProto.FLOAT16, "f4": TensorProto.FLOAT, "f8": TensorProto.DOUBLE}


@pytest.fixture(autouse=True)
def generated_kernels():
    with kw.config(kernel="simd*"):
        yield


def source(op, shape=(40, 50, 100), **attributes):
    model = kw.load_onnx(model_of([node(op, [], ["y"], shape=shape, **attributes)], {}))
    return lambda: model.run(None, {})[0]


def drawn(op, x, **attributes):
    return kw.load_onnx(one_node(op, x, seed=1.0, **attributes)).run(None, {"x": x})[0]


def assert_uniform(values):
    """The Kolmogorov-Smirnov test, at a level of about 1e-5."""
    ordered = np.sort(values.ravel())
    assert abs(ordered - np.linspace(0, 1, ordered.size)).max() < 2.5 / ordered.size**0.5


def assert_independent(a, b):
    """A chi-squared test of pairs of uniform values, on a grid of 16 by 16."""
    counts = np.histogram2d(a.ravel(), b.ravel(), 16, [(0, 1)] * 2)[0]
    assert abs(((counts - counts.mean()) ** 2).sum() / counts.mean() - 255) < 5 * 510**0.5


def splitmix64(state, count):
    for _ in range(count):
        z, state = state, (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4)])
def test_the_bits_are_those_of_splitmix64(shape):
    increment, key = 0x9E3779B97F4A7C15, 2**63 + 12345
    start = next(splitmix64(key * increment % 2**64, 1)) * increment % 2**64
    bits = random_bits(np.array(key, np.uint64), shape)
    assert bits.shape == shape and bits.ravel().tolist() == [*splitmix64(start, bits.size)]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_uniform_values_are_independent_within_a_run_and_between_runs(dtype):
    draw = source("RandomUniform", seed=0.0, low=-1.0, high=3.0, dtype=FLOATS[dtype])
    first, second = (draw() + 1) / 4, (draw() + 1) / 4
    assert (first.dtype, first.shape) == (dtype, (40, 50, 100))
    assert_uniform(first)
    assert_uniform(first * 1024 % 1)
    assert_independent(first, second)
    for axis in range(3):
        along = np.moveaxis(first, axis, 0)
        assert_independent(along[::2], along[1::2])


@pytest.mark.parametrize(("dtype", "low"), [("f2", 0.0), ("f4", 2.0**20)])
def test_rounding_never_reaches_the_upper_bound(dtype, low):
    values = source("RandomUniform", seed=0.0, low=low, high=low + 1, dtype=FLOATS[dtype])()
    assert values.dtype == dtype and values.min() >= low
    assert values.max() == np.nextafter(*np.array([low + 1, 0], dtype))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_normal_values(dtype):
    values = source("RandomNormal", seed=2.0, mean=3.0, scale=0.5, dtype=FLOATS[dtype])()
    assert values.dtype == dtype
    z = (values.ravel().astype("f8") - 3) * 2
    levels = (1 + np.vectorize(math.erf)(z / 2**0.5)) / 2
    assert_uniform(levels)
    assert_independent(levels[::2], levels[1::2])
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs((z**power).mean() - mean) < 5 * (variance / COUNT) ** 0.5
    assert 4 < abs(z).max() < 6


def test_a_seed_fixes_the_sequence_of_runs():
    first, again, other = (source("RandomNormal", (9,), seed=s) for s in (5.0, 5.0, 6.0))
    unseeded = [source("RandomNormal", (9,)) for _ in "ab"]
    runs = [first(), first(), other(), unseeded[0](), unseeded[0](), unseeded[1]()]
    assert np.array_equal([again(), again()], runs[:2])
    assert len(np.unique(runs)) == 9 * len(runs)


@pytest.mark.parametrize("op", ["RandomUniform", "RandomNormal"])
def test_one_program_draws_like_any_shape(op):
    """The values depend only on the run and on the position, so a flat draw has the same."""
    like = kw.load_onnx(one_node(f"{op}Like", ["a", "b"], seed=3.0))
    shapes, flat = [(2, 3), (17, 2), (5, 65), (33, 16)], source(op, (600,), seed=3.0)
    expected = [flat()[: a * b].reshape(a, b) for a, b in shapes]
    with general_programs():
        for right in expected:
            (result,) = like.run(None, {"x": np.zeros_like(right)})
            np.testing.assert_array_equal(result, right, strict=True)


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0)])
def test_the_smallest_shapes(shape):
    values = drawn("RandomUniformLike", np.zeros(shape, "i4"), dtype=TensorProto.DOUBLE)
    assert (values.shape, values.dtype) == (shape, "f8") and ((values > 0) & (values < 1)).all()


@pytest.mark.parametrize(("attributes", "dtype"), [({}, "f4"), ({"dtype": TensorProto.BOOL}, "?")])
def test_bernoulli(attributes, dtype):
    p = np.float32([0, 0.01, 0.5, 0.9, 1])
    values = drawn("Bernoulli", np.tile(p, (COUNT // 5, 1)), **attributes)
    assert values.dtype == dtype and set(np.unique(values)) == {0, 1}
    assert (abs(values.mean(0, "f8") - p) <= 5 * (p * (1 - p) / len(values)) ** 0.5).all()


@pytest.mark.parametrize(
    ("attributes", "dtype"), [({}, "i4"), ({"dtype": TensorProto.INT64}, "i8")]
)
def test_multinomial(attributes, dtype):
    p = np.array([[0.1, 0, 0.6, 0.3, 0], [0, 0.25, 0.25, 0.25, 0.25], [0, 0, 0, 0, 1]])
    with np.errstate(divide="ignore"):
        logits = np.log(p).astype("f4") + np.float32([[0], [1000], [-50]])
    values = drawn("Multinomial", logits, sample_size=20_000, **attributes)
    assert (values.dtype, values.shape) == (dtype, (3, 20_000))
    shares = np.array([np.bincount(row, minlength=5) for row in values]) / 20_000
    assert (abs(shares - p) <= 5 * (p * (1 - p) / 20_000) ** 0.5).all()


@pytest.mark.parametrize(
    ("op", "x", "attributes", "fault"),
    [
        ("RandomUniformLike", np.zeros(3, "i4"), {}, "a result of int32"),
        ("RandomUniformLike", np.zeros(3), {"low": 2.0}, "the range from 2.0 to 1.0"),
        ("Multinomial", np.zeros(3), {}, r"must be \(batch, classes\)"),
        ("Multinomial", np.zeros((1, 3)), {"sample_size": 0}, "sample_size=0"),
        ("Multinomial", np.zeros((1, 3)), {"dtype": TensorProto.FLOAT}, "a result of float32"),
    ],
)
def test_bad_nodes_are_refused(op, x, attributes, fault):
    with pytest.raises(kw.ModelError, match=fault):
        drawn(op, x, **attributes)
