"""The attention kernels: which calls each supports, its tiles, and its launches."""

from math import gcd, prod

from kernelwise.backends.cpu.attention import emit_decode
from kernelwise.backends.cpu.attention.cost import decode_seconds, tiles_seconds
from kernelwise.backends.cpu.attention.emit import Offsets, TileSizes, tiles_kernel
from kernelwise.backends.cpu.attention.emit_decode import CHUNK, SUMMARY, Cache, DecodeSizes
from kernelwise.backends.cpu.attention.panel import scratch_layout
from kernelwise.backends.cpu.common.declare import cpu_kernel, supports_dtypes, target
from kernelwise.backends.cpu.common.launch import make_launch
from kernelwise.backends.cpu.common.speeds import CALL
from kernelwise.backends.cpu.gemm.tiles import RegisterTile, most_rows
from kernelwise.backends.cpu.sweep.plan import sweep_launch
from kernelwise.codegen.attention_scores import cache_copies, describe_call, input_array
from kernelwise.core.arrays.integers import ceil_div, floor_power_of_two
from kernelwise.core.arrays.shapes import dense_strides
from kernelwise.core.arrays.sizes import example, is_symbolic, maximum, pin, same
from kernelwise.core.kernels.kernel import Unsupported
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.attention import PRESENT, AttentionDetail
from kernelwise.runtime.parameters import Static

_OPS = ("attention", "fused_attention")
_FEW_QUERIES = 8
_LEAST_LANES = 2
_PANEL_OVERHEAD = 0.5  # in vectors, for the keys and values that each panel reads again
_MERGE_SHARE = 1 / 32  # of the time that the chunks take
_THREADED_MERGE_SECONDS = 7e-6


def _places(slots: int) -> list[tuple[int, int]]:
    return [(slot, 0) for slot in range(slots)]


def _panels(detail: AttentionDetail, tile: RegisterTile, threads: int) -> int:
    """Of each key head. They are narrower than the tile if that keeps more threads busy."""
    vectors = ceil_div(detail.group * detail.queries, tile.lanes)
    heads = example(prod(detail.batch) * detail.key_heads)

    def panels(width: int) -> int:
        return maximum(ceil_div(vectors, tile.vectors), vectors // width * (width < tile.vectors))

    def duration(width: int) -> float:
        count = max(1, example(panels(width)))
        widest = ceil_div(example(vectors), count)
        return ceil_div(heads * count, threads) * (widest + _PANEL_OVERHEAD)

    # The bits must not depend on the threads. They would with more chains of sums, or if a sliding
    # window made the blocks of keys start elsewhere.
    widths = [
        n for n in range(tile.vectors, 0, -1) if tile._replace(vectors=n).chains == tile.chains
    ]
    may_narrow = threads > 1 and detail.scoring.first_key is None
    return panels(min(widths, key=duration) if may_narrow else tile.vectors)


@cpu_kernel(_OPS, supports=supports_dtypes, cost=tiles_seconds)
def simd_attention(problem: Problem[AttentionDetail], threads: int) -> Plan:
    detail, isa = problem.detail, target().isa
    # Beside the products of many queries, a separate copy of the cache costs little.
    copies = tuple(sweep_launch(sweep, places, threads) for sweep, places in cache_copies(problem))
    if not problem.output.size:
        return Plan(copies)
    call, slots = describe_call(problem), len(problem.inputs) + len(problem.outputs)
    # The rows are a power of two, which divides the usual widths of heads.
    vectors = 3 if most_rows(isa, 3) >= 4 else 2
    lanes = isa.vector_bytes // call.dtype.itemsize
    tile = RegisterTile(floor_power_of_two(most_rows(isa, vectors)), vectors, lanes)
    parts, offsets = _panels(detail, tile, threads), None
    if "offsets" in problem.names:
        slot = problem.names.index("offsets")
        given = problem.inputs[slot]
        parts, offsets = given.size + 1, Offsets(slot, given.dtype, given.strides[0])
    _, scratch = scratch_layout(call, tile, detail.width, detail.value_width)
    sizes, seconds = (
        TileSizes(call, parts, offsets, slots),
        tiles_seconds(problem.at_example) - CALL,
    )
    units = prod(call.outer) * parts
    launch = make_launch(
        tiles_kernel, tile, sizes, _places(slots), units, seconds, threads, scratch
    )
    return Plan((*copies, launch))


def _decode_lanes(detail: AttentionDetail) -> int:
    most = target().isa.vector_bytes // detail.epilogue.accumulator.itemsize
    return gcd(most, example(detail.width), example(detail.value_width))


def _supports_decoding(problem: Problem[AttentionDetail]) -> object:
    if not (supported := supports_dtypes(problem)):
        return supported
    detail = problem.detail
    if is_symbolic(detail.queries) or detail.queries > _FEW_QUERIES or "offsets" in problem.names:
        return Unsupported(f"it takes a fixed number of queries, up to {_FEW_QUERIES}")
    if not problem.output.size or not detail.width or _decode_lanes(detail) < _LEAST_LANES:
        return Unsupported("the heads' widths must divide into vectors")
    for name, x in zip(problem.names, problem.inputs, strict=True):
        if name in ("key", "value", *PRESENT) and (is_symbolic(x.size) or x.size):
            may_be_transposed = name == "key" and not problem.later_outputs
            strides = detail.strides[name][-1 - may_be_transposed :]
            if not any(same(stride, x.dtype.itemsize) for stride in reversed(strides)):
                return Unsupported(f"the rows of {name} must be contiguous")
    return True


def _decode_cost(problem: Problem[AttentionDetail]) -> float:
    return decode_seconds(problem, _decode_lanes(problem.detail))


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if number % n == 0)


