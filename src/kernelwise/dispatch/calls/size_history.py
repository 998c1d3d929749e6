"""Decides which sizes a call's program serves, from the sizes that calls of its kind have had.

The first size gets an exact program, unless some sizes are declared to vary. From the second on,
the sizes that have changed are symbols, and one general program serves them all. A size, or a band
of sizes, gets a program of its own only after it has run for many times as long as choosing takes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from kernelwise import _kwnative
from kernelwise.core.arrays.devices import DeviceArray, device_of
from kernelwise.core.system.bounded_cache import BoundedCache

if TYPE_CHECKING:
    from kernelwise.core.arrays.sizes import Symbols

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

SizeName: TypeAlias = tuple[int, int | None]
"""The position of an argument, and one of its axes. An int argument has no axis."""
Sizes = Mapping[SizeName, int]


def is_size_argument(value: Any) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def sizes_of(values: Sequence[Any], with_ints: bool) -> dict[SizeName, int]:
    """The extents of a call's arrays, and `with_ints` its int arguments too."""
    sizes: dict[SizeName, int] = {}
    for position, value in enumerate(values):
        if isinstance(value, np.ndarray | DeviceArray):
            sizes.update({(position, axis): n for axis, n in enumerate(value.shape)})
        elif with_ints and is_size_argument(value):
            sizes[position, None] = value
    return sizes


def _band(size: int) -> int:
    return size.bit_length() // _BAND_BITS


class SizeHistory:
    """What is known of the calls that differ only in their sizes."""

    def __init__(self, first: Sizes, varying: Collection[SizeName] = ()) -> None:
        """`varying` are the sizes that are declared to vary, or did so in an earlier process."""
        self.first, self.has_varied = first, set(varying)
        self.stored_as: set[SizeName] | None = None  # what had varied when it was last on disk
        self._own_program: BoundedCache[Hashable, bool] = BoundedCache(_MAX_REMEMBERED)
        self._programs = 0
        self._recent: dict[Hashable, float] = {}
        self._seconds: BoundedCache[Hashable, float] = BoundedCache(_MAX_REMEMBERED)
        self.tally = np.zeros(2, np.int64)  # general programs count their calls here
        self.programs: deque[BandReview] = deque(maxlen=_FREE_PROGRAMS)  # the latest, for reports

    def keep_exact(self, sizes: Sizes) -> None:
        self._own_program.put(("size", *sizes.values()), True)

    def varying(self, sizes: Sizes) -> set[SizeName]:
        """The sizes that should be symbols in this call's program."""
        self.has_varied |= {name for name, size in sizes.items() if size != self.first.get(name)}
        # Where the code needs each size's value, a symbol only makes choosing slower.
        futile = self._programs >= max(_FREE_PROGRAMS, self.tally[0] / 2)
        exact = futile or self._own_program.get(("size", *sizes.values()))
        # An extent of 0 or 1 is never a symbol.
        symbolic = any(name[1] is None or sizes.get(name, 0) > 1 for name in self.has_varied)
        return self.has_varied if symbolic and not exact else set()

    def note_attempt(self, pinned: bool) -> None:
        self._programs += 4 if pinned else 1

    def _band_of(self, sizes: Sizes) -> Hashable:
        return "band", *map(_band, sizes.values())

    def wants_band(self, sizes: Sizes) -> bool:
        return bool(self._own_program.get(self._band_of(sizes)))

    def guard_band(self, sizes: Sizes, symbols: Symbols, symbolic: Sizes) -> None:
        """Keep the program to its band, if it is being made for that. `symbolic` may vary."""
        if self.wants_band(sizes):
            symbols.stays_near_example = True
            for name, size in symbolic.items():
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


class BandReview:
    """Follows a general program. The call cache calls it now and then with its run time."""

    def __init__(
        self,
        history: SizeHistory,
        example: Sizes,
        picks: tuple[int, ...],
        cost: float,
        formulas: bytes,
        notes: Callable[[], tuple[str, ...]],
    ) -> None:
        """`cost` is the run time that pays for choosing again. `notes` are for `explain`."""
        self._history, self._picks = history, picks
        self.example, self.cost, self.formulas, self.notes = example, cost, formulas, notes

    def accepts(self, values: Sequence[Any]) -> bool:
        """Whether the program serves a call of its kind: no guard fails, and nothing overflows."""
        operands = tuple([values[at] for at in self._picks])
        return _kwnative.evaluate(self.formulas, operands) is not None

    def entry(self, target: Callable[..., Any]) -> _kwnative.Entry:
        self._history.programs.appendleft(self)
        tallies = ((self._history.tally, 0),)
        return _kwnative.Entry(target, self._picks, (), tallies, self, self.cost / 4, True)

    def __call__(self, elapsed: float, fastest: float, *operands: Any) -> float | None:
        """All the time counts for the call at hand. None has the call choose its program again."""
        given = dict(zip(self._picks, operands, strict=True))
        sizes = {
            (at, axis): given[at] if axis is None else given[at].shape[axis]
            for at, axis in self.example
        }
        # A new program may have to upload its constants, which would end a graph capture.
        earned = not device_of(operands).capturing() and self._history.earns_own_program(
            sizes, self.example, elapsed, self.cost
        )
        return None if earned else self.cost / 4
