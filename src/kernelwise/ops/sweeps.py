"""Ops that are one pass over memory: the elementwise ones, casts, copies and permutations."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from kernelwise.core import dtypes, shapes
from kernelwise.core.cache import BoundedCache
from kernelwise.core.errors import LayoutError, ShapeError
from kernelwise.core.expressions import Expr
from kernelwise.core.layouts import Layout
from kernelwise.core.problem import NOTHING, Operand, Problem
from kernelwise.core.shapes import Strides
from kernelwise.core.sweep import Sweep
from kernelwise.ops import numpy_forms, terms
from kernelwise.ops.definition import (
    EDGES,
    Op,
    Profile,
    Sample,
    Work,
    deliver,
    require_out_shape,
    stride_pattern,
)
from kernelwise.ops.elementwise_table import ELEMENTWISE
from kernelwise.ops.interpreter import interpret
from kernelwise.ops.terms import Opaque, Term, Uncovered

_SAMPLE_SHAPES = [
    (),
    (0,),
    *((n,) for n in EDGES),
    (5, 7),
    (33, 3),
    (259, 3),
    (16, 64),
    (67, 131),
    (3, 17, 33),
    (300, 521),
]


@lru_cache(maxsize=4096)
def operation_count(expr: Expr) -> int:
    return sum(node.op in ELEMENTWISE for node in expr.nodes())


@lru_cache(maxsize=4096)
def instruction_count(expr: Expr) -> float:
    return sum(
        ELEMENTWISE[node.op].instructions if node.op in ELEMENTWISE else 1 for node in expr.nodes()
    )


@lru_cache(maxsize=4096)
def _walks(strides: tuple[Strides, ...], itemsizes: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Each array's stride pattern, given the strides of each axis."""
    return list(map(stride_pattern, zip(*strides, strict=True), itemsizes))


class SweepOp(Op):
    """Its problems' `detail` is a `Sweep`, or None for a dtype that cannot be decoded."""

    kind = "elementwise"
    same_bits = True

    def has_reference(self, problem: Problem) -> bool:
        return problem.detail is not None

    def reference(self, problem: Problem, inputs: Sequence[Any]) -> np.ndarray:
        return interpret(problem.detail.expr, inputs)

    def allowed_error(self, problem: Problem, inputs: Sequence[Any], expected: np.ndarray) -> Any:
        inexact = [
            n for n in problem.detail.expr.nodes() if n.op in ELEMENTWISE and ELEMENTWISE[n.op].ulps
        ]
        if not inexact:
            return 0
        # One more ulp for the reference's own rounding. An `out` may be coarser than the op.
        formats = [
            dtypes.finfo(dtypes.native(d))
            for d in (*(n.dtype for n in inexact), expected.dtype)
            if d.kind not in "biu"
        ]
        eps, tiny = (
            max(float(getattr(f, name)) for f in formats) for name in ("eps", "smallest_normal")
        )
        ulps, floor = (
            sum(getattr(ELEMENTWISE[n.op], name) for n in inexact) for name in ("ulps", "floor")
        )
        return eps * ((ulps + 1) * np.maximum(np.abs(expected), tiny, dtype=np.float64) + floor)

    def samples(self) -> Iterator[Sample]:
        for shape in _SAMPLE_SHAPES:
            for options in self.sample_options(len(shape)):
                yield Sample(dict.fromkeys(self.operands, shape), options)
                if len(self.operands) > 1 and len(shape) > 1:
                    yield Sample(
                        dict.fromkeys(self.operands, shape[-1:]) | {self.operands[0]: shape},
                        options,
                    )

    def sample_options(self, rank: int) -> list[Mapping[str, Any]]:
        return [NOTHING]

    def work(self, problem: Problem) -> Work:
        operations = operation_count(problem.detail.expr) if problem.detail else 1
        return super().work(problem)._replace(flops=problem.output.size * operations)

    def profile(self, problem: Problem) -> Profile:
        sweep = problem.detail
        if sweep is None:
            return super().profile(problem)
        extents, strides = zip(*sweep.axes, strict=True) if sweep.axes else ((), ())
        itemsizes = tuple([operand.dtype.itemsize for operand in (*problem.inputs, problem.output)])
        return Profile((sweep.expr, *_walks(strides, itemsizes)), extents)

    def same_elements(self, problem: Problem, index: int) -> bool:
        sweep = problem.detail
        return (
            sweep is not None
            and problem.inputs[index].dtype.itemsize == problem.output.dtype.itemsize
            and all(axis.strides[index] == axis.strides[-1] for axis in sweep.axes)
        )


