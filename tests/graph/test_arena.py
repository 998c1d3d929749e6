import numpy as np
import pytest

from kernelwise.graph.lower import arena
from kernelwise.graph.lower.views import new_buffer


@pytest.mark.parametrize("length", [5, 40, 700])
@pytest.mark.parametrize("seed", range(5))
def test_each_buffer_is_in_the_lowest_gap_among_those_live_with_it(seed, length):
    draw, steps = np.random.default_rng(seed), [[] for _ in range(length)]
    for _ in range(120):
        buffer = new_buffer("temporary", np.dtype("u1"), (64 * int(draw.integers(9)),), None)
        first = draw.integers(length)
        for time in (first, min(first + int(length ** draw.random()), length) - 1):
            steps[time].append(buffer)
    spans, (offsets, total), placed = arena.lifetimes(steps), arena.place(steps), []
    for buffer in sorted(spans, key=lambda buffer: -buffer.operand.nbytes):
        taken = np.zeros(2 * total, bool)
        for other in placed:
            if set(spans[other]) & set(spans[buffer]):
                taken[offsets[other] :][: other.operand.nbytes] = True
        free = (n for n in range(0, total, 64) if not taken[n : n + buffer.operand.nbytes].any())
        assert offsets[buffer] == next(free)
        placed.append(buffer)
    assert total == max(offsets[buffer] + buffer.operand.nbytes for buffer in spans)
