"""Expressions, which say how an element of the result is computed from the inputs' elements.

One type serves single ops, fused chains and copies. Expressions are interned: equal ones are the
same object, so comparing and hashing them is free, and common subexpressions are shared.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

from kernelwise.core.traversal import topological_order


class Expr:
    """`op` is `input`, `constant`, `cast`, `view`, or the name of an elementwise op."""

    __slots__ = ("__weakref__", "args", "dtype", "op", "value")
    _interned: ClassVar[WeakValueDictionary[Hashable, Expr]] = WeakValueDictionary()

    op: str
    dtype: np.dtype
    args: tuple[Expr, ...]
    value: Any  # an input's index, or a constant's bytes

    def __new__(
        cls, op: str, dtype: np.dtype, args: tuple[Expr, ...] = (), value: Any = None
    ) -> Expr:
        expr = super().__new__(cls)
        expr.op, expr.dtype, expr.args, expr.value = op, dtype, args, value
        return cls._interned.setdefault((op, dtype, args, value), expr)

    @staticmethod
    @lru_cache(maxsize=256)
    def input(index: int, dtype: np.dtype) -> Expr:
        return Expr("input", dtype, value=index)

    @staticmethod
    def constant(number: Any, dtype: np.dtype) -> Expr:
        # The value is kept as bytes, because 0.0 equals -0.0 and NaN equals nothing.
        return Expr("constant", dtype, value=np.array(number, dtype).tobytes())

    @property
    def number(self) -> Any:
        """A constant's value, as a NumPy scalar."""
        return np.frombuffer(self.value, self.dtype)[0]

    def cast(self, dtype: np.dtype) -> Expr:
        return self if dtype == self.dtype else Expr("cast", dtype, (self,))

    def view(self, dtype: np.dtype) -> Expr:
        """The same bits as another dtype of the same size."""
        source = self.args[0] if self.op == "view" else self
        return source if dtype == source.dtype else Expr("view", dtype, (source,))

    def nodes(self) -> Sequence[Expr]:
        return _nodes(self)

    def inputs(self) -> list[Expr]:
        return sorted((n for n in self.nodes() if n.op == "input"), key=lambda n: n.value)

    def rewrite(self, replace_input: Callable[[Expr], Expr]) -> Expr:
        new: dict[Expr, Expr] = {}
        for node in self.nodes():
            if node.op == "input":
                new[node] = replace_input(node)
            else:
                new[node] = Expr(node.op, node.dtype, tuple(new[a] for a in node.args), node.value)
        return new[self]

    def substitute(self, inputs: Sequence[Expr]) -> Expr:
        return _substituted(self, tuple(inputs))

    def renumbered(self, numbers: Sequence[int]) -> Expr:
        return _renumbered(self, tuple(numbers))

    def __repr__(self) -> str:
        """Lists every node once, after its arguments. The text is the same in every process."""
        numbers = {node: number for number, node in enumerate(self.nodes())}

        def describe(node: Expr) -> str:
            if node.args:
                return ",".join(f"%{numbers[arg]}" for arg in node.args)
            return str(node.value if node.op == "input" else node.value.hex())

        return " ".join(f"{node.op}({describe(node)}):{node.dtype}" for node in numbers)


# These are cached because tracing a graph for a new size repeats them on the same expressions.


@lru_cache(maxsize=4096)
def _nodes(expr: Expr) -> tuple[Expr, ...]:
    return tuple(topological_order([expr]))


@lru_cache(maxsize=8192)
def _substituted(expr: Expr, inputs: tuple[Expr, ...]) -> Expr:
    return expr.rewrite(lambda read: inputs[read.value])


@lru_cache(maxsize=4096)
def _renumbered(expr: Expr, numbers: tuple[int, ...]) -> Expr:
    return expr.rewrite(lambda read: Expr.input(numbers[read.value], read.dtype))
