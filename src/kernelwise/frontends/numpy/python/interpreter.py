"""Runs a function from its syntax tree, with no effect outside it.

Plain values are computed at once. A subclass adds values that stand for those of later calls, and
may compile the branches and loops that depend on them. Whatever could have an effect, or could read
something unguarded, raises `Unsupported` before it happens.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from kernelwise.frontends.numpy.python.objects import Closure, Frame, Objects
from kernelwise.frontends.numpy.python.outside import Outside, Unsupported
from kernelwise.runtime.reads import MISSING

OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Mod: "mod",
    ast.FloorDiv: "floordiv",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_CONVERSIONS: dict[int, Callable[[Any], str]] = {115: str, 114: repr, 97: ascii}
_MOST_STEPS = 2_000_000


class Join:
    """Where paths meet: after a loop, at the end of its body, or after a call. Here one does."""

    reached = False
    value: Any = None

    def arrive(self, value: Any = None) -> None:
        self.reached, self.value = True, value

    def close(self) -> bool:
        """Go on from here, if any path has arrived."""
        return self.reached


class Interpreter(Objects):
    """A statement's method says whether the path goes on to the next statement."""

    _steps = 0

    def new_join(self, of_variables: bool) -> Join:
        return Join()

    def operate(self, name: str, *operands: Any) -> Any:
        """`name` is that of the operator's method, without underscores."""
        return getattr(operator, f"__{name}__")(*map(self.opened, operands))

    def truth(self, value: Any) -> Any:
        if (
            isinstance(value, Outside)
            and callable(value.value)
            and not hasattr(value.value, "__len__")
        ):
            return True
        return bool(self.opened(value))

    def choose(
        self, condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        return if_true() if condition else if_false()

    def run_body(self, frame: Frame, body: Sequence[ast.stmt]) -> Any:
        caller, self.frame = self.frame, frame
        frame.caller, frame.returned = caller, self.new_join(False)
        try:
            if self.block(body):
                frame.returned.arrive()
            return self.result_of(frame.returned)
        finally:
            self.frame, frame.caller, frame.returned = caller, None, None

    def result_of(self, join: Join) -> Any:
        join.close()
        return join.value

    def visit(self, node: ast.AST) -> Any:
        """An expression's value, or whether the path goes on after a statement."""
        self._steps += 1
        try:
            if self._steps > _MOST_STEPS:
                raise Unsupported("it takes too many steps to follow")
            if not (method := getattr(self, f"visit_{type(node).__name__}", None)):
                raise Unsupported(f"it has syntax of the kind {type(node).__name__}")
            return method(node)
        except Exception as error:
            raise self.located(error, node)  # noqa: B904

    def located(self, error: Exception, node: Any) -> Exception:
        if not getattr(error, "place", None) and not self.frame.is_ours:
            error.place = self.frame.file, node.lineno  # type: ignore[attr-defined]
        return error

    # Statements

    def block(self, statements: Sequence[ast.stmt]) -> bool:
        return all(map(self.visit, statements))

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name():
                self.frame.variables[self.own_name(target.id)] = value
            case ast.Subscript():
                self.set_item(self.visit(target.value), self.visit(target.slice), value)
            case ast.Tuple() | ast.List():
                for part, item in zip(target.elts, self._unpacked(target.elts, value), strict=True):
                    self.assign(part.value if isinstance(part, ast.Starred) else part, item)
            case ast.Attribute():
                self.set_attribute(self.visit(target.value), target.attr, value)

    def unpack(self, value: Any, count: int | None) -> list[Any]:
        return [*self.items(value)]

    def _unpacked(self, targets: list[ast.expr], value: Any) -> list[Any]:
        star = next((n for n, x in enumerate(targets) if isinstance(x, ast.Starred)), None)
        items = self.unpack(value, len(targets) if star is None else None)
        if star is None or len(items) < len(targets) - 1:
            return items
        stop = len(items) - (len(targets) - star - 1)
        return [*items[:star], self.made(items[star:stop]), *items[stop:]]

    def visit_Assign(self, node: ast.Assign) -> bool:
        value = self.visit(node.value)
        for target in node.targets:
            self.assign(target, value)
        return True

    def visit_AnnAssign(self, node: ast.AnnAssign) -> bool:
        if node.value:
            self.assign(node.target, self.visit(node.value))
        return True

    def update(self, name: str, old: Any, operand: Any) -> Any:
        """As `operate`, in place."""
        self.require_own(old)
        return self.operate(f"i{name}", old, operand)

    def visit_AugAssign(self, node: ast.AugAssign) -> bool:
        name, target = OPERATORS[type(node.op)], node.target
        if isinstance(target, ast.Subscript):
            self.update_item(name, self.visit(target.value), self.visit(target.slice), node.value)
        elif isinstance(target, ast.Name):
            self.assign(target, self.update(name, self.visit(target), self.visit(node.value)))
        elif isinstance(target, ast.Attribute):
            old = self.attribute(owner := self.visit(target.value), target.attr)
            new = self.update(name, old, self.visit(node.value))
            if new is not old:
                self.set_attribute(owner, target.attr, new)
        return True

    def update_item(self, name: str, container: Any, key: Any, operand: ast.expr) -> None:
        self.require_own(container)
        old = self.item(container, key)
        self.set_item(container, key, self.update(name, old, self.visit(operand)))

    def visit_Delete(self, node: ast.Delete) -> bool:
        for target in node.targets:
            if not isinstance(target, ast.Name):
                raise Unsupported("it deletes an item or an attribute")
            self.frame.variables[self.own_name(target.id)] = MISSING
        return True

    def visit_Expr(self, node: ast.Expr) -> bool:
        self.visit(node.value)
        return True

    def visit_Pass(self, node: ast.stmt) -> bool:
        return True

    visit_Global = visit_Nonlocal = visit_Pass  # `own_name` refuses the assignments

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> bool:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                value = self.attribute(
                    self.imported("." * node.level + str(node.module)), alias.name
                )
            else:
                value = self.imported(alias.name)
                value = value if alias.asname else self.imported(alias.name.partition(".")[0])
            self.frame.variables[self.own_name(alias.asname or alias.name.split(".")[0])] = value
        return True

    visit_ImportFrom = visit_Import

    def visit_Return(self, node: ast.Return) -> bool:
        self.frame.returned.arrive(self.visit(node.value) if node.value else None)
        return False

    def visit_Break(self, node: ast.Break) -> bool:
        self.frame.loops[-1][0].arrive()
        return False

    def visit_Continue(self, node: ast.Continue) -> bool:
        self.frame.loops[-1][1].arrive()
        return False

    def test(self, node: ast.expr) -> Any:
        return self.truth(self.visit(node))

    def visit_If(self, node: ast.If) -> bool:
        return self.block(node.body if self.test(node.test) else node.orelse)

    def visit_Assert(self, node: ast.Assert) -> bool:
        if __debug__ and not self.test(node.test):
            raise Unsupported("an assertion fails")
        return True

    def trip(self, body: Sequence[ast.stmt], after: Join, again: Join) -> None:
        self.frame.loops.append((after, again))
        try:
            if self.block(body):
                again.arrive()
        finally:
            self.frame.loops.pop()

    def unroll(self, node: ast.For | ast.While, trips: Iterable[Any]) -> bool:
        after = self.new_join(True)
        for item in trips:
            if isinstance(node, ast.For):
                self.assign(node.target, item)
            self.trip(node.body, after, again := self.new_join(True))
            if not again.close():
                break
        else:
            if self.block(node.orelse):
                after.arrive()
        return after.close()

    def visit_For(self, node: ast.For) -> bool:
        return self.unroll(node, self.items(self.visit(node.iter)))

    def visit_While(self, node: ast.While) -> bool:
        return self.unroll(node, iter(lambda: self.test(node.test), False))

    def visit_With(self, node: ast.With) -> bool:
        """Only `np.errstate` is taken, where it asks for no error."""
        for item in node.items:
            call = item.context_expr
            if item.optional_vars or not isinstance(call, ast.Call) or call.args:
                raise Unsupported("it has a with statement")
            self.require_quiet(self.visit(call.func), [self.visit(x.value) for x in call.keywords])
        return self.block(node.body)

    def _closure(self, node: ast.FunctionDef | ast.Lambda) -> Closure:
        keywords = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        defaults = [*map(self.visit, node.args.defaults)]
        return Closure(self, node, defaults, {x.arg: self.visit(y) for x, y in keywords if y})

    def visit_FunctionDef(self, node: ast.FunctionDef) -> bool:
        if node.decorator_list:
            raise Unsupported("it defines a function with a decorator")
        self.frame.variables[self.own_name(node.name)] = self._closure(node)
        return True

    # Expressions

    visit_Lambda = _closure

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        return self.look_up(node.id)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, value := self.visit(node.value))
        return value

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return self.attribute(self.visit(node.value), node.attr)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        return self.item(self.visit(node.value), self.visit(node.slice))

    def visit_Slice(self, node: ast.Slice) -> slice:
        return slice(*(x and self.visit(x) for x in (node.lower, node.upper, node.step)))

    def _elements(self, nodes: Sequence[ast.expr]) -> list[Any]:
        found = list[Any]()
        for x in nodes:
            is_starred = isinstance(x, ast.Starred)
            found += self.items(self.visit(x.value)) if is_starred else [self.visit(x)]  # type: ignore[attr-defined]
        return found

    def visit_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self._elements(node.elts))

    def visit_List(self, node: ast.List) -> Any:
        return self.made(self._elements(node.elts))

    def visit_Set(self, node: ast.Set) -> Any:
        return self.made({*map(self.key, self._elements(node.elts))})

    def visit_Dict(self, node: ast.Dict) -> Any:
        found = dict[Any, Any]()
        for key, value in zip(node.keys, node.values, strict=True):
            if key:
                found |= {self.key(self.visit(key)): self.visit(value)}
            else:
                found |= self.opened(self.visit(value))
        return self.made(found)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        name = OPERATORS[type(node.op)]
        return self.made(self.operate(name, self.visit(node.left), self.visit(node.right)))

    def negated(self, condition: Any) -> Any:
        return not condition

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self.negated(self.test(node.operand))
        return self.operate(OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self.test(node.test)
        return self.choose(
            condition, lambda: self.visit(node.body), lambda: self.visit(node.orelse)
        )

    def short_circuit(self, node: ast.BoolOp, visit: Callable[[ast.expr], Any], at: int = 0) -> Any:
        value = visit(node.values[at])
        if at + 1 == len(node.values):
            return value
        both = [lambda: self.short_circuit(node, visit, at + 1), lambda: value]
        return self.choose(self.truth(value), *both[:: 1 if isinstance(node.op, ast.And) else -1])

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self.short_circuit(node, self.visit)

    def contains(self, container: Any, item: Any) -> Any:
        return self.key(item) in self.plain(container)

    def _compare(self, kind: ast.cmpop, a: Any, b: Any) -> Any:
        if isinstance(kind, ast.Is | ast.IsNot):
            same = self.is_identical(a, b)
            return same if isinstance(kind, ast.Is) else self.negated(same)
        if isinstance(kind, ast.In | ast.NotIn):
            return (
                self.contains(b, a)
                if isinstance(kind, ast.In)
                else self.negated(self.contains(b, a))
            )
        return self.operate(OPERATORS[type(kind)], a, b)

    def visit_Compare(self, node: ast.Compare) -> Any:
        def rest(a: Any, at: int) -> Any:
            result = self._compare(node.ops[at], a, b := self.visit(node.comparators[at]))
            if at + 1 == len(node.ops):
                return result
            return self.choose(self.truth(result), lambda: rest(b, at + 1), lambda: result)

        return rest(self.visit(node.left), 0)

    def visit_Call(self, node: ast.Call) -> Any:
        function, args = self.visit(node.func), self._elements(node.args)
        kwargs = dict[str, Any]()
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            given = {keyword.arg: value} if keyword.arg else self.opened(value)
            kwargs = dict(**kwargs, **given)
        return self.call(function, args, kwargs)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> str:
        value = self.key(self.visit(node.value))
        value = _CONVERSIONS[node.conversion](value) if node.conversion > 0 else value
        return format(value, self.visit(node.format_spec) if node.format_spec else "")

    def _inside(self, frame: Frame, action: Callable[..., Any], *args: Any) -> Any:
        frame.caller, self.frame = self.frame, frame
        try:
            return action(*args)
        finally:
            self.frame, frame.caller = frame.caller, None

    def _level(
        self,
        frame: Frame,
        loops: list[ast.comprehension],
        results: list[ast.expr],
        items: Iterator[Any],
    ) -> Iterator[list[Any]]:
        """It is as lazy as Python's own, so each step enters the comprehension's frame anew."""
        inside = partial(self._inside, frame)
        for item in items:
            inside(self.assign, loops[0].target, item)
            if not all(self.key(inside(self.test, x)) for x in loops[0].ifs):
                continue
            if loops[1:]:
                inner = self.items(inside(self.visit, loops[1].iter))
                yield from self._level(frame, loops[1:], results, inner)
            else:
                yield [inside(self.visit, x) for x in results]

    def _generate(
        self, loops: list[ast.comprehension], results: list[ast.expr]
    ) -> Iterator[list[Any]]:
        targets = {x.id for loop in loops for x in ast.walk(loop.target) if isinstance(x, ast.Name)}
        first = self.items(self.visit(loops[0].iter))
        return self._level(self.frame.nested(targets), loops, results, first)

    def visit_GeneratorExp(self, node: ast.GeneratorExp | ast.ListComp | ast.SetComp) -> Any:
        return self.made(x for (x,) in self._generate(node.generators, [node.elt]))

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        return self.made([*self.visit_GeneratorExp(node)])

    def visit_SetComp(self, node: ast.SetComp) -> Any:
        return self.made({*map(self.key, self.visit_GeneratorExp(node))})

    def visit_DictComp(self, node: ast.DictComp) -> Any:
        pairs = self._generate(node.generators, [node.key, node.value])
        return self.made({self.key(key): value for key, value in pairs})
