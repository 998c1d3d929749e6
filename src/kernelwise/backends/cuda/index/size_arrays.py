"""Writes a call's sizes into an array with a launch, since an upload would wait for the stream."""

from typing import Any, NamedTuple

from kernelwise.backends.cuda.common.launches import KernelCall
from kernelwise.codegen.language.gpu import MAX_WORDS, WARP, GpuBuilder, Source
from kernelwise.core.arrays.dtypes import int64
from kernelwise.core.kernels.plan import Launch
from kernelwise.runtime.parameters import Dynamic, split

_MOST_SIZES = MAX_WORDS - 2  # The array's address and the mask take a word each.


class SizesParameters(NamedTuple):
    sizes: Dynamic[tuple[Any, ...]]


def _sizes_kernel(k: GpuBuilder, p: SizesParameters) -> None:
    with k.when(k.thread == 0):
        for number, size in enumerate(p.sizes):
            k.memory(0).at(number * int64.itemsize).store([size], int64.itemsize)


def store_sizes(slot: int, sizes: tuple[int, ...]) -> list[Launch]:
    """The launches that fill the int64 array in the slot."""
    launches = []
    for first in range(0, len(sizes), _MOST_SIZES):
        signature, words = split(SizesParameters(sizes[first : first + _MOST_SIZES]))
        call = KernelCall(Source(_sizes_kernel, WARP, 1, True, signature), frozenset())
        launches.append(Launch(call, ((slot, first * int64.itemsize),), words))
    return launches
