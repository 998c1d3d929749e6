"""Finds a function's syntax tree in its source, and checks that the source is not stale."""

import ast
import linecache
import sys
import weakref
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from .recompile import (
    FUTURE_ANNOTATIONS,
    FUTURE_FLAGS,
    PLACE_FLAGS,
    Function,
    compile_quietly,
    definition,
    recompile,
)

# The key is the code object's id, because equal code objects may come from different files.
_found: dict[int, tuple[weakref.ref[CodeType], ast.FunctionDef | None]] = {}
_NAME_FIELDS = ("id", "attr", "name", "asname", "rest")


def definition_of(code: CodeType, namespace: dict[str, Any]) -> ast.FunctionDef | None:
    """Returns a tree that does exactly what `code` does, or None if none can be trusted.

    `namespace` is the function's globals. The tree is shared, so callers must not change it. It
    has no defaults, annotations or decorators of its own, its private names are mangled, and a
    lambda's body is one `return`.
    """
    key = id(code)
    if key not in _found:
        node = _from_source(code, namespace)
        if node is None:
            from .decompile import decompile

            node = decompile(code)
        if isinstance(node, ast.Lambda):
            body: list[ast.stmt] = [ast.copy_location(ast.Return(node.body), node.body)]
            node = definition(code.co_name, node.args, body, node.lineno)
        forget = _found.pop
        _found[key] = weakref.ref(code, lambda _: forget(key, None)), node
    return _found[key][1]


def _from_source(code: CodeType, namespace: dict[str, Any]) -> Function | None:
    for text in _texts(code, namespace):
        functions, imported = _index(text)
        for node, class_name in functions.get((code.co_name, code.co_firstlineno), ()):
            bare = _bare(_mangled(node, class_name) if class_name else node)
            # A notebook compiles each statement alone, so the cell's imports do not count there.
            if any(_compiles_to(bare, code, names) for names in (imported, ())):
                return _as_run(bare, code)
    return None


def _texts(code: CodeType, namespace: dict[str, Any]) -> Iterator[str]:
    yield "".join(linecache.getlines(code.co_filename, namespace))
    # The module may have been edited and reloaded since linecache read it.
    linecache.checkcache(code.co_filename)
    yield "".join(linecache.getlines(code.co_filename, namespace))
    # Recent versions of the REPL file their input under the code object.
    if lines_of := getattr(linecache, "_getlines_from_code", None):
        yield "".join(lines_of(code))


@lru_cache(maxsize=16)
def _index(text: str) -> tuple[dict[tuple[str, int], list[tuple[Function, str]]], set[str]]:
    """Lists a file's functions by name and first line, each with its class, and its imports."""
    functions: dict[tuple[str, int], list[tuple[Function, str]]] = {}
    imported: set[str] = set()
    try:
        pending = [(compile_quietly(text, ast.PyCF_ONLY_AST), "", True)]
    except (SyntaxError, ValueError, RecursionError):
        pending = []
    has_lambdas = "lambda" in text
    while pending:
        node, class_name, is_top = pending.pop()
        if isinstance(node, ast.Lambda):
            functions.setdefault(("<lambda>", node.lineno), []).append((node, class_name))
        elif isinstance(node, ast.FunctionDef):
            line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            functions.setdefault((node.name, line), []).append((node, class_name))
        elif isinstance(node, ast.ClassDef):
            class_name = node.name
        elif is_top and isinstance(node, ast.alias) and node.name != "*":
            imported.add(node.asname or node.name.partition(".")[0])
        is_top &= not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        for child in ast.iter_child_nodes(node):
            if has_lambdas or not isinstance(child, ast.expr):
                pending.append((child, class_name, is_top))
    return functions, imported


def _bare(node: Function) -> Function:
    """Drops the parts of a definition that run in the enclosing scope."""

    def plain(arg: ast.arg) -> ast.arg:
        return ast.copy_location(ast.arg(arg.arg), arg)

    old = node.args
    only, usual, named = ([*map(plain, a)] for a in (old.posonlyargs, old.args, old.kwonlyargs))
    star, stars = (plain(arg) if arg else None for arg in (old.vararg, old.kwarg))
    args = ast.arguments(only, usual, star, named, [None] * len(named), stars, [])
    if isinstance(node, ast.Lambda):
        return ast.copy_location(ast.Lambda(args, node.body), node)
    return ast.copy_location(definition(node.name, args, node.body, node.lineno), node)


def _mangled(node: Any, class_name: str) -> Any:
    """Copies a tree, and spells its private names as the compiler does within a class."""
    if isinstance(node, list):
        return [_mangled(item, class_name) for item in node]
    if isinstance(node, str):
        is_private = node.startswith("__") and not node.endswith("__") and "." not in node
        return f"_{class_name.lstrip('_')}{node}" if is_private and class_name.strip("_") else node
    if not isinstance(node, ast.AST):
        return node
    fields = {}
    for field, value in vars(node).items():
        owner = node.name if isinstance(node, ast.ClassDef) and field == "body" else class_name
        is_name = field in _NAME_FIELDS or isinstance(node, ast.arg)
        fields[field] = value if isinstance(value, str) and not is_name else _mangled(value, owner)
    return type(node)(**fields)


def _compiles_to(node: Function, code: CodeType, imported: set[str] | tuple[()]) -> bool:
    try:
        rebuilt = recompile(node, code, imported, code.co_flags & FUTURE_FLAGS, sys.flags.optimize)
    except (SyntaxError, RecursionError):
        return False
    return _anonymous(rebuilt) == _anonymous(code)


def _anonymous(code: CodeType) -> CodeType:
    """Equality of the results compares instructions, constants, variables, lines and columns."""
    constants = tuple(_anonymous(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_name="", co_flags=code.co_flags & ~PLACE_FLAGS, co_consts=constants)


def _as_run(node: Function, code: CodeType) -> Function:
    """Removes what the compiler's options keep from running: assertions and annotations."""
    quotes = code.co_flags & FUTURE_ANNOTATIONS
    if not quotes and not sys.flags.optimize:
        return node
    copy: Function = _mangled(node, "")  # The file's other functions share the original.
    for part in ast.walk(copy):
        for field, value in ast.iter_fields(part):
            if quotes and value and field in ("annotation", "returns"):
                setattr(part, field, ast.copy_location(ast.Constant(ast.unparse(value)), value))
            elif sys.flags.optimize and isinstance(value, list):
                for index, item in enumerate(value):
                    if isinstance(item, ast.Assert):
                        value[index] = ast.copy_location(ast.Pass(), item)
    return copy
