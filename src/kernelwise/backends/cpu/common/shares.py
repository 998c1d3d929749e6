"""Chooses how finely to cut a second axis, when the first gives the threads too few units."""

from kernelwise.core.arrays.integers import ceil_div, even_block
from kernelwise.core.arrays.sizes import maximum, minimum

_UNITS_PER_THREAD = 4  # so that an uneven share idles a thread for at most a fifth of the time


def balanced_shares(units: int, extent: int, threads: int, overhead: int) -> int:
    """Into how many shares to cut `extent`, so that the threads finish `units` of each soonest.

    Each unit of each share costs `overhead` elements more than its part of the extent.
    """

    def duration(shares: int) -> int:
        return ceil_div(units * shares, threads) * (ceil_div(extent, shares) + overhead)

    return min(range(1, threads + 1), key=duration)


def shared_block(extent: int, units: int, threads: int, least: int, most: int) -> int:
    """A block of `extent` that gives each thread a few units, if there are `units` for each block.

    It is a multiple of `least`, or the whole extent. The sizes may be symbolic.
    """
    if threads > 1:
        blocks = ceil_div(threads * _UNITS_PER_THREAD, maximum(1, units))
        most = minimum(most, maximum(1, extent // (blocks * least)) * least)
    return even_block(maximum(1, extent), most, least)