class Elementwise(SweepOp):
    """An op of the elementwise table, with NumPy's broadcasting."""

    scalar_results = True

    def __init__(self, name: str, *operands: str, kind: str = "elementwise") -> None:
        self.name = name
        self.operands = operands
        self.kind = kind
        self._expressions: BoundedCache[Hashable, Expr] = BoundedCache(1024)

    def options(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """The options in their one spelling."""
        return given

    def row(self, options: Mapping[str, Any]) -> str:
        return self.name

    def expression(
        self, names: Sequence[str], arguments: Sequence[Term], options: Mapping[str, Any]
    ) -> Expr:
        return terms.apply(self.row(options), arguments, names)

    def order(self, inputs: Sequence[Operand], strides: Sequence[Strides]) -> list[int] | None:
        """The result's axes, outermost first, given the inputs' broadcast strides."""
        return shapes.kept_order(strides)

    def problem(
        self,
        names: tuple[str, ...],
        inputs: tuple[Operand, ...],
        options: Mapping[str, Any],
        out: Operand | None,
    ) -> Problem:
        options = self.options(options)
        shape = shapes.broadcast_shapes(self.name, [operand.shape for operand in inputs])
        if out is not None and out.shape != shape:
            shape = self._stretched(shape, out)
        try:
            expr = self._cached_expression(names, inputs, options, out)
            dtype = expr.dtype
        except Opaque as opaque:
            expr, dtype = None, options.get("dtype", opaque.dtype)
        strides = [shapes.broadcast_strides(a.shape, a.strides, shape) for a in inputs]
        if out is None:
            out = Operand(
                dtype,
                shape,
                shapes.dense_strides(shape, dtype.itemsize, self.order(inputs, strides)),
            )
        sweep = None if expr is None else Sweep(expr, shape, (*strides, out.strides))
        return Problem(self.name, names, inputs, out, options, sweep)

    def _cached_expression(
        self,
        names: tuple[str, ...],
        inputs: tuple[Operand, ...],
        options: Mapping[str, Any],
        out: Operand | None,
    ) -> Expr:
        key = (
            names,
            *[operand.kind for operand in inputs],
            *options.values(),
            out and (out.dtype,),
        )
        expr = self._expressions.get(key)
        if expr is None:
            arguments = [Term.of(index, operand) for index, operand in enumerate(inputs)]
            expr = self.expression(names, arguments, options)
            expr = self._expressions.put(
                key, terms.into(self.name, expr, out.dtype) if out else expr
            )
        return expr

    def _stretched(self, shape: shapes.Shape, out: Operand) -> shapes.Shape:
        """As in NumPy, the inputs may broadcast to a larger `out`."""
        with suppress(ShapeError):
            if shapes.broadcast_shapes(self.name, [shape, out.shape]) == out.shape:
                return out.shape
        require_out_shape(self.name, shape, out)
        return shape

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        function = ELEMENTWISE[self.row(arguments)].numpy
        values, out = [arguments[name] for name in self.operands], arguments["out"]
        if isinstance(function, np.ufunc) and out is not None:
            return function(*values, out=out)
        return deliver(function(*values), out)


class Where(Elementwise):
    scalar_results = False


class Clamp(Elementwise):
    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        return np.clip(arguments["x"], arguments["lo"], arguments["hi"], out=arguments["out"])


class Gelu(Elementwise):
    def options(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"approximate": shapes.as_flag(self.name, "approximate", given["approximate"])}

    def row(self, options: Mapping[str, Any]) -> str:
        return "gelu_tanh" if options["approximate"] else "gelu"

    def sample_options(self, rank: int) -> list[Mapping[str, Any]]:
        return [{"approximate": False}, {"approximate": True}]


class Astype(Elementwise):
    scalar_results = False

    def options(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"dtype": dtypes.as_dtype(given["dtype"])}

    def sample_options(self, rank: int) -> list[Mapping[str, Any]]:
        return [{"dtype": dtypes.float32}, {"dtype": dtypes.int16}]

    def expression(
        self, names: Sequence[str], arguments: Sequence[Term], options: Mapping[str, Any]
    ) -> Expr:
        return terms.converted(_movable(arguments[0].expr), options["dtype"])

    def order(self, inputs: Sequence[Operand], strides: Sequence[Strides]) -> list[int] | None:
        (x,) = inputs
        return shapes.order_by_stride(x.shape, x.strides, x.dtype.itemsize)

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        x, dtype = np.asanyarray(arguments["x"]), dtypes.as_dtype(arguments["dtype"])
        result = numpy_forms.astype(x, dtype) if type(x) is np.ndarray else x.astype(dtype)
        return deliver(result, arguments["out"])


def _movable(expr: Expr) -> Expr:
    """Any dtype can be copied as bytes, unless they are references."""
    if expr.dtype.hasobject:
        raise Uncovered
    return expr


class Copy(SweepOp):
    """A C-contiguous copy with its axes in another order; here, in the same."""

    name = "copy"
    kind = "conversion"
    operands = ("x",)

    def axes(self, shape: shapes.Shape, options: Mapping[str, Any]) -> tuple[int, ...]:
        return tuple(range(len(shape)))

    def problem(
        self,
        names: tuple[str, ...],
        inputs: tuple[Operand, ...],
        options: Mapping[str, Any],
        out: Operand | None,
    ) -> Problem:
        (x,) = inputs
        axes = self.axes(x.shape, options)
        shape = tuple([x.shape[axis] for axis in axes])
        expr = _movable(Expr.input(0, x.dtype))
        if out is None:
            out = Operand(x.dtype, shape)
        else:
            require_out_shape(self.name, shape, out)
            try:
                expr = terms.into(self.name, expr, out.dtype)
            except Opaque:
                return Problem(self.name, names, inputs, out, options)
        strides = tuple([x.strides[axis] for axis in axes])
        return Problem(
            self.name, names, inputs, out, options, Sweep(expr, shape, (strides, out.strides))
        )

    def reference(self, problem: Problem, inputs: Sequence[Any]) -> np.ndarray:
        x = np.asarray(inputs[0])
        return super().reference(problem, [x.transpose(self.axes(x.shape, problem.options))])

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        x = np.asanyarray(arguments["x"])
        return deliver(x.transpose(self.axes(x.shape, arguments)).copy(order="C"), arguments["out"])


class Permute(Copy):
    name = "permute"

    def axes(self, shape: shapes.Shape, options: Mapping[str, Any]) -> tuple[int, ...]:
        return shapes.permutation(self.name, options["axes"], shape)

    def sample_options(self, rank: int) -> list[Mapping[str, Any]]:
        return [{"axes": tuple(np.roll(range(rank), shift).tolist())} for shift in range(rank or 1)]


class ConvertLayout(Copy):
    name = "convert_layout"

    def axes(self, shape: shapes.Shape, options: Mapping[str, Any]) -> tuple[int, ...]:
        source = Layout(options["source"])
        source.require_rank(self.name, shape)
        try:
            return source.permutation_to(options["target"])
        except LayoutError as error:
            raise LayoutError(f"{self.name}: {error}") from None

    def problem(
        self,
        names: tuple[str, ...],
        inputs: tuple[Operand, ...],
        options: Mapping[str, Any],
        out: Operand | None,
    ) -> Problem:
        problem = super().problem(names, inputs, options, out)
        problem.layout = str(Layout(options["source"]))
        return problem

    def sample_options(self, rank: int) -> list[Mapping[str, Any]]:
        pairs = {
            1: [("C", "C")],
            2: [("LC", "CL")],
            3: [("NCL", "NLC"), ("NLC", "NCL"), ("HWC", "CHW")],
        }
        return [{"source": source, "target": target} for source, target in pairs.get(rank, [])]

    def returns_input(self, problem: Problem) -> bool:
        same = Layout(problem.options["source"]) == Layout(problem.options["target"])
        return same and problem.inputs[0].contiguous


class Fused(SweepOp):
    """A chain of the ops above, as `jit` makes it."""

    name = "fused"
    operands = ("x0", "x1")

    def chain(self, expr: Expr, inputs: tuple[Operand, ...], output: Operand) -> Problem:
        strides = [shapes.broadcast_strides(a.shape, a.strides, output.shape) for a in inputs]
        names = tuple(f"x{index}" for index in range(len(inputs)))
        return Problem(
            self.name,
            names,
            inputs,
            output,
            detail=Sweep(expr, output.shape, (*strides, output.strides)),
        )

    def problem(
        self,
        names: tuple[str, ...],
        inputs: tuple[Operand, ...],
        options: Mapping[str, Any],
        out: Operand | None,
    ) -> Problem:
        """Only samples come this way: max(x0 * x1, x0), or a copy of the one input."""
        first, *others = (Term.of(index, operand) for index, operand in enumerate(inputs))
        expr = (
            terms.apply("maximum", [Term(terms.apply("multiply", [first, *others])), first])
            if others
            else first.expr
        )
        return self.chain(expr, inputs, out or Operand(expr.dtype, inputs[0].shape))

    def samples(self) -> Iterator[Sample]:
        yield from super().samples()
        yield from (Sample({"x0": shape}) for shape in _SAMPLE_SHAPES)

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        raise TypeError("a fused step has no function to call")


_BINARY = ("add", "subtract", "multiply", "divide", "power", "minimum", "maximum")
_UNARY = ("negative", "abs", "sqrt", "exp", "log", "erf", "floor", "rint")
_ACTIVATIONS = ("tanh", "relu", "sigmoid", "silu", "hardswish")

FUSED = Fused()
SWEEP_OPS: tuple[SweepOp, ...] = (
    *(Elementwise(name, "a", "b") for name in _BINARY),
    *(Elementwise(name, "x") for name in _UNARY),
    *(Elementwise(name, "x", kind="activation") for name in _ACTIVATIONS),
    Gelu("gelu", "x", kind="activation"),
    Clamp("clamp", "x", "lo", "hi"),
    Where("where", "condition", "a", "b"),
    Astype("astype", "x"),
    Copy(),
    Permute(),
    ConvertLayout(),
    FUSED,
)
