"""The stand-in for an array that a jit function is called with. It records what is done to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import prod
from operator import add, floordiv, itemgetter, mod, mul, neg, sub, truediv
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.sizes import Size, example
from kernelwise.core.errors import ArgumentError, TraceError
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.calls.op_function import function_named
from kernelwise.dispatch.interchange import arrays
from kernelwise.frontends.numpy import array_functions
from kernelwise.frontends.numpy.traced_numbers import TracedNumbers, is_stand_in, plain
from kernelwise.graph.ir import builder
from kernelwise.graph.ir.builder import Argument, PythonNumber, Value
from kernelwise.graph.ir.nodes import Call, Constant, Copy, Input, Node
from kernelwise.ops import terms
from kernelwise.ops.definition import require_out_shape
from kernelwise.ops.elementwise import Elementwise
from kernelwise.ops.elementwise_table import ELEMENTWISE
from kernelwise.ops.sweep_catalogue import SWEEP_OPS
from kernelwise.ops.ufuncs import row_of, shortcut_for_power

_NUMBERS = (bool, int, float)
_LARGE_MATRIX = 1 << 16  # elements; a routine can share a pass over it between two products
_MAY_RAISE = ("divide", "floor_divide", "remainder", "power")
_PYTHON_OPERATORS = {"add": add, "subtract": sub, "multiply": mul, "negative": neg, "abs": abs}
_PYTHON_OPERATORS |= {"divide": truediv, "floor_divide": floordiv, "remainder": mod, "power": pow}

InPython = Callable[[Sequence[Any]], Any]
"""Computes a Python number from a call's inputs, as the plain function would."""


def _in_python(op: str, values: Sequence[Any]) -> InPython | None:
    parts = [
        x.in_python if isinstance(x, Tracer) else type(x) in _NUMBERS and (lambda _, x=x: x)
        for x in values
    ]
    if op not in _PYTHON_OPERATORS or not all(parts):
        return None
    return lambda inputs: _PYTHON_OPERATORS[op](*[part(inputs) for part in parts])  # type: ignore[operator,misc]


class Trace:
    """One run of a function on tracers."""

    def __init__(self) -> None:
        self.finished = self.has_numpy_reductions = self.was_made_text = False
        self.numbers = TracedNumbers()
        self._constants: dict[int, Node] = {}
        self.checks: list[InPython] = []

    @staticmethod
    def of(values: Iterable[Any]) -> Trace | None:
        """The trace that the first tracer among the values belongs to."""
        return next((value.traced_by for value in values if isinstance(value, Tracer)), None)

    def node(self, value: Any) -> Node:
        if not isinstance(value, Tracer):
            value = plain(value) if is_stand_in(value) else value
            if arrays.belongs_to_numpy(value) and not isinstance(value, complex):
                raise terms.NeedsNumPy
            return self._constant(np.asarray(arrays.to_host_array("jit", value)))
        if value.traced_by is not self or self.finished:
            raise TraceError("a traced array was kept and used outside the jit call that made it")
        return value.node

    def _constant(self, array: np.ndarray) -> Node:
        """An array that is used twice is one node, unless it was changed in between."""
        known = self._constants.get(id(array))
        if isinstance(known, Constant) and (
            known.array is array
            or (
                (known.dtype, known.shape) == (array.dtype, array.shape)
                and known.array.tobytes() == array.tobytes()
            )
        ):
            return known
        node = self._constants[id(array)] = builder.as_node(array)
        return node

    def argument(self, value: Any) -> Argument:
        """The value as an argument of an elementwise op."""
        if isinstance(value, complex) and not isinstance(value, np.generic):
            raise terms.NeedsNumPy
        value = self.numbers.argument(value)
        if type(value) in (*_NUMBERS, Size, PythonNumber) or isinstance(value, np.generic):
            return value  # type: ignore[no-any-return]
        node = self.node(value)
        return PythonNumber(node) if _is_python_number(value) else node

    def check_in_python(self, op: str, a: Any, b: Any) -> None:
        """Python's floats raise errors where a kernel goes on, so each call tries them first."""
        if op != "power" and not isinstance(b, Tracer) and b:
            return
        check = _in_python(op, (a, b) if op == "power" else (1, b))
        may_be_complex = (
            op == "power" and type(b) is not int and not (type(a) in _NUMBERS and a > 0)
        )
        if not check or may_be_complex:
            raise TraceError("Python's own arithmetic may raise an error here, or be complex")
        self.checks.append(check)

    def pinned_shape(self, node: Node) -> shapes.Shape:
        return tuple(map(self.numbers.pin, node.shape))

    def new_array(self, value: Value, scalar: bool = False) -> Tracer:
        """A tracer that shares no memory with another, and so may be written to."""
        result = Tracer(self, builder.as_node(value), scalar=scalar)
        result.writable = True
        return result

    def result(self, op: str, value: Value, out: Any, scalar: bool = True) -> Tracer:
        """A graph has values and no memory, so writing to `out` rebinds that tracer's node."""
        if out is None:
            return self.new_array(value, scalar)
        if not isinstance(out, Tracer) or not out.writable:
            raise TraceError(
                f"{op}: a jit function cannot write to its arguments or to arrays outside it; "
                "return the result, and pass out= to the jit function"
            )
        if len(out.aliases) > 1:
            raise TraceError(
                f"{op}: inside jit, an array cannot be changed while a view of it is in use"
            )
        out.node = builder.write_to_out(op, builder.as_node(value), out.node.shape, out.dtype)
        return out


