"""Which layout suits one call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelwise.core.errors import ArgumentTypeError
from kernelwise.core.layouts import Layout
from kernelwise.dispatch.explaining import explain


def preferred_layout(function: Callable[..., Any], x: Any, /, *args: Any, **kwargs: Any) -> Layout:
    """The layout of x in which this call runs fastest here, the conversion aside."""
    given = explain(function, x, *args, **kwargs).steps[0].layout
    if given is None:
        raise ArgumentTypeError("preferred_layout takes an op that has a layout")
    spatial = given.replace("N", "").replace("C", "")

    def seconds(layout: str) -> float:
        shape = [np.shape(x)[axis] for axis in Layout(given).permutation_to(layout)]
        report = explain(function, np.empty(shape, x.dtype), *args, **kwargs | {"layout": layout})
        return report.steps[0].seconds or float("inf")

    return Layout(min((f"NC{spatial}", f"N{spatial}C"), key=seconds))
