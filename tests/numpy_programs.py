"""Random NumPy programs with views, mutation and loops, as source text, and calls for them.

A statement is kept only if NumPy runs it on the first two calls, so the generator tracks shapes but
no dtypes. Every sum is of small whole numbers, and so results must be equal, not merely close.
"""

import re
import sys
import warnings
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from plain_calls import compare_calls, define, lines_run_in_python, whole
from stress.drawing import Draw

import kernelwise as kw
from kernelwise.core.errors import TraceError


class Extent(NamedTuple):
    """An axis of length `size`, after one of the `_CUTS`, which may use a loop's `counter`."""

    size: str
    cut: str = "all"
    counter: str = ""


N, M, ONE = Extent("n"), Extent("m"), Extent("1")
ARRAYS = {"a": (N, M), "b": (N, M), "c": (N, N), "d": (M, N, M), "u": (N,), "v": (M,)}
INDEX_ARRAYS = {"n": "rows", "m": "columns"}  # each is as long as the axis that it indexes

# The slices of one row all have the same length, at every size.
_CUTS = {
    "all": (":", ":", ":", "::-1", "0:{n}", "-{n}:"),
    "but one": ("1:", ":-1", "1:{n}", ":0:-1", "-2::-1"),
    "but two": ("1:-1", "2:", ":-2", "-2:0:-1"),
    "half": ("::2", "::-2", ":({n} + 1) // 2", "{n} // 2:"),
    "two": (":2", "-2:", ":-3:-1"),
    "before": (":{i}", "{n} - {i}:", "1:{i} + 1"),
    "after": ("{i} + 1:", ":{n} - {i} - 1", ":{i}:-1"),
    "window": ("{i}:{i} + 2", "{i}:min({i} + 2, {n})"),
}
_DTYPES = ("f8", "f8", "i8", "i4", "f4", "?", "c16", "u1", "c8")
_LAYOUTS = ("C", "C", "C", "F", "padded", "reversed", "stepped")
_ALIASES = ("b = a", "b = a[::-1]", "u = a[:, 0]", "v = a[-1]", "u = c[0]", "b = d[0]", "shifted")
_SUMS = re.compile(r"sum|dot|@|trace")
_NOT_FOR_COMPLEX = re.compile(r"abs\(|\.(arg)?m(ax|in)")  # These round, or need an order.
_LARGEST = 100  # A sum of 1,600 products of two such numbers is exact in float32.
_THREADED = {"n": 400, "m": 21}


def _laid_out(shape, dtype, layout, seed):
    if layout == "F":
        return whole(shape[::-1], dtype, seed).T
    pad, step = {"padded": (2, 1), "reversed": (0, -1), "stepped": (0, 2)}.get(layout, (0, 1))
    base = whole([n * abs(step) + pad for n in shape], dtype, seed)
    cut = tuple(slice(1, -1) if pad else slice(None, None, step) for _ in shape)
    return base if layout == "C" else base[cut]


def _arguments(names, sizes, dtypes, layouts, alias):
    shapes = {name: [sizes[x.size] for x in shape] for name, shape in ARRAYS.items()}
    made = {x: _laid_out(shapes[x], dtypes[x], layouts[x], ord(x)) for x in ARRAYS}
    if alias == "shifted":
        base = whole((sizes["n"] + 1, sizes["m"]), dtypes["a"])
        made["a"], made["b"] = base[1:], base[:-1]
    elif alias and min(sizes.values()):
        exec(alias, {}, made)
    for size, name in INDEX_ARRAYS.items():
        length = sizes[size]
        made[name] = np.random.default_rng(length).integers(-length, max(length, 1), length)
    made |= sizes | {"s": float(sizes["n"] % 5 - 2), "k": sizes["m"] % 3}
    return tuple(made[name] for name in names)


