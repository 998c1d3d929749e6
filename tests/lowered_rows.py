"""Runs an expression through `lower_expression.evaluate` in the smallest possible kernel."""

import numpy as np

from kernelwise import _kwnative
from kernelwise.codegen import lower_expression
from kernelwise.codegen.llvm.compiler import compiled
from kernelwise.codegen.maths import casts
from kernelwise.codegen.targets import host_target
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.kernels.plan import Launch
from kernelwise.ops import terms


def expression(row, *arguments):
    """Arrays and dtypes become inputs, and Python numbers become constants."""
    given, count = [], 0
    for argument in arguments:
        if isinstance(argument, np.ndarray | np.dtype):
            given.append(terms.Term(Expr.input(count, getattr(argument, "dtype", argument))))
            count += 1
        else:
            given.append(terms.Term.constant(argument))
    return terms.apply(row, given)


def _load(k, array, dtype, index, lanes):
    if dtype.kind != "c":
        return k.array(array, casts.carrier(dtype)).load(index, lanes)
    pairs = k.array(array, np.finfo(dtype).dtype).load(index * 2, 2 * lanes)
    return pairs.shuffle([*range(0, 2 * lanes, 2), *range(1, 2 * lanes, 2)])


def store_expressions(k, exprs, lanes, single=()):
    """Stores each expression in its own array. The `single` inputs are read as one lane."""
    inputs = {node.value: node.dtype for expr in exprs for node in expr.inputs()}
    for index in k.range(0, k.parameters.scalar(0), lanes):
        values = {
            i: _load(k, i, dtype, *((0, 1) if i in single else (index, lanes)))
            for i, dtype in inputs.items()
        }
        for array, expr in enumerate(exprs, start=max(inputs) + 1):
            result = lower_expression.evaluate(k, expr, values.__getitem__)
            if expr.dtype.kind == "c":
                pairs = result.shuffle([i + half for i in range(lanes) for half in (0, lanes)])
                k.array(array, result.dtype).store(index * 2, pairs)
            else:
                k.array(array, result.dtype).store(index, result)


def run_all(exprs, arrays, lanes=4):
    """An array with no axes is read as one lane, whatever the others have."""
    assert all(map(lower_expression.can_lower, exprs))
    size = max(array.size for array in arrays)
    padded = size + -size % lanes
    single = tuple(i for i, array in enumerate(arrays) if not array.ndim)
    results = [np.zeros(padded, expr.dtype) for expr in exprs]
    slots = [*(np.resize(array, padded) for array in arrays), *results]
    code = compiled(store_expressions, host_target(), tuple(exprs), lanes, single)
    launch = Launch(code.address, tuple((slot, 0) for slot in range(len(slots))), (padded,))
    _kwnative.Program(len(slots), (), (), (launch,), (), False)(*slots)
    return [result[:size] for result in results]


def run(row, *arguments, lanes=4):
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    return run_all([expression(row, *arguments)], arrays, lanes)[0]