def _operators(op: str) -> tuple[Any, Any, Any]:
    def forward(self: Tracer, *others: Any) -> Tracer:
        return self._operate(op, (self, *others))

    def reflected(self: Tracer, other: Any) -> Tracer:
        return self._operate(op, (other, self))

    def in_place(self: Tracer, other: Any) -> Tracer:
        return forward(self, other) if self.is_scalar else self._apply(op, (self, other), out=self)

    return forward, reflected, in_place


def _reduction(op: str) -> Callable[..., Tracer]:
    def reduce(a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
        a.traced_by.has_numpy_reductions = True
        return function_named(op)(a, axis=axis, keepdims=keepdims)  # type: ignore[no-any-return]

    return reduce


def _is_large_matrix_and_vector(values: Sequence[Any]) -> bool:
    found = sorted((x.node.shape for x in values if isinstance(x, Tracer)), key=len)
    return [*map(len, found)] == [1, 2] and prod(map(example, found[1])) >= _LARGE_MATRIX


def _is_python_number(value: Any) -> bool:
    if isinstance(value, Tracer):
        return value.is_weak
    return type(value) in _NUMBERS or is_stand_in(value)


class Tracer(arrays.Traced):
    __slots__ = (
        "__weakref__",
        "aliases",
        "in_python",
        "is_scalar",
        "is_weak",
        "node",
        "traced_by",
        "writable",
    )

    def __init__(self, trace: Trace, node: Node, weak: bool = False, scalar: bool = False) -> None:
        self.traced_by = trace
        self.node = node
        self.is_weak = weak  # stands for a Python number, which does not take part in promotion
        self.is_scalar = scalar and not node.shape  # or for any scalar, which cannot be changed
        self.writable = not isinstance(node, Input)
        self.in_python: InPython | None = (
            itemgetter(node.index) if weak and isinstance(node, Input) else None
        )
        self.aliases = WeakValueDictionary({id(self): self})  # those that would share its memory

    def _view(self, make: Callable[..., Value], *details: Any) -> Tracer:
        trace = self.traced_by
        view = Tracer(
            trace, builder.as_node(make(trace.node(self), *trace.numbers.sizes_in(details)))
        )
        view.writable, view.aliases = self.writable, self.aliases
        self.aliases[id(view)] = view
        return view

    def _apply(self, op: str, values: Sequence[Any], out: Any = None) -> Tracer:
        if op == "matmul" and _is_large_matrix_and_vector(values):
            self.traced_by.has_numpy_reductions = True
        if op in SWEEP_OPS or op not in ELEMENTWISE:
            return function_named(op)(*values, out=out)  # type: ignore[no-any-return]
        trace = self.traced_by
        return trace.result(op, builder.elementwise(op, *map(trace.argument, values)), out)

    def _operate(self, op: str, values: Sequence[Any]) -> Tracer:
        """Python's operator, which among Python numbers gives one, and counts bools as ints."""
        weak = all(map(_is_python_number, values))
        if weak and op in _MAY_RAISE:
            self.traced_by.check_in_python(op, *values)
        is_plain_power = op == "power" and type(values[1]) in (int, float) and not self.is_scalar
        if is_plain_power and not weak and (shortcut := shortcut_for_power(self.dtype, values[1])):
            return self._apply(shortcut, values[:1])
        if weak and not op.startswith("bitwise"):
            values = [
                v.astype(int) if isinstance(v, Tracer) and v.dtype.kind == "b" else v
                for v in values
            ]
        result = self._apply(op, values)
        result.is_weak = weak
        if weak:
            result.in_python = _in_python(op, values)
        return result

    def is_python_float(self) -> bool:
        return self.is_weak

    def _record(self, function: Any, arguments: Mapping[str, Any]) -> Any:
        op, out, trace = function.op, arguments.get("out"), self.traced_by
        names, values, options = function.split_arguments(arguments)
        options = plain(dict(options))
        for name, option in options.items():
            if isinstance(option, Tracer):
                raise TraceError(
                    f"{op.name}: {name} must be known when the function is traced, and a float "
                    "argument is not; close over the value instead"
                )
        if isinstance(op, Elementwise):
            given = dict(zip(names, map(trace.argument, values), strict=True))
            if (value := builder.call_elementwise(op, given, options)) is not None:
                return trace.result(op.name, value, out, op.scalar_results)
        operands = dict(zip(names, map(trace.node, values), strict=True))
        for operand in () if op.builtin else operands.values():
            trace.pinned_shape(operand)  # only running a user's op tells its result's shape
        node, *later = builder.call(op, operands, options)
        if later:
            if out is not None:
                raise ArgumentError(f"{op.name}: out= takes one array, but it has several results")
            return tuple(trace.new_array(each, op.scalar_results) for each in (node, *later))
        if isinstance(out, Tracer):
            require_out_shape(op.name, node.shape, Operand(out.dtype, out.node.shape))
        if out is None and isinstance(node, Copy | Call) and len(set(node.layouts or ())) == 1:
            return self._view(lambda _: node)  # an eager call may return x itself
        return trace.result(op.name, node, out, op.scalar_results)

    # The attributes and methods of an array

    @property
    def shape(self) -> shapes.Shape:
        return tuple(map(self.traced_by.numbers.stand_in, self.node.shape))

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def T(self) -> Tracer:
        return self.transpose()

    def astype(self, dtype: Any, *, copy: bool = True) -> Tracer:
        same = not copy and dtypes.as_dtype(dtype) == self.dtype
        result = self if same else self._apply("astype", (self, dtype))
        result.is_scalar = self.is_scalar
        return result

    def copy(self) -> Tracer:
        return self._apply("copy", (self,))

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Tracer:
        return self._apply("clamp", (self, min, max), out)

    sum, mean, max, min = map(_reduction, ("sum", "mean", "max", "min"))

    def view(self, dtype: Any) -> Tracer:
        return self._view(builder.reinterpret, dtypes.as_dtype(dtype))

    def reshape(self, *shape: Any, order: str = "C") -> Tracer:
        if order != "C":
            raise TraceError(f"reshape: inside jit the order must be 'C', not {order!r}")
        shape = self.traced_by.numbers.sizes_in(shape)
        is_sequence = len(shape) == 1 and np.ndim(shape[0])
        return self._view(builder.reshape, shape[0] if is_sequence else shape)

    def transpose(self, *axes: Any) -> Tracer:
        given = axes[0] if len(axes) == 1 else axes or None
        return self._view(
            builder.transpose, shapes.permutation("transpose", given, self.node.shape)
        )

    def __getitem__(self, key: Any) -> Tracer:
        view = self._view(builder.index, key)
        whole = any(item is ... for item in (key if isinstance(key, tuple) else [key]))
        return view if view.ndim or whole else self.traced_by.new_array(view.node, scalar=True)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of an array with no axes")
        return self.traced_by.numbers.pin(self.node.shape[0])

    def __iter__(self) -> Iterator[Tracer]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        self.traced_by.was_made_text = True
        return f"<traced {Operand(self.dtype, self.traced_by.pinned_shape(self.node))}>"

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __neg__, __pos__ = _operators("negative")[0], _operators("positive")[0]
    __abs__, __invert__ = _operators("abs")[0], _operators("invert")[0]
    __lt__, __le__ = _operators("less")[0], _operators("less_equal")[0]
    __gt__, __ge__ = _operators("greater")[0], _operators("greater_equal")[0]
    __eq__, __ne__ = _operators("equal")[0], _operators("not_equal")[0]

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    # NumPy's functions

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *values: Any, **options: Any) -> Any:
        name = "matmul" if ufunc is np.matmul else row_of(ufunc)
        if ufunc is np.divmod and method == "__call__" and not options:
            return values[0] // values[1], values[0] % values[1]
        (out,) = options.pop("out", (None,))
        if method == "__call__" and not options and name:
            return self._apply(name, values, out)
        called = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
        raise TraceError(f"np.{called}({', '.join(f'{o}=' for o in options)}) cannot be traced")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return array_functions.call(self, function, args, kwargs)

    # These would need the array's values, so they raise

    def _no_value(self, *_: Any, **__: Any) -> NoReturn:
        array = f"an array ({Operand(self.dtype, example(self.node.shape))})"
        what = "a Python float argument" if self.is_weak else array
        raise TraceError(
            f"the value of {what} is not known while a jit function is traced, so Python cannot "
            "branch on it or convert it; choose between values with kw.where"
        )

    __bool__ = __float__ = __int__ = __index__ = __complex__ = __array__ = item = tolist = _no_value

    def __getattr__(self, name: str) -> NoReturn:
        from kernelwise.ops.catalogue import RESERVED_NAMES

        advice = f"; use kw.{name}" if name in RESERVED_NAMES and hasattr(np.ndarray, name) else ""
        raise AttributeError(f"a traced array has no .{name}{advice}")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TraceError("a traced array cannot be assigned to; use kw.where or np.concatenate")
