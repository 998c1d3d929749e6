import ast
import contextlib
import copy
import doctest
import gc
import itertools
import linecache
import math
import subprocess
import sys
import textwrap
import types
import weakref
from pathlib import Path

import pytest

from kernelwise.frontends.numpy import syntax
from kernelwise.frontends.numpy.syntax import decompile, source
from kernelwise.frontends.numpy.syntax.equivalence import are_equivalent
from kernelwise.frontends.numpy.syntax.source import definition_of

# Each is the body of `f(a, b, c)`. They may use `x`, a list, and `o`, an object with attributes.
BODIES = [
    "a, b = b, a + b; return a, b",
    "a, b, c = c, a, b; return a, b, c",
    "x[0], x[a], c = x[a], x[0], 7; return c",
    "(p, q), r = (a, b), c; return p, q, r",
    "p, *q, r = x; _, _, s, _ = x; return p, q, r, s",
    "p = x[0] = o.n = q = a + 1; return p, q",
    "p = q, r = a, b; return p, q, r",
    "a += 1; x[b] *= 2; o.n -= c; x[1:3] += [a]; x[::2] = b, c, a; return a",
    "x[0] += a if b else c; o.n += a or b",
    "del x[a], x[:1], o.n, b; return c",
    "return x[a:], x[:-1], x[::-1], x[a:b:1], x[:], x[: 2**2], x[a:b:None]",
    "return o[1:2, :, ..., None], o[a, b:c], o[-1:, ::2], o[*x]",
    "return a + b, a - b, a * b, a / 2, a // 2, a % 2, a**b, a << b, a >> b, a & b, a | b, a ^ b",
    "return -a, +b, ~c, not a, not not b, (-2) ** a, -0.0, 1j, 1.0, True, b'x', o @ a",
    "return a is None, a is not b, a in x, a not in (1, 2), a in {0, 5, 7}, a != b, a >= c",
    "return a < b <= c",
    "p = a < b < c != 1; return p",
    "if a < b < c or not 0 < c <= a: x.append(1)",
    "if a is not b is not c: return 1",
    "return a and b or c, (a or b) and c, not a and b or c, a and (b or not c)",
    "return (a if b else c) + (1 if a and not b else 2 if c else 3)",
    "return max(a if a > b else b if c else a, b)",
    "if (a if b else not c): return 1\nreturn 2",
    "a and x.append(b); c or x.pop()",
    "if (n := a + b) > 1 and (m := n * c): return m\nreturn n",
    "return [1, 2, 3], [a, *x], (*x, b), {a, *x}, {1, 2, 3}, {a: b, **{1: c}}, {'p': a, 'q': b}",
    f"return [{'a, ' * 40}], {{{', '.join(f'{n}: b' for n in range(40))}}}",
    "return g(a, k=b), g(*x), g(a, *x, k=b), g(**{'p': a}, q=b), g(k=a, **vars(o))",
    "return math.hypot(a, b), math.isclose(a, b, abs_tol=c), x.index(3)",
    "return f'{a}', f'{a!r:>{b + 1}} and {c:.2f}{{}}', '%s, %r' % (a, b)",
    "return [i * a for i in x if i > b if i != c], {i % 2 for i in x}, {i: a for i in x}",
    "return [[i + j for j in range(i)] for i in x], [k for i in x for k in [i + a] if k or b]",
    "[x.append(i) for i in range(a)]; b = [b for b in x]; return b",
    "y = [\n i + a\n for i in x\n]\np, q = (\n b,\n c,\n)\nreturn y, p, q",
    "i = a; y = [i if b else -i for i, _ in enumerate(x)]; return i, y",
    "return sum(i * j for i in x for j in range(a)), any(i > b for i in x), tuple(i for i in x)",
    "return [(last := i + a) for i in x], last, [h() for h in [lambda: i for i in x]]",
    "h = lambda p, /, q=a, *r, s=b, **t: p + q + s if c else r; return h(1), h(1, 2, 3, s=4)",
    "def h(p: int, q=a, *, r: float = 2) -> list:\n return [p, q, r, b]\n"
    "return h(c), h.__annotations__",
    "@(lambda h: lambda: h() + 1)\ndef h(): return a\nreturn h()",
    "def h():\n nonlocal a\n a += b\nh(); h(); return a",
    "global total; total = a; total += b; return total",
    "import os.path, os.path as p, math as m\nfrom math import pi, e as base\n"
    "return os.sep, p.sep, m.floor(pi), base",
    "if a: p = 1\nelif b: p = 2\nelif c: return\nelse: p = 4\nreturn p",
    "for i in x:\n if i == a: continue\n if i > b + 1: break\n c += i\nelse: c = -c\nreturn c",
    "for i in x:\n if i == a: break\nelse: return -1\nreturn i",
    "for i in x:\n for j in x:\n  if j > i: break\n  if i * j == a: return i, j\n"
    "  if i + j == b: return 0\n else: break\nreturn c",
    "for i in x:\n o.n += i\n if i > a: break",
    "while a < 5 and b:\n a += 1\n if a == c: continue\n o.n += a",
    "while a < 4:\n a += 1\n if a == b: break\nelse: c = 9\nreturn a, c",
    "while True:\n a += 1\n if a > 4: break\n while b < a: b += 2\nreturn a, b",
    "while 0 <= a < 3:\n a += 1\n if a == c: return b",
    "assert a; assert b or c, f'got {b}'; return 1",
    "if a: raise ValueError(b)\nif b: raise KeyError from None\nassert False",
    "with cm(a) as p, cm(b):\n c += p\nreturn c",
    "with cm(a):\n if b: return x[c]\n if c: return\n x.pop()",
    "for i in x:\n with cm(i) as o.n:\n  if i == a: continue\n  if i == b: break\nreturn c",
    "with contextlib.suppress(ZeroDivisionError):\n return a / b\nreturn c",
]


