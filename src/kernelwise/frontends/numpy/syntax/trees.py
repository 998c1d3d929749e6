"""Builds syntax trees, and brings the decompiler's output closer to what a person writes."""

import ast
import sys
from typing import Any

_OPPOSITES = {ast.Is: ast.IsNot, ast.IsNot: ast.Is, ast.In: ast.NotIn, ast.NotIn: ast.In}
_LEAVES = ast.Return | ast.Raise | ast.Break | ast.Continue


def located(node: Any, line: int) -> Any:
    """Gives a node the line of its op, or that of an operand which starts earlier."""
    if isinstance(node, ast.AST) and not hasattr(node, "lineno"):
        operands = (part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.stmt))
        lines = [line, *(getattr(operand, "lineno", 0) for operand in operands)]
        if any(lines):
            node.lineno = min(filter(None, lines))  # type: ignore[attr-defined]
    return node


def fill_locations(node: Any, line: int) -> None:
    """Nodes that no op made take their parent's line. Columns are not recovered."""
    if isinstance(node, ast.stmt | ast.expr | ast.arg | ast.keyword | ast.alias):
        node.end_lineno = line = node.lineno = getattr(located(node, 0), "lineno", line)
        node.col_offset = node.end_col_offset = 0
    for child in ast.iter_child_nodes(node):
        fill_locations(child, line)


def constant(value: Any) -> ast.expr:
    """Spells out the negative numbers, tuples, sets and slices that the compiler folded."""
    if isinstance(value, tuple):
        return ast.Tuple([*map(constant, value)], ast.Load())
    if isinstance(value, frozenset):
        return ast.Set([*map(constant, value)])
    if isinstance(value, slice):
        bounds = value.start, value.stop, value.step
        return ast.Slice(*(None if bound is None else constant(bound) for bound in bounds))
    if isinstance(value, int | float) and value < 0:
        return ast.UnaryOp(ast.USub(), ast.Constant(-value))
    return ast.Constant(value)


def built_slice(bounds: list[Any]) -> ast.Slice:
    """Makes a slice that the code builds as it runs."""
    if sys.version_info >= (3, 14) and all(isinstance(bound, ast.Constant) for bound in bounds):
        # A slice of literals would be a constant, so one of these was computed, as in `:2**10`.
        index = next(i for i, bound in enumerate(bounds) if bound.value is not None)
        bounds[index] = ast.UnaryOp(ast.UAdd(), bounds[index])
    ends = [None if getattr(end, "value", 0) is None else end for end in bounds[:2]]
    return ast.Slice(*ends, *bounds[2:])


def sequence_items(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [ast.Starred(node, ast.Load())]


def call(function: ast.expr, args: list[ast.expr], named: list[tuple[Any, ast.expr]]) -> ast.Call:
    return ast.Call(function, args, [ast.keyword(name, value) for name, value in named])


def negated(node: Any, is_test: bool = True) -> ast.expr:
    """In a test only the truth of the result matters, which allows more rewrites."""
    match node:
        case ast.Compare(left, [op], right) if type(op) in _OPPOSITES:
            result: ast.expr = ast.Compare(left, [_OPPOSITES[type(op)]()], right)
        case ast.UnaryOp(ast.Not(), operand) if is_test:
            return operand
        case ast.BoolOp(op, values) if is_test:
            other = ast.Or() if isinstance(op, ast.And) else ast.And()
            result = ast.BoolOp(other, [negated(value) for value in values])
        case _:
            result = ast.UnaryOp(ast.Not(), node)
    return located(result, getattr(node, "lineno", 0))  # type: ignore[no-any-return]


def short_circuit(link: object, is_and: bool, left: Any, right: Any) -> ast.expr:
    """Joins two operands, and makes `a < b < c` of `a < b and link < c`."""
    kind = ast.And if is_and else ast.Or
    if isinstance(right, ast.Compare) and right.left is link:
        return ast.Compare(left.left, left.ops + right.ops, left.comparators + right.comparators)
    if isinstance(right, ast.BoolOp) and isinstance(right.op, kind):
        for value in right.values:
            left = short_circuit(link, is_and, left, value)
        return left  # type: ignore[no-any-return]
    is_same_kind = isinstance(left, ast.BoolOp) and isinstance(left.op, kind)
    return ast.BoolOp(kind(), [*(left.values if is_same_kind else [left]), right])


def is_return_none(statement: ast.stmt) -> bool:
    value = statement.value if isinstance(statement, ast.Return) else None
    return isinstance(value, ast.Constant) and value.value is None


def tidy(body: list[Any], implied: type[ast.stmt] | None) -> list[ast.stmt]:
    """Drops the `continue` or `return` that the end of `body` implies, and flattens the rest."""
    if body and type(body[-1]) is implied and (implied is ast.Continue or is_return_none(body[-1])):
        body = body[:-1]
    result: list[ast.stmt] = []
    for node in body:
        at_end = implied if node is body[-1] else None
        if isinstance(node, ast.If):
            result += _tidy_if(node, at_end)
            continue
        if isinstance(node, ast.With):
            node.body = tidy(node.body, at_end) or [ast.Pass()]
        elif isinstance(node, ast.For | ast.While):
            if isinstance(node, ast.While):
                _find_test(node)
            node.body = tidy(node.body, ast.Continue) or [ast.Pass()]
            node.orelse = tidy(node.orelse, at_end)
        result.append(node)
    return result


def _find_test(loop: ast.While) -> None:
    match loop.body:
        case [ast.If(test, body, [ast.Break()]), *rest]:
            loop.test, loop.body, loop.lineno = test, body + rest, test.lineno
        case [ast.If(test, [ast.Break()], body), *rest]:
            loop.test, loop.body, loop.lineno = negated(test), body + rest, test.lineno


def _tidy_if(node: ast.If, implied: type[ast.stmt] | None) -> list[ast.stmt]:
    test, body, orelse = node.test, tidy(node.body, implied), tidy(node.orelse, implied)
    if orelse and (not body or _is_failure(orelse) or _starts_before(orelse, body)):
        test, body, orelse = negated(test), orelse, body
    if failure := _is_failure(body):
        return [located(ast.Assert(negated(test), failure.msg), failure.lineno), *orelse]
    node.test, node.body, node.orelse = test, body or [ast.Pass()], orelse
    if body and isinstance(body[-1], _LEAVES):
        node.orelse = []
        return [node, *orelse]
    return [node]


def _starts_before(first: list[ast.stmt], second: list[ast.stmt]) -> bool:
    return not _is_failure(second) and first[0].lineno < second[0].lineno


def _is_failure(body: list[ast.stmt]) -> ast.Assert | None:
    match body:
        case [ast.Assert(ast.Constant(False)) as failure]:
            return failure
    return None
