"""Runs a user's function on tracers, through the interpreter that guards all that it reads."""

from __future__ import annotations

import ast
import operator
from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from kernelwise.core.arrays.layouts import Layout
from kernelwise.dispatch.calls.base import Function
from kernelwise.dispatch.interchange import arrays
from kernelwise.frontends.numpy.python import names, purity
from kernelwise.frontends.numpy.python.interpreter import Interpreter
from kernelwise.frontends.numpy.python.objects import name_of
from kernelwise.frontends.numpy.python.outside import Outside, Reader, Unsupported, is_constant
from kernelwise.frontends.numpy.traced_numbers import is_stand_in
from kernelwise.frontends.numpy.tracer import Trace, Tracer
from kernelwise.graph.ir.constants import freeze
from kernelwise.graph.ir.graph import map_leaves
from kernelwise.runtime.reads import IDENTICAL, KNOWN, VARIABLE

_MOST_TRIPS = 4  # A longer loop is better compiled as one, unless it has kernelwise's ops in it.
_PURE_HELPERS = ("kernelwise.functions", "kernelwise.core.arrays")


class ConstantReader(Reader):
    """An array that the function closes over is a constant. `copies` has the first copy of each."""

    def __init__(self, copies: dict[int, tuple[Any, np.ndarray]]) -> None:
        super().__init__()
        self._copies, self.arguments = copies, set[int]()
        self.has_arrays_of_arguments = False

    def admit(self, number: int, value: Any) -> Any:
        if (
            self.reads[number].source == KNOWN
            or isinstance(value, list | float)
            or not arrays.is_array_like(value)
        ):
            return super().admit(number, value)
        root, is_argument = number, False
        while self.reads[root].source not in (KNOWN, VARIABLE):
            is_argument |= self.reads[root].key in ("__defaults__", "__kwdefaults__")
            root = self.reads[root].parent
        is_argument |= root in self.arguments
        self.has_arrays_of_arguments |= is_argument and not isinstance(value, np.generic)
        self.expect(number, IDENTICAL, value)
        if type(value) is not np.ndarray:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, freeze(value)
        return self._copies[id(value)][1]


def _names_ops(function: Any) -> bool:
    """Whether a global that the function mentions is kernelwise, or one of its ops."""
    code, namespace = getattr(function, "__code__", None), getattr(function, "__globals__", {})
    found = (namespace.get(name) for name in (code.co_names if code else ()))
    return any(
        _is_op(x) or (isinstance(x, ModuleType) and x.__name__ == "kernelwise") for x in found
    )


def _is_op(value: Any) -> bool:
    return isinstance(value, Function) and not hasattr(value, "plain_function")


