"""The kernel for int8 products and convolutions: its tiles, its blocks of rows and its cost."""

from math import prod

from kernelwise.backends.cpu.common import speeds
from kernelwise.backends.cpu.common.declare import cpu_kernel, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.shares import balanced_shares
from kernelwise.backends.cpu.gemm import row_tiles
from kernelwise.backends.cpu.gemm.tiles import RegisterTile
from kernelwise.backends.cpu.integer import emit, pack, saturation
from kernelwise.backends.cpu.integer.row_table import SPARE_ROWS, Pixels
from kernelwise.codegen.language.dot_products import has_pair_sums
from kernelwise.core.arrays.dtypes import int32, int64
from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.shapes import dense_strides
from kernelwise.core.arrays.sizes import always_equal, at_least, maximum, minimum, typical, where
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.integer_products import STEP, IntegerProduct
from kernelwise.ops.windows import WindowAxis
from kernelwise.runtime.parameters import Deferred, Number, Static

_TILE_ROWS = 6  # Each row takes an address register.
_BLOCK_TILES = 32  # Reading the whole weight, as a block does, is a few percent of their time.
_LEAST_TILES = 4  # of a thread that reads the whole weight, or fetching it would take too long
_TABLE_BYTES = 16 << 10
_TYPICAL_RUN = 4
_TILE_CYCLES = 30


def has_plain_operands(problem: Problem[IntegerProduct]) -> object:
    if problem.detail.weight is None:
        return Unsupported("it takes a constant weight")
    return problem.inputs[0].contiguous or Unsupported("x is not contiguous")


