"""Every matmul and convolution kernel must take an epilogue and constant weights, for graphs."""

import numpy as np
import pytest

import kernelwise as kw
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.kernels.problem import Operand
from kernelwise.ops import terms
from kernelwise.tuning.select import candidates

from support import ordinary


def whole_numbers(*shape, seed=0):
    """With these, every order of summing gives the same result."""
    return np.rint(ordinary(shape, seed=seed) * 2)


CALLS = {
    "linear": (kw.linear, (40, 500), (70, 500), {}),
    "matrix times vector": (kw.linear, (500,), (70, 500), {}),
    "matmul": (kw.matmul, (3, 20, 30), (30, 70), {}),
    "conv": (kw.conv, (2, 9, 11, 5), (70, 5, 3, 3), {"layout": "NHWC", "padding": 1}),
    "channels first": (kw.conv, (2, 5, 9, 11), (70, 5, 3, 3), {"stride": 2}),
    "pointwise": (kw.conv, (2, 9, 11, 5), (70, 5, 1, 1), {"layout": "NHWC"}),
    "depthwise": (kw.conv, (2, 70, 9, 11), (70, 1, 3, 3), {"groups": 70}),
    "transposed": (kw.conv_transpose, (1, 5, 6, 7), (5, 70, 3, 3), {"stride": 2}),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("ahead", [False, True])
def test_bias_residual_and_activation(name, ahead):
    function, x_shape, weight_shape, options = CALLS[name]
    arrays = [
        whole_numbers(*x_shape),
        whole_numbers(*weight_shape, seed=1),
        whole_numbers(70, seed=2),
    ][: len(function.op.operands)]
    with kw.config(kernel="reference"):
        plain = function(*arrays, **options)
    residual = whole_numbers(*plain.shape, seed=3)
    result, added = (terms.Term(Expr.input(index, plain.dtype)) for index in range(2))
    expr = terms.apply("relu", [terms.Term(terms.apply("add", [result, added]))])
    (stage,) = function.steps((*arrays, *options.values()), tuple(options))
    problem = function.op.with_epilogue(
        stage.task.problem, expr, [Operand.of(residual)], Operand.of(plain)
    )
    if ahead:
        problem = function.op.with_constants(problem, arrays.__getitem__)
    expected = np.maximum(plain + residual, 0)
    np.testing.assert_array_equal(function.op.reference(problem, [*arrays, residual]), expected)

    packed_once = False
    for kernel in kw.builtin_kernels().filter(lambda kernel: kernel.key.op == problem.op):
        if candidates.rejection(function.op, kernel, problem) is None:
            plan = kernel.function.plan(problem, 2, **kernel.key.params)
            holds = any(isinstance(extra, np.ndarray) for extra in plan.extras[:1])
            given = [arrays[0], arrays[1] * np.nan if holds else arrays[1], *arrays[2:], residual]
            np.testing.assert_array_equal(plan.program(problem, True, False)(*given), expected)
            packed_once |= holds
    assert packed_once == ahead


def test_an_eager_call_sees_changed_weights(simd):
    x, weight = np.ones((1, 4, 5, 5), "f4"), np.ones((8, 4, 3, 3), "f4")
    assert (kw.conv(x, weight) == 36).all()
    weight *= 2
    assert (kw.conv(x, weight) == 72).all()
