"""Proves where products of bytes may be summed in 16 bits, on x86 without a dot product.

There `pair_sums` multiplies twice as many bytes as any exact instruction. A run is a number of
steps whose pair sums are added up before they are widened. No activation exceeds 255, so a lane
cannot overflow if its positive weights, and its negative ones, each add up to at most 128. Trained
weights are mostly small. The few steps that would break the bound are moved out of their run, and
are multiplied exactly.
"""

import numpy as np

_BOUND = 128  # 255 * 128 < 2**15
_LONGEST_RUN = 16
_SAMPLED_BYTES = 32 << 10
MOVED_CYCLES = 1.6  # for one vector of one step, as in `run_cycles`


def run_cycles(run: int) -> float:
    """A step takes one of the two multipliers for a cycle, and so does widening the run."""
    return 0.5 + 0.6 / run


def _peaks(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each run and 16-bit lane, the sum of its positive weights and that of the others."""
    up, total = (x.sum(1, dtype=np.int16) for x in (np.maximum(runs, 0), runs))
    up, total = (x[:, ::2] + x[:, 1::2] for x in (up, total))
    return up, up - total


def unsafe_steps(steps: np.ndarray, run: int) -> np.ndarray:
    """Marks the steps without which every run is safe. `steps` has a row of int8 for each."""
    runs = steps.reshape(-1, run, steps.shape[-1])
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
    return moved.ravel()


def choose_run(taps: np.ndarray) -> int:
    """The fastest length of run for weights of (taps, steps, bytes), or 0 to move every step."""
    sample = taps[:: max(1, taps.nbytes // _SAMPLED_BYTES) | 1]
    cycles = {0: MOVED_CYCLES}
    for run in (n for n in range(1, _LONGEST_RUN + 1) if taps.shape[1] % n == 0):
        share = float(unsafe_steps(sample, run).mean())
        cycles[run] = run_cycles(run) + share * MOVED_CYCLES
        if run_cycles(_LONGEST_RUN) + share * MOVED_CYCLES > min(cycles.values()):
            break  # Longer runs only move more.
    return min(cycles, key=cycles.__getitem__)
