"""The kernels for elementwise ops, casts, copies, permutations and fused chains."""

from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod

from kernelwise.backends.cpu.common.declare import cpu_kernel, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.sweep import schedules
from kernelwise.backends.cpu.sweep.cost import predicted_seconds, rough_seconds
from kernelwise.backends.cpu.sweep.emit_rows import CACHE_LINE, SweepSizes
from kernelwise.backends.cpu.sweep.nest import Nest, nest_of
from kernelwise.backends.cpu.sweep.schedules import Schedule
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.errors import ArgumentError
from kernelwise.core.kernels.derived import once_per_problem
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import STATUS, Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops import terms
from kernelwise.ops.catalogue import SWEEP_OPS

OPS = [op.name for op in SWEEP_OPS]
_MAX_UNROLLED_INSTRUCTIONS = 400  # over all channels; compiling more would take too long
_STREAM_FROM_BYTES = 256  # of a row; a shorter one is mostly edges
_THREADS_FROM_SECONDS = 5e-6

_negative_exponents = lru_cache(maxsize=4096)(terms.negative_exponents)


@once_per_problem
def _nest(problem: Problem) -> Nest:
    return nest_of(problem.detail)


def _launch(nest: Nest, schedule: Schedule, threads: int, in_place: bool = False) -> Launch:
    grid, units = schedule.blocking.grid()
    sizes = SweepSizes(grid, in_place, schedule.pitch, schedule.tiles)
    seconds, places = rough_seconds(nest, target().isa.vector_bytes), [*enumerate(schedule.offsets)]
    return make_launch(
        schedule.kernel, schedule.style, sizes, places, units, seconds, threads, schedule.scratch
    )


def _cheapest(nest: Nest, threads: int) -> tuple[float, Schedule]:
    vector_bytes, arithmetic = target().isa.vector_bytes, nest.arithmetic
    options = [schedules.by_rows(nest, vector_bytes, threads, stream=False)]
    if schedules.channel_axis(nest) is not None:
        options.append(schedules.by_channels(nest, vector_bytes, threads, stream=False))
    if schedules.transposed_axis(nest) is not None:
        options.append(
            schedules.by_tiles(nest, vector_bytes, threads, _is_plain_copy(nest), stream=False)
        )
    footprint = sum(
        itemsize * prod(axis.extent for axis in nest.axes if axis.strides[array])
        for array, itemsize in enumerate(arithmetic.itemsizes)
    )
    priced = [(predicted_seconds(nest, option, footprint), option) for option in options]
    return min(priced, key=lambda pair: pair[0])


def sweep_seconds(sweep: Sweep) -> float:
    return _cheapest(nest_of(sweep), 1)[0]


def sweep_launch(sweep: Sweep, places: Sequence[tuple[int, int]], threads: int) -> Launch:
    """For other kernels' passes over memory: the schedule that the cost model expects most of."""
    nest = nest_of(sweep)
    threads = (
        threads if rough_seconds(nest, target().isa.vector_bytes) > _THREADS_FROM_SECONDS else 1
    )
    launch = _launch(nest, _cheapest(nest, threads)[1], threads, places[-1] in places[:-1])
    moved = [
        (slot, start + own[1]) for (slot, start), own in zip(places, launch.places, strict=True)
    ]
    return launch._replace(places=tuple(moved))


def _is_plain_copy(nest: Nest) -> bool:
    """Of one array, into contiguous rows."""
    contiguous = nest.axes[-1].strides[-1] == nest.arithmetic.itemsizes[-1]
    return nest.arithmetic.expr.op == "input" and len(nest.offsets) == 2 and contiguous


def _exponent_check(sweep: Sweep, negative: Expr, threads: int) -> Launch:
    """A pass of its own, so that the error comes before anything is written."""
    inputs, read = len(sweep.strides) - 1, {node.value for node in negative.inputs()}
    nowhere = (0,) * len(sweep.shape)
    strides = [sweep.strides[index] if index in read else nowhere for index in range(inputs + 1)]
    shape = tuple(n if any(s[axis] for s in strides) else 1 for axis, n in enumerate(sweep.shape))
    nest = nest_of(Sweep(negative, shape, tuple(strides)))
    schedule = schedules.by_rows(nest, target().isa.vector_bytes, threads, stream=False)
    launch = _launch(nest, schedule._replace(style=schedule.style._replace(flag=True)), threads)
    return launch._replace(
        places=(*launch.places[:-1], STATUS), failure=partial(ArgumentError, terms.NEGATIVE_POWER)
    )


def _plan(problem: Problem, schedule: Schedule, threads: int) -> Plan:
    nest = _nest(problem)
    if not nest.size:
        return Plan(())
    launch = _launch(nest, schedule, threads, bool(problem.in_place))
    if negative := _negative_exponents(nest.arithmetic.expr):
        return Plan((_exponent_check(problem.detail, negative, threads), launch))
    return Plan((launch,))