class _Writer:
    """Writes expressions of given shapes, and statements as lists of lines."""

    def __init__(self, draw, uses_python, is_complex):
        self.draw, self.uses_python = draw, uses_python
        self.comparisons = ("==", "!=") if is_complex else ("<", ">", ">=", "!=")
        self.arrays = {x: ARRAYS[x] for x in ARRAYS if x in "au" or draw.chance(0.6)}
        self.numbers, self.counters, self.depth, self.names = ["s", "k"], {}, 0, 0

    def name(self, letter):
        self.names += 1
        return f"{letter}{self.names}"

    @contextmanager
    def block(self, **counters):
        """Names that are made in a block are not used after it, since it may not have run."""
        before = self.arrays, self.numbers, self.counters, self.depth
        self.arrays, self.numbers = dict(self.arrays), list(self.numbers)
        self.counters, self.depth = self.counters | counters, self.depth + 1
        yield
        self.arrays, self.numbers, self.counters, self.depth = before

    # Views

    def extent(self):
        draw = self.draw
        if counters := [x for x, size in self.counters.items() if size and draw.chance(0.4)]:
            cut = draw.one("before", "after", "window")
            return Extent(self.counters[counters[0]], cut, counters[0])
        cut = draw.one("all", "all", "all", "all", "but one", "but two", "half", "two")
        return Extent(draw.one("n", "m"), cut)

    def shape(self):
        while True:
            shape = tuple(self.extent() for _ in range(self.draw.one(1, 1, 1, 2, 2, 2, 3)))
            if self.view(shape):
                return shape

    def position(self, extent):
        own = [x for x, size in self.counters.items() if Extent(size) == extent]
        if own and self.draw.chance(0.85):
            forms = "{i}", "{i}", "{i}", "{i} - 1", "-1 - {i}", "({i} + 1) % {n}", "{i} // 2"
            return self.draw.one(*forms, "{p}[{i}]").format(
                i=self.draw.choice(own), n=extent.size, p=INDEX_ARRAYS[extent.size]
            )
        return self.draw.one("0", "-1", "k")

    def slice_of(self, axis, wanted):
        if axis == Extent(wanted.size):
            return self.draw.choice(_CUTS[wanted.cut]).format(n=wanted.size, i=wanted.counter)
        return self.draw.one(":", ":", "::-1") if axis == wanted else None

    def view_of(self, name, shape):
        axes, items, places = self.arrays[name], {}, []
        for wanted in (x for x in shape if x != ONE):
            cuts = {n: self.slice_of(axis, wanted) for n, axis in enumerate(axes) if n not in items}
            if not (free := [n for n, cut in cuts.items() if cut]):
                return None
            places.append(place := free[0] if self.draw.chance(0.7) else free[-1])
            items[place] = cuts[place]
        key = [items.get(n) or self.position(axis) for n, axis in enumerate(axes)]
        while key and key[-1] == ":" and self.draw.chance(0.8):
            key.pop()
        text = f"{name}[{', '.join(key)}]" if key else name
        if (order := [sorted(places).index(n) for n in places]) != sorted(order):
            text += ".T" if len(order) == 2 else f".transpose{tuple(order)}"
        if ONE in shape:
            text += f"[{', '.join('None' if x == ONE else ':' for x in shape)}]"
        return text

    def view(self, shape):
        names = self.draw.sample([*self.arrays], len(self.arrays))
        return next(filter(None, (self.view_of(name, shape) for name in names)), None)

    # Expressions

    def number(self, depth=1):
        draw = self.draw
        kind = draw.one("constant", "name", "element", "element", *["sum", "pair", "pair"] * depth)
        if kind == "constant":
            return draw.one("1", "2", "3", "2.0", "1.0", "(-1)", "0")
        if kind == "name":
            return draw.choice([*self.numbers, *self.counters])
        if kind == "element":
            return self.view(())
        if kind == "sum":
            x, y = self.view(shape := self.shape()), self.view(shape)
            forms = f"{x}.sum()", f"np.sum({x} * {y})", f"{x}.max()", f"np.argmin({x})"
            return draw.one(*forms, f"{self.mask(shape)}.sum()", f"len({x})", f"np.vdot({x}, {y})")
        x, y = self.number(depth - 1), self.number(depth - 1)
        forms = [f"({x} {sign} {y})" for sign in "+-+*"]
        rare = f"max({x}, {y})", f"min({x}, {y})", f"abs({x})", f"({x} // 2)", f"float({x})"
        return draw.one(*forms, *forms, *rare, f"({x} if {self.condition()} else {y})")

    def condition(self):
        draw = self.draw
        if self.counters and draw.chance(0.3):
            return f"{draw.choice([*self.counters])} {draw.one('% 2', '> 1', '== k', '% 3 == 0')}"
        if draw.chance(0.15):
            return f"{self.mask(self.shape())}.{draw.one('any', 'all')}()"
        test = f"{self.view(())} {draw.choice(self.comparisons)} {self.number(0)}"
        return f"{test} {draw.one('and', 'or')} {self.condition()}" if draw.chance(0.2) else test

    def mask(self, shape):
        return f"({self.view(shape)} {self.draw.choice(self.comparisons)} {self.operand(shape, 0)})"

    def operand(self, shape, depth):
        """Anything that broadcasts to the shape."""
        if self.draw.chance(0.25):
            return self.number(self.draw.chance(0.3))
        if len(shape) > 1 and self.draw.chance(0.25):
            return self.view(self.draw.one(shape[1:], (*shape[:-1], ONE)))
        return self.array(shape, depth)

    def reduction(self, shape):
        draw, inner = self.draw, self.extent()
        axis = draw.randint(0, len(shape))
        if x := self.view((*shape[:axis], inner, *shape[axis:])):
            return f"{x}.{draw.one('sum', 'sum', 'max', 'min', 'argmax', 'any')}(axis={axis})"
        return None

    def product(self, shape):
        inner = self.extent()
        x, y = self.view((*shape[:1], inner)), self.view((inner, *shape[1:]))
        if len(shape) == 2 and self.draw.chance(0.3):
            return f"np.outer({self.view(shape[:1])}, {self.view(shape[1:])})"
        return x and y and len(shape) < 3 and self.draw.one(f"({x} @ {y})", f"np.dot({x}, {y})")

    def indexed(self, shape):
        """A view with an index array on one axis."""
        if not (axes := [n for n, x in enumerate(shape) if x.cut == "all"]):
            return None
        axis = self.draw.choice(axes)
        return f"{self.view(shape)}[{':, ' * axis}{INDEX_ARRAYS[shape[axis].size]}]"

    def rearranged(self, shape):
        x, axis = self.view(shape), self.draw.randrange(len(shape))
        return self.draw.one(
            f"np.roll({x}, {self.draw.one('1', '-1', 'k', *self.counters)}, {axis})",
            f"np.flip({x}, {axis})",
            f"np.cumsum({x}, axis={axis})",
            f"{x}.copy()",
            f"{x}.ravel()[::-1].reshape({x}.shape)",
            f"{x}.astype({self.draw.one('float', 'np.int64', 'np.float32')})",
            f"np.{self.draw.one('zeros', 'ones')}_like({x})",
            f"np.full({x}.shape, {self.number(0)})",
            f"{x}.{self.draw.one('real', 'conj()')}",
        )

    def array(self, shape, depth=2):
        draw = self.draw
        if not depth or draw.chance(0.2):
            return self.view(shape)
        if draw.chance(0.4):
            special = draw.one(self.reduction, self.product, self.indexed, self.rearranged)
            if text := special(shape):
                return text
        x, y = self.array(shape, depth - 1), self.operand(shape, depth - 1)
        forms = f"({x} + {y})", f"({y} - {x})", f"({x} - {y})", f"({x} * {y})"
        rare = f"np.maximum({x}, {y})", f"abs({x})", f"(-{x})", f"({x} % 3)", f"({x} // 2)"
        return draw.one(*forms, *forms, *rare, f"np.where({self.mask(shape)}, {x}, {y})")

    # Statements

    def operator(self):
        return self.draw.one("=", "=", "=", "+=", "+=", "-=", "*=")

    def store(self):
        target, operator = self.view(shape := self.shape()), self.operator()
        if not target.endswith("]") and (operator == "=" or not target.isidentifier()):
            target += self.draw.one("[:]", "[...]")
        value = self.operand(shape, 2)
        # NumPy copies a vector onto an overlapping one of another stride without a buffer.
        if len(shape) == 1 and operator == "=" and not value.startswith("("):
            value = f"+{value}"
        return [f"{target} {operator} {value}"]

    def store_by_ufunc(self):
        shape, name = self.shape(), self.draw.one("add", "subtract", "multiply", "minimum")
        where = f", where={self.mask(shape)}" * self.draw.chance(0.2)
        operands = f"{self.array(shape, 1)}, {self.operand(shape, 0)}"
        return [f"np.{name}({operands}, out={self.view(shape)}{where})"]

    def store_by_mask(self):
        shape, name = self.shape(), self.name("mask")
        target, operator = self.view(shape), self.operator()
        if self.draw.chance(0.5):
            return [f"{target}[{self.mask(shape)}] {operator} {self.number(0)}"]
        store = f"{target}[{name}] {operator} {self.view(shape)}[{name}]"
        return [f"{name} = {self.mask(shape)}", store + self.draw.one("", " + 1")]

    def store_by_index(self):
        if not (target := self.indexed(shape := self.shape())):
            return self.store()
        if shape[0].cut == "all" and self.draw.chance(0.25):
            place = f"{self.view(shape)}, {INDEX_ARRAYS[shape[0].size]}"
            return [f"np.add.at({place}, {self.operand(shape, 0)})"]
        return [f"{target} {self.operator()} {self.operand(shape, 1)}"]

    def store_by_reshape(self):
        """Whether this reaches the array depends on its strides."""
        flat = f"{self.draw.choice([*self.arrays])}.{self.draw.one('reshape(-1)', 'ravel()')}"
        return [f"{flat}[{self.draw.one('::2', '1:', '::-3')}] {self.operator()} {self.number(0)}"]

    def store_element(self):
        if self.draw.chance(0.15):
            x, y = self.view(()), self.view(())
            return [f"{x}, {y} = {y}, {x}"]
        return [f"{self.view(())} {self.operator()} {self.number(2)}"]

    def new_array(self):
        shape, name = self.shape(), self.name("t")
        line = f"{name} = {self.array(shape, self.draw.one(0, 1, 2))}"
        self.arrays[name] = shape
        return [line]

    def rebind(self):
        name = self.draw.choice([*self.arrays])
        shape = self.arrays[name]
        if others := [x for x in self.arrays if x != name and self.arrays[x] == shape]:
            other = self.draw.choice(others)
            if self.draw.chance(0.6):
                return [f"{name}, {other} = {other}, {name}"]
        return [f"{name} = {self.array(shape, 1)}"]

    def set_number(self):
        value = self.number(2)
        if self.draw.chance(0.6):
            name = self.draw.choice([x for x in self.numbers if x != "k"])
            return [f"{name} {self.draw.one('+=', '-=', '=')} {value}"]
        self.numbers.append(name := self.name("x"))
        return [f"{name} = {value}"]

    def python_call(self):
        """A statement that no routine can have in it."""
        x, y = self.view(shape := self.shape()), self.view(shape)
        return [
            self.draw.one(f"{x}.sort()", f"{x}[...] = np.sort({y}) + 1", f"s += len(repr({x}))")
        ]

    def body(self, elements_only=False, **counters):
        with self.block(**counters):
            lines = [x for _ in range(self.draw.randint(1, 3)) for x in self.any(elements_only)]
        return [f"    {line}" for line in lines]

    def branch(self, elements_only=False):
        lines = [f"if {self.condition()}:"]
        if self.counters and self.draw.chance(0.4):
            return [*lines, f"    {self.draw.one('break', 'continue')}"]
        lines += self.body(elements_only)
        return lines + (["else:", *self.body(elements_only)] if self.draw.chance(0.5) else [])

    def loop(self, elements_only=False):
        draw, i, n = self.draw, self.name("i"), self.draw.one("n", "m")
        if draw.chance(0.2):
            step = f"    {i} += {draw.one('1', '1', '2')}"
            start = [f"{i} = -1", f"while {i} < {n} - 2:", step]
            return start + self.body(elements_only, **{i: n})
        if not elements_only and draw.chance(0.35):
            return [f"for {i} in range({draw.one('2', '3', 'k', 'k + 1')}):", *self.body(**{i: ""})]
        outer = [
            f"{x}{end}" for x in self.counters if self.counters[x] == n for end in ("", f", {n}")
        ]
        bounds = draw.one(n, n, f"1, {n}", f"1, {n} - 1", f"{n} - 1, -1, -1", f"0, {n}, 2", *outer)
        return [f"for {i} in range({bounds}):", *self.body(elements_only, **{i: n})]

    def any(self, elements_only=False):
        kinds = [self.store_element, self.store_element, self.set_number]
        if not elements_only:
            kinds += [self.store] * 5 + [self.new_array, self.rebind] * 2
            kinds += [self.store_by_ufunc, self.store_by_mask, self.store_by_index]
            kinds += [self.store_by_reshape] * self.draw.chance(0.4)
            kinds += [self.python_call] * 3 * self.uses_python
        if self.depth < 2 + elements_only:
            kinds += [partial(self.branch, elements_only), partial(self.loop, True)]
            kinds += [self.loop] * (0 if elements_only else 1 if self.depth else 6)
        return self.draw.choice(kinds)()

    def fault(self):
        """A statement that fails at most sizes, and often only after some trips of a loop."""
        x, y, i = self.view((N,)), self.view((N,)), self.name("i")
        loop = f"for {i} in range(n + 2):"
        return self.draw.one(
            [loop, f"    {x}[{i}] = {i} % 3"],
            [loop, f"    {x}[0] += 1", f"    s = {y}[-1 - {i}]"],
            [loop, f"    {x}[:{i}] = {y}[:2]" if self.draw.chance(0.5) else f"    {x}[{i}:] = 1"],
            [loop, f"    {x}[-1] = 6 // (3 - {i})"],
            [f"{x}[1:] += {y}"],
            [f"{x}[rows + 3] = 1"],
            [f"{x}[:] = {y}[rows * 2]"],
            [f"s = {x}[n:].max()"],
        )


