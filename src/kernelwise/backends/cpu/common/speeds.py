"""Turns a kernel's cycles and bytes into seconds on one thread of this machine.

It only has to rank candidates until they are measured.
"""

from functools import lru_cache

from kernelwise.backends.cpu.common.machine_model import machine
from kernelwise.core.arrays.expressions import Expr
from kernelwise.ops.elementwise_table import ELEMENTWISE

CACHE_LINE = 64  # bytes
INSTRUCTIONS_PER_CYCLE = 2.5
CALL = 3e-7  # seconds that any call takes
SUMS_IN_FLIGHT = 8  # an FMA's latency times the ports that run it
_FAST_SHARE_OF_L2 = 0.4  # Zen 3's last cache has half of L2's bandwidth.


def cycle_seconds(cycles: float) -> float:
    return cycles * machine().cycle


def l2_bytes() -> int:
    """What one thread may count on, where several share a cache."""
    return machine().l2_bytes


def beyond_caches(footprint: float) -> bool:
    return footprint > machine().last_cache_bytes


def last_cache_is_fast() -> bool:
    """Whether it is worth blocking for. On some CPUs it is little faster than memory."""
    model = machine()
    return model.l3.one > _FAST_SHARE_OF_L2 * model.l2.one


def l2_overflow_penalty(reused: float) -> float:
    """The slowdown of a kernel that keeps rereading `reused` bytes, as those outgrow L2."""
    return 1 if last_cache_is_fast() else 1 + min(1, max(0, reused / l2_bytes() - 0.25))


def transfer_seconds(moved: float, footprint: float) -> float:
    """The time to move bytes to or from the level of memory that holds `footprint` of them."""
    return moved / machine().bandwidth(footprint).one


def call_seconds(compute: float, memory: float) -> float:
    """The time of a call whose arithmetic and memory traffic overlap, but not perfectly."""
    return CALL + max(compute, memory) + min(compute, memory) / 4


def roofline(cycles: float, moved: float) -> float:
    model = machine()
    return call_seconds(cycles * model.cycle, moved / model.bandwidth(moved).one)


def roofline_from_memory(cycles: float, weights: float) -> float:
    """Like `roofline`, for bytes of weights that come from main memory, as a model's do."""
    model = machine()
    return call_seconds(
        cycles * model.cycle, 2 * weights / model.memory.one
    )  # Half of a copy reads.


@lru_cache(maxsize=1024)
def epilogue_cycles(expr: Expr) -> float:
    """Cycles per vector. The vectors are independent of each other, so they fill all ports."""
    return sum(ELEMENTWISE[n.op].instructions for n in expr.nodes() if n.op in ELEMENTWISE) / 4
