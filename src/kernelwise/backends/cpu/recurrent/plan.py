"""The kernel for lstm, gru and rnn, and its launches."""

from functools import partial

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.strided import VectorAccess
from kernelwise.backends.cpu.gemm import pack
from kernelwise.backends.cpu.gemm.tiles import choose_tile, most_rows
from kernelwise.backends.cpu.index.bounds import bounds_check
from kernelwise.backends.cpu.recurrent.emit import RecurrentSizes, RecurrentStyle, recurrent_kernel
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import example, is_symbolic, pin
from kernelwise.core.errors import ArgumentError
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops.recurrent import BAD_LENGTH, Recurrence

_MAX_GROUP_ROWS = 48  # More would spare little of the weights' traffic, and crowd them out of L2.
_ROWS_PER_LOAD = 2  # A vector of weights takes as long to come from L2 as so many FMAs take.
_GATE_CYCLES = 16  # for one vector of one gate


def _seconds(problem: Problem[Recurrence]) -> float:
    x = problem.inputs[0].at_example()
    steps, batch, directions, width = x.shape
    vectors = steps * directions * ceil_div(width * x.dtype.itemsize, target().isa.vector_bytes)
    products = example(problem.output.shape[-1]) * max(batch, _ROWS_PER_LOAD) / 2
    return speeds.roofline(vectors * (products + batch * _GATE_CYCLES), 2 * x.nbytes)


def _tile_heights(batch: int, group_rows: int, tallest: int) -> tuple[int, ...]:
    if is_symbolic(batch):
        return tuple(range(tallest, 0, -1))
    tallest = min(tallest, group_rows)
    return tallest, *sorted({group_rows % tallest, batch % group_rows % tallest} - {0})


def _style(
    problem: Problem[Recurrence], arrays: dict[str, Operand], group_rows: int
) -> RecurrentStyle:
    isa, detail, dtype = target().isa, problem.detail, problem.output.dtype
    batch, hidden = problem.output.shape[1], pin(problem.output.shape[3])
    vectors = isa.registers // 8
    tiles = [choose_tile(isa, dtype, vectors, 1, len(s.gates) * hidden) for s in detail.stages]
    return RecurrentStyle(
        dtype,
        hidden,
        detail.stages,
        detail.cells,
        detail.backwards,
        tuple(tiles),
        _tile_heights(batch, group_rows, most_rows(isa, vectors)),
        tuple(arrays),
        tuple(VectorAccess.of(x.dtype, x.strides[-1]) for x in arrays.values()),
        pin(arrays["vectors"].shape[1]) // hidden if "vectors" in arrays else 0,
    )


def _packing(style: RecurrentStyle, weight: Operand, threads: int) -> pack.Packing:
    per_direction, per_column, per_input = weight.strides
    hidden, size = style.hidden, style.dtype.itemsize
    launches: list[Launch] = []
    for number, (stage, tile) in enumerate(zip(style.stages, style.tiles, strict=True)):
        weights = pack.Weights(
            pack.WeightAxis(len(stage.gates) * hidden, per_column),
            (pack.WeightAxis(hidden, per_input),),
            pack.WeightAxis(len(style.backwards), per_direction),
            stage.gates.start * hidden * per_column,
        )
        read, at = Expr.input(0, style.dtype), style.packed_start(number) * size
        launches += pack.pack_panels(read, weights, tile.width, at, threads).launches
    return pack.Packing(launches, style.packed_start(len(style.stages)) * size)


@cpu_kernel(("lstm", "gru", "rnn"), supports=lambda problem: True, cost=_seconds)
def simd_recurrent(problem: Problem[Recurrence], threads: int) -> Plan:
    """Threads take whole directions and groups of batch rows, so no step waits for another."""
    detail, (steps, batch, directions, _) = problem.detail, problem.output.shape
    if not problem.later_outputs[0].size:
        return Plan(())
    names = (*problem.names, "y", *(f"final {name}" for name in detail.states))
    arrays = dict(zip(names, (*problem.inputs, *problem.outputs), strict=True))
    weight, directions = arrays.pop("weight"), pin(directions)
    shares = ceil_div(threads, directions)
    group_rows = ceil_div(batch, ceil_div(batch, shares * _MAX_GROUP_ROWS) * shares)
    style = _style(problem, arrays, group_rows)
    opening, packed = pack.supply(
        problem, _packing(style, weight, threads), style.dtype, len(names)
    )
    if "lengths" in arrays:
        (check,) = bounds_check(problem, names.index("lengths"))
        failure = partial(ArgumentError, f"{problem.op}: {BAD_LENGTH}")
        opening = (check._replace(failure=failure), *opening)
    launch = make_launch(
        recurrent_kernel,
        style,
        RecurrentSizes(steps, batch, group_rows, tuple(x.strides for x in arrays.values())),
        [(slot, 0) for slot in (*map(names.index, arrays), len(names))],
        directions * ceil_div(batch, group_rows),
        _seconds(problem) - speeds.CALL,
        threads,
        group_rows * style.row_pitch * style.dtype.itemsize,
    )
    return Plan((*opening, launch), (packed,))