def _assert_small(variables):
    for value in variables.values():
        if isinstance(value, np.ndarray | np.generic | int | float | complex):
            assert np.all(np.abs(value) <= _LARGEST)


def _runs_exactly(source, make_arguments, may_raise):
    """Whether NumPy runs it without a warning, and with only small values wherever it sums."""
    sums = {n for n, line in enumerate(source.splitlines(), 1) if _SUMS.search(line)}
    function, args, before = define(source, has_source=False), make_arguments(), sys.gettrace()

    def watch(frame, event, _):
        if frame.f_code is not function.__code__:
            return None
        if event == "return" or (event == "line" and frame.f_lineno in sums):
            _assert_small(frame.f_locals)
        return watch

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sys.settrace(watch)
        try:
            function(*args)
        except (AssertionError, Warning):
            return False
        except (IndexError, ValueError, TypeError, AttributeError, ArithmeticError):
            return may_raise
        finally:
            sys.settrace(before)
    return True


class Program(NamedTuple):
    source: str
    calls: list  # of functions, each of which makes the same arguments anew
    uses_python: bool
    has_source: bool


def _calls(draw, names, dtypes):
    """Two of ordinary sizes, and often a third with an axis that is empty or of length one."""
    sizes = [(draw.randint(3, 9), draw.randint(3, 9)), (draw.randint(5, 20), draw.randint(5, 12))]
    if draw.chance(0.5):
        sizes.append(draw.one((0, 5), (6, 0), (1, 6), (7, 1), (1, 1), (2, 2)))
    calls = []
    for n, m in sizes:
        if not calls or draw.chance(0.3):
            is_dense = draw.chance(0.5)
            layouts = {x: "C" if is_dense else draw.choice(_LAYOUTS) for x in ARRAYS}
            alias = draw.choice(_ALIASES) if draw.chance(0.3) else None
        calls.append(partial(_arguments, names, {"n": n, "m": m}, dtypes, layouts, alias))
    return calls


