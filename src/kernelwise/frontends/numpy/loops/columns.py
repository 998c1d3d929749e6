"""Gives a loop that keeps walking down a matrix's columns a transposed copy of it to work on.

Each element of a column is in another cache line, and so cannot be loaded as part of a vector.
The loop is first written on the matrix itself, which shows how it is used. A copy serves only if
the function cannot tell: no view outlives the loop, and nothing in it depends on the order in
memory. A matrix that is written must be the routine's own, because an error skips the copy back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kernelwise.frontends.numpy.loops import fusion, integers, memory
from kernelwise.frontends.numpy.loops.builder import RoutineBuilder, Walk
from kernelwise.frontends.numpy.loops.integers import typical
from kernelwise.frontends.numpy.loops.values import Array

_PASSES = 8  # over the whole matrix; the two copies cost about as much as two
_SHORTEST = 32  # elements of a column; shorter ones stay in the first cache
_LINE_BYTES = 64  # Shorter rows share cache lines, and gain less than writing the loop again costs.
_LARGEST_BYTES = 1 << 28  # A copy of more could exhaust the memory.


def _outer_axis(matrix: Array) -> int:
    down, across = (abs(typical(stride)) for stride in matrix.node.place.strides)
    return int(across > down)


def _gains(matrix: Array, walks: Sequence[Walk]) -> bool:
    axis, (origin, strides) = _outer_axis(matrix), matrix.node.place
    own = [x for x in walks if integers.base_of(x.origin) == integers.base_of(origin)]
    if any(len(x.strides) > 1 for x in own):  # Results take their order from such an operand.
        return False
    down = sum(x.elements for x in own if x.strides in ((strides[axis],), (-strides[axis],)))
    others, size = sum(x.elements for x in own) - down, typical(integers.product(matrix.shape))
    is_long = typical(matrix.shape[axis]) >= _SHORTEST and 1 not in matrix.shape
    is_wide = abs(typical(strides[axis])) >= _LINE_BYTES
    fits = size * matrix.dtype.itemsize <= _LARGEST_BYTES
    return is_long and is_wide and fits and down >= _PASSES * (size + others)


def watch(k: RoutineBuilder) -> Callable[[], dict[Array, bool]]:
    """Call this before a loop is written, and the result after.

    That gives the matrices to transpose, each with whether the loop writes to it.
    """
    serial, walks = next(k.serials), len(k.walks)
    observed, written = len(k.observed), len(k.written)

    def choose() -> dict[Array, bool]:
        stored, chosen = [x for x in memory.alive(k) if x.has_memory], dict[Array, bool]()
        older = {x for number, x in k.arrays.items() if number < serial or x.read is not None}
        for matrix in (x for x in stored if x.ndim == 2 and x in older):
            roots = matrix.node.roots
            is_alone = all(x is matrix or not x.node.roots & roots for x in stored)
            is_written = not roots.isdisjoint(k.written[written:])
            is_private = min(roots) >= 0 and roots.isdisjoint(k.handed_over)
            is_hidden = roots.isdisjoint(k.observed[observed:]) and (is_private or not is_written)
            if is_alone and is_hidden and _gains(matrix, k.walks[walks:]):
                chosen[matrix] = is_written
        return chosen

    return choose


@contextmanager
def transposed(k: RoutineBuilder, matrices: dict[Array, bool]) -> Iterator[None]:
    originals = {x: Array(k, x.dtype, x.shape, x.node) for x in matrices}
    try:
        for matrix, original in originals.items():
            axis = _outer_axis(original)
            copy = memory.allocate(k, matrix.dtype, matrix.shape, (1 - axis, axis))
            matrix.node = copy._replace(writeable=original.node.writeable)
            fusion.write(k, original, matrix.node.place)
        yield
        for matrix in filter(matrices.get, matrices):
            fusion.write(k, matrix, originals[matrix].node.place)
            k.written += originals[matrix].node.roots
    finally:
        for matrix, original in originals.items():
            matrix.node = original.node
