"""The kernels for elementwise ops, casts, copies, permutations and fused chains."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod

from kernelwise.backends.cpu.common.declare import cpu_kernel
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.speeds import CACHE_LINE
from kernelwise.backends.cpu.sweep import schedules
from kernelwise.backends.cpu.sweep.cost import predicted_seconds, rough_seconds
from kernelwise.backends.cpu.sweep.emit_rows import SweepSizes
from kernelwise.backends.cpu.sweep.emit_tiles import (
    WORD_BLOCK,
    staged_kernel,
    word_pitch,
    words_kernel,
)
from kernelwise.backends.cpu.sweep.nest import Nest, nest_of
from kernelwise.backends.cpu.sweep.schedules import Schedule
from kernelwise.backends.cpu.sweep.tile_schedules import by_tiles, is_plain_copy, transposed_axis
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import example, is_symbolic, stays_near_example
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.errors import ArgumentError
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.memoise import once_per_problem
from kernelwise.core.kernels.plan import STATUS, Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops import terms
from kernelwise.ops.sweep_catalogue import SWEEP_OPS

OPS = list(SWEEP_OPS)
_MAX_UNROLLED_INSTRUCTIONS = 400  # over all channels; compiling more would take too long
_STREAM_FROM_BYTES = 256  # a shorter row is mostly its unaligned head and tail
_THREADS_FROM_SECONDS = 5e-6

_negative_exponents = lru_cache(maxsize=4096)(terms.negative_exponents)


@once_per_problem
def _nest(problem: Problem[Sweep]) -> Nest:
    return nest_of(problem.detail)


def _launch(nest: Nest, schedule: Schedule, threads: int, in_place: bool = False) -> Launch:
    kernel, style, blocking, offsets = schedule
    pitch = scratch = 0
    if kernel is staged_kernel:
        rows, columns = blocking.largest_block
        row_bytes = (
            style.channels
            * columns
            * max(nest.summary.itemsizes[tile.input] for tile in style.tiles)
        )
        # An odd number of cache lines spreads a column of scratch over all cache sets.
        pitch = (ceil_div(row_bytes, CACHE_LINE) // 2 * 2 + 1) * CACHE_LINE
        pitch = row_bytes if style.flat else pitch
        scratch = pitch * rows * len(style.tiles)
    elif kernel is words_kernel:
        scratch = word_pitch(style.lanes) * (WORD_BLOCK + style.lanes) * nest.summary.itemsizes[0]
    grid, units = blocking.grid()
    sizes, places = SweepSizes(grid, in_place, pitch), [*enumerate(offsets)]
    return make_launch(kernel, style, sizes, places, units, rough_seconds(nest), threads, scratch)


def _cheapest(nest: Nest, threads: int) -> tuple[float, Schedule]:
    options: list[Callable[[Nest, int], Schedule]] = [schedules.by_rows]
    sample = nest.at_example()
    if None not in map(schedules.channel_axis, (nest, sample)):
        options.append(schedules.by_channels)
    if None not in map(transposed_axis, (nest, sample)):
        options.append(partial(by_tiles, direct=is_plain_copy(nest)))
    footprint = sum(
        itemsize * prod(axis.extent for axis in sample.axes if axis.strides[array])
        for array, itemsize in enumerate(nest.summary.itemsizes)
    )
    prices = [predicted_seconds(sample, each(sample, threads), footprint) for each in options]
    return min(prices), options[prices.index(min(prices))](nest, threads)


def sweep_seconds(sweep: Sweep) -> float:
    return _cheapest(nest_of(sweep), 1)[0]


def sweep_launch(sweep: Sweep, places: Sequence[tuple[int, int]], threads: int) -> Launch:
    """Launch a sweep as part of another kernel's plan, with the schedule predicted fastest."""
    nest = nest_of(sweep)
    if not is_symbolic(nest.size) and rough_seconds(nest) <= _THREADS_FROM_SECONDS:
        threads = 1
    schedule = _cheapest(nest, threads)[1]
    launch = _launch(nest, schedule, threads, in_place=places[-1] in places[:-1])
    pairs = zip(places, schedule.offsets, strict=True)
    return launch._replace(places=tuple((slot, start + offset) for (slot, start), offset in pairs))


def _exponent_check(sweep: Sweep, negative: Expr, threads: int) -> Launch:
    """Look for negative integer exponents first, so that the error comes before any write."""
    inputs, read = len(sweep.strides) - 1, {node.value for node in negative.inputs()}
    nowhere = (0,) * len(sweep.shape)
    strides = [sweep.strides[index] if index in read else nowhere for index in range(inputs + 1)]
    shape = tuple(n if any(s[axis] for s in strides) else 1 for axis, n in enumerate(sweep.shape))
    nest = nest_of(Sweep(negative, shape, tuple(strides)))
    schedule = schedules.by_rows(nest, threads)
    style = schedule.style._replace(only_checks=True)
    launch = _launch(nest, schedule._replace(style=style), threads)
    failure = partial(ArgumentError, terms.NEGATIVE_POWER)
    return launch._replace(places=(*launch.places[:-1], STATUS), failure=failure)


def _plan(problem: Problem[Sweep], schedule: Schedule, threads: int) -> Plan:
    nest = _nest(problem)
    if not nest.size:
        return Plan(())
    launch = _launch(nest, schedule, threads, bool(problem.in_place))
    if negative := _negative_exponents(nest.summary.expr):
        return Plan((_exponent_check(problem.detail, negative, threads), launch))
    return Plan((launch,))


