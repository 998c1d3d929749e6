"""Writes a call such as `sum(x[i] for i in range(n))` as the loops that it stands for."""

import ast
from typing import Any

from kernelwise.frontends.numpy.python.names import kept_on_node

# Each has a statement for the start, one for each item, and those for the end.
_TEMPLATES = {
    "sum": ("_total = 0", "_total = _total + _item", "return _total"),
    "any": ("pass", "if _item: return True", "return False"),
    "all": ("pass", "if not _item: return False", "return True"),
} | {
    name: (
        "_best = None",
        f"if _best is None or _item {sign} _best: _best = _item",
        f"if _best is None: raise ValueError('{name}() iterable argument is empty')\nreturn _best",
    )
    for name, sign in (("min", "<"), ("max", ">"))
}


@kept_on_node
def reducing_loop(call: Any) -> ast.FunctionDef:
    def parsed(text: str) -> list[Any]:
        statements = ast.parse(text).body
        for node in (node for statement in statements for node in ast.walk(statement)):
            ast.copy_location(node, call)
        return statements

    start, each, end = map(parsed, _TEMPLATES[call.func.id])
    (function,), (generator,) = parsed("def _(): pass"), call.args
    body = [*parsed("_item = 0"), *each]
    body[0].value = generator.elt
    for loop in reversed(generator.generators):
        for condition in reversed(loop.ifs):
            body = [ast.copy_location(ast.If(condition, body, []), call)]
        body = [ast.copy_location(ast.For(loop.target, loop.iter, body, []), call)]
    function.body = [*start, *body, *end]
    return function  # type: ignore[no-any-return]