class Operand:
    def __getitem__(self, index):
        return index

    __matmul__ = __getitem__


def made_by_exec(body, parameters="a, b, c"):
    text = f"import math\ndef f({parameters}):\n{textwrap.indent(body, ' ')}"
    namespace = {"g": lambda *args, **named: (args, named)}
    namespace |= {"contextlib": contextlib, "cm": contextlib.nullcontext}
    exec(compile(text, "<nowhere>", "exec"), namespace)
    return namespace["f"]


def tree_of(function):
    return definition_of(function.__code__, function.__globals__)


def text_of(function):
    return "\n".join(ast.unparse(statement) for statement in tree_of(function).body)


def rebuilt(function):
    namespace, tree = dict(function.__globals__), copy.deepcopy(tree_of(function))
    exec(compile(ast.Module([tree], []), "<rebuilt>", "exec"), namespace)
    return namespace[tree.name]


def outcome(function, arguments):
    items, operand = [0, 1, 2, 3], Operand()
    operand.n = 5
    function.__globals__.update(x=items, o=operand)
    try:
        result = function(*arguments)
    except Exception as error:
        result = error
    return repr((result, items, vars(operand)))


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(text))
        module = types.ModuleType("script")
        module.path = path
        exec(compile(path.read_text(), str(path), "exec"), vars(module))
        return module

    return load


@pytest.fixture
def only_source(monkeypatch):
    monkeypatch.setattr(decompile, "decompile", lambda code: None)


def run_python(*options, stdin=""):
    """Loads the package on its own, which also shows that it needs only the standard library."""
    start = f"import sys; sys.path.append({str(Path(syntax.__file__).parents[1])!r})\n"
    start += "import ast; from syntax.source import definition_of\n"
    command = [sys.executable, "-S", *options]
    return subprocess.run(command, input=start + stdin, capture_output=True, text=True).stdout