@cpu_kernel(_OPS, supports=_supports_decoding, cost=_decode_cost)
def simd_decode(problem: Problem[AttentionDetail], threads: int) -> Plan:
    """Its code is specialised on the group and the widths, which a model never varies."""
    detail, slots = problem.detail, len(problem.inputs) + len(problem.outputs)
    group, width, value_width = pin((detail.group, detail.width, detail.value_width))
    call = describe_call(problem)._replace(
        group=Static(group),
        queries=Static(detail.queries),
        width=Static(width),
        value_width=Static(value_width),
    )
    rows, lanes, size = group * detail.queries, _decode_lanes(detail), call.dtype.itemsize
    vectors = _largest_divisor(value_width // lanes, 4)
    tile = RegisterTile(_largest_divisor(rows, most_rows(target().isa, vectors)), vectors, lanes)

    cache, chunks = None, ceil_div(detail.keys, CHUNK)
    if problem.later_outputs:
        sources = [(input_array(problem, a), input_array(problem, b)) for a, b in PRESENT.items()]
        cache = Cache(problem.inputs[problem.names.index("past_key")].shape[-2], tuple(sources))
    per_key_head, key_heads = chunks * rows * (value_width + SUMMARY), prod(call.outer)
    sizes = DecodeSizes(call, chunks, cache, slots, dense_strides(call.outer, per_key_head))
    places, seconds = _places(slots + 1), _decode_cost(problem.at_example) - CALL
    scratch = emit_decode.scratch_elements(rows, width) * size
    first = make_launch(
        emit_decode.chunks_kernel,
        tile,
        sizes,
        places,
        key_heads * chunks,
        seconds,
        threads,
        scratch,
    )
    seconds *= _MERGE_SHARE
    threads = threads if problem.is_symbolic or seconds > _THREADED_MERGE_SECONDS else 1
    merge = make_launch(
        emit_decode.merge_kernel, tile, sizes, places, key_heads * rows, seconds, threads
    )
    return Plan((first, merge), (key_heads * per_key_head * size,))
