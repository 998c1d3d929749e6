import os
import time

import numpy as np
import pytest
from sampling import sweep
from tuning.kit import c_loop, compiled

import kernelwise as kw
from kernelwise.testing import check_kernel, child_process

ROWS = np.ones((4, 64), "f4")
C_FAULTS = {
    "reads_after": (
        "out[i] = 2 * x[i]; (void)((volatile float *)x)[i + 1]",
        r"(?s)SIGSEGV.*ending at",
    ),
    "reads_before": (
        "out[i] = 2 * x[i]; (void)((volatile float *)x)[i - 1]",
        r"(?s)SIGSEGV.*starting at",
    ),
    "ignores_begin": ("out[i] = 2 * x[i - begin]", r"(?s)elements are wrong.*on 3 threads"),
    "aborts_at_17": ("out[i] = 2 * x[i]; if (i == 16) __builtin_abort()", r"(?s)SIGABRT.*\[17\]"),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    loops = [c_loop(name, statement) for name, (statement, _) in C_FAULTS.items()]
    return compiled(
        tmp_path_factory.mktemp("c"), "".join(loops) + c_loop("right", "out[i] = 2 * x[i]")
    )


@pytest.fixture
def double():
    return kw.op(lambda x: x * 2, name="double")


def test_a_kernel_may_be_named_in_four_ways(double, registry, library):
    double.kernel(library.right, dtypes=["float32"])
    kernel = registry.lookup("double/right@cpu[float32]")
    for given in (kernel, kernel.key, kernel.key.identifier, library.right):
        assert check_kernel(given, ROWS[0]) is None
    with pytest.raises(ValueError, match="is not a kernel"):
        check_kernel("double/absent@cpu")


@pytest.mark.parametrize("name", C_FAULTS)
def test_faults_of_native_code_are_reported(double, library, name):
    kernel = double.kernel(getattr(library, name), dtypes=["float32"])
    with pytest.raises(kw.KernelError, match=C_FAULTS[name][1]):
        check_kernel(kernel, ROWS[0])


def wrong_tail(x):
    return np.where(np.arange(len(x)) < max(len(x) // 8 * 8, 8), x * 2, 0)


def ignores_strides(x):
    flat = (
        np.lib.stride_tricks.as_strided(x, x.shape, (abs(x.itemsize),)) if x.strides[0] > 0 else x
    )
    return flat * 2


@pytest.mark.parametrize(
    ("kernel", "report"),
    [
        (wrong_tail, r"(?s)1 of 9 elements are wrong.*double\(float32\[9\]\)"),
        (ignores_strides, r"(?s)float32\[2\] strides \(8,\).*step of 2"),
        (lambda x: np.where(np.isnan(x), 0, x * 2), "with NaN"),
        (lambda x: np.where(np.isinf(x), 0, x * 2), "instead of inf"),
        (lambda x: np.add(x, x, out=x).copy(), "changed its input"),
        (lambda x: os._exit(3), "ended the process, with status 3"),
    ],
)
def test_the_smallest_failing_case_is_reported(double, kernel, report):
    with pytest.raises(AssertionError, match=report):
        check_kernel(double.kernel(kernel), ROWS[0])


def test_a_hang_is_reported(double, monkeypatch):
    monkeypatch.setattr(child_process, "TIMEOUT_SECONDS", 2)
    with pytest.raises(AssertionError, match=r"(?s)did not return.*\[1\]"):
        check_kernel(double.kernel(lambda x: time.sleep(600)), ROWS[0])


def test_every_point_of_a_grid_is_checked(double):
    kernel = double.kernel(lambda x, n: x * n, name="grid", params={"n": [2, 3]})
    with pytest.raises(AssertionError, match=r"n=3"):
        check_kernel(kernel)


@pytest.mark.parametrize("example", [(), (ROWS, ROWS[0])])
@sweep(1 / 2)
def test_extents_that_belong_together_are_resized_together(example):
    @kw.op(name="rms_norm")
    def rms_norm(x, gain, eps=1e-5):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gain

    @rms_norm.kernel(dtypes=["float32"], params={"limit": [2000, 9999]})
    def capped(x, gain, eps, limit):
        head = x[..., :limit]
        return (
            x * gain * (np.einsum("...i,...i", head, head) / x.shape[-1] + eps)[..., None] ** -0.5
        )

    check_kernel("rms_norm/capped@cpu[float32](limit=9999)", *example)
    with pytest.raises(AssertionError, match=r"4099\], float32\[4099\]"):
        check_kernel("rms_norm/capped@cpu[float32](limit=2000)", *example)


def overwrites_before_reading(a, b, out):
    out[...] = b
    out += a


def writes_between_elements(a, b, out):
    if out.ndim == 1 and out.size > 1 and out.strides == (8,):
        np.lib.stride_tricks.as_strided(out, (2,), (4,))[1] = 0
    np.add(a, b, out=out)


@pytest.mark.parametrize(
    ("kernel", "report"),
    [
        (overwrites_before_reading, "the first input as the output"),
        (writes_between_elements, "wrote outside its arrays"),
        (lambda a, b: a if a is b else a + b, "one array as several inputs"),
        (lambda a, b: a + np.resize(b, a.shape[::-1]).T, r"float32\[5, 7\]"),
    ],
)
def test_a_builtin_op_supplies_its_own_calls(kernel, report):
    with pytest.raises(AssertionError, match=report):
        check_kernel(kw.add.kernel(kernel, dtypes=["float32"]))


def test_a_kernel_that_takes_no_case_fails(double):
    kernel = double.kernel(lambda x: x + x, supports=lambda p: p.inputs[0].shape == (77, 78))
    with pytest.raises(AssertionError, match=r"no case was eligible.*`supports` declined"):
        check_kernel(kernel)
    check_kernel(kernel, np.ones((77, 78)))
