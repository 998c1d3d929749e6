"""Topological sort for nodes that point to their `args`: expressions and graphs."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, Protocol, TypeVar


class HasArgs(Protocol):
    @property
    def args(self) -> tuple[Any, ...]: ...


N = TypeVar("N", bound=HasArgs)


def topological_order(roots: Iterable[N], known: Container[N] = ()) -> list[N]:
    """Each distinct node that is not `known`, after its arguments. Depth is not limited."""
    ordered: dict[N, None] = {}
    stack: list[tuple[N | None, Iterator[N]]] = [(None, iter(roots))]
    while stack:
        for arg in stack[-1][1]:
            if arg not in ordered and arg not in known:
                stack.append((arg, iter(arg.args)))
                break
        else:
            if (done := stack.pop()[0]) is not None:
                ordered[done] = None
    return list(ordered)
