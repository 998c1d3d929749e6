"""Decides which sizes a call's program serves, from the sizes that calls of its kind have had.

The first size gets an exact program, unless some sizes are declared to vary. From the second on,
the sizes that have changed are symbols, and one general program serves them all. A size, or a band
of sizes, gets a program of its own only after it has run for many times as long as choosing takes.
"""

from collections import deque
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.dispatch.calls.call_symbols import CallSymbols, SizeName

SECONDS_PER_STEP = 0.02
"""Choosing a program again takes up to about this long for each step, compiling included."""

# An exact program is tuned, and may be specialised. It is made for a size that has run for as long
# as choosing takes, and that has at least this share of the recent run time.
_EXACT_SHARE = 1 / 4
# A size with a smaller share, such as one layer's among many, must run this many times as long.
_EXACT_PAYBACK = 10
_MAX_REMEMBERED = 1024  # sizes and bands
# A band's program gains only some percent, so the band must first run for this many times as long.
_BAND_PAYBACK = 30
_BAND_BITS = 2  # the sizes of a band differ by less than a factor of 4
# So many general programs are made on trust. One that pins a size counts as four.
_FREE_PROGRAMS = 16

Sizes = Mapping[SizeName, int]


def _band(size: int) -> int:
    return size.bit_length() // _BAND_BITS


class SizeHistory:
    """What is known of the calls that differ only in their sizes."""

    def __init__(self, first: Sizes, varying: Collection[SizeName] = ()) -> None:
        """`varying` are the sizes that are declared to vary."""
        self._first, self._varying = first, set(varying)
        self._own_program: BoundedCache[Hashable, bool] = BoundedCache(_MAX_REMEMBERED)
        self._programs = 0
        self._recent: dict[Hashable, float] = {}
        self._seconds: BoundedCache[Hashable, float] = BoundedCache(_MAX_REMEMBERED)
        self.tally = np.zeros(2, np.int64)  # general programs count their calls here
        self.programs: deque[Any] = deque(maxlen=_FREE_PROGRAMS)  # the latest, for reports
        if not varying:
            self.keep_exact(first)

    def keep_exact(self, sizes: Sizes) -> None:
        self._own_program.put(("size", *sizes.values()), True)

    def varying(self, sizes: Sizes) -> set[SizeName]:
        """The sizes that should be symbols in this call's program."""
        self._varying |= {name for name, size in sizes.items() if size != self._first.get(name)}
        # Where the code needs each size's value, a symbol only makes choosing slower.
        futile = self._programs >= max(_FREE_PROGRAMS, self.tally[0] / 2)
        return (
            set() if futile or self._own_program.get(("size", *sizes.values())) else self._varying
        )

    def note_attempt(self, pinned: bool) -> None:
        self._programs += 4 if pinned else 1

    def _band_of(self, sizes: Sizes) -> Hashable:
        return "band", *map(_band, sizes.values())

    def guard_band(self, sizes: Sizes, symbols: CallSymbols) -> None:
        """Keep the program to its band, if it is being made for that."""
        if self._own_program.get(self._band_of(sizes)):
            symbols.stays_near_example = True
            for name, size in symbols.sizes.items():
                bits = _band(sizes[name]) * _BAND_BITS
                symbols.require(abs(size) - (1 << bits) // 2, ">=")
                symbols.require((1 << bits + _BAND_BITS - 1) - 1 - abs(size), ">=")

    def earns_own_program(self, sizes: Sizes, example: Sizes, seconds: float, cost: float) -> bool:
        """Count the `seconds` of a program chosen for `example`. Choosing again would `cost`."""
        exact, band = ("size", *sizes.values()), self._band_of(sizes)
        if sum(self._recent.values()) > cost / _EXACT_SHARE:
            self._recent.clear()
        recent = self._recent[exact] = self._recent.get(exact, 0) + seconds
        # One long call says nothing of whether its size will come again, so it does not count.
        hot = recent - seconds >= cost or self._has_run(
            exact, seconds, _EXACT_PAYBACK * cost + seconds
        )
        if hot or self._own_program.get(exact):
            self._recent.pop(exact, None)
            return self._own_program.put(exact, True)
        if band != self._band_of(example) and self._has_run(band, seconds, _BAND_PAYBACK * cost):
            return self._own_program.put(band, True)
        return False

    def _has_run(self, key: Hashable, seconds: float, needed: float) -> bool:
        """Adds to a size's or a band's time. The count starts again once it is enough."""
        total = (self._seconds.get(key) or 0) + seconds
        return not self._seconds.put(key, 0 if total >= needed else total)
