"""Plain NumPy programs, written with no compiler in mind, in a module for each style."""

from . import (
    broadcasts,
    complex_numbers,
    element_loops,
    indexing,
    library_calls,
    moving_slices,
    products,
    stencils,
    ufunc_chains,
)
from .declare import DECLARED, Program

__all__ = ["PROGRAMS", "Program"]

_STYLES = (
    ufunc_chains,
    broadcasts,
    stencils,
    moving_slices,
    element_loops,
    products,
    indexing,
    complex_numbers,
    library_calls,
)

PROGRAMS: dict[str, Program] = {
    declared.function.__name__: declared
    for style in _STYLES
    for declared in DECLARED
    if declared.function.__module__ == style.__name__
}
