"""Makes plain Python of some of a function's statements. The pieces share the variables' cells."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterable, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

from kernelwise.frontends.numpy.loops.compiled import BREAK, CONTINUE, Context
from kernelwise.frontends.numpy.python import names
from kernelwise.frontends.numpy.python.names import UNBOUND

Cells = dict[str, CellType]
Piece = Callable[[Cells], Any]


class _Signals(ast.NodeTransformer):
    """The ways out of the statements become results, and their declarations go."""

    def __init__(self) -> None:
        self._loops = 0

    def _stays(self, node: ast.AST) -> ast.AST:
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda = visit_ClassDef = _stays

    def visit_Global(self, node: ast.AST) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return ast.copy_location(plain, node)

    def visit_Return(self, node: ast.Return) -> ast.AST:
        return ast.copy_location(
            ast.Return(ast.Tuple([node.value or ast.Constant(None)], ast.Load())), node
        )

    def visit_Break(self, node: ast.AST) -> ast.AST:
        signal = ast.Constant(BREAK if isinstance(node, ast.Break) else CONTINUE)
        return node if self._loops else ast.copy_location(ast.Return(signal), node)

    visit_Continue = visit_Break

    def visit_For(self, node: ast.For | ast.While) -> ast.AST:
        self._loops += 1
        node.body = [*map(self.visit, node.body)]
        self._loops -= 1
        node.orelse = [*map(self.visit, node.orelse)]
        return node

    visit_While = visit_For


def _copied(node: Any) -> Any:
    """Without what `names` has kept on the nodes."""
    if isinstance(node, list):
        return [*map(_copied, node)]
    if not isinstance(node, ast.AST):
        return node
    return ast.copy_location(
        type(node)(**{name: _copied(x) for name, x in ast.iter_fields(node)}), node
    )


def _inner_code(code: CodeType) -> CodeType:
    return next(x for x in code.co_consts if isinstance(x, CodeType))


def _nested(cells: Iterable[str], inner: ast.FunctionDef, file: str) -> CodeType:
    """The code of the function, within one that has these variables."""
    module: Any = ast.parse(f"def outer({', '.join(cells)}): pass")
    module.body[0].body = [inner]
    return _inner_code(
        _inner_code(compile(ast.fix_missing_locations(module), file, "exec", dont_inherit=True))
    )


def piece(statements: Sequence[ast.stmt], context: Context, name: str) -> Piece:
    """It gives a signal, as a routine does. Tracebacks show it under the function's name."""
    assigned = names.NOTHING.union(*map(names.assigned, statements))
    cells = context.own | context.free
    declarations = [(ast.Nonlocal, assigned & cells), (ast.Global, assigned - cells)]
    function: Any = ast.parse("def piece(): pass").body[0]
    function.body = [kind(sorted(own)) for kind, own in declarations if own]
    function.body += map(_Signals().visit, _copied([*statements]))
    function.lineno = function.end_lineno = statements[0].lineno
    code = _nested(sorted(cells), function, context.file).replace(co_name=name)
    namespace, needed = context.namespace, code.co_freevars

    def run(frame: Cells) -> Any:
        try:
            return FunctionType(code, namespace, None, None, (*map(frame.__getitem__, needed),))()
        except NameError as error:
            traceback = error.__traceback__ and error.__traceback__.tb_next
            if error.name not in context.own or not traceback or traceback.tb_next:
                raise
            message = UNBOUND.format(error.name)
            raise UnboundLocalError(message).with_traceback(traceback) from None

    return run


def binder(definition: ast.FunctionDef, file: str) -> CodeType:
    """The code of a function with these parameters. It gives one that has them as its cells."""
    parameters = copy.copy(definition.args)
    parameters.defaults, parameters.kw_defaults = [], [None] * len(parameters.kwonlyargs)
    parameters = _copied(parameters)
    listed = [x for x in ast.walk(parameters) if isinstance(x, ast.arg)]
    for each in listed:
        each.annotation = None
    function: Any = ast.parse(
        f"def bind(): return lambda: [{', '.join(x.arg for x in listed)}]"
    ).body[0]
    function.args = parameters
    return _nested((), function, file)
