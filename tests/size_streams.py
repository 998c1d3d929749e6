"""Runs one function over many sizes, to test that a general program is right for all of them."""

from contextlib import contextmanager

import numpy as np
import pytest

import kernelwise as kw
from kernelwise import _kwnative
from kernelwise.dispatch.calls import general_program
from kernelwise.dispatch.calls.size_history import SizeHistory

from support import against_unreadable_page

AWKWARD = (2, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 47, 63, 64, 65, 97, 129)
"""Primes, and the neighbours of every vector's and tile's width."""


def random_sizes(count, symbols, seed=0, choices=AWKWARD):
    """`count` tuples of `symbols` sizes."""
    return [
        tuple(row) for row in np.random.default_rng(seed).choice(choices, (count, symbols)).tolist()
    ]


def guarded(array, number=0):
    """A C-contiguous copy between unreadable pages. It touches one end or the other, by turns."""
    return against_unreadable_page(np.ascontiguousarray(array), at_end=number % 2 == 0)


def make_sizes_symbolic(patch, varying=None):
    """Even a function's first call gets a general program, and no size earns one of its own."""
    named = varying and {(position, axis) for position, axes in varying.items() for axis in axes}
    patch.setattr(SizeHistory, "varying", lambda self, sizes: named or set(sizes))
    patch.setattr(SizeHistory, "earns_own_program", lambda *_: False)
    patch.setattr(general_program, "_LONG_CALL", 1e9)


@contextmanager
def general_programs(at_most=1, kernel="simd*", varying=None):
    """The calls within must be served by so few programs, and only by generated kernels.

    The first call is the example. `varying` maps an argument's position to its axes that are
    symbols, with None as the axis of an int. By default all extents above 1 are.
    """
    with pytest.MonkeyPatch.context() as patch, kw.config(kernel=kernel):
        make_sizes_symbolic(patch, varying)
        _kwnative.invalidate()
        before = kw.stats().programs_chosen
        yield
        chosen = kw.stats().programs_chosen - before
    _kwnative.invalidate()
    assert 0 < chosen <= at_most, f"{chosen} programs were chosen"
