import sys

import pytest

from support import run_python

SCRIPT = """
import ctypes, mmap
from ctypes import c_int, c_long, c_size_t, c_void_p

libc = ctypes.CDLL(None)
libc.mmap.restype = c_void_p
libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
libc.munmap.argtypes = c_void_p, c_size_t

def reserve(size):
    return libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

x, apart = np.float32([1, 2, 3]), 4 << 30
with kw.config(kernel="simd_rows"):
    kw.add(x, x)
    # Linux hands out the highest gap first. Leave it only single pages, far from each other.
    base = reserve(16 * apart)
    assert base != c_void_p(-1).value
    while base < reserve(mmap.PAGESIZE) != c_void_p(-1).value:
        pass
    for number in range(1, 16):
        libc.munmap(base + number * apart, mmap.PAGESIZE)
    results = kw.exp(x), kw.tanh(x), kw.log(x)
np.testing.assert_allclose(results, [np.exp(x), np.tanh(x), np.log(x)], rtol=1e-6)
print("loaded")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux maps memory")
def test_kernels_load_in_a_fragmented_address_space():
    assert run_python(SCRIPT) == "loaded"