@once_per_problem
def _unthreaded(
    problem: Problem[Sweep], /, choose: Callable[..., Schedule], **params: bool
) -> Schedule:
    return choose(_nest(problem), 1, **params)


@once_per_problem
def _footprint(problem: Problem[Sweep]) -> int:
    return problem.output.nbytes + sum(operand.distinct_bytes for operand in problem.inputs)


def _cost(choose: Callable[..., Schedule], problem: Problem[Sweep], **params: bool) -> float:
    schedule = _unthreaded(problem, choose, **params)
    return predicted_seconds(_nest(problem), schedule, _footprint(problem))


def _sweepable(problem: Problem) -> object:
    if problem.detail is None:
        return Unsupported("the dtype has no decode and encode")
    if not isinstance(problem.detail, Sweep):
        return Unsupported("the channels are blocked anew, which takes several sweeps")
    return _nest(problem).summary.generated or Unsupported("complex numbers are left to NumPy")


_ANY_SIZE = Unsupported("streaming is slow for small outputs, and this program serves any size")


def _streamable(problem: Problem[Sweep], schedule: Schedule) -> object:
    style = schedule.style
    if problem.in_place:
        return Unsupported("the output is an input, so it is in the cache already")
    if not stays_near_example(problem.output.size):
        return _ANY_SIZE
    if style.strides[-1].column is None:
        return Unsupported("the output is not contiguous")
    vector_bytes = style.lanes * style.summary.itemsizes[-1]
    run = example(schedule.blocking.columns.extent)
    if style.tiles:
        run *= example(schedule.blocking.rows.extent) if style.flat else style.channels
    row_bytes = run * style.summary.itemsizes[-1]
    long_enough = row_bytes >= _STREAM_FROM_BYTES and vector_bytes >= 16
    return long_enough or Unsupported("the rows are too short to stream")


def _rows_fit(problem: Problem[Sweep], stream: bool) -> object:
    if not (answer := _sweepable(problem)):
        return answer
    return not stream or _streamable(
        problem, _unthreaded(problem, schedules.by_rows, stream=stream)
    )


@cpu_kernel(
    OPS,
    supports=_rows_fit,
    cost=partial(_cost, schedules.by_rows),
    candidates=[{"stream": False}, {"stream": True}],
)
def simd_rows(problem: Problem[Sweep], threads: int, stream: bool) -> Plan:
    """Vectorises the output's innermost axis. It runs any sweep."""
    return _plan(problem, schedules.by_rows(_nest(problem), threads, stream), threads)


def _channels_fit(problem: Problem[Sweep], stream: bool) -> object:
    if not (answer := _sweepable(problem)):
        return answer
    nest = _nest(problem)
    axis = schedules.channel_axis(nest)
    if axis is None:
        return Unsupported(f"no array interleaves 2 to {schedules.MAX_CHANNELS} channels")
    if nest.axes[axis].extent * nest.summary.instructions > _MAX_UNROLLED_INSTRUCTIONS:
        return Unsupported("the expression is too long to unroll over the channels")
    return not stream or _streamable(
        problem, _unthreaded(problem, schedules.by_channels, stream=stream)
    )


@cpu_kernel(
    OPS,
    supports=_channels_fit,
    cost=partial(_cost, schedules.by_channels),
    candidates=[{"stream": False}, {"stream": True}],
)
def simd_channels(problem: Problem[Sweep], threads: int, stream: bool) -> Plan:
    """Unrolls a short axis, such as an image's colours, and interleaves it in registers."""
    return _plan(problem, schedules.by_channels(_nest(problem), threads, stream), threads)


def _tiles_fit(problem: Problem[Sweep], direct: bool, stream: bool) -> object:
    if not (answer := _sweepable(problem)):
        return answer
    nest = _nest(problem)
    if transposed_axis(nest) is None:
        return Unsupported("no input is contiguous across the output's rows")
    itemsize = nest.summary.itemsizes[-1]
    if direct and not is_plain_copy(nest):
        return Unsupported("only a copy into contiguous rows needs no scratch")
    if not stream:
        return True
    schedule = _unthreaded(problem, by_tiles, direct=direct, stream=stream)
    if not direct:
        return _streamable(problem, schedule)
    if not stays_near_example(nest.size):
        return _ANY_SIZE
    whole_lines = schedule.style.tiles[0].columns * itemsize == CACHE_LINE
    aligned = not any(example(axis.strides[-1]) % CACHE_LINE for axis in nest.axes[:-1])
    return (whole_lines and aligned) or Unsupported("the tiles do not fill whole cache lines")


@cpu_kernel(
    ("copy", "permute", "convert_layout", "astype", "fused"),
    supports=_tiles_fit,
    cost=partial(_cost, by_tiles),
    candidates=[{"direct": True, "stream": stream} for stream in (False, True)],
)
@cpu_kernel(
    OPS,
    supports=_tiles_fit,
    cost=partial(_cost, by_tiles),
    candidates=[{"direct": False, "stream": stream} for stream in (False, True)],
)
def simd_tiles(problem: Problem[Sweep], threads: int, direct: bool, stream: bool) -> Plan:
    """Transposes inputs in register tiles, one cache block at a time."""
    return _plan(problem, by_tiles(_nest(problem), threads, direct, stream), threads)
