"""Entries for calls that may be a server's requests, under the `steady` setting.

Such a call stops only if it has no program, and threads that need the same one plan it once.
"""

from __future__ import annotations

import os
from _thread import RLock
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from kernelwise import _kwnative
from kernelwise.dispatch.calls.size_history import BandReview


class _Planning:
    """One thread's work on a program. It holds the lock until that is done."""

    entry: _kwnative.Entry | None = None

    def __init__(self, sizes: bytes) -> None:
        self.sizes, self.lock = sizes, RLock()

    def serves(self, values: Sequence[Any], sizes: bytes) -> bool:
        if self.entry is None:
            return False
        _, _, alignments, _, review, *_ = self.entry.description
        if isinstance(review, BandReview):
            return review.accepts(values)
        return sizes == self.sizes and not alignments


_in_progress: dict[Hashable, _Planning] = {}
os.register_at_fork(after_in_child=_in_progress.clear)


def _without_review(entry: _kwnative.Entry | None) -> _kwnative.Entry:
    """A review may tune, or choose the program again. Either stalls the call at hand."""
    assert entry is not None
    target, picks, alignments, tallies, _, _, *general = entry.description
    return _kwnative.Entry(target, picks, alignments, tallies, None, 0, *general)


def entry_for(
    kind: Hashable, values: Sequence[Any], sizes: bytes, plan: Callable[[], _kwnative.Entry]
) -> _kwnative.Entry:
    """`kind` is all that decides a call's program, apart from its sizes."""
    own = _Planning(sizes)
    with own.lock:
        while (other := _in_progress.setdefault(kind, own)) is not own:
            with other.lock:
                if other.serves(values, sizes):
                    return _without_review(other.entry)
                if _in_progress.get(kind) is other:  # this thread's own, in a signal handler
                    return _without_review(plan())
        try:
            own.entry = plan()
        finally:
            _in_progress.pop(kind, None)
    return _without_review(own.entry)