def program(seed):
    draw = Draw(seed)
    usual, is_mixed = draw.one(*["f8"] * 6, "i8", "i4", "f4", "c16"), draw.chance(0.25)
    dtypes = {x: draw.choice(_DTYPES) if is_mixed else usual for x in ARRAYS}
    is_complex, reads_shape = bool({"c8", "c16"} & {*dtypes.values()}), draw.chance(0.6)
    writer = _Writer(draw, draw.chance(0.15), is_complex)
    names = [*writer.arrays, *INDEX_ARRAYS.values(), "s", "k", *"nm" * (not reads_shape)]
    calls, lines = _calls(draw, names, dtypes), ["n, m = a.shape"] * reads_shape

    def text(lines):
        return "\n    ".join([f"def f({', '.join(names)}):", *lines]) + "\n"

    def add(write, may_raise=False):
        for _ in range(20):
            known = dict(writer.arrays), list(writer.numbers)
            source = text([*lines, *(new := write())])
            is_exact = (_runs_exactly(source, x, may_raise or x in calls[2:]) for x in calls)
            if not (is_complex and _NOT_FOR_COMPLEX.search(source)) and all(is_exact):
                return lines.extend(new)
            writer.arrays, writer.numbers = known
        return None

    def ending():
        variables = [*writer.arrays, *writer.numbers]
        made = [x for x in variables if x not in names]
        results = [*made[-2:], draw.choice(variables), writer.array(writer.shape(), 1), "s"]
        return [f"return {', '.join(results)}"]

    for _ in range(draw.randint(2, 5)):
        add(writer.any)
    add(ending)
    if draw.chance(0.12):
        last = lines.pop()
        add(writer.fault, may_raise=True)
        lines += [last] * last.startswith("return")
    source, large = text(lines), partial(_arguments, names, _THREADED, *calls[0].args[2:])
    has_nest = any(re.match(r" +(for|while) ", line) for line in lines)
    is_wide = {*dtypes.values()} <= {"f8", "i8", "c16"} and "float32" not in source
    if is_wide and not has_nest and draw.chance(0.3) and _runs_exactly(source, large, True):
        calls.append(large)
    return Program(source, calls, writer.uses_python, has_source=draw.chance(0.8))


def check_program(made):
    """Compares every call with NumPy's, and says how the program ran."""
    function = define(made.source, made.has_source)

    def compare(strict):
        jitted, how = kw.jit(function, strict=strict), "compiled"
        for number, make in enumerate(made.calls):
            try:
                with lines_run_in_python() as lines:
                    error = compare_calls(jitted, function, make)
            except AssertionError as failure:
                raise AssertionError(f"{made.source}\ncall {number}: {failure}") from failure
            how = "handed back" if lines and not error else how
        return how

    if not made.uses_python:
        try:
            return compare(strict=True)
        except TraceError:
            pass
    compare(strict=False)
    return "in parts" if made.uses_python else "refused"
