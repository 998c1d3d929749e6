"""Finds subgraphs that have a given form, and replaces them.

A pattern is written as the formula that it matches, such as `x * Op("sigmoid", x)`. The arguments
of a sum or a product match in either order, and `a | b` matches either pattern. A pattern that is
used twice must match the same value both times, so duplicate nodes must have been merged.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.traversal import topological_order
from kernelwise.graph.ir.nodes import Call, Constant, Map, Node
from kernelwise.ops.interpreter import interpret

Operand: TypeAlias = Node | float
Match: TypeAlias = dict["Pattern", Any]
"""The node or the number that each part of a pattern has matched."""

WIDE_FLOATS = (dtypes.float32, dtypes.float64)
"""Patterns leave narrower floats alone, since there each step's rounding and overflow matter."""

_COMMUTATIVE = ("add", "multiply", "bitwise_and")


def _operand(leaf: Expr, args: Sequence[Node]) -> Operand | None:
    source = leaf
    while source.op == "cast":
        source = source.args[0]
    if source.op == "constant" and leaf.dtype.kind != "c":
        return float(leaf.number if leaf is source else interpret(leaf, []))
    if leaf.op != "input":
        return None
    node: Node = args[leaf.value]
    if isinstance(node, Constant) and node.array.size == 1 and node.dtype.kind in "biuf":
        return float(node.array.flat[0])
    return node


def name_of(value: Operand) -> str | None:
    """The elementwise row or the built-in op that computes the value last."""
    if isinstance(value, Map):
        return value.expr.op
    return value.op.name if isinstance(value, Call) and value.op.builtin else None


def operands_of(node: Node) -> Sequence[Operand | None]:
    """A constant of one element is a number. None stands for an argument that is first cast."""
    return [_operand(x, node.args) for x in node.expr.args] if isinstance(node, Map) else node.args


class Pattern:
    """It matches any node or number that passes the test."""

    def __init__(self, test: Callable[[Any], object] = lambda _: True) -> None:
        self._test = test

    def matches(self, value: Operand | None, found: Match) -> Iterator[Match]:
        """Each way in which the value matches, given what other parts have matched."""
        if self in found:
            if found[self] == value:
                yield found
        elif value is not None and self._test(value):
            for match in self._inner_matches(value, found):
                yield match | {self: value}

    def _inner_matches(self, value: Any, found: Match) -> Iterator[Match]:
        yield found

    def first(self, value: Operand) -> Match | None:
        return next(self.matches(value, {}), None)

    def __or__(self, other: Pattern) -> Pattern:
        return _Either(self, other)

    def __add__(self, other: Pattern | float) -> Pattern:
        return Op("add", self, other)

    def __sub__(self, other: Pattern | float) -> Pattern:
        return Op("subtract", self, other)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return Op("multiply", self, other)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return Op("divide", self, other)


class Op(Pattern):
    """An elementwise row or a built-in op, with any options. A float argument matches exactly."""

    def __init__(self, name: str, *args: Pattern | float) -> None:
        super().__init__(lambda value: name_of(value) == name)
        parts = [x if isinstance(x, Pattern) else number(float(x).__eq__) for x in args]
        self._orders = [parts, parts[::-1]] if name in _COMMUTATIVE else [parts]

    def _inner_matches(self, value: Node, found: Match) -> Iterator[Match]:
        operands = operands_of(value)
        for parts in self._orders if len(operands) == len(self._orders[0]) else ():
            yield from _all_match(parts, operands, found)


class Kind(Pattern):
    """A node of one class, such as `Reshape`."""

    def __init__(self, kind: type[Node], *args: Pattern) -> None:
        super().__init__(lambda value: isinstance(value, kind) and len(value.args) == len(args))
        self._args = args

    def _inner_matches(self, value: Node, found: Match) -> Iterator[Match]:
        return _all_match(self._args, value.args, found)


class _Either(Pattern):
    def __init__(self, *choices: Pattern) -> None:
        super().__init__()
        self._choices = choices

    def _inner_matches(self, value: Operand, found: Match) -> Iterator[Match]:
        for choice in self._choices:
            yield from choice.matches(value, found)


def _all_match(
    parts: Sequence[Pattern], values: Sequence[Operand | None], found: Match
) -> Iterator[Match]:
    if not parts:
        yield found
        return
    for match in parts[0].matches(values[0], found):
        yield from _all_match(parts[1:], values[1:], match)


def array() -> Pattern:
    return Pattern(lambda value: isinstance(value, Node))


def number(test: Callable[[float], object] = lambda _: True) -> Pattern:
    return Pattern(lambda value: isinstance(value, float) and test(value))


def power(x: Pattern, exponent: int) -> Pattern:
    """A square or a cube."""
    return (x * x if exponent == 2 else x * x * x) | Op("power_by_scalar", x, exponent)


def rewrite(results: Sequence[Node], rule: Callable[[Node, Node], Node]) -> tuple[Node, ...]:
    """The rule takes each node, and that node over its new arguments. It gives the replacement."""
    new: dict[Node, Node] = {}
    for old in topological_order(results):
        new[old] = rule(old, old.with_args(tuple([new[arg] for arg in old.args])))
    return tuple(new[node] for node in results)


class Subgraphs:
    """A graph, with the readers of each node."""

    def __init__(self, results: Sequence[Node]) -> None:
        self.results, self.nodes = tuple(results), topological_order(results)
        self.readers: dict[Node, list[Node | None]] = defaultdict(list)  # None is the caller
        for node in self.nodes:
            for arg in node.args:
                self.readers[arg].append(node)
        for node in results:
            self.readers[node].append(None)

    def is_private(self, node: Node) -> bool:
        """Whether it has one reader."""
        return len(set(self.readers[node])) == 1

    def is_closed(self, nodes: Collection[Node], root: Node) -> bool:
        """Whether nothing outside the nodes reads any of them but the root."""
        return all(x in nodes for node in nodes if node is not root for x in self.readers[node])

    def matches(self, pattern: Pattern, root: Node) -> Iterator[Match]:
        """The matches of which only the root is read elsewhere, so that all of it can go."""
        for match in pattern.matches(root, {}):
            if self.is_closed(
                {x for part, x in match.items() if isinstance(part, Op | Kind)}, root
            ):
                yield match

    def replaced(self, rule: Callable[[Node], Node | None]) -> Subgraphs:
        """The graph with each node replaced as the rule says. It builds on the old nodes.

        The rule sees a node before its arguments, so the longest pattern wins.
        """
        replacements: dict[Node, Node | None] = {}
        new: dict[Node, Node] = {}
        stack = list(self.results)
        while stack:
            node = stack[-1]
            if node not in replacements:
                replacements[node] = other = rule(node) if node in self.readers else None
                stack += [x for x in ((other,) if other else node.args) if x not in new]
            elif stack.pop() not in new:
                other = replacements[node]
                new[node] = (
                    new[other] if other else node.with_args(tuple(map(new.__getitem__, node.args)))
                )
        results = tuple(new[node] for node in self.results)
        return self if results == self.results else Subgraphs(results)
