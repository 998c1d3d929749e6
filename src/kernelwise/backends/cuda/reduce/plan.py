"""Plans `cuda_reduce`, and the reduction of any `ReduceNest` for other kernels."""

from collections.abc import Callable, Sequence

from kernelwise.backends.cuda.common import launches, speeds
from kernelwise.backends.cuda.common.addressing import Access
from kernelwise.backends.cuda.common.launches import Buffer, CostedPlan, count
from kernelwise.backends.cuda.reduce import cost
from kernelwise.backends.cuda.reduce.emit import ReduceParameters, reduce_kernel
from kernelwise.backends.cuda.reduce.nest import ReduceNest, reduction_nest
from kernelwise.backends.cuda.reduce.teams import LineAxes, bind_lines, choose_team
from kernelwise.codegen.language.gpu import WIDEST_ACCESS
from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import at_least, example, is_symbolic, maximum, minimum
from kernelwise.core.arrays.sweep import Axis
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.reductions import Reduction

_THREADS = 256  # in a block, where no candidate says
_MIN_PART_PACKS = 16  # With fewer packs for each thread, a split is not worth its second launch.


def without_preloads(nest: ReduceNest, accesses: Sequence[Access]) -> tuple[Access, ...]:
    """A uniform array is loaded up front, which is unsafe for a factor that may have no terms."""
    if count(nest.reduced) and not nest.borders:
        return tuple(accesses)
    factors = (each._replace(uniform=False) for each in accesses[: nest.inputs])
    return (*factors, *accesses[nest.inputs :])


def _one_launch(
    nest: ReduceNest, threads: int, pack_bytes: int, parts: int = 1, part_stride: int = 0
) -> CostedPlan:
    axes = LineAxes(nest.kept, nest.reduced, nest.buffers, nest.ordered)
    team = choose_team(axes, threads, pack_bytes, cost.instructions_per_term(nest))
    lines, accesses, blocks, wide = bind_lines(axes, team, threads)
    if not launches.is_always(parts, 1):
        part_length = ceil_div(lines.length, parts)
        lines = lines._replace(part_length=part_length, part_blocks=launches.divisor(blocks))
    formula = nest.op, nest.factors, nest.inputs, nest.epilogue
    parameters = ReduceParameters(
        *formula, without_preloads(nest, accesses), lines, nest.borders, nest.divisor, part_stride
    )
    launch = launches.launch(reduce_kernel, parameters, nest.buffers, blocks * parts, threads, wide)
    return CostedPlan((launch,), cost.seconds(nest, blocks * parts * threads * team.lanes))


def _choose_parts(nest: ReduceNest, threads: int, pack_bytes: int) -> int:
    """A few long lines would leave most of the GPU idle, so each is split into parts."""
    axes = LineAxes(nest.kept, nest.reduced, nest.buffers, nest.ordered)
    team = choose_team(axes, threads, pack_bytes, cost.instructions_per_term(nest))
    if nest.borders or team.unroll is not None:
        return 1
    lines, length = count(nest.kept), count(nest.reduced)
    lines, length = (lines, length // team.width) if team.along else (lines // team.width, length)
    wanted = 4 * speeds.THREADS_TO_FILL // (ceil_div(lines, threads // team.size) * threads)
    most = length // (team.size * _MIN_PART_PACKS)
    if not is_symbolic(length) and length < 2 * _MIN_PART_PACKS:
        return 1
    if team.unrolls is not None:
        most *= 1 - team.unrolls
    # Long lines may follow a short example, but many lines are taken to stay many.
    return maximum(1, minimum(wanted, most)) if nest.ordered or example(wanted) > 1 else 1


def plan_reduction(
    nest: ReduceNest, spare_slot: int, threads: int = _THREADS, pack_bytes: int = WIDEST_ACCESS
) -> CostedPlan:
    """If the lines are split, their partial totals go to a workspace at `spare_slot`."""
    if not count(nest.kept):
        return CostedPlan()
    if launches.is_always(parts := _choose_parts(nest, threads, pack_bytes), 1):
        return _one_launch(nest, threads, pack_bytes)
    dtype = dtypes.float64 if nest.op == "sum" and nest.dtype.kind == "f" else nest.dtype
    first, part_stride, second = split_reduction(nest, parts, Buffer(spare_slot, dtype))
    split = _one_launch(first, threads, pack_bytes, parts, part_stride) + second
    return split_or_whole(parts, split, lambda: _one_launch(nest, threads, pack_bytes))


def split_or_whole(parts: int, split: CostedPlan, whole: Callable[[], CostedPlan]) -> CostedPlan:
    """If the `parts` are symbolic, both plans are kept, and a call with one part runs the whole."""
    if not is_symbolic(parts):
        return split
    several = at_least(parts, 2)
    return whole().only_if(1 - several) + split.only_if(several)


def split_reduction(
    nest: ReduceNest, parts: int, workspace: Buffer
) -> tuple[ReduceNest, int, CostedPlan]:
    """Splits a reduction into two passes, with each part's totals in the workspace between them.

    Returns the first pass, the bytes between parts, and a plan that combines and finishes them.
    """
    inputs, arrays, total = nest.inputs, len(nest.buffers), Expr.input(0, workspace.dtype)
    extents = (parts, *(axis.extent for axis in nest.kept))
    part_stride, *strides = shapes.dense_strides(extents, workspace.dtype.itemsize)

    def writing(axis: Axis, stride: int) -> Axis:
        return Axis(axis.extent, (*axis.strides[:inputs], stride, *axis.strides[arrays:]))

    def reading(axis: Axis, stride: int) -> Axis:
        return Axis(axis.extent, (stride, *axis.strides[inputs:arrays]))

    each_part = workspace._replace(
        alignment=launches.common_factor(workspace.alignment, part_stride)
    )
    first = nest._replace(
        epilogue=total,
        buffers=(*nest.buffers[:inputs], each_part),
        kept=[*map(writing, nest.kept, strides)],
        reduced=[writing(axis, 0) for axis in nest.reduced],
        divisor=None,
    )
    second = nest._replace(
        factors=(total,),
        inputs=1,
        buffers=(workspace, *nest.buffers[inputs:]),
        kept=[*map(reading, nest.kept, strides)],
        reduced=[Axis(parts, (part_stride, *[0] * (arrays - inputs)))],
        borders=(),
    )
    combine = _one_launch(second, _THREADS, WIDEST_ACCESS)
    return first, part_stride, combine + CostedPlan(extras=(parts * part_stride,))


def cuda_reduce(problem: Problem[Reduction]) -> CostedPlan:
    """It is the only candidate, so that the bits of a reduction never vary."""
    nest = reduction_nest(problem)
    launches.require_real(*nest.factors, nest.epilogue)
    return plan_reduction(nest, len(problem.inputs) + 1)
