"""Arguments as callers pass them, and the errors they get."""

import inspect
import pickle
from fractions import Fraction

import numpy as np
import pytest

import kernelwise as kw

from support import assert_same


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda out: kw.add(np.ones((2, 3)), np.ones(4), out=out),
            kw.ShapeError,
            r"add: shapes \(2, 3\) and \(4,\)",
        ),
        (
            lambda out: kw.add(np.ones((3, 3)), 1, out=out),
            kw.ShapeError,
            r"\(3, 3\) but out has shape \(2, 3\)",
        ),
        (
            lambda out: kw.add(np.ones((1, 2, 3)), 1, out=out),
            kw.ShapeError,
            r"\(1, 2, 3\) but out has shape",
        ),
        (lambda out: kw.divide(out, 2, out=out), kw.DTypeError, "float64 but out is int32"),
        (
            lambda out: kw.subtract(out > 0, True, out=out),
            kw.DTypeError,
            "not defined for bool and bool",
        ),
        (lambda out: kw.relu(out * 1j, out=out), kw.DTypeError, "not defined for complex128"),
        (lambda out: kw.astype(out, "flaot32", out=out), kw.DTypeError, "unknown dtype 'flaot32'"),
        (
            lambda out: kw.copy(np.ones(3, "i4"), out=out),
            kw.ShapeError,
            r"\(3,\) but out has shape \(2, 3\)",
        ),
        (
            lambda out: kw.permute(out, (0, 2), out=out),
            np.exceptions.AxisError,
            "axis 2 but x has 2",
        ),
        (lambda out: kw.permute(out, (1, 1), out=out), kw.ShapeError, "repeats an axis"),
        (lambda out: kw.permute(out, (0,), out=out), kw.ShapeError, "must name all 2 axes"),
        (lambda out: kw.permute(out, (0.0, 1.0), out=out), TypeError, "integers"),
        (
            lambda out: kw.convert_layout(out, "NCHW", "NHWC", out=out),
            kw.LayoutError,
            r"NCHW has 4 axes but x has 2",
        ),
        (lambda out: kw.convert_layout(out, "NC", "NL", out=out), kw.LayoutError, "NC and NL"),
        (
            lambda out: kw.convert_layout(out, "NC", "N?", out=out),
            kw.LayoutError,
            r"unknown layout 'N\?'",
        ),
        (lambda out: kw.add(out, None, out=out), TypeError, "b must be an array or a number"),
        (lambda out: kw.add(out, out=out), TypeError, "missing a required argument: 'b'"),
        (
            lambda out: kw.add(out, 1, out=out, where=True),
            TypeError,
            "unexpected keyword argument 'where'",
        ),
        (lambda out: kw.add(out, [[1], [1, 2]], out=out), kw.ShapeError, "inhomogeneous"),
        (lambda out: kw.gelu(out, approximate="none"), TypeError, "True or False"),
        (lambda out: kw.add(out, 1, out=out.tolist()), TypeError, "out must be an array, not list"),
        (
            lambda out: kw.add(out, 1, out=np.lib.stride_tricks.as_strided(out, strides=(0, 4))),
            ValueError,
            "share memory",
        ),
    ],
)
def test_bad_input_names_the_cause_and_leaves_out_alone(call, error, message):
    out = np.full((2, 3), 7, np.int32)
    with pytest.raises(error, match=message) as raised:
        call(out)
    assert isinstance(raised.value, kw.Error)
    assert (out == 7).all()


def test_every_way_to_pass_arguments(simd):
    a, b, out = np.arange(3.0), np.ones(3), np.empty((2, 3))
    assert_same(kw.subtract(b=b, a=a), a - b)
    assert_same(kw.subtract(a, b, None), a - b)
    assert kw.subtract(a, b, out) is kw.subtract(a, out=(out,), b=b) is out
    assert_same(out, np.stack([a - b] * 2))
    assert_same(kw.subtract([1, 2, 3], (True, False, True)), np.array([0, 2, 2]))
    assert_same(kw.add(range(3), 0.5), a + 0.5)


