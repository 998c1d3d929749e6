"""Refers to the ufuncs of `scipy.special` without importing SciPy, which is not a dependency.

Only a call of such a ufunc leads to its row, so the caller has imported SciPy by then.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelwise.ops import promotion


@dataclass(frozen=True)
class SciPyUfunc:
    name: str

    def find(self) -> np.ufunc | None:
        """The ufunc, or None if SciPy has not been imported."""
        found = getattr(sys.modules.get("scipy.special"), self.name, None)
        return found if isinstance(found, np.ufunc) else None

    def _require(self) -> np.ufunc:
        if (ufunc := self.find()) is None:
            raise LookupError(f"{self.name}: scipy.special has not been imported")
        return ufunc

    def __call__(self, *arrays: Any) -> Any:
        return self._require()(*arrays)

    def loop(self, kinds: Sequence[promotion.Kind]) -> tuple[np.dtype, ...]:
        """SciPy is asked, because its dtypes differ between its functions and its releases."""
        return promotion.like(self._require())(kinds)
