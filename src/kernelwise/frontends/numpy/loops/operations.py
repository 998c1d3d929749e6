"""What the operators, attributes, items and calls of Python do to a routine's values."""

from __future__ import annotations

import ast
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from kernelwise.frontends.numpy.loops import (
    assignments,
    elementwise,
    fusion,
    indexing,
    integers,
    python_numbers,
    reductions,
    sequences,
    table,
)
from kernelwise.frontends.numpy.loops.builder import Failure, RoutineBuilder
from kernelwise.frontends.numpy.loops.hand_overs import call_python
from kernelwise.frontends.numpy.loops.inputs import Inputs
from kernelwise.frontends.numpy.loops.joins import branches, by_cases
from kernelwise.frontends.numpy.loops.python_numbers import as_bool
from kernelwise.frontends.numpy.loops.values import (
    Array,
    Either,
    Number,
    dtype_of,
    has_dynamic,
    is_dynamic,
    is_number,
    is_python_number,
    leaves,
)
from kernelwise.frontends.numpy.python import names, purity
from kernelwise.frontends.numpy.python.interpreter import Interpreter
from kernelwise.frontends.numpy.python.objects import Frame, Method, name_of
from kernelwise.frontends.numpy.python.outside import Outside, Unsupported
from kernelwise.frontends.numpy.syntax.source import definition_of
from kernelwise.runtime.reads import MISSING

_MOST_CHOSEN = 32  # items of a list that a run-time index picks from
_ON_ARRAYS = ("numpy", "numpy.fft", "numpy.linalg")  # No int is worth compiling in for these.
_OPERATOR_NAMES = {
    getattr(operator, f"__{name}__"): name for name in (*python_numbers.ROWS, "matmul")
}
_PAIRINGS: dict[Any, Any] = {
    enumerate: sequences.enumerated,
    zip: sequences.zipped,
    reversed: sequences.reverse,
}


def _append(values: list[Any]) -> None:
    values[0].append(values[1])


