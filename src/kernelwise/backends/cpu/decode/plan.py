"""The kernels for rows times a quantised weight: their tiles, blocks of rows and costs."""

from collections.abc import Callable
from math import prod

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.shares import balanced_shares
from kernelwise.backends.cpu.decode import emit, emit_rounded
from kernelwise.backends.cpu.decode.codes import CodeSizes, CodeStyle
from kernelwise.backends.cpu.gemm import row_tiles
from kernelwise.backends.cpu.gemm.tiles import RegisterTile, most_rows
from kernelwise.core.arrays.dtypes import float32
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import maximum, typical
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Launch, Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.packed_codes import PANEL, WORD
from kernelwise.ops.quantised_linear import QuantisedProduct

_TILE_ROWS = 6
_SLICE_DEPTH = 384  # as for a float32 weight
_BLOCK_ROWS = 264  # Each block decodes the whole weight, which is 1% of this many rows' time.
_DECODING_CYCLES = 1  # for a vector
_ROUNDING_CYCLES = 25  # for a group

QuantisedProblem = Problem[QuantisedProduct]


def _rows(problem: QuantisedProblem) -> int:
    return prod(problem.inputs[0].shape[:-1])


def _tile(problem: QuantisedProblem, panels: int) -> RegisterTile:
    isa = target().isa
    lanes = isa.vector_bytes // float32.itemsize
    vectors = panels * PANEL // lanes
    # Integer products also hold a mask, and a product that is not yet added.
    spare = isa.registers - vectors - 4
    rows = spare // vectors if problem.detail.rounded_group else most_rows(isa, vectors)
    return RegisterTile(min(_TILE_ROWS, rows), vectors, lanes)


def _supports(problem: QuantisedProblem, panels: int, rounds_x: bool) -> object:
    if panels > 1 and _tile(problem, panels).rows < _TILE_ROWS:
        return Unsupported("the tile does not fit the registers")
    if bool(problem.detail.rounded_group) != rounds_x:
        return Unsupported(f"the call {'does not round' if rounds_x else 'rounds'} x")
    if not problem.detail.depth or not problem.detail.outputs:
        return Unsupported("there is nothing to sum")
    plain = all(x.contiguous for x in problem.inputs[: 3 + problem.detail.has_zeros])
    return plain or Unsupported("an input is not contiguous")


def _seconds(problem: QuantisedProblem, panels: int) -> float:
    detail, tile, rows = problem.detail, _tile(problem, panels), _rows(problem)
    vectors = ceil_div(detail.outputs, tile.width) * tile.vectors
    # A narrow tile waits for its loads and for its sums.
    per_row = (0.2 if detail.rounded_group else 0.5) * (1 + 0.25 / tile.vectors**2)
    decoding = 0.1 if detail.rounded_group else _DECODING_CYCLES
    per_vector = detail.depth * (rows * per_row + decoding)
    per_vector += rows * speeds.epilogue_cycles(detail.epilogue.expr)
    return speeds.roofline_from_memory(vectors * per_vector, problem.inputs[1].nbytes)


def _launch(
    kernel: Callable[..., None], problem: QuantisedProblem, threads: int, panels: int, x: int
) -> Launch:
    """`x` is the slot of the rows."""
    detail, tile, rows = problem.detail, _tile(problem, panels), _rows(problem)
    codes, scales = problem.inputs[1:3]
    epilogue, results, places = row_tiles.describe_results(problem)
    places = [(x, 0), *((slot, 0) for slot in range(1, 3 + detail.has_zeros)), *places]
    widths, columns = (
        row_tiles.PanelWidths.of(detail.outputs, tile.width),
        ceil_div(detail.outputs, tile.width),
    )
    heights = row_tiles.tile_heights(tile.rows, rows)
    if detail.rounded_group:
        heights = tuple(dict.fromkeys((*heights, 1)))
    style = CodeStyle(
        *(tile, heights, widths, detail.code_dtype, codes.dtype, detail.has_zeros),
        *(detail.depth % WORD, detail.rounded_group, epilogue),
    )
    shares = balanced_shares(columns, typical(rows, _BLOCK_ROWS), threads, emit.FEW_ROWS)
    blocks = maximum(1, ceil_div(rows, shares * _BLOCK_ROWS)) * shares
    block_rows = maximum(1, ceil_div(rows, blocks))
    slice_depth = ceil_div(detail.depth, ceil_div(detail.depth, _SLICE_DEPTH) * WORD) * WORD
    sizes = CodeSizes(
        *(rows, block_rows, detail.depth, detail.outputs, detail.block),
        *(codes.shape[1] * PANEL, scales.shape[1], slice_depth, results),
    )
    scratch = (slice_depth + _BLOCK_ROWS + 2 * tile.rows) * tile.width * float32.itemsize
    units, seconds = ceil_div(rows, block_rows) * columns, _seconds(problem.at_example, panels)
    return make_launch(kernel, style, sizes, places, units, seconds, threads, scratch)


_CANDIDATES = [{"panels": count} for count in (1, 2, 3, 4)]


@cpu_kernel(
    ("quantised_linear",),
    supports=lambda problem, panels: _supports(problem, panels, False),
    cost=_seconds,
    candidates=_CANDIDATES,
)
def simd_decoding(problem: QuantisedProblem, threads: int, panels: int) -> Plan:
    return Plan(
        (_launch(emit.decoding_kernel, problem, threads, panels, 0),), serves_all_sizes=True
    )


@cpu_kernel(
    ("quantised_linear",),
    supports=lambda problem, panels: _supports(problem, panels, True),
    cost=_seconds,
    candidates=_CANDIDATES,
)
def simd_rounded(problem: QuantisedProblem, threads: int, panels: int) -> Plan:
    group, slot = problem.detail.rounded_group, len(problem.inputs) + 1
    groups = _rows(problem) * (problem.detail.depth // group)
    seconds = speeds.cycle_seconds(problem.at_example.inputs[0].size / group * _ROUNDING_CYCLES)
    style, places = emit_rounded.RoundingStyle(group), [(0, 0), (slot, 0)]
    first = make_launch(emit_rounded.rounding_kernel, style, (), places, groups, seconds, threads)
    second = _launch(emit_rounded.rounded_kernel, problem, threads, panels, slot)
    return Plan((first, second), (groups * emit_rounded.group_bytes(group),), serves_all_sizes=True)
