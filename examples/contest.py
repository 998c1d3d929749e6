"""Three kernels of one op, in NumPy, Numba and C. Each size gets the fastest one that is right.

It needs Numba and a C compiler.
"""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numba
import numpy as np

import kernelwise as kw


@kw.op(name="rms_norm")
def rms_norm(x, gain):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5) * gain


def is_matrix(problem):
    x, gain = problem.inputs
    return x.ndim == 2 and gain.shape == x.shape[1:]


@rms_norm.kernel(dtypes=["float32"], supports=is_matrix)
def with_numpy(x, gain, out):
    scale = (np.einsum("ij,ij->i", x, x) / x.shape[1] + 1e-5) ** -0.5
    np.multiply(x, scale[:, None], out=out)
    out *= gain


@rms_norm.kernel(dtypes=["float32"], supports=is_matrix)
@numba.njit(fastmath={"reassoc"})
def with_numba(x, gain, out):
    for row in range(x.shape[0]):
        squares = np.float32(0)
        for i in range(x.shape[1]):
            squares += x[row, i] * x[row, i]
        scale = np.float32(1 / np.sqrt(squares / x.shape[1] + 1e-5))
        for i in range(x.shape[1]):
            out[row, i] = x[row, i] * scale * gain[i]


C_SOURCE = """
#include <math.h>
#include <stdint.h>

void with_c(void **arrays, const int64_t *geometry, int64_t begin, int64_t end) {
    const float *x = arrays[0], *gain = arrays[1];
    float *out = arrays[2];
    int64_t width = geometry[2]; /* after x's rank and its number of rows */
    for (int64_t row = begin; row < end; row += width) {
        float squares = 0;
        #pragma omp simd reduction(+ : squares)
        for (int64_t i = 0; i < width; i++) squares += x[row + i] * x[row + i];
        float scale = 1 / sqrtf(squares / width + 1e-5f);
        for (int64_t i = 0; i < width; i++) out[row + i] = x[row + i] * scale * gain[i];
    }
}
"""


def add_c_kernel(folder):
    (folder / "kernel.c").write_text(C_SOURCE)
    flags = ["-O3", "-fopenmp-simd", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "kernel.c", "-o", "kernel.so", "-lm"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "kernel.so"))
    rms_norm.kernel(library.with_c, dtypes=["float32"], supports=is_matrix)


@rms_norm.kernel(dtypes=["float32"], supports=is_matrix)
def cuts_a_corner(x, gain):
    """It leaves out the columns beyond the last multiple of 8, so it must never serve these."""
    head = x[:, : x.shape[1] // 8 * 8]
    return x * gain / np.sqrt((head * head).mean(axis=-1, keepdims=True) + 1e-5)


def compete():
    draw = np.random.default_rng(0)
    for rows, width in [(1, 20), (64, 250), (4096, 1001)]:
        x, gain = draw.standard_normal((rows, width), "float32"), draw.random(width, "float32")
        with kw.config(budget=30):  # time to check them all, even on a busy machine
            report = kw.tune(rms_norm, x, gain)
        print(report, end="\n\n")

        candidates = report.steps[0].candidates
        assert {c.kernel.variant for c in candidates if c.rejected} == {"cuts_a_corner"}
        exact = rms_norm.__wrapped__(x.astype("float64"), gain)
        np.testing.assert_allclose(rms_norm(x, gain), exact, rtol=1e-5)
    print(kw.stats())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        add_c_kernel(Path(folder))
        compete()