@pytest.mark.parametrize("body", BODIES, ids=range(len(BODIES)))
def test_a_decompiled_function_behaves_the_same(body):
    function = made_by_exec(body)
    assert tree_of(function) is not None
    again = rebuilt(function)
    for arguments in itertools.product(range(3), repeat=3):
        assert outcome(again, arguments) == outcome(function, arguments)


@pytest.mark.parametrize(
    "body",
    [
        "p = q = a[1:-1, ::2]\np[0] += -1\nreturn math.sqrt(p)",
        "while a > 0 and (not b):\n    a -= 1\n    if a < c < 9:\n        break\nreturn a",
        "if a is None:\n    return b\nassert b, 'no'\nfor i in b:\n    if i:\n        c[i] = 0",
        "if a:\n    p = 1\nelif b:\n    p = 2\nelse:\n    p = 3\nreturn p",
        "while True:\n    a += 1\n    if a > b:\n        break\n    b -= 1\nreturn a",
        "for i in a:\n    with b:\n        if i:\n            return c\n        g(i)\nreturn 0",
        "with a:\n    if b:\n        return 1\n    g(c)\nreturn 0",
    ],
)
def test_a_decompiled_function_reads_like_its_source_and_has_its_lines(body):
    function = made_by_exec(body)
    assert text_of(function) == body
    expected = ast.parse("\n\n" + body).body
    lines = [
        [getattr(node, "lineno", 0) for statement in statements for node in ast.walk(statement)]
        for statements in (tree_of(function).body, expected)
    ]
    assert lines[0] == lines[1]


def test_parameters_keep_their_kinds(load):
    parameters = "a, /, b=1, *c, d: int, **e"
    module = load(f"def f({parameters}): return a")
    for function in (module.f, made_by_exec("return a", parameters)):
        assert ast.unparse(tree_of(function).args) == "a, /, b, *c, d, **e"


@pytest.mark.parametrize(
    "body",
    [
        "try: return a / b\nexcept ZeroDivisionError: return c",
        "try: a.pop()\nfinally: b.pop()",
        "class C: pass\nreturn C",
        "match a:\n case [p, q]: return p",
        "yield from a",
    ],
)
def test_what_cannot_be_decompiled_gives_none(body):
    assert tree_of(made_by_exec(body)) is None


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("return a + 1", "return a + 1.0"),
        ("return a, (0.0,)", "return a, (-0.0,)"),
        ("return a - b", "return b - a"),
        ("a += b; return a", "a = a + b; return a"),
        ("return a and b", "return a or b"),
        ("return not not a", "return a"),
        ("return a and b or c", "return a and (b or c)"),
        ("if a < b: g()", "if not a >= b: g()"),
        ("if a is None: g()", "if a is not None: g()"),
        ("return g(p=a)", "return g(q=a)"),
        ("return lambda: a", "return lambda: b"),
        ("return lambda p: 1", "return lambda q: 1"),
        ("return [i for i in a if i]", "return [i for i in a if not i]"),
        ("p = a", "global p; p = a"),
        ("while a:\n if b: break\n g()", "while a:\n if b: continue\n g()"),
        ("with a:\n g()\ng()", "with a:\n g()\n g()"),
        ("try: g()\nexcept KeyError: pass", "g()"),
        ("try: g()\nexcept KeyError: pass", "try: g()\nexcept OSError: pass"),
    ],
)
def test_the_verifier_tells_similar_code_apart(right, wrong):
    code = made_by_exec(right).__code__
    assert are_equivalent(code, made_by_exec("pass\n" + right).__code__)
    assert not are_equivalent(code, made_by_exec(wrong).__code__)


def test_a_wrong_tree_is_not_returned(monkeypatch):
    monkeypatch.setattr(decompile, "tidy", lambda body, implied: body[1:])
    assert tree_of(made_by_exec("a += 1; return a")) is None


def test_a_closure_and_a_method_are_decompiled():
    text = "class C:\n def m(self, a): return super().m(self.__p) + k * a\nreturn C.m"
    assert text_of(made_by_exec(text, "k")(1)) == "return super().m(self._C__p) + k * a"


