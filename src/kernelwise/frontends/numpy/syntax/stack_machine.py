"""Runs a block's ops on a stack of syntax trees, and collects the statements that they complete.

A block starts with an empty stack. What lies beneath, the iterators of loops and the exits of
`with` statements, is HIDDEN, and the ops that clean it up leave no trace but a `break`.
"""

import ast
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from .flow_graph import Op, UnsupportedError
from .trees import built_slice, call, constant, located, negated, sequence_items, short_circuit

# ITEM is what a loop or a `with` assigns. LINK is the operand that chained comparisons share.
# SAVED is bookkeeping, such as the outer value of a comprehension's variable.
HIDDEN, NULL, ITEM, LINK, SAVED, ASSERTION = (object() for _ in range(6))

_BINARY = {"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "//": ast.FloorDiv}
_BINARY |= {"%": ast.Mod, "**": ast.Pow, "@": ast.MatMult, "<<": ast.LShift, ">>": ast.RShift}
_BINARY |= {"&": ast.BitAnd, "|": ast.BitOr, "^": ast.BitXor}
_COMPARE = {"<": ast.Lt, "<=": ast.LtE, "==": ast.Eq, "!=": ast.NotEq, ">": ast.Gt, ">=": ast.GtE}
_COMPARE |= {"IS_OP": ast.Is, "CONTAINS_OP": ast.In}
_UNARY = {"UNARY_NEGATIVE": ast.USub, "UNARY_POSITIVE": ast.UAdd, "UNARY_INVERT": ast.Invert}
_INTRINSICS = {5: "UNARY_POSITIVE", 6: "LIST_TO_TUPLE"}
_CONVERSIONS = (-1, *b"sra")
_COMPREHENSIONS = {ast.List: ast.ListComp, ast.Set: ast.SetComp, ast.Dict: ast.DictComp}
_NAME_STORES = ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL")
_LOAD, _STORE = ast.Load(), ast.Store()


@dataclass
class Context:
    """This is shared by a function and the functions within it."""

    decompile: Callable[[CodeType, "Context"], Any]
    imported: set[str] = field(default_factory=set)


class _Slot(NamedTuple):
    """This is an item of an unpacked value, which waits for the store that names it."""

    targets: list[Any]
    place: int
    is_starred: bool


class Machine:
    """Making one runs the ops. The results are `statements`, and the values left on `stack`."""

    def __init__(self, ops: list[Op], context: Context) -> None:
        self.context = context
        self.stack: list[Any] = []
        self.statements: list[Any] = []
        self.made: list[Any] = []
        self.stores: list[tuple[Any, Any]] = []
        self.overwritten: list[ast.Name] = []
        self.keywords: tuple[str, ...] = ()
        self.methods: list[ast.expr] = []
        self.is_walrus = False
        self.breaks: list[int] = []
        for index, op in enumerate(ops):
            self.line = op.line
            self.previous, self.following = ops[index - 1].name, ops[(index + 1) % len(ops)].name
            if op.name == "POP_TOP" and not self.stack:
                self.breaks.append(index)
            if op.name == "CALL_INTRINSIC_1":
                op = Op(_INTRINSICS[op.arg])
            self.execute(op.name, op.arg)
            if self.stores and not self.stack:
                self.assign()

    def pop(self) -> Any:
        return self.stack.pop() if self.stack else HIDDEN

    def take(self, count: int) -> list[Any]:
        return [self.pop() for _ in range(count)][::-1]

    def push(self, node: Any) -> None:
        self.stack.append(located(node, self.line))
        self.made.append(node)

    def emit(self, statement: ast.stmt) -> None:
        self.statements.append(located(statement, self.line))

    def execute(self, name: str, arg: Any) -> None:
        stack, pop, take = self.stack, self.pop, self.take
        match name:
            case "NOP" | "MAKE_CELL" | "COPY_FREE_VARS" | "GET_ITER" | "BRANCH" | "WITH":
                pass
            case "PUSH":
                self.push(arg)
            case "PUSH_NULL":
                stack.append(NULL)
            case "LOAD_FAST_AND_CLEAR" | "RETURN_GENERATOR":
                stack.append(SAVED)
            case "LOAD_ASSERTION_ERROR" | "LOAD_COMMON_CONSTANT":
                stack.append(ASSERTION)
            case "COPY":
                self.is_walrus = arg == 1 and self.following in _NAME_STORES
                stack.append(stack[-arg])
            case "SWAP":
                stack[:0] = [HIDDEN] * (arg - len(stack))
                stack[-1], stack[-arg] = stack[-arg], stack[-1]
            case "POP_TOP":
                self.discard()
            case "LOAD_METHOD":
                self.execute("LOAD_ATTR", arg)
                self.methods.append(stack[-1])
                stack.append(NULL)
            case "LOAD_SUPER_ATTR":
                function, *arguments = take(3)
                self.push(ast.Call(function, arguments if arg[2] else [], []))
                self.execute("LOAD_METHOD" if arg[1] else "LOAD_ATTR", arg[0])
            case "UNPACK_SEQUENCE" | "UNPACK_EX":
                star = arg & 255 if name == "UNPACK_EX" else -1
                targets: list[Any] = [None] * (arg if star < 0 else star + 1 + (arg >> 8))
                self.store(ast.Tuple(targets, _STORE))
                stack += [_Slot(targets, i, i == star) for i in reversed(range(len(targets)))]
            case "BINARY_OP" if arg.endswith("="):
                target, value = take(2)
                self.push(ast.AugAssign(target, _BINARY[arg[:-1]](), value))
            case "LIST_APPEND" | "SET_ADD" | "MAP_ADD" if len(stack) <= 1 + (name == "MAP_ADD"):
                pass  # The element of a comprehension stays on the stack as the block's result.
            case "LIST_APPEND" | "SET_ADD":
                stack[-2].elts.append(pop())
            case "LIST_EXTEND" | "SET_UPDATE":
                items = pop()
                is_folded = not stack[-1].elts and len(getattr(items, "elts", ())) > 2
                stack[-1].elts += items.elts if is_folded else [ast.Starred(items, _LOAD)]
            case "MAP_ADD":
                stack[-3].values.append(pop())
                stack[-2].keys.append(pop())
            case "DICT_UPDATE" | "DICT_MERGE":
                # The compiler gathers plain items apart if they follow a `**` or are very many.
                more, keys = pop(), stack[-1].keys
                is_inline = isinstance(more, ast.Dict) and (keys[-1:] == [None] or len(keys) > 16)
                keys += more.keys if is_inline else [None]
                stack[-1].values += more.values if is_inline else [more]
            case "KW_NAMES":
                self.keywords = arg
            case "CALL" | "CALL_KW":
                names = [key.value for key in pop().elts] if name == "CALL_KW" else self.keywords
                self.keywords = ()
                self.call([item for item in take(arg + 2) if item is not NULL], list(names))
            case "MAKE_FUNCTION":
                function = self.context.decompile(pop().value, self.context)
                for flag in (8, 4, 2, 1):
                    if (arg or 0) & flag:
                        _set_attribute(function, flag, pop())
                self.push(function)
            case "SET_FUNCTION_ATTRIBUTE":
                _set_attribute(stack[-1], arg, stack.pop(-2))
            case "IMPORT_NAME":
                level, names = take(2)
                if isinstance(names, ast.Tuple):
                    self.emit(ast.ImportFrom(arg or None, [], level.value))
                    stack.append(SAVED)
                else:
                    stack.append(ast.alias(arg))
                    self.emit(ast.Import([stack[-1]]))
            case "IMPORT_FROM":
                if stack[-1] is SAVED:
                    self.statements[-1].names.append(ast.alias(arg))
                stack.append(self.statements[-1].names[-1])
                stack[-1].asname = arg
            case "RETURN_VALUE":
                # After the exit of a `with`, the op has that statement's line.
                if stack and self.previous == "POP_TOP":
                    self.line = stack[-1].lineno
                self.emit(ast.Return(pop()))
            case "RAISE_VARARGS" if arg == 1 and stack[-1] is ASSERTION:
                self.call([pop(), None], [])
                self.emit(pop())
            case "RAISE_VARARGS":
                error, cause, *_ = *take(arg), None, None
                self.emit(error if isinstance(error, ast.Assert) else ast.Raise(error, cause))
            case _ if name.startswith("STORE_"):
                self.store(self.place(name[6:], arg, _STORE))
            case _ if name.startswith("DELETE_"):
                self.emit(ast.Delete([self.place(name[7:], arg, ast.Del())]))
            case _:
                self.push(self.expression(name, arg))

    def expression(self, name: str, arg: Any) -> Any:
        pop, take = self.pop, self.take
        match name:
            case "LOAD_CONST":
                return constant(arg)
            case "BINARY_OP" if arg != "[]":
                left, right = take(2)
                return ast.BinOp(left, _BINARY[arg](), right)
            case "BINARY_OP" | "BINARY_SUBSCR":
                return self.place("SUBSCR", None, _LOAD)
            case "COMPARE_OP" | "IS_OP" | "CONTAINS_OP":
                left, right = take(2)
                return ast.Compare(left, [_COMPARE[arg or name]()], [right])
            case "UNARY_NOT":
                return negated(pop(), is_test=False)
            case "UNARY_NEGATIVE" | "UNARY_POSITIVE" | "UNARY_INVERT":
                return ast.UnaryOp(_UNARY[name](), pop())
            case "BUILD_TUPLE" | "LIST_TO_TUPLE":
                return ast.Tuple(take(arg) if name == "BUILD_TUPLE" else pop().elts, _LOAD)
            case "BUILD_LIST":
                return ast.List(take(arg), _LOAD)
            case "BUILD_SET":
                return ast.Set(take(arg))
            case "BUILD_MAP":
                items = take(2 * arg)
                return ast.Dict(items[::2], items[1::2])
            case "BUILD_CONST_KEY_MAP":
                return ast.Dict(pop().elts, take(arg))
            case "BUILD_SLICE":
                return built_slice(take(arg))
            case "BUILD_STRING":
                return ast.JoinedStr([part for text in take(arg) for part in _parts(text)])
            case "CONVERT_VALUE":
                return ast.FormattedValue(pop(), _CONVERSIONS[arg], None)
            case "FORMAT_VALUE" | "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC":
                has_spec = name == "FORMAT_WITH_SPEC" or (arg or 0) & 4
                spec, value = ast.JoinedStr(_parts(pop())) if has_spec else None, pop()
                if not isinstance(value, ast.FormattedValue):
                    value = ast.FormattedValue(value, _CONVERSIONS[(arg or 0) & 3], None)
                value.format_spec = spec
                return ast.JoinedStr([value])
            case "CALL_FUNCTION_EX":
                named: Any = pop() if arg or sys.version_info >= (3, 14) else NULL
                arguments = sequence_items(pop())
                (function,) = (item for item in take(2) if item is not NULL)
                pairs = () if named is NULL else zip(named.keys, named.values, strict=True)
                return call(function, arguments, [(key and key.value, v) for key, v in pairs])
            case "YIELD_VALUE":
                return ast.Yield(pop())
            case "IF_ELSE":
                return ast.IfExp(*take(3))
            case "SHORT_CIRCUIT":
                return short_circuit(LINK, arg, *take(2))
            case "NEGATE_TEST":
                return negated(pop())
            case "COMPREHENSION":
                (first, *others), elements = arg
                clauses = [ast.comprehension(first.target, pop(), first.ifs, 0), *others]
                kind: Any = _COMPREHENSIONS.get(type(pop()), ast.GeneratorExp)
                return kind(*elements, clauses)
        return self.place(name.removeprefix("LOAD_").removeprefix("BINARY_"), arg, _LOAD)

    def place(self, kind: str, arg: Any, use: ast.expr_context) -> Any:
        """Builds what can be loaded, stored or deleted."""
        if kind in ("FAST", "DEREF", "GLOBAL", "CLOSURE"):
            return ast.Name(arg, use)
        if kind == "ATTR":
            return ast.Attribute(self.pop(), arg, use)
        if kind == "SLICE":
            self.execute("BUILD_SLICE", 2)
        elif kind != "SUBSCR":
            raise UnsupportedError(kind)
        value, index = self.take(2)
        return ast.Subscript(value, index, use)

    def call(self, items: list[Any], names: list[str]) -> None:
        function, *arguments = items
        if function is HIDDEN:
            self.stack.append(HIDDEN)
        elif function is ASSERTION:
            self.push(ast.Assert(ast.Constant(False), arguments[0]))
        elif arguments and isinstance(arguments[0], ast.FunctionDef):
            arguments[0].decorator_list.insert(0, function)
            self.stack.append(arguments[0])
        elif hasattr(function, "generators"):
            function.generators[0].iter = arguments[0]
            self.stack.append(function)
        else:
            # The compiler does not look for methods on names that the module imports.
            if isinstance(function, ast.Attribute) and function not in self.methods:
                self.context.imported.add(getattr(function.value, "id", "_"))
            count = len(arguments) - len(names)
            named = list(zip(names, arguments[count:], strict=True))
            self.push(call(function, arguments[:count], named))

    def discard(self) -> None:
        if not self.stack:
            self.emit(ast.Break())
            return
        *below, top = self.stack
        is_value = isinstance(top, ast.expr)
        if isinstance(top, _Slot) or (is_value and any(item is not SAVED for item in below)):
            # Of two stores in a row to one variable, the compiler turns the first into a pop.
            self.overwritten.append(ast.Name("_", _STORE))
            self.store(self.overwritten[-1])
        elif is_value or top is ITEM:
            self.emit(ast.Expr(self.pop()))
        else:
            self.pop()

    def store(self, target: Any) -> None:
        value = self.pop()
        located(target, self.line)
        if isinstance(target, ast.Name) and target not in self.overwritten:
            while self.overwritten:
                self.overwritten.pop().id = target.id
        if self.is_walrus:
            self.is_walrus = False
            self.push(ast.NamedExpr(target, self.pop()))
        elif isinstance(value, _Slot):
            value.targets[value.place] = ast.Starred(target, _STORE) if value.is_starred else target
        elif isinstance(value, ast.AugAssign):
            value.target = target
            self.emit(value)
        elif isinstance(value, ast.FunctionDef):
            value.name = target.id
            self.emit(value)
        elif isinstance(value, ast.alias):
            is_renamed = value.asname and "." in value.name
            is_own_name = target.id == value.name.partition(".")[0] and not is_renamed
            value.asname = None if is_own_name else target.id
        elif value is not SAVED:
            self.stores.append((target, value))

    def assign(self) -> None:
        """Makes one statement of the stores that emptied the stack."""
        stores, self.stores = self.stores, []
        targets: list[ast.expr] = []
        value = _unnamed(stores[0][1])[1]
        if all(_unnamed(stored)[1] is value for _, stored in stores):
            for target, stored in stores:
                targets += [name for name in _unnamed(stored)[0] if name not in targets] + [target]
        else:
            # The compiler reorders the stores of `a, b = x, y` rather than swap the values.
            stores.sort(key=lambda store: self.made.index(store[1]))
            targets = [ast.Tuple([target for target, _ in stores], _STORE)]
            value = ast.Tuple([stored for _, stored in stores], _LOAD)
        self.emit(ast.Assign(targets, value))


def _unnamed(value: Any) -> tuple[list[ast.expr], Any]:
    """Reads `b := (a := x)` as the targets of `a = b = x`, which compiles to the same ops."""
    if not isinstance(value, ast.NamedExpr):
        return [], value
    targets, inner = _unnamed(value.value)
    return [*targets, value.target], inner


def _parts(text: ast.expr) -> list[ast.expr]:
    return text.values if isinstance(text, ast.JoinedStr) else [text]


def _set_attribute(function: Any, flag: int, value: Any) -> None:
    """Gives a new function its defaults (1 and 2) or its annotations (4 and 16)."""
    if flag == 8:
        return
    args = function.args
    if flag == 1:
        args.defaults = value.elts
        return
    if flag == 4:
        value = ast.Dict(value.elts[::2], value.elts[1::2])
    elif flag == 16:
        value = value.body[-1].value
    given = {key.value: item for key, item in zip(value.keys, value.values, strict=True)}
    if flag == 2:
        args.kw_defaults = [given.get(arg.arg) for arg in args.kwonlyargs]
        return
    function.returns = given.get("return")
    for arg in ast.walk(args):
        if isinstance(arg, ast.arg):
            arg.annotation = given.get(arg.arg)