def _cost(problem: Problem, schedule: Schedule) -> float:
    footprint = problem.output.nbytes + sum(operand.distinct_bytes for operand in problem.inputs)
    return predicted_seconds(_nest(problem), schedule, footprint)


def _sweepable(problem: Problem) -> object:
    if problem.detail is None:
        return Unsupported("the dtype has no decode and encode")
    if not isinstance(problem.detail, Sweep):
        return Unsupported("the channels are blocked anew, which takes several sweeps")
    return _nest(problem).arithmetic.generated or Unsupported("complex numbers are left to NumPy")


def _streamable(problem: Problem, schedule: Schedule) -> object:
    style = schedule.style
    if problem.in_place:
        return Unsupported("the output is an input, so it is in the cache already")
    if style.steps[-1].column is None:
        return Unsupported("the output is not contiguous")
    vector_bytes = style.lanes * style.arithmetic.itemsizes[-1]
    row_bytes = schedule.blocking.columns.extent * style.arithmetic.itemsizes[-1]
    return (row_bytes >= _STREAM_FROM_BYTES and vector_bytes >= 16) or Unsupported(
        "the rows are too short to stream"
    )


def _rows(problem: Problem, threads: int, stream: bool) -> Schedule:
    return schedules.by_rows(_nest(problem), target().isa.vector_bytes, threads, stream)


def _rows_fit(problem: Problem, stream: bool) -> object:
    return _sweepable(problem) and (not stream or _streamable(problem, _rows(problem, 1, stream)))


@cpu_kernel(
    OPS,
    supports=_rows_fit,
    cost=lambda problem, stream: _cost(problem, _rows(problem, 1, stream)),
    candidates=[{"stream": False}, {"stream": True}],
)
def simd_rows(problem: Problem, threads: int, stream: bool) -> Plan:
    """Vectors along the output's innermost axis. It runs any sweep."""
    return _plan(problem, _rows(problem, threads, stream), threads)


def _channels(problem: Problem, threads: int, stream: bool) -> Schedule:
    return schedules.by_channels(_nest(problem), target().isa.vector_bytes, threads, stream)


def _channels_fit(problem: Problem, stream: bool) -> object:
    if not (answer := _sweepable(problem)):
        return answer
    nest = _nest(problem)
    axis = schedules.channel_axis(nest)
    if axis is None:
        return Unsupported(f"no array interleaves 2 to {schedules.MAX_CHANNELS} channels")
    if nest.axes[axis].extent * nest.arithmetic.instructions > _MAX_UNROLLED_INSTRUCTIONS:
        return Unsupported("the expression is too long to unroll over the channels")
    return not stream or _streamable(problem, _channels(problem, 1, stream))


@cpu_kernel(
    OPS,
    supports=_channels_fit,
    cost=lambda problem, stream: _cost(problem, _channels(problem, 1, stream)),
    candidates=[{"stream": False}, {"stream": True}],
)
def simd_channels(problem: Problem, threads: int, stream: bool) -> Plan:
    """A short axis, such as an image's colours, unrolled and interleaved in registers."""
    return _plan(problem, _channels(problem, threads, stream), threads)


def _tiles(problem: Problem, threads: int, direct: bool, stream: bool) -> Schedule:
    return schedules.by_tiles(_nest(problem), target().isa.vector_bytes, threads, direct, stream)


def _tiles_fit(problem: Problem, direct: bool, stream: bool) -> object:
    if not (answer := _sweepable(problem)):
        return answer
    nest = _nest(problem)
    if schedules.transposed_axis(nest) is None:
        return Unsupported("no input is contiguous across the output's rows")
    itemsize = nest.arithmetic.itemsizes[-1]
    if direct and not _is_plain_copy(nest):
        return Unsupported("only a copy into contiguous rows needs no scratch")
    if not stream:
        return True
    schedule = _tiles(problem, 1, direct, stream)
    if not direct:
        return _streamable(problem, schedule)
    whole_lines = schedule.tiles[0].columns * itemsize == CACHE_LINE
    aligned = not any(axis.strides[-1] % CACHE_LINE for axis in nest.axes[:-1])
    return (whole_lines and aligned) or Unsupported("the tiles do not fill whole cache lines")


def _tiles_cost(problem: Problem, direct: bool, stream: bool) -> float:
    return _cost(problem, _tiles(problem, 1, direct, stream))


@cpu_kernel(
    ("copy", "permute", "convert_layout", "astype", "fused"),
    supports=_tiles_fit,
    cost=_tiles_cost,
    candidates=[{"direct": True, "stream": stream} for stream in (False, True)],
)
@cpu_kernel(
    OPS,
    supports=_tiles_fit,
    cost=_tiles_cost,
    candidates=[{"direct": False, "stream": stream} for stream in (False, True)],
)
def simd_tiles(problem: Problem, threads: int, direct: bool, stream: bool) -> Plan:
    """Transposed inputs, through register tiles within cache blocks."""
    return _plan(problem, _tiles(problem, threads, direct, stream), threads)
