"""NumPy's state for floating-point errors. Kernels report none, so they run only if it is quiet."""

from typing import Any

import numpy as np

VARIABLE: Any = np._core.umath._extobj_contextvar  # type: ignore[attr-defined]  # noqa: SLF001
"""Its value is another object after each change. `np.geterr` takes too long for every call."""

_latest: tuple[object, bool] = (None, True)


def is_quiet() -> bool:
    global _latest
    if (known := _latest)[0] is not (state := VARIABLE.get()):
        known = _latest = state, {*np.geterr().values()} <= {"ignore", "warn"}
    return known[1]
