"""Proves where products of bytes may be summed in 16 bits, on x86 without a dot product.

There `pair_sums` multiplies twice as many bytes as any exact instruction. No activation exceeds
255, so a lane cannot overflow if its positive weights, and its negative ones, each add up to at
most 128. Trained weights are mostly small.

A run is a number of steps whose pair sums are added up before they are widened. A step that would
break its run's bound leaves it, for a list of steps that are widened one by one. A step that breaks
the bound even alone is listed twice, with half of its weights each time. Where most steps
do, the exact instructions are faster.
"""

import numpy as np

from kernelwise.core.arrays.integers import ceil_div

_BOUND = 128  # 255 * 128 < 2**15
_RUNS = (2, 3, 4, 6, 8, 12, 16)
_SAMPLED_BYTES = 32 << 10

ALL_LISTED, EXACT = 0, 1
"""These stand in for a length of run, where a weight has no runs."""

# These are for one vector of one step, as is `run_cycles`.
_LISTED_CYCLES = 1.05
_EXACT_CYCLES = 1.55


def run_cycles(run: float) -> float:
    """A step is a product and a sum, and so is widening the run."""
    return 0.65 + 0.65 / run


def _peaks(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each run and 16-bit lane, the sum of its positive weights and that of the others."""
    up, total = (x.sum(1, dtype=np.int16) for x in (np.maximum(runs, 0), runs))
    up, total = (x[:, ::2] + x[:, 1::2] for x in (up, total))
    return up, up - total


def unsafe_steps(taps: np.ndarray, run: int) -> np.ndarray:
    """Marks the steps without which every run is safe, for int8 of (taps, steps, bytes).

    Each tap starts a new run.
    """
    count, steps, size = taps.shape
    whole = np.pad(taps, ((0, 0), (0, -steps % run), (0, 0))) if steps % run else taps
    runs = whole.reshape(-1, run, size)
    moved, numbers = np.zeros(runs.shape[:2], bool), np.arange(len(runs))
    while len(runs):
        up, down = _peaks(runs)
        worst = np.maximum(up, down)
        unsafe = np.flatnonzero(worst.max(1) > _BOUND)
        runs, numbers, each = runs[unsafe], numbers[unsafe], np.arange(len(unsafe))
        # The step that adds most to the worst lane goes.
        lane = worst[unsafe].argmax(1)
        sign = np.where(up[unsafe, lane] >= down[unsafe, lane], 1, -1)[:, None]
        shares = sum(np.maximum(runs[each, :, 2 * lane + at] * sign, 0) for at in (0, 1))
        step = np.argmax(shares, 1)
        moved[numbers, step], runs[each, step] = True, 0
    return moved.reshape(count, -1)[:, :steps]


def _saturates(steps: np.ndarray) -> np.ndarray:
    """Two weights of opposite signs never do, so the size of their sum decides."""
    sums = np.add(steps[:, ::2], steps[:, 1::2], dtype=np.int16)
    return np.asarray(np.abs(sums, out=sums).max(1, initial=0) > _BOUND)


def safe_steps(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Steps that cannot saturate and have the same sum, and the number of each one's source."""
    sources = np.repeat(np.arange(len(steps)), 1 + _saturates(steps))
    safe, first = steps[sources], np.flatnonzero(sources[:-1] == sources[1:])
    safe[first, 1::2] = safe[first + 1, ::2] = 0
    return safe, sources


def choose_run(taps: np.ndarray) -> int:
    """The fastest length of run, or `ALL_LISTED`, or `EXACT`."""
    sample, steps = taps[:: max(1, taps.nbytes // _SAMPLED_BYTES) | 1], taps.shape[1]
    twice = float(_saturates(sample.reshape(-1, taps.shape[-1])).mean())
    cycles = {ALL_LISTED: (1 + twice) * _LISTED_CYCLES, EXACT: _EXACT_CYCLES}
    for run in sorted({ceil_div(steps, ceil_div(steps, n)) for n in _RUNS} - {1}):
        listing = (float(unsafe_steps(sample, run).mean()) + twice) * _LISTED_CYCLES
        cycles[run] = run_cycles(steps / ceil_div(steps, run)) + listing
        if run_cycles(_RUNS[-1]) + listing > min(cycles.values()):
            break  # Longer runs only list more.
    return min(cycles, key=cycles.__getitem__)
