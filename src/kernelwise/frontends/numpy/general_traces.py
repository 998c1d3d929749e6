"""Traces that serve many sizes.

Every program for such sizes, general or exact, is made from the kept graph. So the function does
not run again, and its constants do not change, when a size earns a program of its own.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from kernelwise.core.arrays.sizes import (
    NeedsExactSizes,
    Size,
    Symbols,
    Variable,
    example,
    is_symbolic,
    pin,
)
from kernelwise.core.kernels.problem import Operand
from kernelwise.dispatch.calls.size_history import is_size_argument
from kernelwise.frontends.numpy import trace_function
from kernelwise.frontends.numpy.tracer import Trace
from kernelwise.graph.graph_function import is_input
from kernelwise.graph.ir.graph import Graph
from kernelwise.graph.ir.substitution import serves, with_sizes

_MAX_TRACES = 64


def is_size(value: Any) -> bool:
    return type(value) is Size or is_size_argument(value)


def _sizes(values: Sequence[Any]) -> list[int]:
    """A call's extents and int arguments. A size is known by its position in this list."""
    each = (Operand.of(x).shape if is_input(x) else (x,) * is_size(x) for x in values)
    return [size for sizes in each for size in sizes]


def _positions(sizes: Iterable[Any]) -> set[int]:
    """The positions of the symbols that these formulas are made of."""
    found = set[int]()
    for size in filter(lambda size: type(size) is Size, sizes):
        for number in {number for monomial in size.terms for number in monomial}:
            _, a, b = size.symbols.variables[number]
            found |= {a} if number in size.symbols.names else _positions((a, b))
    return found


class _GeneralTrace(NamedTuple):
    graph: Graph
    symbols: Symbols
    fixed: dict[int, int]  # the sizes that are not free to vary, by position

    def serves(self, sizes: Sequence[int]) -> bool:
        agrees = all(example(sizes[at]) == size for at, size in self.fixed.items())
        return agrees and serves(self.graph, self.symbols, sizes)

    def graph_for(self, sizes: Sequence[int]) -> Graph:
        given = [pin(size) if at in self.fixed else size for at, size in enumerate(sizes)]
        if is_symbolic(*sizes) and not is_symbolic(*given):
            raise NeedsExactSizes
        return with_sizes(self.graph, self.symbols, given)


class GeneralTraces:
    """Those of a function's calls that differ only in their sizes."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names
        self._traces: deque[_GeneralTrace] = deque(maxlen=_MAX_TRACES)
        self._needed: set[int] = set()  # the function uses these sizes' values, so it gets ints

    def find(self, values: Sequence[Any]) -> Graph | None:
        """The graph of the oldest trace that serves the call, whose sizes may be symbolic."""
        sizes = _sizes(values)
        return next((t.graph_for(sizes) for t in list(self._traces) if t.serves(sizes)), None)

    def add(self, function: Callable[..., Any], values: Sequence[Any]) -> Graph:
        """Trace the function, with a symbol of the trace's own for each symbolic size."""
        symbols, own = Symbols(), list[int]()

        def own_size(size: int, kind: Literal["extent", "integer"]) -> int:
            at = len(own)
            own.append(example(size))
            if is_symbolic(size) and at not in self._needed:
                own[at] = symbols.symbol(Variable(kind, at, 0), f"size{at}", own[at])
                if kind == "extent":
                    symbols.require(own[at] - 2, ">=")
            return own[at]

        def described(value: Any) -> Any:
            if isinstance(value, Operand):
                return Operand(value.dtype, tuple([own_size(n, "extent") for n in value.shape]))
            return own_size(value, "integer") if is_size(value) else value

        arguments = tuple(map(described, values))
        if not symbols.names:
            raise NeedsExactSizes
        run = Trace()
        try:
            graph = trace_function.trace(function, arguments, self._names, run)
        except TypeError:
            # Any other error is more likely to be that of these sizes than of the stand-ins.
            self._needed |= _positions(run.numbers.given)
            raise
        self._needed |= (pinned := _positions(run.numbers.pinned))
        symbols.close()
        fixed = {at: example(n) for at, n in enumerate(own) if type(n) is int or at in pinned}
        self._traces.append(trace := _GeneralTrace(graph, symbols, fixed))
        return trace.graph_for(_sizes(values))
