"""The stand-in for an array that a jit function is called with. It records what is done to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from kernelwise.core import dtypes, shapes
from kernelwise.core.errors import TraceError
from kernelwise.core.layouts import Layout
from kernelwise.core.problem import Operand
from kernelwise.dispatch import arrays
from kernelwise.dispatch.custom_function import learn_output
from kernelwise.dispatch.function import FUNCTIONS, OpFunction
from kernelwise.graph import building
from kernelwise.graph.building import Argument
from kernelwise.graph.nodes import Invocation, Node
from kernelwise.ops import terms
from kernelwise.ops.catalogue import OPS
from kernelwise.ops.definition import require_out_shape
from kernelwise.ops.elementwise_table import ELEMENTWISE
from kernelwise.ops.sweeps import Copy, Elementwise
from kernelwise.tuning.task import Task

# By a ufunc's name. Where kernelwise has a function, it knows users' dtypes and kernels.
_ALIASES = {"absolute": "abs"}
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "square": lambda x: x * x,
    "logical_not": lambda x: ~x.astype(bool),
    "logical_and": lambda a, b: np.not_equal(a, 0) & np.not_equal(b, 0),
    "logical_or": lambda a, b: np.not_equal(a, 0) | np.not_equal(b, 0),
    "logical_xor": lambda a, b: np.not_equal(a, 0) ^ np.not_equal(b, 0),
    "divmod": lambda a, b: (a // b, a % b),
}


class Trace:
    """One run of a function on tracers."""

    def __init__(self) -> None:
        self.finished = False
        self._constants: dict[int, Node] = {}

    def node(self, value: Any) -> Node:
        if not isinstance(value, Tracer):
            if arrays.belongs_to_numpy(value) and not isinstance(value, complex):
                raise terms.Uncovered
            return self._constant(np.asarray(arrays.plain("jit", value)))
        if value._trace is not self or self.finished:
            raise TraceError("a traced array was kept and used outside the jit call that made it")
        return value._node

    def _constant(self, array: np.ndarray) -> Node:
        """An array that is used twice is one node. Its id only says where to look."""
        known = self._constants.get(id(array))
        same = known and (known.dtype, known.shape) == (array.dtype, array.shape)
        if known is None or not same or known.detail.tobytes() != array.tobytes():
            known = self._constants[id(array)] = building.constant(array)
        return known

    def argument(self, value: Any) -> Argument:
        if isinstance(value, complex) and not isinstance(value, np.generic):
            raise terms.Uncovered
        if type(value) in (bool, int, float) or isinstance(value, np.generic):
            return Argument(value)
        return Argument(self.node(value), isinstance(value, Tracer) and value._weak)


def _operators(op: str) -> tuple[Any, Any, Any]:
    def forward(self: Tracer, *others: Any) -> Tracer:
        result = self._apply(op, (self, *others))
        result._weak = _all_python_numbers(self, *others) and result.dtype == dtypes.float64
        return result

    def reflected(self: Tracer, other: Any) -> Tracer:
        result = self._apply(op, (other, self))
        result._weak = _all_python_numbers(self, other) and result.dtype == dtypes.float64
        return result

    def in_place(self: Tracer, other: Any) -> Tracer:
        return forward(self, other) if self._weak else self._apply(op, (self, other), out=self)

    return forward, reflected, in_place


def _all_python_numbers(*values: Any) -> bool:
    return all(v._weak if isinstance(v, Tracer) else type(v) in (bool, int, float) for v in values)


class Tracer(arrays.Traced):
    __slots__ = ("__weakref__", "_aliases", "_node", "_trace", "_weak", "_writable")

    def __init__(self, trace: Trace, node: Node, weak: bool = False) -> None:
        self._trace = trace
        self._node = node
        self._weak = weak  # stands for a Python float, which does not take part in promotion
        self._writable = node.kind != "input"
        self._aliases = WeakValueDictionary({id(self): self})  # those that would share its memory

    def _new(self, node: Node) -> Tracer:
        result = Tracer(self._trace, node)
        result._writable = True
        return result

    def _view(self, make: Callable[..., Node], *details: Any) -> Tracer:
        view = Tracer(self._trace, make(self._trace.node(self), *details))
        view._writable, view._aliases = self._writable, self._aliases
        self._aliases[id(view)] = view
        return view

    def _result(self, op: str, node: Node, out: Any) -> Tracer:
        """A graph has values, not memory, so `out` can only be a name that takes a new value."""
        if out is None:
            return self._new(node)
        if not isinstance(out, Tracer) or not out._writable:
            raise TraceError(
                f"{op}: a jit function cannot write to its arguments or to arrays outside it; "
                "return the result, and pass out= to the jit function"
            )
        if len(out._aliases) > 1:
            raise TraceError(
                f"{op}: inside jit, an array cannot be changed while a view of it is in use"
            )
        out._node = building.stored_in(op, node, out.shape, out.dtype)
        return out

    def _apply(self, op: str, values: Sequence[Any], out: Any = None) -> Tracer:
        if op in OPS:
            return FUNCTIONS[op](*values, out=out)  # type: ignore[no-any-return]
        return self._result(op, building.elementwise(op, *map(self._trace.argument, values)), out)

    def _record(self, function: OpFunction[..., Any], arguments: Mapping[str, Any]) -> Tracer:
        op, trace, out = function._op, self._trace, arguments.get("out")
        names, values, options = function._split(arguments)
        if isinstance(op, Elementwise):
            options = op.options(options)
            try:
                node = building.mapped(
                    op.name,
                    lambda each: op.expression(names, each, options),
                    [*map(trace.argument, values)],
                )
                return self._result(op.name, node, out)
            except terms.Opaque:
                pass
        nodes = tuple(map(trace.node, values))
        if isinstance(op, Copy):
            stated = [
                str(Layout(options[side])) for side in ("source", "target") if side in options
            ]
            node = building.transposed(nodes[0], op.axes(nodes[0].shape, options))
            node = building.copied(node, op.name, (stated[0], stated[1]) if stated else None)
        else:
            problem = op.problem(
                names, tuple(Operand(n.dtype, n.shape) for n in nodes), options, None
            )
            if not op.builtin:
                learn_output(Task(op, problem, True), None)
            output = problem.output
            node = Node(
                "call",
                output.shape,
                output.dtype,
                nodes,
                Invocation(function, names, options),
                op.name,
            )
        if isinstance(out, Tracer):
            require_out_shape(op.name, node.shape, Operand(out.dtype, out.shape))
        return self._result(op.name, node, out)

    # What an array has

    @property
    def shape(self) -> shapes.Shape:
        return self._node.shape

    @property
    def dtype(self) -> np.dtype:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def T(self) -> Tracer:
        return self.transpose()

    def astype(self, dtype: Any, *, copy: bool = True) -> Tracer:
        same = not copy and dtypes.as_dtype(dtype) == self.dtype
        return self if same else self._apply("astype", (self, dtype))

    def copy(self) -> Tracer:
        return self._apply("copy", (self,))

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Tracer:
        return self._apply("clamp", (self, min, max), out)

    def view(self, dtype: Any) -> Tracer:
        return self._view(building.reinterpreted, dtypes.as_dtype(dtype))

    def reshape(self, *shape: Any) -> Tracer:
        return self._view(
            building.reshaped, shape[0] if len(shape) == 1 and np.ndim(shape[0]) else shape
        )

    def transpose(self, *axes: Any) -> Tracer:
        given = axes[0] if len(axes) == 1 else axes or None
        return self._view(building.transposed, shapes.permutation("transpose", given, self.shape))

    def __getitem__(self, key: Any) -> Tracer:
        return self._view(building.indexed, key)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array with no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tracer]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {Operand(self.dtype, self.shape)}>"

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
    __matmul__, __rmatmul__, _ = _operators("matmul")
    __neg__, __pos__ = _operators("negative")[0], _operators("positive")[0]
    __abs__, __invert__ = _operators("abs")[0], _operators("invert")[0]
    __lt__, __le__ = _operators("less")[0], _operators("less_equal")[0]
    __gt__, __ge__ = _operators("greater")[0], _operators("greater_equal")[0]
    __eq__, __ne__ = _operators("equal")[0], _operators("not_equal")[0]

    # NumPy's functions

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *values: Any, **options: Any) -> Any:
        name = _ALIASES.get(ufunc.__name__, ufunc.__name__)
        (out,) = options.pop("out", (None,))
        if method == "__call__" and not options:
            if name in ELEMENTWISE or name == "matmul":
                return self._apply(name, values, out)
            if name in _COMPOSITES and out is None:
                return _COMPOSITES[name](*values)
        called = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
        raise TraceError(f"np.{called}({', '.join(f'{o}=' for o in options)}) cannot be traced")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in _NUMPY_FUNCTIONS:
            raise TraceError(f"np.{function.__name__} cannot be traced; kernelwise's own ops can")
        return _NUMPY_FUNCTIONS[function](self, *args, **kwargs)

    def _concatenate(self, values: Sequence[Any], axis: int | None = 0) -> Tracer:
        return self._new(building.concatenated([*map(self._trace.node, values)], axis))

    def _stack(self, values: Sequence[Any], axis: int = 0) -> Tracer:
        return self._concatenate([np.expand_dims(value, axis) for value in values], axis)

    # What only values could answer

    def _no_value(self, *_: Any, **__: Any) -> NoReturn:
        what = (
            "a Python float argument"
            if self._weak
            else f"an array ({Operand(self.dtype, self.shape)})"
        )
        raise TraceError(
            f"the value of {what} is not known while a jit function is traced, so Python cannot "
            "branch on it or convert it; choose between values with kw.where"
        )

    __bool__ = __float__ = __int__ = __index__ = __complex__ = __array__ = item = tolist = _no_value

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TraceError("a traced array cannot be assigned to; use kw.where or np.concatenate")


def _like_shape_function(function: Callable[..., Any]) -> Callable[..., Tracer]:
    """For NumPy's functions that only add or drop axes of one: ask it for the shape."""
    return lambda _, x, *args, **kwargs: x.reshape(
        function(np.broadcast_to(0, x.shape), *args, **kwargs).shape
    )


_NUMPY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.concatenate: Tracer._concatenate,
    np.stack: Tracer._stack,
    np.where: lambda t, condition, a, b: t._apply("where", (condition, a, b)),
    np.clip: lambda t, a, a_min=None, a_max=None, out=None: t._apply(
        "clamp", (a, a_min, a_max), out
    ),
    np.transpose: lambda _, a, axes=None: a.transpose(axes),
    np.reshape: lambda _, a, shape: a.reshape(shape),
    np.ascontiguousarray: lambda _, a: a.copy(),
    np.expand_dims: _like_shape_function(np.expand_dims),
    np.squeeze: _like_shape_function(np.squeeze),
    np.shape: lambda _, a: a.shape,
    np.ndim: lambda _, a: a.ndim,
}
