"""What `explain` says of a function that runs in parts. It runs none of them."""

from __future__ import annotations

import ast
import builtins
import os
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

from kernelwise.frontends.numpy.loops import table
from kernelwise.frontends.numpy.parts.script import Scripts
from kernelwise.frontends.numpy.parts.tree import Part, Stretch, Tree
from kernelwise.frontends.numpy.python import purity
from kernelwise.frontends.numpy.python.objects import name_of


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _named(node: ast.expr, script: Tree) -> Any:
    """What a name such as `np.fft.fft` stands for, if it is no variable."""
    if isinstance(node, ast.Attribute):
        owner = _named(node.value, script)
        return getattr(owner, node.attr, None) if isinstance(owner, ModuleType) else None
    if isinstance(node, ast.Name) and node.id not in script.context.own | script.context.free:
        return script.context.namespace.get(node.id, getattr(builtins, node.id, None))
    return None


def _foreseen(stretch: Stretch) -> Iterator[str]:
    for call in (x for own in stretch.statements for x in ast.walk(own) if isinstance(x, ast.Call)):
        function = _named(call.func, stretch.script)
        is_users = isinstance(function, FunctionType) and not purity.is_trusted(function)
        is_builtin = getattr(function, "__module__", "") == "builtins" and function is not print
        if callable(function) and not (
            is_users or is_builtin or isinstance(function, type) or table.find(function)
        ):
            reason = f"it calls {name_of(function)}"
            yield f"line {call.lineno}: will be left to Python, because {reason}."


def _describe(part: Part) -> Iterator[str]:
    nodes = [x.lineno for own in part.statements for x in ast.walk(own) if hasattr(x, "lineno")]
    first, last = min(nodes), max(nodes)
    lines = f"line {first}" if first == last else f"lines {first} to {last}"
    if hasattr(part, "blocks") and part.place:
        kind, cause = type(part.statements[0]).__name__.lower(), f"line {part.place[1]}"
        yield f"line {first}: Python runs the `{kind}` itself, because of {cause}: {part.reason}."
    elif part.reason and part.place:
        file, line = part.place
        is_here = file == part.script.context.file and first <= line <= last
        where = "" if is_here else f" ({os.path.basename(file)}, line {line})"
        yield f"{lines}: left to Python, because {part.reason}{where}."
    elif not isinstance(part, Stretch):
        return  # It has no arithmetic on arrays and no loop, so there is nothing to gain.
    elif part.routines:
        own = part.routines[0]
        parts = [_counted(own.loops, "loop")] if own.loops else []
        if own.operations:
            operations = _counted(own.operations, "operation")
            parts.append(f"{operations} on arrays in {_counted(own.passes, 'kernel')}")
        contents = f", with {' and '.join(parts)}" if parts else ""
        lost = " NumPy serves it for now, because that measured faster." * part.race.numpy_wins
        yield f"{lines}: compiled{contents}.{lost}"
    else:
        yield f"{lines}: to be compiled when a call gets there."
        yield from _foreseen(part)


def notes(
    scripts: Scripts, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[str, ...]:
    script, function, args, kwargs = scripts.find(function, args, kwargs)
    if script is None or script.reason:
        reason = script.reason if script else "it is no Python function"
        return (f"It runs as it is written, because {reason}.",)
    frame = script.frame(function, args, kwargs)
    while isinstance(first := next(script.block.parts()), Stretch) and not first.routines:
        first.prepare(frame)
    others = [x for x in scripts.all.values() if x.name != script.name]
    described = (
        f"{own.name}, {line}"
        for own in (script, *others)
        for part in own.block.parts()
        for line in _describe(part)
    )
    lost = ["It runs as it is written for now, because that measured faster."]
    found = (*dict.fromkeys(described), *lost * script.runs_as_written)
    return found or ("It has no loop and no arithmetic on arrays that could be compiled.",)