def test_the_source_is_found_in_every_scope(load, only_source):
    module = load(
        """
        import math
        def keep(function): return function
        @keep
        def top(a: int = 1): return math.sqrt(a) + top(a - 1)
        def outer(k):
            def inner(a): return a * k
            return inner
        class C:
            def method(self, __a): return super().f(self.__b, __a, "__c", __d=1)
        """
    )
    assert text_of(module.top) == "return math.sqrt(a) + top(a - 1)"
    assert text_of(module.outer(2)) == "return a * k"
    assert text_of(module.C.method) == "return super().f(self._C__b, _C__a, '__c', __d=1)"
    assert tree_of(module.top).body[0].lineno == 5


def test_lambdas_on_one_line_are_told_apart(load, only_source):
    module = load("p, q, r = lambda a: a + 1, lambda a: a + 2, lambda a: lambda: a + 1.0")
    found = [text_of(function) for function in (module.p, module.q, module.r(0))]
    assert found == ["return a + 1", "return a + 2", "return a + 1.0"]


@pytest.mark.parametrize("edit", ["def f(a): return a + 2", "\ndef f(a): return a", "def f(", ""])
def test_an_edited_file_is_not_trusted(load, edit):
    module = load("def f(a): return a + 1")
    module.path.write_text(edit)
    assert text_of(module.f) == "return a + 1"


def test_a_reloaded_file_is_read_again(load, only_source):
    assert text_of(load("def f(a): return a + 1").f) == "return a + 1"
    assert text_of(load("def f(a): return a + 22").f) == "return a + 22"


@pytest.mark.parametrize("has_source", [True, False])
def test_postponed_annotations_stay_strings(load, has_source):
    module = load("from __future__ import annotations\ndef f():\n def h(a: Missing): pass")
    if not has_source:
        module.path.unlink()
    assert text_of(module.f) == "def h(a: 'Missing'):\n    pass"


def test_the_compilers_warnings_are_not_repeated(load, only_source):
    with pytest.warns(SyntaxWarning):
        module = load("def f(a): return a is 1")
    assert text_of(module.f) == "return a is 1"


def test_a_notebook_cell_is_found(monkeypatch, only_source):
    cell, namespace = "import math\ndef f(a): return math.sqrt(a)\n", {}
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(True), "<cell>"))
    for statement in ast.parse(cell).body:
        exec(compile(ast.Module([statement], []), "<cell>", "exec"), namespace)
    assert rebuilt(namespace["f"])(2) == math.sqrt(2)


def test_a_doctest_is_found(only_source):
    text = ">>> def f(a): return a + 1\n>>> text_of(f)\n'return a + 1'"
    test = doctest.DocTestParser().get_doctest(text, {"text_of": text_of}, "example", None, 0)
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0


def test_a_piped_repl_works():
    typed = "def f(a):\n  return a[1:] - 1\n\n"
    typed += "print(ast.unparse(definition_of(f.__code__, globals()).body[0]))\n"
    assert run_python("-i", stdin=typed) == "return a[1:] - 1\n"


def test_assertions_are_dropped_under_optimisation_and_the_decompiler_is_not_loaded(tmp_path):
    path = tmp_path / "script.py"
    path.write_text(
        "def f(a):\n assert a\n return a\n"
        "print(ast.unparse(definition_of(f.__code__, globals()).body), 'dis' in sys.modules)"
    )
    run = f"exec(compile(open({str(path)!r}).read(), {str(path)!r}, 'exec'))"
    assert run_python("-O", stdin=run).split() == ["pass", "return", "a", "False"]


def test_a_tree_is_cached_until_its_code_is_freed():
    function = made_by_exec("return a")
    assert tree_of(function) is tree_of(function)
    key, code = id(function.__code__), weakref.ref(function.__code__)
    del function
    gc.collect()
    assert code() is None
    assert key not in source._found
