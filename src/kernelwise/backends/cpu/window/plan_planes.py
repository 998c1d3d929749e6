"""The window kernel for a channels-first x: what it supports, its tile, and its launch."""

import numpy as np

from kernelwise.backends.cpu.common.declare import cpu_kernel, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.shares import cuts_for
from kernelwise.backends.cpu.conv.boxes import choose_box, l2_share
from kernelwise.backends.cpu.conv.geometry import Geometry, WindowProblem
from kernelwise.backends.cpu.sweep.plan import sweep_launch
from kernelwise.backends.cpu.window import cost, depthwise
from kernelwise.backends.cpu.window.emit import WindowStyle
from kernelwise.backends.cpu.window.emit_planes import planes_kernel
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import example, is_symbolic, maximum, typical
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan

_MAX_HEIGHT = 11  # of a window, because the loop down it is unrolled
_MAX_REACH = 1 << 30  # along a row, so that masks can compare 32-bit columns


def _choose(problem: WindowProblem, threads: int) -> tuple[WindowStyle, tuple[int, ...]]:
    (geometry,), itemsize = (
        depthwise.geometries(problem),
        problem.detail.epilogue.accumulator.itemsize,
    )
    lanes = depthwise.lanes_within(problem, geometry.window_axes[2].out)
    planes = geometry.batch * depthwise.channels_of(problem)
    wanted = cuts_for(planes, threads, 9)
    box, down = choose_box(geometry, itemsize, l2_share(1), wanted, lanes), geometry.window_axes[1]
    height = depthwise.extent_to_tile(box[1], down.out)
    rows = depthwise.tile_length(height, down.window + 4)  # weights, masks, inputs
    return depthwise.window_style(problem, geometry, box, lanes, rows, by_width=True), box


def _seconds(problem: WindowProblem) -> float:
    style, box = _choose(problem, 1)
    return cost.planes_seconds(problem, style, depthwise.bind_sizes(problem, box))


def _supports(problem: WindowProblem) -> object:
    if not (answer := depthwise.is_depthwise(problem)):
        return answer
    dtype = problem.detail.epilogue.accumulator
    if target().isa.vector_bytes < 32 or dtype.itemsize < 4:
        return Unsupported("the CPU has no masked loads for the dtype")
    if not problem.output.size:
        return Unsupported("the result is empty")
    (geometry,) = depthwise.geometries(problem)
    (_, down, across), x = geometry.window_axes, geometry.strides[0]
    if geometry.dtypes[0] != dtype or x.column != dtype.itemsize or any(geometry.blocks):
        return Unsupported("x does not have contiguous rows of the dtype that is computed in")
    if across.stride > 2:
        return Unsupported("the stride along the rows is over 2")
    if typical(across.out, 2) < 2 or across.span(across.out) + across.extent > _MAX_REACH:
        return Unsupported("the rows are too short or too long")
    return down.window <= _MAX_HEIGHT or Unsupported("the window is too tall")


def _reads_padding_rows(geometry: Geometry, style: WindowStyle) -> bool:
    outer = geometry.window_axes[:2]
    if is_symbolic(outer) or (style.any_box and style.vectors > 1):
        return True  # a tile's spare rows may lie below x
    return any(s.before or s.span(s.out) > s.extent for s in outer)


@cpu_kernel(depthwise.OPS, supports=_supports, cost=_seconds)
def simd_planes(problem: WindowProblem, threads: int) -> Plan:
    style, box = _choose(problem, threads)
    sizes, (geometry,) = depthwise.bind_sizes(problem, box), depthwise.geometries(problem)
    units, seconds = (
        sizes.channels * sizes.boxes.total,
        cost.planes_seconds(problem, style, example(sizes)),
    )
    table = style.windows[0].size * len(style.inputs_read) * 8

    def launch(_: Geometry, places: list[tuple[int, int]]) -> Launch:
        return make_launch(planes_kernel, style, sizes, places, units, seconds, threads, table)

    width = geometry.window_axes[2].extent * _reads_padding_rows(geometry, style)
    padding = np.full(0 if is_symbolic(width) else width, style.padding, style.dtype)
    plan = depthwise.plan_windows(problem, launch, depthwise.packer(problem, threads), padding)
    if not is_symbolic(width):
        return plan
    # The row of padding, which is the last extra, becomes a workspace that each call fills.
    row = Sweep(
        Expr.constant(style.padding, style.dtype), (maximum(width, 2),), ((style.dtype.itemsize,),)
    )
    fill = sweep_launch(row, [(len(problem.inputs) + len(plan.extras), 0)], 1)
    return Plan((fill, *plan.launches), (*plan.extras[:-1], row.size * style.dtype.itemsize))
