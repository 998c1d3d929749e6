"""Rebuilds a function's syntax tree from its bytecode, and proves that the tree is right.

The rebuilding guesses, and may fail in any way. Only `equivalence` and `flow_graph` must be exact.
"""

import ast
import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from .equivalence import are_equivalent
from .flow_graph import Op, flow_graph, postorder
from .fold_expressions import fold_expressions
from .recompile import Function, definition, recompile
from .stack_machine import Context, Machine
from .structure import Structure
from .trees import fill_locations, tidy


def decompile(code: CodeType) -> Function | None:
    if sys.version_info >= (3, 15):
        # A new version may give a known op a meaning that the verifier would overlook.
        return None
    try:
        context = Context(_function)
        node: Function = _function(code, context)
        fill_locations(node, code.co_firstlineno)
        # The tree already shows what the compiler's options did to assertions and annotations.
        rebuilt = recompile(node, code, context.imported, flags=0, optimize=0)
        return node if are_equivalent(code, rebuilt) else None
    except Exception:
        # Unknown bytecode makes malformed trees, which fail wherever they are first used.
        return None


def _function(code: CodeType, context: Context) -> Any:
    """Returns a def, a lambda, or a comprehension that lacks its first iterable."""
    start = flow_graph(code)
    ops = [block.ops[0] for block in postorder(start)]
    fold_expressions(start, context)
    if code.co_varnames[:1] == (".0",):
        return Machine(start.ops[:-1], context).stack[0]
    body = Structure(start, context).body
    if code.co_name == "<lambda>":
        return ast.Lambda(_parameters(code), _returned(body), lineno=code.co_firstlineno)
    body = [*_declarations(code, ops), *tidy(body, ast.Return)] or [ast.Pass()]
    return definition(code.co_name, _parameters(code), body, code.co_firstlineno)


def _returned(body: list[Any]) -> Any:
    (last,) = body
    if isinstance(last, ast.If):
        return ast.IfExp(last.test, _returned(last.body), _returned(last.orelse))
    return last.value


def _parameters(code: CodeType) -> ast.arguments:
    names = (ast.arg(name) for name in code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    named = [next(names) for _ in range(code.co_kwonlyargcount)]
    star = next(names) if code.co_flags & inspect.CO_VARARGS else None
    stars = next(names) if code.co_flags & inspect.CO_VARKEYWORDS else None
    only, usual = positional[: code.co_posonlyargcount], positional[code.co_posonlyargcount :]
    return ast.arguments(only, usual, star, named, [None] * len(named), stars, [])


def _declarations(code: CodeType, ops: list[Op]) -> Iterator[ast.stmt]:
    def names(*kinds: str) -> set[str]:
        return {op.arg for op in ops if op.name in kinds}

    if written := names("STORE_GLOBAL", "DELETE_GLOBAL"):
        yield ast.Global(sorted(written))
    # A free variable that only dead code uses must be declared too, or it would not be free.
    only_read = names("LOAD_DEREF", "LOAD_CLOSURE", "LOAD_FAST") - names(
        "STORE_DEREF", "DELETE_DEREF"
    )
    if outer := set(code.co_freevars) - only_read - {"__class__"}:
        yield ast.Nonlocal(sorted(outer))
