"""Turns a bfloat16 product into one of half the depth, whose elements are pairs of bfloat16.

A pair travels as the bits of a float32, so the loops and the packing of a float32 product serve.
The CPU's instruction for pairs flushes subnormals, so each slice is first searched for tiny values.
"""

from collections.abc import Sequence
from functools import reduce

from kernelwise.backends.cpu.common.loops import tile_starts
from kernelwise.backends.cpu.common.strided import Packer, VectorAccess
from kernelwise.backends.cpu.gemm.shapes import Product
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.core.arrays.dtypes import float32, uint16, uint32
from kernelwise.core.arrays.sizes import same
from kernelwise.core.arrays.sweep import Axis

# The bits of 2**-56. A bfloat16 that is no smaller is a multiple of 2**-63. So products of such
# numbers and zeros, and their rounded sums, are multiples of 2**-126, and none is subnormal.
_SMALLEST_SAFE = 127 - 56 << 7


def in_pairs(product: Product) -> Product:
    """The depth must be even. A factor whose pairs are adjacent in memory becomes float32."""
    extent, strides = product.depth
    factors = zip(product.dtypes[:2], strides, strict=False)
    dtypes = (float32 if same(stride, dtype.itemsize) else dtype for dtype, stride in factors)
    depth = Axis(extent // 2, tuple(2 * stride for stride in strides))
    return product._replace(depth=depth, dtypes=(*dtypes, *product.dtypes[2:]), dtype=float32)


class PairPacker(Packer):
    """Interleaves two rows of bfloat16 into each row. The source's stride spans both."""

    def copy(
        self,
        source: Pointer,
        strides: tuple[Index, Index],
        destination: Pointer,
        pitch: Index,
        rows: Value,
        columns: Index,
    ) -> None:
        k, (down, across), access = source.k, strides, VectorAccess(self.dtypes[0], self.step)
        for row in k.range(rows):
            for column in tile_starts(k, columns, self.lanes):
                start = access.advance(source.plus_bytes(row * down), across, column)
                even, odd = (
                    access.load(line, across, self.lanes).convert(uint32)
                    for line in (start, start.plus_bytes(down // 2))
                )
                pairs = (even | odd << 16).view(float32)
                destination.store(row * pitch + column, pairs.spread(self.lanes))


def has_tiny(lines: Sequence[Pointer], pairs: Value) -> Value:
    """Whether these runs of `pairs` hold a number so small that a subnormal could arise."""
    k, lanes = pairs.k, pairs.k.lanes(float32)
    least = k.variable(k.constant(0xFFFF, uint16, 2 * lanes))

    def search(at: Value, mask: Value | None = None) -> None:
        # Doubling drops the sign, and subtracting one makes zero the largest.
        found = [line.load(at, mask=mask).view(uint16) * 2 - 1 for line in lines]
        least.value = reduce(k.min, found, least.value)

    whole = pairs & -lanes
    for at in k.range(0, whole, lanes):
        search(at)
    search(whole, k.first_lanes(pairs - whole, lanes))
    return (least.value < 2 * _SMALLEST_SAFE - 1).any()
