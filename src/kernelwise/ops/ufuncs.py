"""Finds the row of the elementwise table that stands for a ufunc of NumPy or SciPy."""

from functools import lru_cache

import numpy as np

from kernelwise.ops.elementwise_table import ELEMENTWISE
from kernelwise.ops.scipy_ufuncs import SciPyUfunc

# The first row of a ufunc wins. `terms.apply` turns it into any later one, such as power_by_scalar.
_NUMPY_ROWS = {
    row.numpy: name
    for name, row in reversed(ELEMENTWISE.items())
    if isinstance(row.numpy, np.ufunc)
} | {np.radians: "deg2rad", np.degrees: "rad2deg"}
_SCIPY_ROWS = {
    name: row.numpy for name, row in ELEMENTWISE.items() if isinstance(row.numpy, SciPyUfunc)
}


def row_of(ufunc: object) -> str | None:
    """The row's name, or None. It matches by identity, since any library may reuse a name."""
    if not isinstance(ufunc, np.ufunc):
        return None
    if ufunc in _NUMPY_ROWS:
        return _NUMPY_ROWS[ufunc]
    return next((name for name, known in _SCIPY_ROWS.items() if known.find() is ufunc), None)


@lru_cache(typed=True)
def shortcut_for_power(dtype: np.dtype, exponent: float) -> str | None:
    """The row that `array ** exponent` is in the installed NumPy, where that is not `power`."""
    with np.errstate(all="ignore"):
        if exponent == 0.5 and dtype.kind == "f":
            return "sqrt" if np.isnan(np.full(2, -np.inf, dtype) ** 0.5).all() else None
        is_square = exponent == 2 and dtype.kind == "b" and type(exponent) is int
        return "square" if is_square and (np.ones(2, dtype) ** 2).dtype == np.int8 else None
