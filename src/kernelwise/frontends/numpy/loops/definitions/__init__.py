"""NumPy's and Python's functions, written in terms of simpler ones. They are compiled, never run.

A bare `raise` has NumPy run the statements, and so give its own error. Where a definition lacks
one of the function's parameters, a call that uses it is left to NumPy.
"""

from kernelwise.frontends.numpy.loops.definitions import (
    common,
    copies,
    creation,
    elementwise,
    products,
    reductions,
    scans,
    special,
    standard,
    views,
)

__all__ = [
    "common",
    "copies",
    "creation",
    "elementwise",
    "products",
    "reductions",
    "scans",
    "special",
    "standard",
    "views",
]
