"""What the tests share: data, comparisons, and ways to force every kernel."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import kernelwise as kw

bfloat16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype("f2"), bfloat16, np.dtype("f4"), np.dtype("f8")]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS]
THREADED = 300_000  # elements: well above the size at which threads start


def sample(dtype, shape, seed=0):
    """Values of all magnitudes, with the dtype's extremes and special values mixed in."""
    dtype, draw = np.dtype(dtype), np.random.default_rng(seed)
    size = int(np.prod(shape))
    if dtype.kind == "b":
        return draw.integers(0, 2, size).astype(bool).reshape(shape)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = draw.integers(limits.min, limits.max, size, dtype, endpoint=True)
        values >>= draw.integers(0, limits.bits, size).astype(dtype)
        special = np.array([0, 1, limits.min, limits.max, limits.max - 1], dtype)
    else:
        limits = ml_dtypes.finfo(dtype)
        values = (draw.standard_normal(size) * 4.0 ** draw.integers(-4, 5, size)).astype(dtype)
        tiny = float(limits.smallest_subnormal)
        special = np.array([0, -0.0, 1, -1, 0.5, np.inf, -np.inf, np.nan, tiny, limits.max], dtype)
    chosen = draw.random(size) < 0.2
    values[chosen] = draw.choice(special, chosen.sum())
    return values.reshape(shape)


def assert_same(actual, expected, signed_zeros=True):
    """The same dtype, shape and bits, NaN payloads aside."""
    assert np.asarray(actual).dtype == np.asarray(expected).dtype
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype.newbyteorder("=") in FLOATS:
        with np.errstate(invalid="ignore"):
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        if signed_zeros:
            zeros = expected == 0
            np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))
    np.testing.assert_array_equal(actual, expected)


def quietly(function, *args, **kwargs):
    with np.errstate(all="ignore"):
        return function(*args, **kwargs)


def every_kernel(function, *args, **kwargs):
    """Yield (key, result) for each kernel that takes the call, with that kernel forced."""
    op = getattr(getattr(function, "op", None), "name", "fused")
    ran = 0
    for kernel in kw.registry.filter(lambda kernel: kernel.key.op == op):
        try:
            with kw.config(kernel=kernel.key):
                result = function(*args, **kwargs)
        except kw.NoKernelError:
            continue
        ran += 1
        yield kernel.key, result
    assert ran


@st.composite
def views(draw, dtype, shape, values=sample):
    """An array of this shape with its axes in any order, each stepped or reversed or neither."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 1, -1, 2, 3, -2])) for _ in shape]
    padding = [draw(st.sampled_from([0, 0, 1])) for _ in shape]
    extents = [shape[axis] * abs(steps[axis]) + padding[axis] for axis in order]
    base = values(dtype=dtype, shape=extents, seed=draw(st.integers(0, 99))).transpose(
        np.argsort(order)
    )
    return base[(*(slice(None, None, step) for step in steps), ...)][(*map(slice, shape), ...)]


def ordinary(shape, dtype="f4", seed=0):
    """Finite values of both signs, for ops that sum them."""
    draw = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "biu":
        return sample(dtype, shape, seed)
    return draw.uniform(-2, 2, shape).astype(dtype)


def assert_sums(result, exact, magnitude, terms, dtype):
    """Within `terms` roundings of the accumulator on the terms' sizes, and one of the result."""
    assert (result.dtype, result.shape) == (np.dtype(dtype), np.shape(exact))
    stored, working = ml_dtypes.finfo(dtype), np.finfo("f8" if result.dtype == "f8" else "f4")
    bound = terms * float(working.eps) * magnitude + float(stored.eps) * (
        np.abs(exact) + float(stored.smallest_normal)
    )
    error = np.abs(np.asarray(result).astype("f8") - exact)
    assert (error <= bound).all(), (error.max(), np.argwhere(~(error <= bound))[:3])


def against_unreadable_page(array, at_end=True):
    """A copy that ends, or starts, where reading or writing one more byte is a fault."""
    page, pages = mmap.PAGESIZE, -(-array.nbytes // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * page), np.uint8)
    protect = ctypes.CDLL(None).mprotect
    for guard in (0, pages - 1):
        assert (
            protect(ctypes.c_void_p(memory.ctypes.data + guard * page), ctypes.c_size_t(page), 0)
            == 0
        )
    start = (pages - 1) * page - array.nbytes if at_end else page
    guarded = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    guarded[...] = array
    return guarded


def run_python(script, check=True, **environment):
    """Run a script in a new process, with NumPy as np and kernelwise as kw."""
    source = "import numpy as np, kernelwise as kw\n" + textwrap.dedent(script)
    done = subprocess.run(
        [sys.executable, "-c", source],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert not check or done.returncode == 0, done.stderr
    return done.stdout.strip() if check else done