def _tile(vectors: int, run: int = _TYPICAL_RUN) -> RegisterTile:
    """Beside the sums, registers hold a step of B and one of A."""
    isa = target().isa
    if isa.dot_product:
        others = vectors + 1
    elif run == saturation.EXACT or not has_pair_sums(isa):
        others = 2 * (vectors + 1) + 2  # Both are widened, with a mask, and then multiplied.
    else:
        others = vectors + 2 + (run == saturation.ALL_LISTED)  # Ones widen a product.
    rows = min(_TILE_ROWS, (isa.registers - others) // vectors)
    return RegisterTile(rows, vectors, isa.vector_bytes // int32.itemsize)


def _supports(problem: Problem[IntegerProduct], vectors: int) -> object:
    if _tile(vectors).rows < 3:
        return Unsupported("the tile does not fit the registers")
    if problem.detail.inputs % STEP:
        return Unsupported(f"a group's channels are no multiple of {STEP}")
    return has_plain_operands(problem)


def _seconds(problem: Problem[IntegerProduct], vectors: int) -> float:
    detail, tile = problem.detail, _tile(vectors)
    per_vector = saturation.run_cycles(_TYPICAL_RUN) if has_pair_sums(target().isa) else 0.5
    busy = max(tile.rows * vectors, speeds.SUMS_IN_FLIGHT + 2) * per_vector
    per_step = busy + 0.1 * (tile.rows + 2 * vectors)  # Loads are not quite free.
    taps = prod(axis.window for axis in _table_axes(detail)[0])
    per_tile = detail.depth / STEP * per_step + 2 * tile.rows * taps + _TILE_CYCLES
    tiles = tile.tiles_down(detail.rows) * detail.groups * ceil_div(detail.outputs, tile.width)
    finishing = problem.output.size / tile.lanes * speeds.epilogue_cycles(detail.epilogue.expr)
    return speeds.roofline_from_memory(tiles * per_tile + finishing, problem.inputs[1].size)


def _table_axes(detail: IntegerProduct) -> tuple[tuple[WindowAxis, ...], int]:
    """The axes that the table is made from, and how many adjacent pixels each of its taps reads."""
    slides = detail.window_axes
    unpadded = [always_equal(s.before, 0) and always_equal(s.after, 0) for s in slides]
    if all(unpadded) and all(s.window == 1 == s.stride for s in slides):
        return (WindowAxis(detail.rows, detail.rows),), 1
    if unpadded[-1] and slides[-1].dilation == 1 == detail.groups:
        return (*slides[:-1], slides[-1]._replace(window=1)), slides[-1].window
    return slides, 1


def _block_rows(
    detail: IntegerProduct, tile: RegisterTile, taps: int, threads: int
) -> tuple[int, int]:
    """A block's rows, and the most that it has at any size."""
    channels, rows = detail.groups * detail.inputs, maximum(1, detail.rows)
    fitting = min(speeds.l2_bytes() // (2 * channels), _TABLE_BYTES // (taps * int64.itemsize))
    most = max(2, min(_BLOCK_TILES, fitting // tile.rows)) * tile.rows
    # A thread that keeps its rows finds in its cache what the step before left there. But then
    # each thread reads the whole weight, so they share out the panels if that is far larger.
    keeps = at_least(4 * rows * (detail.inputs + detail.outputs), detail.depth * detail.outputs)
    own = where(keeps * at_least(rows, threads * _LEAST_TILES * tile.rows), threads, 1)
    panels = detail.groups * ceil_div(detail.outputs, tile.width)
    balanced = balanced_shares(panels, typical(rows, most), threads, tile.rows)
    shares = minimum(maximum(own, balanced), ceil_div(rows, tile.rows))
    blocks = shares * ceil_div(rows, shares * most)
    return ceil_div(rows, blocks), most


def _known_if_one(count: int) -> Number:
    """Its loop then goes, which counts where a tile has only a few steps."""
    return Static(1) if count == 1 else count


@cpu_kernel(
    ("integer_linear", "integer_conv"),
    supports=_supports,
    cost=_seconds,
    candidates=[{"vectors": count} for count in (2, 4, 3, 1)],
)
def simd_integer(problem: Problem[IntegerProduct], threads: int, vectors: int) -> Plan:
    detail, tile, in_runs = problem.detail, _tile(vectors), has_pair_sums(target().isa)
    assert detail.weight is not None
    axes, joined = _table_axes(detail)
    taps, tap_steps = prod(axis.window for axis in axes), detail.inputs * joined // STEP
    packed = pack.packed_weight(detail.weight, detail.groups, tile.width, tap_steps, in_runs)
    run, *parts = pack.Header.of(packed)
    tile, has_list = _tile(vectors, run), run != saturation.EXACT
    epilogue, results, places = row_tiles.describe_results(problem)
    slot = len(problem.inputs) + 1
    places = [(0, 0), (2, 0), *((slot, at) for at in (parts if has_list else parts[:1])), *places]

    channels = detail.groups * detail.inputs
    block_rows, most = _block_rows(detail, tile, taps, threads)
    strides = dense_strides((1, *(axis.extent for axis in axes), channels), 1)[:-1]
    padding = ceil_div(channels * joined, speeds.CACHE_LINE) * speeds.CACHE_LINE
    pitch = most + SPARE_ROWS
    sizes = emit.IntegerSizes(
        *(detail.rows, block_rows, _known_if_one(detail.groups), detail.inputs, detail.outputs),
        *(_known_if_one(taps), tap_steps, run),
        panel_words=(1 + bool(run) * taps * tap_steps) * tile.width,
        padding_bytes=padding,
        pixels=Deferred(Pixels(axes, strides, pitch)),
        pitch=pitch,
        results=results,
    )
    widths = row_tiles.PanelWidths.of(detail.outputs, tile.width)
    style = emit.IntegerStyle(
        tile,
        row_tiles.tile_heights(tile.rows, detail.rows),
        widths,
        epilogue,
        run > saturation.EXACT,
        has_list,
    )
    units = ceil_div(detail.rows, block_rows) * detail.groups * ceil_div(detail.outputs, tile.width)
    seconds = _seconds(problem.at_example, vectors)
    scratch = emit.scratch_bytes(tile, padding, taps * pitch)
    launch = make_launch(
        emit.integer_kernel, style, sizes, places, units, seconds, threads, scratch
    )
    return Plan((launch,), (packed,), serves_all_sizes=True)
