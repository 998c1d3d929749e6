"""Proves that two code objects do the same, whatever the order and the copies of their blocks."""

import marshal
from types import CodeType
from typing import Any

from .flow_graph import flow_graph
from .recompile import FUTURE_FLAGS, PLACE_FLAGS

_HAS_DOCSTRING = 0x4000000


def are_equivalent(first: CodeType, second: CodeType) -> bool:
    """Walks the two graphs in step: every path must meet the same ops and the same handlers."""
    if _interface(first) != _interface(second):
        return False
    pending, seen = [(flow_graph(first), flow_graph(second))], set()
    while pending:
        a, b = pair = pending.pop()
        if pair in seen:
            continue
        seen.add(pair)
        if a.name != b.name or not _are_same(a.ops[0].arg, b.ops[0].arg):
            return False
        if [edge.keeps for edge in a.edges] != [edge.keeps for edge in b.edges]:
            return False
        pending += [(x.target, y.target) for x, y in zip(a.edges, b.edges, strict=True)]
        if a.handler and b.handler and a.handler[1:] == b.handler[1:]:
            pending.append((a.handler[0], b.handler[0]))
        elif a.handler or b.handler:
            return False
    return True


def _interface(code: CodeType) -> tuple[object, ...]:
    counts = code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount
    stars = (code.co_flags & 0xC).bit_count()
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]
    flags = code.co_flags & ~(PLACE_FLAGS | FUTURE_FLAGS | _HAS_DOCSTRING)
    return counts, parameters, flags, code.co_freevars, set(code.co_cellvars)


def _are_same(a: Any, b: Any) -> bool:
    if isinstance(a, CodeType) and isinstance(b, CodeType):
        return are_equivalent(a, b)
    return _exact(a) == _exact(b)


def _exact(value: Any) -> object:
    """Tells apart constants that compare equal, such as 1 and True, or 0.0 and -0.0."""
    if isinstance(value, slice):
        return slice, _exact((value.start, value.stop, value.step))
    if isinstance(value, tuple | frozenset):
        return type(value)(map(_exact, value))
    return marshal.dumps(value, 2)
