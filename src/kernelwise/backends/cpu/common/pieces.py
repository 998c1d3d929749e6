"""Cuts a launch's work into enough pieces for its threads."""

from kernelwise.core.arrays.integers import ceil_div
from kernelwise.core.arrays.sizes import at_least, maximum, minimum, where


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
