"""What merges into one step, and that merging changes no result."""

import numpy as np
import pytest
from graph.layout.networks import whole
from hypothesis import given
from hypothesis import strategies as st
from sampling import examples

import kernelwise as kw

from support import assert_same, ordinary

X, MATRIX = whole(2, 8, 9, 11), whole(11, 20)
W, POINT = whole(8, 8, 3, 3, seed=1), whole(8, 8, 1, 1, seed=2)


def conv(x, weight=W):
    return kw.conv(x, weight, padding="same")


def steps(function, *args):
    with kw.config(auto_layout=False):
        report = kw.explain(kw.jit(function), *args)
    return ["+".join((step.op, *step.fused)) for step in report.steps]


def check(function, *args):
    with kw.config(kernel="reference"):
        expected = function(*args)
    for kernel in ("simd*", "reference"):
        with kw.config(kernel=kernel):
            assert_same(kw.jit(function)(*args), expected, signed_zeros=False)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: kw.relu(conv(x) + x), ["conv+add+relu"]),
        (
            lambda x: kw.relu(conv(kw.relu(conv(x))) + conv(x, POINT)),
            ["conv+relu", "conv", "conv+add+relu"],
        ),
        (lambda x: kw.convert_layout(conv(x) > 0, "NCHW", "NHWC"), ["conv+greater+convert_layout"]),
        (lambda x: (y := x @ MATRIX) * y, ["matmul+multiply"]),
        (lambda x: kw.linear(x, MATRIX.T).astype("f8"), ["linear+astype"]),
        (lambda x: np.concatenate([conv(x), conv(x, POINT)], 1), ["conv+concatenate"] * 2),
        (lambda x: conv(x) - conv(x), ["conv+subtract"]),
        (lambda x: [conv(x), x + 1][1], ["add"]),
        (lambda x: kw.sum((x - x[:1]) ** 2, (1, 3)), ["sum+subtract+power"]),
        (lambda x: kw.max(kw.abs(x).T, 0), ["max+abs"]),
        (lambda x: kw.sum(x > 0), ["sum+greater"]),
        (lambda x: kw.relu(conv(x)).reshape(2, 8, -1)[..., :11] @ MATRIX, ["conv+relu", "matmul"]),
        (
            lambda x: (
                (y := kw.relu(conv(x))) * kw.abs(conv(kw.max(y, (2, 3), keepdims=True), POINT))
            ),
            ["conv+relu", "max", "conv+abs", "multiply"],
        ),
        # A value that the result only reshapes is stored in the result's place.
        (lambda x: (x @ MATRIX).reshape(-1), ["matmul"]),
        (lambda x: kw.abs(x).transpose(0, 2, 1, 3).reshape(2, 1, -1), ["abs"]),
        (lambda x: kw.max(x, 1).reshape(-1, 1), ["max"]),
        # A second reader, a slice or a broadcast keeps the steps apart.
        (lambda x: (y := conv(x)) + conv(y), ["conv", "conv+add"]),
        (lambda x: conv(x)[..., 1:] * 2, ["conv", "multiply"]),
        (lambda x: (y := conv(x)) + y[::-1], ["conv", "add"]),
        (lambda x: kw.power(conv(x, W[:1]), x[:, :1] * 0), ["conv", "multiply+power"]),
        (lambda x: conv(x[:1]) + x, ["conv", "add"]),
    ],
)
def test_what_merges(function, expected):
    assert steps(function, X) == expected
    check(function, X)


def test_run_time_floats_and_out(simd):
    function = kw.jit(lambda x, gain: kw.sum(x * gain, 1)[:, None] + conv(x) * gain)
    for gain in (2.0, -0.5):
        x = X.copy()
        assert_same(
            function(x, gain, out=x),
            (X * gain).sum(1)[:, None] + conv(X) * gain,
            signed_zeros=False,
        )
    x = X.copy()
    assert_same(kw.jit(lambda x: conv(x) + x)(x, out=x), conv(X) + X, signed_zeros=False)


LAYERS = [
    lambda x, skip: kw.clamp(conv(x), -3, 3),
    lambda x, skip: kw.clamp(conv(x, POINT) + skip, -3, 3),
    lambda x, skip: x - kw.max(kw.abs(x), 1, keepdims=True),
    lambda x, skip: kw.max_pool(x, 3, stride=1, padding=1),
    lambda x, skip: x[:, ::-1] * skip,
    lambda x, skip: np.concatenate([kw.clamp(conv(x), -2, 2)[:, :4], skip[:, 4:]], 1),
]


@examples(25)
@given(st.lists(st.tuples(st.sampled_from(LAYERS), st.integers(0, 5)), min_size=2, max_size=6))
def test_random_networks_with_forks_and_joins(layers):
    def network(x):
        values = [x]
        for layer, skip in layers:
            values.append(layer(values[-1], values[skip % len(values)]))
        return values[-1]

    check(network, X)


NORM = [abs(ordinary(8, seed=seed)) + 0.1 for seed in range(4)]


@pytest.mark.parametrize(
    ("layer", "x", "layout"),
    [
        (lambda x: kw.conv(x, W, NORM[0]), X, None),
        (lambda x: kw.conv(x, W[:, :4], groups=2, layout="NHWC"), whole(1, 7, 7, 8), "NHWC"),
        (lambda x: kw.conv_transpose(x, W[:, :4], groups=2, stride=2), X, None),
        (lambda x: kw.linear(x, MATRIX.T[:8]), X[0, 0], None),
    ],
)
def test_batch_norm_folds_into_constant_weights(simd, layer, x, layout):
    def function(x):
        return kw.relu(kw.batch_norm(layer(x), *NORM, layout=layout))

    (step,) = steps(function, x)
    assert step.endswith("+relu")
    expected = function(x)
    np.testing.assert_allclose(kw.jit(function)(x), expected, rtol=0, atol=1e-5 * expected.max())


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, weight: kw.batch_norm(conv(x, weight), *NORM), ["conv+batch_norm"]),
        (lambda x, _: (y := conv(x)) + kw.batch_norm(y, *NORM), ["conv+batch_norm+add"]),
        (lambda x, _: kw.batch_norm(kw.linear(x, MATRIX.T[:8]), *NORM), ["linear+batch_norm"]),
        (
            lambda x, _: kw.relu(kw.batch_norm(kw.max_pool(x, 2), *NORM[:2])),
            ["max_pool", "batch_norm+relu"],
        ),
        (lambda x, _: kw.batch_norm(conv(x), NORM[0], NORM[1] * 0, eps=0), ["conv", "batch_norm"]),
    ],
)
def test_batch_norm_stays_where_folding_would_be_wrong(simd, function, expected):
    assert steps(function, X, W) == expected
    np.testing.assert_allclose(kw.jit(function)(X, W), function(X, W), rtol=1e-5, atol=1e-4)


def test_only_constant_weights_are_packed_ahead():
    def packs_each_call(*args, function):
        (step,) = kw.explain(kw.jit(function), *args).steps
        plan = kw.registry.lookup(step.kernel).function.plan(step.problem, 1, **step.kernel.params)
        return len(plan.launches) > 1

    assert not packs_each_call(X, function=conv)
    assert packs_each_call(X, W, function=conv)
    check(lambda x: conv(x, np.asfortranarray(W)[::-1]), X)


def test_an_op_with_a_users_kernel_takes_no_epilogue():
    with kw.config(registry=kw.builtin_kernels()):
        kw.matmul.kernel(lambda a, b: a @ b, name="mine")
        assert steps(lambda x: kw.relu(x @ MATRIX), X) == ["matmul", "relu"]
