"""The counts behind `kw.stats`. Native code adds to the tallies without calling Python."""

from collections import Counter
from typing import TypeAlias

import numpy as np

from kernelwise.core.errors import ArgumentError, BoundsError

ELEMENTS = 1  # a tally holds the count of calls, then that of elements

Source: TypeAlias = tuple[str, str, bool, bool]
"""An op, a kernel's identifier, and whether it ran threaded and vectorised."""

tallies: dict[Source, np.ndarray] = {}
op_failures: Counter[str] = Counter()
kernel_failures: Counter[str] = Counter()
programs: Counter[str] = Counter()
"""How many were `chosen`, and how many `loaded` from disk."""


def tally(op: str, kernel: str, threaded: bool, vectorised: bool) -> np.ndarray:
    source = (op, kernel, threaded, vectorised)
    found = tallies.get(source)
    return tallies.setdefault(source, np.zeros(2, np.int64)) if found is None else found


def count_failure(op: str, kernel: str | None = None) -> None:
    op_failures[op] += 1
    if kernel:
        kernel_failures[kernel] += 1


def launch_failure(op: str, kernel: str, message: str, label: str | None = None) -> Exception:
    """The error for a launch that has found bad values, such as a negative integer exponent.

    Only a call that checks indices has a `label`.
    """
    count_failure(op, kernel)
    return ArgumentError(message) if label is None else labelled_error(op, message, label)


def labelled_error(op: str, message: str, label: str) -> BoundsError:
    """The error with a node's label in place of the op's name."""
    return BoundsError(f"{label}: {message.removeprefix(f'{op}: ')}")
