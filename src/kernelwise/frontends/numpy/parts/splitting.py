"""Splits a statement around the part that must be left to Python, in the order of evaluation.

`y = np.fft.fft(a * w) * 2` becomes `t = a * w`, then `u = np.fft.fft(t)`, and then `y = u * 2`.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from kernelwise.frontends.numpy.python import names

CALL_HOOK = "_kernelwise_call"
"""The variable of the function that has a callee run in parts too."""

_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)
# The fields of these are evaluated once, and in this order.
_FIELDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys(
        (ast.Attribute, ast.Starred, ast.keyword, ast.FormattedValue, *_SIMPLE), ("value",)
    ),
    **dict.fromkeys((ast.Tuple, ast.List), ("elts",)),
    ast.BinOp: ("left", "right"),
    ast.UnaryOp: ("operand",),
    ast.Compare: ("left", "comparators"),
    ast.Subscript: ("value", "slice"),
    ast.Slice: ("lower", "upper", "step"),
    ast.Call: ("func", "args", "keywords"),
    ast.JoinedStr: ("values",),
}
_WRAPPERS = (ast.Starred, ast.keyword, ast.FormattedValue, ast.Slice, ast.Tuple, ast.JoinedStr)


class Split(NamedTuple):
    before: list[ast.stmt]
    left: ast.stmt
    after: list[ast.stmt]


def _children(node: ast.AST) -> list[Any]:
    if isinstance(node, ast.Compare) and node.comparators[1:]:
        return []
    fields = (getattr(node, name) for name in _FIELDS.get(type(node), ()))
    return [x for field in fields for x in (field if isinstance(field, list) else [field]) if x]


def _with_children(node: Any, change: Callable[[Any], Any]) -> Any:
    new = type(node)(**dict(ast.iter_fields(node)))
    for name in _FIELDS[type(node)] if _children(node) else ():
        old = getattr(node, name)
        setattr(new, name, [*map(change, old)] if isinstance(old, list) else old and change(old))
    return ast.copy_location(new, node)


def contains(node: ast.AST, part: ast.AST) -> bool:
    return any(x is part for x in ast.walk(node))


def assignment(name: str, value: ast.expr) -> ast.stmt:
    statement = ast.Assign([ast.Name(name, ast.Store())], value)
    return ast.fix_missing_locations(ast.copy_location(statement, value))


def _is_lookup(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.Constant) or (
        isinstance(node, ast.Attribute) and _is_lookup(node.value)
    )


def split(
    statement: ast.stmt,
    cause: Any,
    in_callee: bool,
    new_name: Callable[[], str],
    stable: names.Names,
) -> Split:
    """`stable` are the variables that no call can assign."""
    before: list[ast.stmt] = []
    left: list[Any] = []
    has_walrus = any(isinstance(x, ast.NamedExpr) for x in ast.walk(statement))
    if not isinstance(statement, _SIMPLE) or has_walrus:
        return Split([], statement, [])

    def named(node: ast.expr, statements: list[ast.stmt]) -> ast.expr:
        statements.append(assignment(name := new_name(), node))
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def early(node: Any, is_callee: bool = False) -> Any:
        """Evaluate it ahead."""
        if isinstance(node, _WRAPPERS) or (
            is_callee and isinstance(node, ast.Attribute) and not _is_lookup(node)
        ):
            return _with_children(node, early)
        stays = isinstance(node, ast.Constant | ast.Lambda | ast.GeneratorExp) or (
            isinstance(node, ast.Name) and node.id in stable
        )
        return node if stays or (is_callee and _is_lookup(node)) else named(node, before)

    def operands_early(node: Any) -> Any:
        has_calls = any(isinstance(x, ast.Call) for x in ast.walk(node) if x is not node)

        def operand(x: Any) -> Any:
            stays = _is_lookup(x) and not has_calls
            return x if stays else early(x, x is getattr(node, "func", None))

        new = _with_children(node, operand)
        if in_callee and isinstance(new, ast.Call):
            new.func = ast.copy_location(
                ast.Call(ast.Name(CALL_HOOK, ast.Load()), [new.func], []), new
            )
        return ast.fix_missing_locations(new)

    def around(node: Any) -> Any:
        """The node, with what comes up to the cause replaced by variables."""
        inner = next((x for x in _children(node) if contains(x, cause)), None)
        is_method = inner is cause and inner is getattr(node, "func", None)
        if (inner is None or is_method) and not isinstance(node, _WRAPPERS[:4]):
            return named(operands_early(node) if _children(node) else node, left)
        if inner is None:
            left.append(None)  # It has no value of its own, so the statement stays whole.
            return node

        def child(x: Any) -> Any:
            if left:
                return x
            return around(x) if x is inner else early(x, x is getattr(node, "func", None))

        return _with_children(node, child)

    value = getattr(statement, "value", None)
    if value is None or isinstance(cause, ast.Name):
        return Split([], statement, [])
    if not contains(value, cause):
        targets = getattr(statement, "targets", [statement])
        if not all(isinstance(x, ast.Name) for x in targets):  # Python must do the assignment.
            return Split(before, _with_children(statement, early), [])
        cause = value  # No routine can hand its value over.
    if isinstance(statement, ast.AugAssign) and not (
        isinstance(statement.target, ast.Name) and statement.target.id in stable
    ):
        return Split([], statement, [])  # The target is read before the value is evaluated.
    rest = _with_children(statement, around)
    if len(left) != 1 or left[0] is None:
        return Split([], statement, [])
    if isinstance(rest.value, ast.Name):
        whole = copy.copy(rest)
        whole.value = left[0].value
        return Split(before, whole, [])
    return Split(before, left[0], [rest])
