"""Compiles one function's tree in a scope like the one that a code object was compiled in."""

import ast
import re
import warnings
from collections.abc import Iterable
from types import CodeType
from typing import Any

Function = ast.FunctionDef | ast.Lambda

# CO_NESTED and CO_METHOD say where a function was written, which does not change what it does.
PLACE_FLAGS = 0x10 | 0x8000000
FUTURE_FLAGS = 0x1FE0000
FUTURE_ANNOTATIONS = 0x1000000

_FILE = "<kernelwise syntax>"
_SILENCE = ("ignore", None, Warning, re.compile(_FILE), 0)


def compile_quietly(source: str | ast.Module, flags: int, optimize: int = -1) -> Any:
    """Compiles without repeating the warnings that the user saw the first time."""
    # `catch_warnings` would hide the warnings of other threads too.
    filters: Any = warnings.filters
    filters.insert(0, _SILENCE)
    try:
        return compile(source, _FILE, "exec", flags, dont_inherit=True, optimize=optimize)
    finally:
        filters.remove(_SILENCE)


def recompile(
    node: Function, like: CodeType, imported: Iterable[str], flags: int, optimize: int
) -> CodeType:
    """Compiles a function that has no defaults, annotations or decorators.

    `imported` has the names that the module imports, because `np.sum(x)` compiles as a method call
    only if `np` is not among them.
    """
    at: dict[str, Any] = {"lineno": like.co_firstlineno, "col_offset": 0}
    inner: list[ast.stmt]
    if isinstance(node, ast.Lambda):
        inner = [ast.Expr(node, **at)]
    else:
        # A global function's name is its qualified name, which nested classes hold as a constant.
        renamed = definition(like.co_qualname, node.args, node.body, like.co_firstlineno)
        inner = [ast.Global([like.co_qualname], **at), renamed]
    cells = [ast.arg(name, **at) for name in like.co_freevars]
    outer = definition("<scope>", ast.arguments([], cells, None, [], [], None, []), inner, 1)
    imports: list[ast.stmt] = [ast.Import([ast.alias(name, **at)], **at) for name in imported]
    code: CodeType = compile_quietly(ast.Module([*imports, outer], []), flags, optimize)
    for _ in ("scope", "function"):
        code = next(value for value in code.co_consts if isinstance(value, CodeType))
    return code


def definition(name: str, args: ast.arguments, body: list[ast.stmt], line: int) -> ast.FunctionDef:
    """Makes a `def` with the fields that this version of Python requires."""
    fields: dict[str, Any] = {"type_params": []} if "type_params" in ast.FunctionDef._fields else {}
    fields |= {"lineno": line, "end_lineno": line, "col_offset": 0, "end_col_offset": 0}
    return ast.FunctionDef(name, args, body, [], None, None, **fields)
