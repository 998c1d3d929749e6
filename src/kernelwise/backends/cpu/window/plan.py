"""The stencil kernel, which runs any depthwise convolution or pooling over staged boxes.

Its vectors run across the channels, or for channels-first arrays along the width.
"""

from math import gcd

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.conv.boxes import Boxes, choose_box, l2_share
from kernelwise.backends.cpu.conv.geometry import Geometry, WindowProblem
from kernelwise.backends.cpu.conv.staging import Staging
from kernelwise.backends.cpu.window import cost, depthwise
from kernelwise.backends.cpu.window.emit import StencilStyle, WindowSizes, stencil_kernel
from kernelwise.core.arrays.integers import ceil_div, even_block, floor_power_of_two
from kernelwise.core.arrays.sizes import always_equal, at_least, example, maximum, where
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan

_TILE_VECTORS = 4  # They share each tap's weights.
_CHANNEL_BYTES = 256  # of each pixel, that one unit of work takes


def _choose(
    problem: WindowProblem, geometry: Geometry, by_width: bool, threads: int
) -> tuple[StencilStyle, tuple[int, ...]]:
    dtype, channels = problem.detail.epilogue.accumulator, depthwise.channels_of(problem)
    run, across = gcd(channels, *(b.size for b in geometry.blocks if b)), geometry.window_axes[2]
    lanes = depthwise.lanes_within(problem, across.out if by_width else run)
    block = 1 if by_width else even_block(run, _CHANNEL_BYTES // dtype.itemsize, lanes)
    if any(geometry.blocks):  # A unit must not straddle the blocks of a layout.
        block = gcd(block, run)
        lanes = min(lanes, floor_power_of_two(block))
    blocks = ceil_div(channels, block)
    wanted = (
        1
        if blocks % threads == 0
        else where(at_least(blocks * geometry.batch, 4 * threads), 1, threads)
    )
    box = choose_box(
        geometry, block * dtype.itemsize, l2_share(4), wanted, lanes if by_width else 1
    )
    axis = 1 if by_width else 2
    length = depthwise.extent_to_tile(box[axis], geometry.window_axes[axis].out)
    vectors = min(_TILE_VECTORS, floor_power_of_two(length))
    style = depthwise.window_style(problem, geometry, box, lanes, vectors, by_width)
    copied = depthwise.lanes_within(problem, across.extent) if block == 1 else lanes
    staging = Staging.of(
        geometry, (problem.detail.dtype, dtype), block, block, copied, style.padding
    )
    adjacent = not by_width and always_equal(
        geometry.strides[-1].column, geometry.dtypes[-1].itemsize
    )
    return StencilStyle(style, staging, adjacent), box


def _bind(
    problem: WindowProblem, geometry: Geometry, style: StencilStyle, box: tuple[int, ...]
) -> WindowSizes:
    channels = depthwise.channels_of(problem)
    return WindowSizes(
        Boxes.of(geometry, box), channels, ceil_div(channels, style.staging.channels)
    )


def _phase_seconds(problem: WindowProblem, geometry: Geometry, vectors: str) -> float:
    style, box = _choose(problem, geometry, vectors == "width", 1)
    return cost.stencil_seconds(problem, geometry, style, _bind(problem, geometry, style, box))


def _seconds(problem: WindowProblem, vectors: str) -> float:
    if not problem.output.size:
        return speeds.CALL
    return sum(_phase_seconds(problem, each, vectors) for each in depthwise.geometries(problem))


def _supports(problem: WindowProblem, vectors: str) -> object:
    if not (answer := depthwise.is_depthwise(problem)) or vectors == "channels":
        return answer
    return not problem.detail.roles.block or Unsupported("the channels are in blocks")


@cpu_kernel(
    ("conv", "conv_transpose", "max_pool", "avg_pool"),
    supports=_supports,
    cost=_seconds,
    candidates=[{"vectors": "channels"}, {"vectors": "width"}],
)
def simd_stencil(problem: WindowProblem, threads: int, vectors: str) -> Plan:
    def launch(geometry: Geometry, places: list[tuple[int, int]]) -> Launch:
        style, box = _choose(problem, geometry, vectors == "width", threads)
        sizes = _bind(problem, geometry, style, box)
        scratch = style.staging.nbytes(tuple(map(maximum, box, style.window.tile)))
        units = sizes.boxes.total * sizes.blocks
        seconds = _phase_seconds(problem, example(geometry), vectors)
        return make_launch(stencil_kernel, style, sizes, places, units, seconds, threads, scratch)

    return depthwise.plan_windows(problem, launch, depthwise.packer(problem, threads))
