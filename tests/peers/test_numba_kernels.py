from types import ModuleType

import numba
import numpy as np
from numba import types
from tuning.kit import candidate, expects_a_failure, forget, registry, served  # noqa: F401

import kernelwise as kw
from kernelwise.core.system.digests import digest
from kernelwise.testing import check_kernel

X = np.arange(1001, dtype="f4")
PROTOTYPE = types.void(
    types.CPointer(types.voidptr), types.CPointer(types.int64), types.int64, types.int64
)


def jitted(factor):
    @numba.njit
    def loop(x, out):
        for i in range(x.size):
            out[i] = factor * x[i]

    return loop


@expects_a_failure
def test_a_jitted_function_is_a_kernel():
    double = kw.op(lambda x: x * 2, name="double")
    double.kernel(jitted(3), name="wrong")
    right = double.kernel(jitted(2), name="right")
    np.testing.assert_array_equal(double(X), X * 2)
    kw.tune(double, X)
    assert candidate("right", double, X).measured
    assert "failed validation" in candidate("wrong", double, X).rejected
    check_kernel(right, X)


@expects_a_failure
def test_an_edited_function_of_another_module_is_validated_again():
    knobs, double = ModuleType("knobs"), kw.op(lambda x: x * 2, name="double")
    for factor, server in [(2, "calls_numba"), (30, "reference")]:
        knobs.loop = jitted(factor)
        forget()
        kw.reset_stats()
        double.kernel(lambda x, out: knobs.loop(x, out), name="calls_numba", cost=lambda _: 0)
        np.testing.assert_array_equal(double(X), X * 2)
        assert served() == {server}


def test_compiling_does_not_change_the_digest():
    loop = jitted(2)
    loop(X, X.copy())
    assert digest(loop) == digest(jitted(2)) != digest(jitted(3))


def test_a_cfunc_runs_on_the_pool(four_cores):
    double = kw.op(lambda x: x * 2, name="double")

    @double.kernel(dtypes=["float32"])
    @numba.cfunc(PROTOTYPE)
    def native(arrays, geometry, begin, end):
        x, out = numba.carray(arrays[0], end, np.float32), numba.carray(arrays[1], end, np.float32)
        for i in range(begin, end):
            out[i] = 2 * x[i]

    x = np.arange(1 << 20, dtype="f4")
    with kw.config(kernel="native"):
        np.testing.assert_array_equal(double(x), x * 2)
    assert (served(), kw.stats().ops["double"].threaded_share) == ({"native"}, 1)
    check_kernel(native, X)
