"""A cost model of one core. It only has to rank candidates until they are measured.

The figures are rounded from a Zen 3 server core.
"""

from functools import lru_cache

from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.system.hardware import host
from kernelwise.ops.elementwise_table import ELEMENTWISE

CACHE_LINE = 64  # bytes
CYCLE = 1 / 3.0e9  # seconds
INSTRUCTIONS_PER_CYCLE = 2.5
CALL = 3e-7  # seconds that any call takes
SUMS_IN_FLIGHT = 8  # an FMA's latency times the ports that run it
_FETCHED_BYTES_PER_SECOND = 12e9


def beyond_caches(footprint: float) -> bool:
    return footprint > host().last_cache_bytes


def last_cache_is_fast() -> bool:
    """Zen's last-level cache is nearly as fast as L2. A Xeon's is little faster than memory."""
    return "AMD" in host().model


def l2_overflow_penalty(reused: float) -> float:
    """The slowdown of a kernel that keeps rereading `reused` bytes, as those outgrow L2."""
    return 1 if last_cache_is_fast() else 1 + min(1, max(0, reused / host().l2_bytes - 0.25))


def transfer_seconds(moved: float, footprint: float) -> float:
    """The time to move bytes to or from the level of memory that holds `footprint` of them."""
    machine = host()
    if footprint <= machine.l1_bytes:
        return moved / 150e9
    if footprint <= machine.l2_bytes:
        return moved / 80e9
    return moved / (25e9 if beyond_caches(footprint) else 55e9)


def call_seconds(compute: float, memory: float) -> float:
    """The time of a call whose arithmetic and memory traffic overlap, but not perfectly."""
    return CALL + max(compute, memory) + min(compute, memory) / 4


def roofline(cycles: float, moved: float) -> float:
    return call_seconds(cycles * CYCLE, transfer_seconds(moved, moved))


def roofline_from_memory(cycles: float, weights: float) -> float:
    """Like `roofline`, for bytes of weights that come from main memory, as a model's do."""
    return call_seconds(cycles * CYCLE, weights / _FETCHED_BYTES_PER_SECOND)


@lru_cache(maxsize=1024)
def epilogue_cycles(expr: Expr) -> float:
    """Cycles per vector. The vectors are independent of each other, so they fill all ports."""
    return sum(ELEMENTWISE[n.op].instructions for n in expr.nodes() if n.op in ELEMENTWISE) / 4
