"""Finds the row of the elementwise table that stands for a ufunc of NumPy or SciPy."""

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