class Operations(Interpreter):
    reader: Inputs
    is_last_act = False  # whether the current statement will read no more variables

    def __init__(self, k: RoutineBuilder, inputs: Inputs, top: Frame) -> None:
        super().__init__(inputs)
        self.k, self.frame, self.top = k, top, top
        k.any_of = partial(reductions.any_of, k)

    def visit(self, node: Any) -> Any:
        before = self.k.place
        self.k.place = before if self.frame.is_ours else (self.frame.file, node.lineno)
        try:
            return super().visit(node)
        except integers.Pin as pin:
            self.located(pin, node)
            raise
        finally:
            self.k.place = before

    def located(self, error: Any, node: Any) -> Any:
        if not isinstance(error, Unsupported | integers.Pin):
            cause, error = error, Unsupported(f"{type(error).__name__}: {error}")
            error.__cause__ = cause
        super().located(error, node)
        if self.frame is not self.top:
            error.in_callee |= not self.frame.is_ours
        elif not error.node:
            error.node = node
        return error

    def made(self, value: Any) -> Any:
        if isinstance(value, Iterator):
            self.own[id(value)] = value
        return super().made(value)

    def samples(self, value: Any) -> list[Any] | None:
        if isinstance(value, Either):
            return [y for x in value.choices for y in self.samples(x) or [getattr(x, "value", x)]]
        if isinstance(value, Array):
            return [np.empty((0,) * value.ndim, value.dtype)]
        if isinstance(value, sequences.Indexed):
            return [range(0) if isinstance(value, sequences.Range) else iter(())]
        if not is_dynamic(value):
            return None
        return [dtype_of(value).type(0).item() if is_python_number(value) else value.dtype.type(0)]

    def key(self, value: Any) -> Any:
        value = self.plain(value)
        for own in (*leaves(value), *(value if isinstance(value, tuple | list) else [value])):
            if is_dynamic(own):
                bool(own)  # It raises, and names the inputs that would decide the value.
        return value

    def look_up(self, name: str) -> Any:
        value = super().look_up(name)
        if not isinstance(value, Either) or not any(x is MISSING for x in value.choices):
            return value
        choices = [*value.choices]
        unbound = next(n for n, x in enumerate(choices) if x is MISSING)
        self.k.fail_if(value.tag == unbound, Failure(UnboundLocalError, names.UNBOUND.format(name)))
        del choices[unbound]
        tag = self.k.where(value.tag > unbound, value.tag - 1, value.tag)
        return Either(tag, choices) if choices[1:] else choices[0]

    def cell_value(self, cell: Outside) -> Any:
        """A function that these statements' own function made earlier sees its variables."""
        shared = (name for name, own in self.reader.frame.items() if own is cell.value)
        name = next(shared, "")
        return self.top.get(name) if name in self.top.own else super().cell_value(cell)

    # Operators

    def truth(self, value: Any) -> Any:
        if isinstance(value, Either):
            return by_cases(self.k, self.truth, value)
        if isinstance(value, sequences.Indexed):
            raise Unsupported("it tests a range or an iterator")
        return (
            as_bool(elementwise.is_true(self.k, value))
            if is_dynamic(value)
            else super().truth(value)
        )

    def negated(self, condition: Any) -> Any:
        return not condition if isinstance(condition, bool) else as_bool(~condition.value)

    def is_identical(self, a: Any, b: Any) -> Any:
        if isinstance(a, Either) or isinstance(b, Either):
            return by_cases(self.k, self.is_identical, a, b)
        if isinstance(a, Number) and (a.dtype.kind, a.is_python, type(b)) == ("b", True, bool):
            return a if b else self.negated(a)
        return super().is_identical(a, b)

    def _any(self, conditions: Any) -> Any:
        own = (x if isinstance(x, bool) else x.value for x in map(self.truth, conditions))
        return as_bool(integers.either(*own))

    def contains(self, container: Any, item: Any) -> Any:
        container = self.opened(container)
        if not has_dynamic((item, container)) or isinstance(container, dict):
            return (
                super().contains(container, item)
                if type(container) is not dict
                else self.key(item) in container
            )
        if isinstance(container, Array):
            return as_bool(self.k.any_of(self.operate("eq", container, item)))
        return self._any([self.operate("eq", item, each) for each in self.items(container)])

    def _on_sequences(self, name: str, a: Any, b: Any) -> Any:
        if name in ("eq", "ne") and type(a) is type(b):
            differs = len(a) != len(b) or self._any(map(partial(self.operate, "ne"), a, b))
            return differs if name == "ne" else self.negated(differs)
        if name not in ("add", "mul", "iadd", "imul", "or", "ior"):
            a, b = self.key(a), self.key(b)
        return super().operate(name, *(self.key(x) if is_dynamic(x) else x for x in (a, b)))

    def operate(self, name: str, *operands: Any) -> Any:
        k, operands = self.k, (*map(self.opened, operands),)
        has_array = any(isinstance(x, Array) for x in operands)
        if any(isinstance(x, Either) for x in operands) and (
            not has_array or name in ("matmul", "pow")
        ):
            return by_cases(k, partial(self.operate, name), *operands)
        if not has_dynamic(operands):
            with np.errstate(all="ignore"):
                return super().operate(name, *operands)
        if has_array:
            return table.operate(k, name, *operands)
        if not all(map(is_number, operands)):
            if name in ("eq", "ne") and any(x is None or isinstance(x, str) for x in operands):
                return name == "ne"
            return self._on_sequences(name, *operands)
        if all(map(is_python_number, operands)):
            return python_numbers.operate(k, name, *operands)
        return elementwise.apply(k, python_numbers.ROWS[name], *operands)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """With several targets, the statement is not over once this one has been written."""
        targets = getattr(self.frame.statement, "targets", [None])
        self.is_last_act = len(targets) == 1 and not isinstance(targets[0], ast.Tuple | ast.List)
        try:
            yield
        finally:
            self.is_last_act = False

    def visit_Assign(self, node: ast.Assign) -> bool:
        value = self.visit(node.value)
        is_single = len(node.targets) == 1 and not isinstance(node.targets[0], ast.Tuple | ast.List)
        self.k.later.append(None if is_single else value)
        try:
            for target in node.targets:
                self.assign(target, value)
        finally:
            self.k.later.pop()
        return True

    def update(self, name: str, old: Any, operand: Any) -> Any:
        if isinstance(old, Either) and any(isinstance(x, Array) for x in old.choices):
            return by_cases(self.k, partial(self.update, name), old, operand)
        if isinstance(old, Array):
            result = self.operate(name, old, operand)
            with self._writing():
                return assignments.assign_result(self.k, old, result)
        if type(self.opened(old)) in (list, dict, set):
            return super().update(name, old, operand)
        return self.operate(name, old, operand)

    def update_item(self, name: str, container: Any, key: Any, operand: ast.expr) -> None:
        """An array that is updated in place stays the same item of its dict or list."""
        if type(getattr(container, "value", container)) in (list, dict) and isinstance(
            old := self.item(container, key), Array
        ):
            self.update(name, old, self.visit(operand))
        else:
            super().update_item(name, container, key, operand)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, Array) and name in ("real", "imag"):
            self.set_item(self.attribute(owner, name), ..., value)
        else:
            super().set_attribute(owner, name, value)

    # Items and attributes

    def item(self, container: Any, key: Any) -> Any:
        k = self.k
        if isinstance(container, Either):
            return by_cases(k, lambda own: self.item(own, key), container)
        if isinstance(container, Array):
            return indexing.get(k, container, self.plain(key))
        if definition := table.definition_of_item(container):
            return self.call(definition, [key], {})
        if not is_dynamic(key) or not isinstance(
            getattr(container, "value", container), list | tuple
        ):
            return super().item(container, key)
        if len(items := self.opened(container)) > _MOST_CHOSEN or not items:
            raise Unsupported("it indexes a long list")
        fusion.settle(k)
        at = integers.value_of(k, indexing.position(k, elementwise.as_int(k, key), len(items), 0))
        tests = [*(at == n for n in range(len(items) - 1)), None]
        return branches(k, [(test, partial(items.__getitem__, n)) for n, test in enumerate(tests)])

    def set_item(self, container: Any, key: Any, value: Any) -> None:
        if isinstance(container, Either) or (
            isinstance(value, Either) and any(isinstance(x, Array) for x in value.choices)
        ):
            by_cases(self.k, lambda own, x: self.set_item(own, key, x), container, value)
        elif isinstance(container, Array):
            with self._writing():
                indexing.put(self.k, container, self.plain(key), self.plain(value))
        else:
            super().set_item(container, key, value)

    def attribute(self, owner: Any, name: str) -> Any:
        if not is_dynamic(owner):
            return super().attribute(owner, name)
        if not all(hasattr(x, name) for x in self.samples(owner) or ()) and not isinstance(
            owner, Either
        ):
            raise Unsupported(f"it reads .{name}, which is missing")
        if name in table.ATTRIBUTES:
            return by_cases(self.k, lambda x: self.call(table.ATTRIBUTES[name], [x], {}), owner)
        if name not in table.METHODS:
            raise Unsupported(f"it uses .{name} of an array")
        return Method(table.METHODS[name], owner)

    # Calls

    def call_on_container(self, name: str, owner: Any, args: list[Any], kwargs: Any) -> Any:
        if name == "append" and isinstance(owner, Outside):
            self.reader.will_append(owner)
            return call_python(self.k, _append, [owner, *args])
        return super().call_on_container(name, owner, args, kwargs)

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, Either):
            fusion.settle(self.k)
            return by_cases(self.k, lambda own: self.call(own, args, kwargs), function)
        if function in _PAIRINGS and any(
            isinstance(x, Array | sequences.Indexed) or type(x) is range
            for x in args[: 1 if function is enumerate else None]
        ):
            count = len(args) if function is zip else 1
            parts = [sequences.indexed(self.k, x) for x in args[:count]]
            if all(parts):
                return _PAIRINGS[function](self.k, *parts, *args[count:], **kwargs)
        return super().call(function, args, kwargs)

    def _run_definition(
        self, function: FunctionType, args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        namespace = function.__globals__
        node = definition_of(function.__code__, namespace)
        assert node, "our own source is missing"
        frame = Frame(
            names.own_names(node), (namespace["__builtins__"] | namespace).__getitem__, ""
        )
        frame.is_ours, defaults = True, (function.__defaults__ or (), function.__kwdefaults__ or {})
        return self.enter(frame, node, args, kwargs, *defaults)

    def call_compiled(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        k = self.k
        if inner := getattr(function, "plain_function", None):  # another jit function
            return self.call(self.reader.known(inner), args, kwargs)
        if function in _OPERATOR_NAMES:
            return self.operate(_OPERATOR_NAMES[function], *args)
        if function is bool and args:
            return self.truth(*args)
        ufunc = getattr(function, "__self__", None)
        if isinstance(ufunc, np.ufunc) and function.__name__ in table.UFUNC_METHODS:
            return self.call(table.UFUNC_METHODS[function.__name__], [ufunc, *args], kwargs)
        found = table.find(function)
        is_static = not any(
            is_dynamic(x) or isinstance(x, sequences.Indexed | Iterator)
            for x in leaves(self.shallow([args, kwargs]))
        )
        if found and not (is_static and table.suits_plain_values(function, args)):
            if table.is_definition(found):
                return self._call_by_cases(
                    lambda *given: self._run_definition(found, [*given], kwargs), args, True
                )
            args, kwargs = self.plain(args), self.plain(kwargs)
            primitive = partial(found, k, **kwargs)
            return (
                primitive(*args)
                if isinstance(function, np.ufunc)
                else self._call_by_cases(primitive, args, False)
            )
        if not purity.is_pure(function):
            raise Unsupported(f"it calls {name_of(function)}")
        if not is_static and str(getattr(function, "__module__", "")) in _ON_ARRAYS:
            raise Unsupported(f"it calls {name_of(function)}")
        try:
            args, kwargs = self.key(args), self.key(kwargs)
        except Unsupported:
            raise Unsupported(f"it calls {name_of(function)}") from None
        with np.errstate(all="ignore"):
            result = function(*args, **kwargs)
        if any(isinstance(x, np.ndarray) for x in leaves(result)):
            raise Unsupported(f"it calls {name_of(function)}")
        return self.made(result)

    def shallow(self, value: Any) -> Any:
        """Its lists and dicts are opened. Other objects stay `Outside`."""
        if isinstance(value, Outside) and type(value.value) in (list, dict):
            value = self.opened(value)
        if type(value) in (list, tuple, dict):
            return [*map(self.shallow, value.values() if type(value) is dict else value)]
        return value

    def _call_by_cases(self, function: Any, args: list[Any], may_branch: bool) -> Any:
        if may_branch and any(isinstance(x, Either) for x in args):
            fusion.settle(self.k)
        return by_cases(self.k, function, *args)
