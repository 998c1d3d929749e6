"""Which variables statements read and assign, and which of them are needed afterwards."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

Names: TypeAlias = frozenset[str]
Function: TypeAlias = ast.FunctionDef | ast.Lambda
T = TypeVar("T")

NOTHING: Names = frozenset()
UNBOUND = "cannot access local variable '{}' where it is not associated with a value"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def kept_on_node(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """The answer then lasts just as long as the tree."""
    name = f"kernelwise_{function.__name__}"

    def cached(node: Any) -> T:
        if name not in vars(node):
            setattr(node, name, function(node))
        return getattr(node, name)  # type: ignore[no-any-return]

    return cached


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node that is not within a nested function, and is no comprehension's target."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from in_scope([node.iter, *node.ifs])
        elif not isinstance(node, _SCOPES):
            yield from in_scope(ast.iter_child_nodes(node))


@kept_on_node
def body_of(node: Function) -> list[ast.stmt]:
    if isinstance(node, ast.Lambda):
        return [ast.copy_location(ast.Return(node.body), node.body)]
    return node.body


@kept_on_node
def assigned(statement: ast.AST) -> Names:
    """All that it may assign or delete."""
    found = set[str]()
    for node in in_scope([statement]):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):
            found.add(name)
    return frozenset(found)


@kept_on_node
def own_names(node: Function) -> Names:
    body, declared = body_of(node), (ast.Global, ast.Nonlocal)
    parameters = {x.arg for x in ast.iter_child_nodes(node.args) if isinstance(x, ast.arg)}
    foreign = {name for x in in_scope(body) if isinstance(x, declared) for name in x.names}
    return frozenset(parameters.union(*map(assigned, body)) - foreign)


@kept_on_node
def yields(node: Function) -> bool:
    return any(isinstance(x, ast.Yield | ast.YieldFrom) for x in in_scope(body_of(node)))


@kept_on_node
def mentioned(node: ast.AST) -> tuple[str, ...]:
    """Each use of a name, even within nested functions."""
    uses = (x for x in ast.walk(node) if isinstance(x, ast.Name))
    return tuple(x.id for x in uses if not isinstance(x.ctx, ast.Store))


@kept_on_node
def captured(node: Function) -> Names:
    """Its variables that a nested function or a generator may use at any later time."""
    found = set[str]()
    for inner in in_scope(body_of(node)):
        if isinstance(inner, ast.FunctionDef | ast.Lambda):
            declared = (x.names for x in ast.walk(inner) if isinstance(x, ast.Nonlocal))
            found |= {*mentioned(inner)}.union(*declared) - own_names(inner)
            found |= {*mentioned(inner.args)}
        elif isinstance(inner, _SCOPES):
            found |= {*mentioned(inner)}
        elif isinstance(inner, ast.Assign) and isinstance(inner.value, ast.GeneratorExp):
            found |= {*mentioned(inner.value)}
    return frozenset(found & own_names(node))


class Effect(NamedTuple):
    reads: Names  # before it has assigned them
    sets: Names  # on every path that reaches its end
    jumps: bool  # whether it may break or continue a loop around it


def _of_block(statements: Sequence[ast.stmt]) -> Effect:
    reads, sets, jumps = NOTHING, NOTHING, False
    for own in map(effect, statements):
        reads, sets, jumps = reads | (own.reads - sets), sets | own.sets, jumps or own.jumps
    return Effect(reads, sets, jumps)


@kept_on_node
def each_trip_reads(node: ast.For | ast.While) -> Names:
    """What a loop may read once it has started."""
    reads, after = _of_block(node.body).reads, _of_block(node.orelse).reads
    if isinstance(node, ast.While):
        return reads | after | {*mentioned(node.test)}
    return (reads - assigned(node.target)) | after | {*mentioned(node.target)}


@kept_on_node
def effect(node: ast.stmt) -> Effect:
    match node:
        case ast.If():
            yes, no = _of_block(node.body), _of_block(node.orelse)
            reads = yes.reads | no.reads | {*mentioned(node.test)}
            return Effect(reads, yes.sets & no.sets, yes.jumps or no.jumps)
        case ast.For() | ast.While():
            first = mentioned(node.iter) if isinstance(node, ast.For) else ()
            return Effect(each_trip_reads(node) | {*first}, NOTHING, _of_block(node.orelse).jumps)
        case ast.With():
            body = _of_block(node.body)
            return Effect(body.reads.union(*map(mentioned, node.items)), NOTHING, body.jumps)
        case ast.Assign():
            return Effect(
                frozenset(mentioned(node)), NOTHING.union(*map(assigned, node.targets)), False
            )
    updated = {
        x.target.id
        for x in ast.walk(node)
        if isinstance(x, ast.AugAssign) and isinstance(x.target, ast.Name)
    }
    jumps = any(isinstance(x, ast.Break | ast.Continue) for x in in_scope([node]))
    return Effect(frozenset({*mentioned(node), *updated}), NOTHING, jumps)


def live_sets(statements: Sequence[ast.stmt], after: Names, at_jumps: Names) -> list[Names]:
    """The variables that may be read from each statement on, and last `after` itself."""
    found = [after]
    for own in map(effect, reversed(statements)):
        found.append(own.reads | (found[-1] - own.sets) | (at_jumps if own.jumps else NOTHING))
    return found[::-1]


def shadows_in_closure(node: Function) -> bool:
    """Whether a closure in a comprehension uses a variable of it that is also the function's."""
    for each in in_scope(body_of(node)):
        if loops := getattr(each, "generators", None):
            own = NOTHING.union(*(assigned(loop.target) for loop in loops)) & own_names(node)
            inner = (x for x in ast.walk(each) if x is not each)
            closures = (x for x in inner if isinstance(x, ast.Lambda | ast.GeneratorExp))
            if any(own & {*mentioned(x)} for x in closures):
                return True
    return False


@kept_on_node
def has_writes(statement: ast.stmt) -> bool:
    """Whether it assigns to an item, or updates anything in place."""
    return any(
        isinstance(x, ast.AugAssign)
        or (isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Store))
        for x in in_scope([statement])
    )
