"""Walks anything whose nodes point to their `args`: expressions and graphs."""

from collections.abc import Container, Iterable
from typing import Any, Protocol, TypeVar


class HasArgs(Protocol):
    @property
    def args(self) -> tuple[Any, ...]: ...


N = TypeVar("N", bound=HasArgs)


def in_order(roots: Iterable[N], known: Container[N] = ()) -> list[N]:
    """Each distinct node that is not `known`, after its arguments. Chains may be of any length."""
    ordered: dict[N, None] = {}
    stack = [root for root in roots if root not in known][::-1]
    while stack:
        waiting = [arg for arg in stack[-1].args if arg not in ordered and arg not in known]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            ordered[stack.pop()] = None
    return list(ordered)
