"""Norms, GELUs, rotary embeddings and projections are found, and their near misses are not."""

import math
from functools import partial

import numpy as np
import pytest
from graph.patterns import assert_close, average, check, largest, ops, total
from onnx_graphs import normal, parsed
from size_streams import general_programs, guarded

import kernelwise as kw
from kernelwise.frontends.numpy.traced_function import TracedFunction
from kernelwise.graph.passes.simplify import simplify

from support import assert_same

X, W, B = normal(3, 12, 12) + 1, normal(12, seed=1), normal(12, seed=2)


def mean(x, axis=-1):
    return average(x, axis, keepdims=True)


def standardised(x, axis=-1, eps=1e-2):
    centred = x - mean(x, axis)
    return centred / np.sqrt(mean(centred**2, axis) + eps)


def as_in_keras(x):
    factor = 1 / np.sqrt(mean((x - mean(x)) * (x - mean(x))) + 1e-2) * W
    return x * factor + (B - mean(x) * factor)


def with_sums(x, count=12):
    centred = x - total(x, -1)[..., None] / count
    return centred * (total(centred**2, -1)[..., None] / count + 1e-2) ** -0.5


def exponentials(x, axis=-1):
    return np.exp(x - largest(x, axis, keepdims=True))


NORMS = {
    "bare": (standardised, ["layer_norm"]),
    "weight and bias": (lambda x: B + W * standardised(x), ["layer_norm"]),
    "bias alone": (lambda x: standardised(x) + B, ["layer_norm"]),
    "middle axis": (lambda x: standardised(x, 1) * W[:, None], ["layer_norm"]),
    "two axes": (lambda x: standardised(x, (2, 1)) * X[0], ["layer_norm"]),
    "transposed": (lambda x: standardised(x.T), ["layer_norm"]),
    "keras": (as_in_keras, ["layer_norm"]),
    "sums": (with_sums, ["layer_norm"]),
    "weight on another axis": (lambda x: standardised(x, 1) * W, ["layer_norm", "multiply"]),
    "residual": (lambda x: standardised(x) * W + x, ["layer_norm", "add"]),
    "wider weight": (lambda x: standardised(x) * W.astype("f8") > 9, ["layer_norm", "multiply"]),
    "rms": (lambda x: W * (x * (1 / np.sqrt(mean(x * x) + 1e-2))), ["rms_norm"]),
    "rms, weight first": (lambda x: W * x / (1e-2 + mean(x**2)) ** 0.5, ["rms_norm"]),
    "rms and a bias": (lambda x: x / np.sqrt(mean(x * x) + 1e-2) + B, ["rms_norm", "add"]),
    "softmax": (lambda x: (e := exponentials(x, 1)) / total(e, 1, keepdims=True), ["softmax"]),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    function, expected = NORMS[name]
    if name == "wider weight":
        assert ops(TracedFunction(function), X) == expected
    else:
        assert check(function, X) == expected


def around(x, centred, axis=-1):
    return centred / np.sqrt(mean(centred**2, axis) + 1e-2)


MISSES = {
    "two different axes": lambda x: around(x, x - mean(x, 1)),
    "another array's mean": lambda x: around(x, x - mean(x[::-1])),
    "axes not kept": lambda x: x[0] / np.sqrt(average(x[0] ** 2, -1) + 1e-2),
    "axis put back elsewhere": lambda x: x / np.sqrt(average(x**2, -1)[:, None] + 1e-2),
    "another count": lambda x: with_sums(x, 11),
    "eps outside the root": lambda x: x / (np.sqrt(mean(x * x)) + 0.1),
    "negative eps": lambda x: standardised(x, eps=-1e-3),
    "another power": lambda x: x / np.sqrt(mean(x**4) + 1e-2),
    "another numerator": lambda x: x * (2 / np.sqrt(mean(x * x) + 1e-2)),
    "mean returned": lambda x: (standardised(x), mean(x)),
    "centred read again": lambda x: standardised(x) + (x - mean(x)),
    "root returned": lambda x: (x / (root := np.sqrt(mean(x * x) + 1e-2)), root),
    "softmax on two axes": lambda x: (e := exponentials(x, 1)) / total(e, 2, keepdims=True),
    "exponentials returned": lambda x: ((e := exponentials(x)) / total(e, -1, keepdims=True), e),
}
# What is divided by its own RMS is an RMS norm, whatever was subtracted before.
STILL_RMS = {"two different axes", "another array's mean", "mean returned", "centred read again"}


@pytest.mark.parametrize("name", MISSES)
def test_near_misses_of_norms(name):
    found = {"layer_norm", "rms_norm", "softmax"} & set(check(MISSES[name], X))
    assert found == ({"rms_norm"} if name in STILL_RMS else set())


def test_narrow_floats_keep_each_rounding():
    assert "layer_norm" not in ops(TracedFunction(standardised), X.astype("f2"))


def test_one_program_normalises_every_size():
    def norm(x, weight):
        return standardised(x) * weight

    function = TracedFunction(norm)
    with general_programs():
        for rows, columns in (5, 5), (2, 131), (67, 3):
            arrays = guarded(normal(rows, columns)), guarded(normal(columns, seed=1))
            assert_close(function(*arrays), norm(*arrays))
    assert ops(function, *arrays) == ["layer_norm"]


def erf(x):
    return np.vectorize(math.erf)(x).astype(x.dtype) if isinstance(x, np.ndarray) else kw.erf(x)


SLOPE = math.sqrt(2 / math.pi)
GELUS = {
    "half last": (lambda x: x * (erf(x / 2**0.5) + 1) * 0.5, "gelu"),
    "half first": (lambda x: 0.5 * x * (1 + erf(x * 0.5**0.5)), "gelu"),
    "halved gate": (lambda x: x * (0.5 * (1 + erf(x / 2**0.5))), "gelu"),
    "cube": (lambda x: 0.5 * x * (1 + np.tanh(SLOPE * (x + 0.044715 * x**3))), "gelu_tanh"),
    "nested": (lambda x: x * 0.5 * (1 + np.tanh(SLOPE * x * (1 + 0.044715 * x * x))), "gelu_tanh"),
    "another divisor": (lambda x: x * (erf(x / 1.414) + 1) * 0.5, None),
    "another half": (lambda x: x * (erf(x / 2**0.5) + 1) * 0.51, None),
    "another array": (lambda x: x * (erf(x[::-1] / 2**0.5) + 1) * 0.5, None),
    "another cubic": (lambda x: 0.5 * x * (1 + np.tanh(SLOPE * (x + 0.0447 * x**3))), None),
    "gate returned": (lambda x: (x * (gate := erf(x / 2**0.5) + 1) * 0.5, gate), None),
}


def rows_of(function, *args):
    steps = kw.explain(TracedFunction(function), *args).steps
    return {name for step in steps for name in (step.op, *step.fused)}


@pytest.mark.parametrize("name", GELUS)
def test_gelus_in_a_model(name, monkeypatch):
    as_model = partial(simplify, is_model=True)
    monkeypatch.setattr("kernelwise.graph.passes.simplify.simplify", as_model)
    function, row = GELUS[name]
    check(function, 3 * X)
    assert rows_of(function, X) & {"gelu", "gelu_tanh"} == ({row} if row else set())


def test_an_exported_gelu():
    text = """g (float[n, 12] x) => (float[n, 12] y)
        <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        a = Div (x, root)  b = Erf (a)  c = Add (b, one)  d = Mul (x, c)  y = Mul (d, half) }"""
    model = kw.load_onnx(parsed(text))
    with kw.config(kernel="simd*"):
        assert_close(model(X[0]), GELUS["half last"][0](X[0]))
        assert ops(model, X[0]) == ["gelu"]


def test_under_jit_a_gelu_keeps_its_steps():
    function = GELUS["half last"][0]
    assert_same(TracedFunction(function)(X), X * (kw.erf(X / 2**0.5) + 1) * 0.5)


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + np.concatenate([-x[..., half:], x[..., :half]], -1) * sin


def test_a_rotary_embedding_is_one_sweep_with_the_same_bits():
    def project(x, cos, sin):
        return kw.max(rotary(x.transpose(1, 0, 2), cos, sin), axis=1)

    arrays = X, normal(3, 12, seed=1), normal(12, seed=2)
    assert_same(TracedFunction(project)(*arrays), project(*arrays))
    assert_same(TracedFunction(rotary)(X, X[0], B), rotary(X, X[0], B))
    assert "concatenate" not in rows_of(project, *arrays)


def test_one_program_rotates_every_size():
    function = TracedFunction(rotary)
    with general_programs(varying={0: (0, 1), 1: (0,), 2: (0,)}):
        for heads, length in (2, 2), (3, 67), (9, 5):
            arrays = [normal(heads, length, 16), *normal(2, length, 16, seed=1)]
            assert_same(function(*map(guarded, arrays)), rotary(*arrays))


TURNS = {
    "the other sign": lambda x: np.concatenate([x[..., 6:], -x[..., :6]], -1),
    "halves in place": lambda x: np.concatenate([-x[..., :6], x[..., 6:]], -1),
    "unequal parts": lambda x: np.concatenate([-x[..., 5:], x[..., :5]], -1),
    "alternate elements": lambda x: np.concatenate([-x[..., 1::2], x[..., ::2]], -1),
    "another axis": lambda x: np.concatenate([-x[:, 6:], x[:, :6]], 1),
    "reversed rows": lambda x: np.concatenate([-x[:, ::-1, 6:], x[..., :6]], -1),
}


@pytest.mark.parametrize("name", TURNS)
def test_near_misses_of_rotary_embeddings(name):
    def function(x):
        return x * W + TURNS[name](x) * B

    assert_same(TracedFunction(function)(X), function(X))


@pytest.mark.parametrize(("width", "angles"), [(11, 11), (12, 1)])
def test_rotations_that_have_no_halves(width, angles):
    arrays = X[..., :width], X[0, :, :angles], X[1, :, :angles]
    assert_same(TracedFunction(rotary)(*arrays), rotary(*arrays))


MATRICES = [normal(12, columns, seed=n) for n, columns in enumerate((8, 4, 4))]


def heads(x):
    return largest(x.reshape(*x.shape[:-1], -1, 4), -2)


def linear(x, weight, bias):
    return x @ weight.T + bias if isinstance(x, np.ndarray) else kw.linear(x, weight, bias)


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda x: [heads(x @ w) for w in MATRICES], 1),
        (lambda x: [heads(x @ w + w[0] if n else x @ w) for n, w in enumerate(MATRICES)], 1),
        (lambda x: [heads(linear(x, w.T, w[0])) for w in MATRICES], 1),
        (lambda x: [heads(x @ w + w[0, :1]) for w in MATRICES], 3),
        (lambda x: [heads(x[n] @ w) for n, w in enumerate(MATRICES)], 3),
        (lambda x: [heads(x @ (w + x[0, 0, 0])) for w in MATRICES], 3),
        (lambda x: [*(heads(x @ w) for w in MATRICES), x @ MATRICES[0]], 2),
    ],
)
def test_sibling_projections(function, products):
    assert sum(op in ("matmul", "linear") for op in check(function, X)) == products


def test_a_gated_mlp_needs_no_sweep():
    def mlp(x):
        gate = x @ MATRICES[1]
        return (gate / (1 + np.exp(-gate)) * (x @ MATRICES[2])) @ MATRICES[1].T

    assert check(mlp, X) == ["matmul"] * 3


@pytest.mark.parametrize(
    ("addend", "expected"),
    [(X, ["matmul"]), (B, ["matmul"]), (X[0], ["matmul", "add"])],
)
def test_an_epilogue_is_fused_through_a_reshape_of_the_rows(addend, expected):
    def layer(x, other):
        return (x.reshape(-1, 12) @ X[1]).reshape(x.shape) + other

    assert check(layer, X, addend) == expected
    function = TracedFunction(layer)
    with general_programs(varying={0: (0, 1), 1: (0, 1)}):
        for shape in (2, 3, 12), (5, 5, 12), (3, 40, 12):
            x = guarded(normal(*shape))
            assert_close(function(x, x), layer(x, x))
