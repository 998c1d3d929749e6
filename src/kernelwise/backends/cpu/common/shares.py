"""Chooses how finely to cut a second axis, when the first gives the threads too few units."""

from kernelwise.core.arrays.integers import ceil_div, even_block
from kernelwise.core.arrays.sizes import at_least, maximum, minimum, where

UNITS_PER_THREAD = 4  # so that an uneven share idles a thread for at most a fifth of the time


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
        blocks = ceil_div(threads * UNITS_PER_THREAD, maximum(1, units))
        most = minimum(most, maximum(1, extent // (blocks * least)) * least)
    return even_block(maximum(1, extent), most, least)


def cuts_for(units: int, threads: int, evenness: int = 4) -> int:
    """The pieces to cut each unit into, if threads would idle over 1/`evenness` of the time."""
    if threads == 1:
        return 1
    slots = threads * ceil_div(units, threads)
    busy = at_least(evenness * units, (evenness - 1) * slots)
    return where(busy, 1, minimum(threads, ceil_div(evenness * threads, maximum(1, units))))


def bands_and_shares(bands: int, most_bands: int, panels: int, threads: int) -> tuple[int, int]:
    """For too few bands of pixels: a grid of bands by shares of panels, with a cell per thread.

    Each share repeats its band's preparation, and each band fetches its share's weights again. So
    there are no more of either than it takes.
    """
    shares = maximum(1, minimum(panels, threads // bands))
    shares = ceil_div(panels, ceil_div(panels, shares))
    return maximum(bands, minimum(most_bands, threads // shares)), shares
