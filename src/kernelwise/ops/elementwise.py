"""The elementwise ops and casts that have a public function."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.shapes import Strides
from kernelwise.core.arrays.sweep import Sweep
from kernelwise.core.errors import ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.ops import numpy_forms, terms
from kernelwise.ops.definition import Options, require_out_shape, store_in_out
from kernelwise.ops.elementwise_table import ELEMENTWISE
from kernelwise.ops.sweeps import SweepOp, require_copyable
from kernelwise.ops.terms import Term, UndecodableDType


class Elementwise(SweepOp):
    """An op of the elementwise table, with NumPy's broadcasting."""

    scalar_results = True

    def __init__(self, name: str, *operands: str, kind: str = "elementwise") -> None:
        self.name = name
        self.operands = operands
        self.kind = kind
        self._expressions: BoundedCache[Hashable, Expr] = BoundedCache(1024)

    def options(self, given: Options) -> Options:
        """The options, checked and in canonical form."""
        return given

    def row(self, options: Options) -> str:
        return self.name

    def expression(self, names: Sequence[str], arguments: Sequence[Term], options: Options) -> Expr:
        return terms.apply(self.row(options), arguments, names)

    def order(self, inputs: Sequence[Operand], strides: Sequence[Strides]) -> list[int] | None:
        """The result's axes, outermost first, given the inputs' broadcast strides."""
        return shapes.ufunc_result_order(strides)

    def describe(self, problem: Problem[Sweep], out: Operand | None) -> None:
        problem.options = options = self.options(problem.options)
        inputs = problem.inputs
        shape = shapes.broadcast_shapes(self.name, [operand.shape for operand in inputs])
        if out is not None and out.shape != shape:
            self._require_broadcast(shape, out)
            shape = out.shape
        try:
            expr = self._cached_expression(problem, out)
            dtype = expr.dtype
        except UndecodableDType as opaque:
            expr, dtype = None, options.get("dtype", opaque.dtype)
        strides = [shapes.broadcast_strides(a.shape, a.strides, shape) for a in inputs]
        if out is None:
            dense = shapes.dense_strides(shape, dtype.itemsize, self.order(inputs, strides))
            problem.output = Operand(dtype, shape, dense)
        if expr is not None:
            problem.detail = Sweep(expr, shape, (*strides, problem.output.strides))

    def _cached_expression(self, problem: Problem, out: Operand | None) -> Expr:
        names, inputs, options = problem.names, problem.inputs, problem.options
        key = (names, *[x.kind for x in inputs], *options.values(), out and (out.dtype,))
        expr = self._expressions.get(key)
        if expr is None:
            arguments = [Term.of(index, operand) for index, operand in enumerate(inputs)]
            expr = self.expression(names, arguments, options)
            expr = terms.cast_to_out(self.name, expr, out.dtype) if out else expr
            expr = self._expressions.put(key, expr)
        return expr

    def _require_broadcast(self, shape: shapes.Shape, out: Operand) -> None:
        """As in NumPy, the inputs may broadcast to a larger `out`."""
        with suppress(ShapeError):
            if shapes.broadcast_shapes(self.name, [shape, out.shape]) == out.shape:
                return
        require_out_shape(self.name, shape, out)

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        function = ELEMENTWISE[self.row(self.options(arguments))].numpy
        values, out = [arguments[name] for name in self.operands], arguments["out"]
        if isinstance(function, np.ufunc) and out is not None:
            return function(*values, out=out)
        return store_in_out(function(*values), out)


class Where(Elementwise):
    scalar_results = False


class Clamp(Elementwise):
    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        return np.clip(arguments["x"], arguments["lo"], arguments["hi"], out=arguments["out"])


class Gelu(Elementwise):
    def options(self, given: Options) -> Options:
        return {"approximate": shapes.as_flag(self.name, "approximate", given["approximate"])}

    def row(self, options: Options) -> str:
        return "gelu_tanh" if options["approximate"] else "gelu"

    def sample_options(self, rank: int) -> list[Options]:
        return [{"approximate": False}, {"approximate": True}]


class Astype(Elementwise):
    scalar_results = False

    def options(self, given: Options) -> Options:
        return {"dtype": dtypes.as_dtype(given["dtype"])}

    def sample_options(self, rank: int) -> list[Options]:
        return [{"dtype": dtypes.float32}, {"dtype": dtypes.int16}]

    def expression(self, names: Sequence[str], arguments: Sequence[Term], options: Options) -> Expr:
        return terms.converted(require_copyable(arguments[0].expr), options["dtype"])

    def order(self, inputs: Sequence[Operand], strides: Sequence[Strides]) -> list[int] | None:
        (x,) = inputs
        return shapes.order_by_stride(x.shape, x.strides, x.dtype.itemsize)

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        x, dtype = np.asanyarray(arguments["x"]), dtypes.as_dtype(arguments["dtype"])
        result = numpy_forms.astype(x, dtype) if type(x) is np.ndarray else x.astype(dtype)
        return store_in_out(result, arguments["out"])


ELEMENTWISE_OPS: tuple[SweepOp, ...] = (
    *(Elementwise(r.name, *r.operands, kind=r.kind) for r in ELEMENTWISE.values() if r.operands),
    Gelu("gelu", "x", kind="activation"),
    Clamp("clamp", "x", "lo", "hi"),
    Where("where", "condition", "a", "b"),
    Astype("astype", "x"),
)