def test_a_list_option_that_changes_between_calls(each_kind_of_kernel):
    x, axes = np.arange(8).reshape(2, 2, 2), [0, 2, 1]
    kw.permute(x, axes)
    axes[:] = [2, 1, 0]
    assert_same(kw.permute(x, axes), x.T)
    assert_same(kw.permute(x, [0, 2, 1]), x.transpose(0, 2, 1))
    assert_same(kw.permute(x, np.array(axes)), x.T)


def test_memory_mapped_arrays_run_on_kernels(simd, tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f4", (5,))
    assert kw.add(mapped, 2, out=mapped) is mapped
    assert_same(kw.add(mapped, 1), np.full(5, 3, "f4"))


def test_what_no_kernel_covers_gets_numpys_result():
    masked = np.ma.array([-1.0, 2, 3], mask=[0, 1, 0])
    assert kw.add(masked, 1).tolist() == [0, None, 4]
    assert kw.relu(masked).tolist() == kw.clamp(masked, 0).tolist() == [0, None, 3]
    for op in (kw.sigmoid, kw.erf, kw.gelu, kw.silu, kw.hardswish, kw.copy, kw.exp):
        assert op(masked).mask.tolist() == [False, True, False]
        np.testing.assert_allclose(op(masked).compressed(), op(masked.compressed()))
    assert kw.multiply(np.array([Fraction(1, 3)]), 3).tolist() == [1]
    assert kw.permute(np.array([[None, "a"]]), (1, 0)).tolist() == [[None], ["a"]]
    assert_same(kw.divide(np.ones(2, np.longdouble), 3), np.ones(2, np.longdouble) / 3)
    day, two = np.array(["2020-02-28"], "M8[D]"), np.timedelta64(2, "D")
    assert_same(kw.add(day, two), np.array(["2020-03-01"], "M8[D]"))
    assert_same(kw.astype(np.array(["1.5"]), "f4"), np.float32([1.5]))
    assert_same(kw.multiply(np.complex64([1j, 2]), 1j), np.complex64([-1, 2j]))
    assert_same(kw.abs(np.complex64([3 + 4j])), np.float32([5]))

    class Subclass(np.ndarray):
        pass

    assert type(kw.add(np.ones(2).view(Subclass), 1)) is Subclass


@pytest.mark.parametrize("x", [np.ones(2, complex), np.ones(2, object), np.ma.ones(2)])
def test_numpy_never_passes_for_a_forced_kernel(simd, x):
    with pytest.raises(kw.NoKernelError, match="simd"):
        kw.add(x, x)


def test_functions_look_like_functions():
    assert list(inspect.signature(kw.clamp).parameters) == ["x", "lo", "hi", "out"]
    assert kw.add.__name__ == "add" and kw.add.__doc__
    assert pickle.loads(pickle.dumps(kw.add)) is kw.add


def test_an_out_that_overlaps_itself_is_refused():
    windows = np.lib.stride_tricks.sliding_window_view(np.ones(4), 2, writeable=True)
    with pytest.raises(ValueError, match="share memory"):
        kw.add(windows, 1, out=windows)


def test_a_glob_that_admits_the_reference_admits_numpy():
    masked = np.ma.array([1.0, 2.0], mask=[False, True])
    with kw.config(kernel="ref*"):
        assert kw.add(masked, 1).tolist() == [2.0, None]
    with kw.config(kernel="simd*"), pytest.raises(kw.NoKernelError, match="only NumPy"):
        kw.add(masked, 1)


@pytest.mark.parametrize("dtype", [object, np.longdouble])
def test_input_that_only_numpy_takes_has_no_preferred_layout(dtype):
    with pytest.raises(kw.NoKernelError, match="only plain arrays of built-in dtypes"):
        kw.preferred_layout(kw.max_pool, np.ones((1, 4, 8, 8), dtype), 2)