class Watcher(Interpreter):
    reader: ConstantReader

    def __init__(self, reader: ConstantReader, needs_graph: bool) -> None:
        """Without `needs_graph`, it gives up wherever a routine would serve better."""
        super().__init__(reader)
        self.needs_graph, self._may_write = needs_graph, False

    def _argument(self, value: Any) -> Any:
        if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_make")):
            return getattr(value, "_make", tuple)(map(self._argument, value))
        if isinstance(value, int | float | str | bytes | range) or is_constant(value):
            return value
        known = self.reader.known(value)
        self.reader.arguments.add(known.read)
        return known

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.needs_graph |= _names_ops(function)
        callee = function if is_constant(function) else self.reader.known(function)
        if isinstance(callee, Outside) and type(function) is not FunctionType:
            self.reader.arguments.add(callee.read)  # a method's object, or a partial's arguments
        result = self.call(
            callee,
            [*map(self._argument, args)],
            {name: self._argument(x) for name, x in kwargs.items()},
        )
        if self.reader.has_arrays_of_arguments and not self.needs_graph:
            raise Unsupported("it reads an array of an argument, whose contents may change")
        trace = Trace.of([*args, *kwargs.values()])
        if trace and trace.was_made_text:
            raise Unsupported("it makes text of an array")
        if trace and trace.has_numpy_reductions and not self.needs_graph:
            raise Unsupported("a routine can fuse more around its reductions")
        result = self.plain(result)
        if not self.needs_graph:
            map_leaves(self._require_plain_meaning, result)
        return result

    def _require_plain_meaning(self, leaf: Any) -> None:
        """A graph gives new arrays, and a NumPy scalar for every result that has no axes."""
        is_scalar = isinstance(leaf, Tracer) and leaf.is_scalar and not leaf.is_weak
        if isinstance(leaf, Tracer | np.ndarray) and not leaf.ndim and not is_scalar:
            raise Unsupported("it returns a Python number that it computes, or a 0-d array")
        if isinstance(leaf, Tracer) and not leaf.writable and self._may_write:
            raise Unsupported("it returns an argument, which other calls may write to")

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.If | ast.For | ast.While):
            self._may_write |= names.has_writes(node)
        return super().visit(node)

    def samples(self, value: Any) -> list[Any] | None:
        if is_stand_in(value):
            return [type(value.at_example)()]
        if not isinstance(value, Tracer):
            return None
        scalar = np.zeros((), value.dtype)[()]
        if value.is_weak:
            return [scalar.item()]
        return [scalar if value.is_scalar else np.empty((0,) * value.ndim, value.dtype)]

    def key(self, value: Any) -> Any:
        if isinstance(value, Tracer):
            raise Unsupported("it needs an array's values")
        return super().key(value)

    def item(self, container: Any, key: Any) -> Any:
        if isinstance(container, np.ndarray | Tracer):
            return container[self.plain(key)]
        return super().item(container, key)

    def operate(self, name: str, *operands: Any) -> Any:
        has_array = any(isinstance(x, np.ndarray | Tracer) for x in operands)
        return super().operate(name, *map(self.plain, operands) if has_array else operands)

    def unroll(self, node: ast.For | ast.While, trips: Iterable[Any]) -> bool:
        def limited() -> Iterator[Any]:
            for number, item in enumerate(trips):
                if number >= _MOST_TRIPS and not self.needs_graph:
                    raise Unsupported("it has a loop")
                yield item

        return super().unroll(node, limited())

    def call_compiled(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if inner := getattr(function, "plain_function", None):
            self.needs_graph |= _names_ops(inner)
            out, plain = kwargs.pop("out", None), self.plain(args)

            def run(*own: Any, **named: Any) -> Any:
                return self.plain(self.call(self.reader.known(inner), [*own], named))

            trace = Trace.of([*args, *kwargs.values(), out]) or Trace()
            return function.inlined(trace, plain, self.plain(kwargs), out, run)
        if function is len and isinstance(args[0], Tracer) and args[0].ndim:
            return args[0].shape[0]  # `len` itself would need the size's value.
        owner = getattr(function, "__self__", None)
        is_ours = isinstance(owner, arrays.Traced | arrays.Packed | Layout)
        is_ours |= str(getattr(function, "__module__", "")).startswith(_PURE_HELPERS)
        if not (_is_op(function) or is_ours or purity.is_pure(function)):
            raise Unsupported(f"it calls {name_of(function)}")
        self.needs_graph |= _is_op(function)
        name = getattr(function, "__name__", "")
        is_in_place = name.startswith("i") or function in purity.CHANGING_FUNCTIONS
        if getattr(operator, f"__{name}__", None) is function and is_in_place:
            self.require_own(args[0])

        def given(value: Any) -> Any:
            if isinstance(value, Outside) and callable(value.value):
                return partial(lambda *own, **named: self.call(value, [*own], named))
            return self.plain(value)

        if callable(function) and any(
            callable(x)
            and is_constant(x)
            and not isinstance(x, type)
            and not (purity.is_pure(x) or _is_op(x))
            for x in (*args, *kwargs.values())
        ):
            raise Unsupported(f"it gives {name_of(function)} a function")
        return self.made(function(*map(given, args), **{n: given(x) for n, x in kwargs.items()}))
