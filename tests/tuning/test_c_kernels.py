import ctypes
import json
import sys

import cffi
import numpy as np
import pytest
from tuning.kit import c_loop, candidate, compiled, expects_a_failure, forget, served, step

import kernelwise as kw
from kernelwise.tuning.store import record_files

SOURCE = (
    c_loop("twice", "out[i] = 2 * x[i]")
    + c_loop("short_tail", "out[i] = 2 * x[i]", end="end / 8 * 8")
    + c_loop("plus", "out[i] = x[i] + ((float *)arrays[1])[i]", inputs=2)
    + c_loop("affine", "out[i] = x[i] * *(double *)arrays[2] + *(int64_t *)arrays[3]")
    + c_loop(
        "row_sums",
        "out[i] = 0; for (int j = 0; j < geometry[2]; j++) out[i] += x[i * geometry[2] + j]",
    )
    + c_loop("whole_rows", "out[i] = (begin % geometry[2] || end % geometry[2]) ? -1 : 2 * x[i]")
)
PROTOTYPE = "void twice(void **, const int64_t *, int64_t, int64_t);"
X = np.arange(100, dtype="f4")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("c"), SOURCE)


@pytest.fixture
def double():
    return kw.op(lambda x: x * 2, name="double")


def test_a_cached_call_runs_no_python(library, double):
    double.kernel(library.twice, dtypes=["float32"])
    double(X)
    frames = []
    sys.setprofile(lambda frame, event, _: frames.append(frame) if event == "call" else None)
    result = double(X)
    sys.setprofile(None)
    np.testing.assert_array_equal(result, X * 2)
    assert (frames, served()) == ([], {"twice"})


def test_cffi(library, double):
    ffi = cffi.FFI()
    ffi.cdef(PROTOTYPE)
    opened = ffi.dlopen(library._name)
    double.kernel(opened.twice, name="twice", dtypes=["float32"])
    np.testing.assert_array_equal(double(X), X * 2)
    assert served() == {"twice"}


def test_threads_get_whole_rows(four_cores, library, double):
    double.kernel(library.whole_rows, dtypes=["float32"])
    x = np.arange(1001 * 301, dtype="f4").reshape(1001, 301)
    with kw.config(frozen=True):  # else four threads on fewer cores can be passed over as slow
        np.testing.assert_array_equal(double(x), x * 2)
    assert served() == {"whole_rows"}
    assert kw.stats().ops["double"].threaded_share == 1


def test_geometry_has_each_arrays_rank_and_shape(library):
    total = kw.op(lambda x: x.sum(-1), name="total")
    total.kernel(library.row_sums, dtypes=["float32"])
    for shape in [(4, 25), (25, 4), (0, 4)]:
        x = np.resize(X, shape)
        np.testing.assert_array_equal(total(x), x.sum(-1))
    assert served() == {"row_sums"}


@expects_a_failure
def test_numbers_follow_the_arrays(library):
    line = kw.op(lambda x, slope, shift=1: x * slope + shift, name="line")
    line.kernel(library.affine, dtypes=["float32"])
    for slope, shift in [(0.5, 3), (0.25, 3), (0.5, -4)]:
        np.testing.assert_array_equal(line(X, slope, shift), X * slope + shift)
    assert served() == {"affine"}
    np.testing.assert_array_equal(line(X, 2, 0.5), X * 2 + 0.5)  # the other way round, for C


def test_on_a_builtin_op_it_gets_only_plain_arrays(library):
    kw.add.kernel(library.plus, dtypes=["float32"], cost=lambda problem: 0)
    np.testing.assert_array_equal(kw.add(X, X), X * 2)
    assert served() == {"plus"}
    for a, b, reason in [
        (X[::2], X[::2], "contiguous"),
        (X, X[:1], "broadcast"),
        (X, 1.0, "scalars"),
    ]:
        np.testing.assert_array_equal(kw.add(a, b), a + b)
        assert reason in candidate("plus", kw.add, a, b).rejected


@expects_a_failure
def test_a_wrong_tail_is_caught(library, double):
    double.kernel(library.short_tail, dtypes=["float32"])
    np.testing.assert_array_equal(double(X), X * 2)
    assert "4 of 100 output elements unwritten" in candidate("short_tail", double, X).rejected


@expects_a_failure
def test_a_rebuilt_library_is_a_new_kernel(library, double, tmp_path):
    double.kernel(library.twice, dtypes=["float32"])
    kw.tune(double, X)
    forget()
    double.kernel(ctypes.CDLL(library._name).twice, dtypes=["float32"])
    assert step(double, X).measured
    double.kernel(
        compiled(tmp_path, c_loop("twice", "out[i] = 3 * x[i]")).twice, dtypes=["float32"]
    )
    assert not candidate("twice", double, X).measured
    with kw.config(kernel="twice"), pytest.raises(kw.NoKernelError, match="failed validation"):
        double(X)


@pytest.mark.parametrize("call", [lambda op: op(X), lambda op: kw.jit(lambda x: op(x))(X)])
def test_no_file_decides_the_size_of_an_output(library, double, call, tmp_path):
    double.kernel(library.twice, dtypes=["float32"])
    kw.tune(double, X)
    kw.export_tuning(tmp_path / "tuning.json")
    content = json.loads((tmp_path / "tuning.json").read_text())
    (record,) = content["records"]
    record["rankings"][0]["order"] = [["double/twice@cpu", 1]]
    for row in (row for table in record.values() if type(table) is list for row in table):
        if isinstance(row, dict):
            row |= {"dtype": "int8", "shape": [50]}
    (tmp_path / "tuning.json").write_text(json.dumps(content))
    record_files.clear()
    forget()
    kw.import_tuning(tmp_path / "tuning.json")
    np.testing.assert_array_equal(call(double), X * 2, strict=True)
    assert served() == {"twice"}


@expects_a_failure
def test_it_is_not_given_an_output_of_python_objects(library):
    boxed = kw.op(lambda x: (x * 2).astype(object), name="boxed")
    boxed.kernel(library.twice, dtypes=["float32"])
    np.testing.assert_array_equal(boxed(X), (X * 2).astype(object), strict=True)
    assert "Python objects" in candidate("twice", boxed, X).rejected


def test_another_prototype_is_refused(double):
    with pytest.raises(TypeError, match=r"void \*\*arrays"):
        double.kernel(ctypes.CFUNCTYPE(None, ctypes.c_int)(print), name="odd")
