"""Calls over ever new shapes, during which resident memory must level off."""

import gc
import resource
from pathlib import Path

import numpy as np

import kernelwise as kw
from kernelwise.core.system.files import cache_folder

_ROUNDS = 10
_SLACK = 8 << 20  # over the second half of the calls: 16 bytes each, of a million


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def calls_on_new_shapes():
    """A function of a number, no two of which give the same shape and strides."""
    stock, weight = np.ones(1 << 22, "f4"), np.ones((8, 8, 3, 3), "f4")
    chain = kw.jit(lambda x: x * 2 + 1)
    network = kw.jit(lambda x: kw.max_pool(kw.relu(kw.conv(x, weight, padding=1)), 2))
    user = kw.op(lambda x: x + x, name="doubled")

    def call(number):
        rest, columns = divmod(number, 250)
        gap, rows = divmod(rest, 40)
        rows, columns = rows + 9, columns + 17
        x = np.ndarray((rows, columns), "f4", stock, 0, (4 * (columns + gap), 4))
        if number % 151 == 0:
            strides = (0, rows * x.strides[0], *x.strides)
            assert network(np.ndarray((1, 8, *x.shape), "f4", stock, 0, strides)).max() == 72
        elif number % 53 == 0:
            assert chain(x)[-1, -1] == 3
        elif number % 29 == 0:
            assert kw.sum(x, 1)[-1] == columns
        elif number % 31 == 0:
            assert user(x)[-1, -1] == 2
        elif number % 2:
            assert kw.add(x, x)[-1, -1] == 2
        else:
            with kw.config(kernel="reference"):  # which gets a program for each shape
                assert kw.add(x, x)[-1, -1] == 2

    return call


def run(scale):
    call, each, resident = calls_on_new_shapes(), round(1_000_000 * scale / _ROUNDS), []
    for start in range(0, each * _ROUNDS, each):
        for number in range(start, start + each):
            call(number)
        resident.append(resident_bytes() - kw._kwnative.pooled_bytes())
        print(f"{start + each:9,} calls: {resident[-1] / 2**20:.1f} MiB resident", flush=True)
    files = [path.stat().st_size for path in cache_folder().rglob("*") if path.is_file()]
    print(f"{len(files)} files of {sum(files) >> 10} KiB in the cache folder")
    assert kw.stats().programs_chosen > 0.45 * each * _ROUNDS, "the shapes were not new"
    if scale >= 1:  # with fewer calls the caches are still filling
        assert resident[-1] - resident[_ROUNDS // 2 - 1] < _SLACK
