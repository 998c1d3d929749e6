"""Restates a graph whose sizes are symbolic for other sizes, which may be ints or other symbols."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import Size, Symbols, example, maximum, minimum
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.traversal import topological_order
from kernelwise.graph.ir import builder, size_arrays
from kernelwise.graph.ir.graph import Graph
from kernelwise.graph.ir.nodes import Call, Constant, Map, Node, SizeArray, Slice
from kernelwise.ops.interpreter import interpret

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "*": operator.mul,
    "//": operator.floordiv,
    "min": minimum,
    "max": maximum,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
}


class _Substitution:
    def __init__(self, symbols: Symbols, sizes: Sequence[int]) -> None:
        self._symbols, self._sizes = symbols, sizes
        self._known: dict[Size, int] = {}

    def _variable(self, number: int) -> int:
        kind, a, b = self._symbols.variables[number]
        return _OPERATIONS[kind](self(a), self(b)) if kind in _OPERATIONS else self._sizes[a]

    def __call__(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(self, value))
        if type(value) is not Size:
            return value
        if value not in self._known:
            terms = value.terms.items()
            self._known[value] = sum(c * prod(map(self._variable, m)) for m, c in terms)
        return self._known[value]

    def guards_hold(self) -> bool:
        """Among symbols, this records the guards again."""
        return all(_OPERATIONS[relation](self(size), 0) for size, relation in self._symbols.guards)


def _with_numbers_inlined(node: Map, known: Mapping[Node, np.ndarray]) -> Node:
    """A size that has become an int is compiled in, as it is when a function is traced with it."""
    args = tuple(arg for arg in node.args if arg not in known)
    if args == node.args or (not args and node.shape):
        return node
    if not args:
        return builder.as_node(interpret(node.expr, [known[arg] for arg in node.args]))
    exprs = [
        Expr.constant(known[x], x.dtype) if x in known else Expr.input(args.index(x), x.dtype)
        for x in node.args
    ]
    return replace(node, args=args, expr=node.expr.substitute(exprs))


def _restated(old: Node, args: tuple[Node, ...], substitute: _Substitution) -> Node:
    if isinstance(old, SizeArray):
        sizes = size_arrays.formulas(replace(old, sizes=substitute(old.sizes)))
        return builder.as_node(size_arrays.from_formulas(sizes, old.dtype))
    node = replace(old, shape=substitute(old.shape), args=args)
    if isinstance(node, Slice):
        return replace(node, starts=substitute(node.starts))
    if isinstance(node, Call) and node.op.builtin:  # a user's op has pinned its sizes
        options = {name: substitute(value) for name, value in node.options.items()}
        inputs = tuple(Operand(arg.dtype, arg.shape) for arg in args)
        problem = node.op.problem(node.problem.names, inputs, options, None)
        return replace(node, options=options, problem=problem)
    return node


def serves(graph: Graph, symbols: Symbols, sizes: Sequence[int]) -> bool:
    """Whether the graph is right for the sizes' examples.

    Each symbol's operand number is its position in `sizes`.
    """
    substitute = _Substitution(symbols, example(tuple(sizes)))
    return substitute.guards_hold() and all(
        -(2**63) <= size < 2**63
        for node in topological_order(graph.results)
        if isinstance(node, SizeArray)
        for size in substitute(node.sizes)
    )


def with_sizes(graph: Graph, symbols: Symbols, sizes: Sequence[int]) -> Graph:
    """The graph for sizes that it `serves`. If they are symbolic, they take over its guards."""
    substitute, new = _Substitution(symbols, sizes), dict[Node, Node]()
    numbers: dict[Node, np.ndarray] = {}
    substitute.guards_hold()
    for node in topological_order(graph.results):
        made = _restated(node, tuple([new[arg] for arg in node.args]), substitute)
        new[node] = made = _with_numbers_inlined(made, numbers) if isinstance(made, Map) else made
        if isinstance(made, Constant) and not isinstance(node, Constant) and not made.shape:
            numbers[made] = made.array
    return graph._replace(results=tuple(new[node] for node in graph.results))
