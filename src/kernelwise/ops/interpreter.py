"""Evaluates an expression with NumPy, node by node. This is the reference for all of them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.errors import ArgumentError
from kernelwise.ops import numpy_forms
from kernelwise.ops.elementwise_table import ELEMENTWISE
from kernelwise.ops.terms import NEGATIVE_POWER


def _apply(node: Expr, args: list[np.ndarray]) -> Any:
    if node.op == "constant":
        return np.frombuffer(node.value, node.dtype).reshape(())
    if node.op == "view":
        return args[0].view(node.dtype)
    if node.op == "cast":
        return numpy_forms.astype(args[0], node.dtype)
    row = ELEMENTWISE[node.op]
    if node.op == "power" and node.dtype.kind == "i" and (args[1] < 0).any():
        raise ArgumentError(NEGATIVE_POWER)

    def widened(array: np.ndarray) -> np.ndarray:
        inexact = row.ulps and dtypes.is_float(array.dtype)
        return array.astype(
            dtypes.float64 if inexact else dtypes.working_dtype(array.dtype), copy=False
        )

    result = (row.reference or row.numpy)(*(map(widened, args) if row.widens else args))
    return np.asarray(result).astype(node.dtype, copy=False)


def interpret(expr: Expr, inputs: Sequence[Any]) -> np.ndarray:
    """The expression over arrays that broadcast together. It may be one of the inputs."""
    nodes = expr.nodes()
    readers = Counter(arg for node in nodes for arg in node.args)
    values: dict[Expr, np.ndarray] = {}
    with np.errstate(all="ignore"):
        for node in nodes:
            if node.op == "input":
                values[node] = np.asarray(inputs[node.value], node.dtype)
                continue
            values[node] = np.asarray(_apply(node, [values[arg] for arg in node.args]))
            readers.subtract(node.args)
            for arg in set(node.args):
                if not readers[arg]:
                    del values[arg]
    return values[expr]
