"""The convolution kernel for few output channels: its choice of tile and box, and its launches."""

from kernelwise.backends.cpu.common.declare import cpu_kernel, supports_dtypes, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.conv import cost, filters
from kernelwise.backends.cpu.conv.boxes import Boxes, choose_box, l2_share
from kernelwise.backends.cpu.conv.emit_narrow import NarrowSizes, NarrowStyle, narrow_kernel
from kernelwise.backends.cpu.conv.phases import Phase, phases, pin_channels
from kernelwise.backends.cpu.conv.staging import Staging
from kernelwise.backends.cpu.gemm.tiles import VECTOR_COUNTS, choose_tile
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import example, is_symbolic, typical
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.convolutions import Convolution

_WIDE = 192  # pixels. All boxes at least this wide get the same tile.
_MAX_SYMBOLIC_STRIDE = 64  # A tile that is wider than its box needs scratch for all its windows.


def _choose(detail: Convolution, phase: Phase, threads: int) -> tuple[NarrowStyle, tuple[int, ...]]:
    geometry, dtype, isa = phase.geometry, detail.epilogue.accumulator, target().isa
    lanes, pitch = isa.vector_bytes // dtype.itemsize, max(1, detail.inputs)
    wanted, widest_tile = 1 if detail.groups >= 4 * threads else threads, VECTOR_COUNTS[-1] * lanes
    box = choose_box(geometry, pitch * dtype.itemsize, l2_share(3), wanted, widest_tile)
    any_width = is_symbolic(geometry.window_axes[2].out)
    width = min(typical(box[2], VECTOR_COUNTS[0] * lanes) if any_width else example(box[2]), _WIDE)
    tiles = (choose_tile(isa, dtype, vectors, detail.outputs, width) for vectors in VECTOR_COUNTS)
    tile = min(tiles, key=lambda tile: tile.cycles(detail.outputs, width))
    staging = Staging.of(geometry, (detail.dtype, dtype), detail.inputs, pitch, lanes, planar=True)
    epilogue = geometry.epilogue_store(detail.epilogue.expr, along_width=True)
    return NarrowStyle(tile, staging, epilogue, any_width), box


def _bind(
    detail: Convolution, phase: Phase, style: NarrowStyle, box: tuple[int, ...]
) -> NarrowSizes:
    panels = ceil_div(detail.outputs, style.tile.rows)
    return NarrowSizes(Boxes.of(phase.geometry, box), detail.groups, detail.outputs, panels)


def _phase_seconds(detail: Convolution, phase: Phase) -> float:
    style, box = _choose(detail, phase, 1)
    return cost.narrow_seconds(detail, style, _bind(detail, phase, style, box))


def _seconds(problem: Problem[Convolution]) -> float:
    return sum(_phase_seconds(problem.detail, phase) for phase in phases(problem))


def _supports(problem: Problem[Convolution]) -> object:
    if not (answer := supports_dtypes(problem)):
        return answer
    detail = problem.detail
    if detail.outputs * detail.epilogue.accumulator.itemsize >= 2 * target().isa.vector_bytes:
        return Unsupported("a group's channels fill two vectors")
    if detail.inputs == detail.outputs == 1:
        return Unsupported("it is depthwise")
    across = detail.window_axes[-1]
    if is_symbolic(across.out) and across.stride > _MAX_SYMBOLIC_STRIDE:
        return Unsupported("the width is symbolic, and the stride along it is too large")
    plain = problem.output.size and not detail.roles.block
    return plain or Unsupported("the result is empty, or its channels are in blocks")


@cpu_kernel(filters.OPS, supports=_supports, cost=_seconds)
def simd_narrow(problem: Problem[Convolution], threads: int) -> Plan:
    detail = pin_channels(problem.detail)

    def make(phase: Phase, packed: tuple[int, int]) -> filters.PhaseLaunches:
        style, box = _choose(detail, phase, threads)
        sizes, scratch = _bind(detail, phase, style, box), style.nbytes(box)
        units, places = sizes.groups * sizes.boxes.total, [*phase.geometry.places, packed]
        seconds, rows = _phase_seconds(detail, example(phase)), style.tile.rows
        launch = make_launch(narrow_kernel, style, sizes, places, units, seconds, threads, scratch)
        return launch, filters.pack_filters(problem, phase.weights, rows, packed[1], threads)

    return filters.plan_phases(problem, make)
