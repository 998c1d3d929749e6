"""Decides which sizes a call's program serves, from the sizes that calls of its kind have had.

The first size gets an exact program, unless some sizes are declared to vary. From the second on,
the sizes that have changed are symbols, and one general program serves them all. A size, or a band
of sizes, gets a program of its own only after it has run for many times as long as choosing takes.
"""

from collections import Counter, deque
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
        self._own_program: BoundedCache[Hashable, bool] = BoundedCache(64)  # sizes and bands
        self._programs = 0
        self._recent = Counter[Hashable]()
        self._band_seconds = Counter[Hashable]()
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
        if self._recent.total() > cost / _EXACT_SHARE:
            self._recent.clear()
        self._recent[exact] += seconds  # type: ignore[assignment]
        if band != self._band_of(example):
            self._band_seconds[band] += seconds  # type: ignore[assignment]
        # One long call says nothing of whether its size will come again.
        if self._recent[exact] >= cost + seconds:
            del self._recent[exact]
            return self._own_program.put(exact, True)
        if self._band_seconds[band] >= _BAND_PAYBACK * cost:
            del self._band_seconds[band]
            return self._own_program.put(band, True)
        return False
