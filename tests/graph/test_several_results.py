"""An op with two results, as a step of a graph: on its reference, and on a generated kernel."""

import inspect
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from tuning.kit import registry  # noqa: F401

import kernelwise as kw
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.core.arrays.dtypes import float32, int64
from kernelwise.core.kernels.kernel import Generator
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.calls.op_function import OpFunction, functions
from kernelwise.ops.definition import Op, Sample
from kernelwise.runtime.parameters import Dynamic, Number
from kernelwise.testing import check_kernel


class RowPeak(Op):
    """Each row's largest element, and where it is. The results differ in dtype and in rank."""

    name, kind, operands = "row_peak", "reduction", ("x",)

    def describe(self, problem, out):
        (x,) = problem.inputs
        problem.output = out or Operand(x.dtype, (x.shape[0], 1))
        problem.later_outputs = (Operand(int64, x.shape[:1]),)

    def reference(self, problem, inputs):
        return self.numpy({"x": inputs[0]})

    def numpy(self, arguments):
        x = np.where(np.isnan(arguments["x"]), -np.inf, arguments["x"])
        return x.max(1, keepdims=True), x.argmax(1)

    def allowed_error(self, problem, inputs, expected):
        return 0

    def samples(self):
        return (Sample({"x": shape}) for shape in [(2, 3), (7, 19)])


class Sizes(NamedTuple):
    columns: Number
    x_strides: Dynamic[tuple[int, int]]
    peak_stride: Number


def emit(k, index_error, sizes):
    x, peaks, places = k.array(0, float32), k.array(1, float32), k.array(2, int64)
    for row in k.range(k.begin, k.end):
        best, at = k.variable(k.constant(-np.inf, float32)), k.variable(k.constant(0, int64))
        for column in k.range(sizes.columns):
            value = x.plus_bytes(row * sizes.x_strides[0] + column * sizes.x_strides[1]).scalar()
            with k.when(value > best.value):
                best.value, at.value = value, column
        peaks.plus_bytes(row * sizes.peak_stride).store(0, best.value)
        places.store(row, at.value + index_error)


def plan(problem, threads, index_error):
    (x,), places = problem.inputs, [(slot, 0) for slot in range(3)]
    sizes = Sizes(x.shape[1], x.strides, problem.output.strides[0])
    return Plan((make_launch(emit, index_error, sizes, places, x.shape[0], 1e-4, threads),))


@pytest.fixture
def row_peak():
    def row_peak(x, out=None): ...

    op = RowPeak()
    op.signature = inspect.signature(row_peak)
    yield OpFunction(op, row_peak)
    del functions()[op.name]


def add_kernel(registry, index_error=0):  # noqa: F811
    generator = Generator(partial(plan, index_error=index_error), lambda: str(index_error))
    key = kw.KernelKey("row_peak", "scan", dtypes=["float32"])
    registry.register(kernel := kw.Kernel(key, generator, cost=lambda problem: 1e-6))
    return kernel


X = np.random.default_rng(0).standard_normal((37, 21), np.float32)


def network(row_peak, x):
    """Both results feed later steps, and one of them is also returned."""
    peak, place = row_peak(x * 2)
    return x - peak, place + 1, place


def assert_right(results, x):
    place = x.argmax(1)
    for got, right in zip(results, (x - 2 * x.max(1)[:, None], place + 1, place), strict=True):
        np.testing.assert_array_equal(got, right, strict=True)


def peak_step(report):
    (step,) = (step for step in report.steps if step.op == "row_peak")
    return step


@pytest.mark.parametrize("variant", ["reference", "scan"])
@pytest.mark.parametrize("options", [{}, {"validate": True}, {"strategy": "throughput"}])
def test_both_results_reach_later_steps(row_peak, registry, variant, options):  # noqa: F811
    if variant == "scan":
        add_kernel(registry)
    function = kw.jit(partial(network, row_peak))
    with kw.config(budget=0.5, **options):
        assert_right(function(X), X)
        assert_right(function(X.T), X.T)
        with kw.profile() as profile:
            assert_right(function(X), X)
        assert peak_step(kw.explain(function, X)).kernel.variant == variant
    assert "row_peak" in [row.op for row in profile.rows]


@pytest.mark.parametrize("variant", ["reference", "scan"])
@pytest.mark.parametrize("used", [0, 1])
def test_one_result_may_go_unused(row_peak, registry, variant, used):  # noqa: F811
    add_kernel(registry)
    right = (X.max(1, keepdims=True), X.argmax(1))[used]
    with kw.config(kernel=variant):
        np.testing.assert_array_equal(kw.jit(lambda x: row_peak(x)[used])(X), right, strict=True)


@pytest.mark.parametrize("variant", ["reference", "scan"])
def test_an_eager_call_gives_a_tuple(row_peak, registry, variant):  # noqa: F811
    add_kernel(registry)
    with kw.config(kernel=variant):
        peak, place = row_peak(X)
    assert np.array_equal(peak[:, 0], X.max(1)) and np.array_equal(place, X.argmax(1))


def test_tuning_measures_the_kernel_and_the_reference(row_peak, registry):  # noqa: F811
    add_kernel(registry)
    function = kw.jit(partial(network, row_peak))
    with kw.config(threads=1, budget=20):
        step = peak_step(kw.tune(function, X))
        assert {c.kernel.variant for c in step.candidates if c.measured} == {"scan", "reference"}
        assert_right(function(X), X)


def test_a_wrong_second_result_is_caught(row_peak, registry):  # noqa: F811
    kernel = add_kernel(registry, index_error=1)
    with kw.config(validate=True), pytest.raises(kw.KernelError, match="elements are wrong"):
        kw.jit(partial(network, row_peak))(X)
    with pytest.raises(AssertionError, match="elements are wrong"):
        check_kernel(kernel)


def test_check_kernel_passes_a_right_kernel(row_peak, registry):  # noqa: F811
    check_kernel(add_kernel(registry))


def test_a_python_kernel_is_rejected_with_the_reason(row_peak):
    row_peak.kernel(lambda x: x, name="mine")
    step = peak_step(kw.explain(kw.jit(partial(network, row_peak)), X))
    assert "several results" in step.candidates[-1].rejected
