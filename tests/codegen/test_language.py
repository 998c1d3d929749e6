import numpy as np
import pytest

from kernelwise import _kwnative
from kernelwise.codegen.language.builder import generate
from kernelwise.codegen.llvm.compiler import compiled
from kernelwise.codegen.targets import SSE, host_target
from kernelwise.core.arrays.dtypes import float32, int32, int64
from kernelwise.core.kernels.plan import Launch

from support import against_unreadable_page


def run(kernel, arrays, parameters=(), *arguments):
    code = compiled(kernel, host_target(), *arguments)
    places = tuple((slot, 0) for slot in range(len(arrays)))
    _kwnative.Program(len(arrays), (), (), (Launch(code.address, places, parameters),), (), False)(
        *arrays
    )


def weighted_column_sums(k, vectors):
    """out = weights @ matrix, for a narrow matrix."""
    matrix, weights, out = (k.array(index, float32) for index in range(3))
    rows, columns, lanes = k.parameters.scalar(0), k.parameters.scalar(1), k.lanes(float32)
    masks = [k.first_lanes(columns - v * lanes, lanes) for v in range(vectors)]
    sums = k.accumulators(1, vectors, float32)
    for row in k.range(rows):
        for v, mask in enumerate(masks):
            line = matrix.load(row * columns + v * lanes, mask=mask)
            sums[0, v] = k.fma(weights.broadcast(row), line, sums[0, v])
    for v, mask in enumerate(masks):
        out.store(v * lanes, sums[0, v], mask)


@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (1, 1), (5, 7), (9, 12)])
def test_loops_accumulators_and_masks(rows, columns):
    matrix = against_unreadable_page(np.arange(rows * columns, dtype="f4").reshape(rows, columns))
    weights, out = (
        np.arange(rows, dtype="f4"),
        against_unreadable_page(np.full(columns, np.nan, "f4")),
    )
    run(weighted_column_sums, [matrix, weights, out], (rows, columns), 3)
    np.testing.assert_array_equal(out, weights @ matrix)


def test_while_and_branches():
    def collatz_steps(k):
        n, steps = k.variable(k.parameters.scalar()), k.variable(0)
        for _ in k.loop_while(lambda: n.value != 1):
            n.value = k.choose(n.value % 2 == 0, lambda: n.value // 2, lambda: 3 * n.value + 1)
            steps.value += 1
        with k.when(steps.value > 0):
            k.array(0, int64).store(0, steps.value)

    out = np.array([-1])
    run(collatz_steps, [out], (1,))
    assert out[0] == -1
    run(collatz_steps, [out], (27,))
    assert out[0] == 111


def test_shuffles():
    def rearrange(k):
        x = k.array(0, int32)
        a, b, c = x.load(0, 12).split(4)
        x.store(0, k.join([c, a.shuffle([7, 0, 5, 2], b), b.lane(0).spread(4)]))

    x = np.arange(12, dtype="i4")
    run(rearrange, [x])
    assert x.tolist() == [8, 9, 10, 11, 7, 0, 5, 2, 4, 4, 4, 4]


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda k: k.begin + k.constant(1, float32), "cannot mix int64 and float32"),
        (lambda k: bool(k.begin < k.end), "use k.when"),
        (lambda k: k.array(0, float32).store(0, k.begin), "cannot store int64"),
        (lambda k: k.begin.spread(2) + k.end.spread(4), "cannot mix 2 lanes with 4"),
    ],
)
def test_mistakes_are_caught_while_generating(kernel, message):
    with pytest.raises(TypeError, match=message):
        generate(kernel, SSE)
