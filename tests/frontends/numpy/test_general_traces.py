"""One trace serves many sizes, and a function cannot tell that its ints are symbolic."""

import collections
import copy
import enum
import fractions
import functools
import gc
import json
import math
import numbers
import operator
import pickle
import sys
from contextlib import suppress

import numpy as np
import pytest
from size_streams import general_programs, guarded

import kernelwise as kw
from kernelwise.dispatch.calls.size_history import SizeHistory

from support import assert_same, ordinary, quietly

F32 = np.arange(6, dtype="f4")


def assert_same_tree(actual, expected):
    if isinstance(expected, np.ndarray | np.generic):
        return assert_same(actual, expected)
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        return assert_same_tree(list(actual.items()), list(expected.items()))
    if not isinstance(expected, tuple | list):
        assert actual == expected
        return None
    for pair in zip(actual, expected, strict=True):
        assert_same_tree(*pair)
    return None


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x / x.shape[0] + x.size - x.nbytes,
        lambda x, n: n * x - (n + 1) // 2 + np.maximum(n, x),
        lambda x, n: np.where(x > 0, n, np.clip(x, -n, n)),
        lambda x, n: x[: x.shape[0] // 2 + 1] * 2,
        lambda x, n: x[1:-1, n:] + x[n, n],
        lambda x, n: x[n] - x[-n],
        lambda x, n: (x + 1).reshape(x.shape[1], -1) * x.reshape(x.shape[::-1]),
        lambda x, n: np.stack([x, np.squeeze(np.expand_dims(x, 1)) * 2]),
        lambda x, n: x * (1.0 / n) + x.shape[0] / n * 0.1 - (0.3 - n) / 7,
        lambda x, n: x * 2 if isinstance(n, numbers.Integral) and n > 0 and n is not None else x,
        lambda x, n: x * n if isinstance(x, np.ndarray) else x,
    ],
)
def test_what_stays_symbolic(function, traces):
    jitted = kw.jit(function)
    with general_programs():
        for number, (rows, columns, n) in enumerate(
            [(9, 11, 3), (7, 7, 2), (6, 40, 5), (997, 301, 77)]
        ):
            x = guarded(ordinary((rows, columns)), number)
            assert_same(jitted(x, n), function(x, n))
    assert len(traces) == 1


@pytest.mark.parametrize("dtype", ["u1", "i1", "i4", "u8", "i8", "f2", "f4", "?"])
@pytest.mark.parametrize("name", ["add", "floordiv", "lt", "pow", "clip"])
def test_an_int_promotes_and_overflows_as_in_numpy(name, dtype):
    function = getattr(operator, name, lambda x, n: x.clip(n, 2 * n))
    jitted, x = kw.jit(function), np.array([0, 1, 2, 1]).astype(dtype)
    values = [3, 4, 0, 127, 128, 256, -1, -129, 2**31, 2**63 - 1, -(2**63), 5]
    values += [2**63] * (dtype != "?")
    with kw.config(kernel="simd*"):
        for n in values if name != "pow" else [3, 4, 0, 1, -1, 5]:
            try:
                expected = quietly(function, x, n)
            except (OverflowError, ValueError) as error:
                with pytest.raises(type(error)):
                    jitted(x, n)
            else:
                assert_same(jitted(x, n), expected)


@pytest.mark.parametrize(
    "function", [lambda x, n: x + n * n * n * n, lambda x, n: x + 1 / n, lambda x, n: x + n / 3]
)
def test_arithmetic_on_ints_is_pythons(simd, function):
    jitted, x = kw.jit(function), np.zeros(3)
    for n in (2, 3, -7, 10**5, 2**53 + 1, 3 * 2**53 + 3, 11):
        assert_same(jitted(x, n), function(x, n))


@pytest.mark.parametrize("divide", [lambda n: 1 / n, lambda n: 8 // n, lambda n: 1 / (n * 0.5)])
def test_dividing_by_zero_raises(divide):
    jitted = kw.jit(lambda x, n: x * divide(n))
    for n in (2, 3, -4):
        assert_same(jitted(F32, n), F32 * divide(n))
    with pytest.raises(ZeroDivisionError):
        jitted(F32, 0)


class Level(enum.IntEnum):
    LOW = 3


@functools.singledispatch
def by_type(value):
    return 1


by_type.register(int, lambda value: 2)
Pair = collections.namedtuple("Pair", "low high")
THREE = 3


@kw.op
def repeated(x, times):
    return np.tile(x, {int: times, float: 2}[type(times)])


def swallowing(n):
    with suppress(TypeError):
        return len(json.dumps(n))
    return 0


def by_pattern(n):
    match n:
        case 3:
            return 30
        case int():
            return 1
    return 0


def repeated_in_place(n):
    items = alias = [1]
    items *= n
    return len(alias)


USES = [
    lambda n: [isinstance(n, kind) for kind in (int, float, bool, numbers.Real, np.integer)],
    lambda n: (np.isscalar(n), np.ndim(n), by_type(n), by_pattern(n), isinstance(n / 2, float)),
    lambda n: [hasattr(n, name) for name in ("shape", "size", "dtype", "__len__", "real")],
    lambda n: hasattr(n, "__array__"),
    lambda n: ({3: "a", 4: "b"}.get(n), n in {3, 200}, hash(n), hash(n / 1)),
    lambda n: (f"{n} {n:04d} {n!r} {n / 3:.2f}", "%d %s %x" % (n, n, n), str((n,)), hex(n)),  # noqa: UP031
    lambda n: (n**2, 2**n, n**-0.5, pow(n, 2, 5), (n / 2) ** 2, 0.5**n),
    lambda n: (n & 6, 1 | n, n ^ n, ~n, n << 2, 256 >> n, n.bit_length(), n.to_bytes(2, "big")),
    lambda n: (round(n), round(n, -1), round(n / 3, 2), int(n / 3), float(n), complex(n)),
    lambda n: (math.sqrt(n), math.ceil(n / 3), math.log(n), math.gcd(n, 6), math.prod([n, n])),
    lambda n: (divmod(n, 3), divmod(-50, n), n % -3, abs(3 - n), -n, +n, n + True, n // 1.5),
    lambda n: (list(range(n)), [0] * n, "ab" * n, (1, 2, 3, 4)[:n], repeated_in_place(n)),
    lambda n: (n == 3, n != 4, 4 <= n, n > 3.5, n == "3", n == Level.LOW, not n - 3, min(n, 4)),  # noqa: SIM300
    lambda n: (float(fractions.Fraction(n, 3) + n), n + Level.LOW, n + 1j),
    lambda n: (np.arange(n), np.zeros((n, 2)), np.sqrt(n), np.array([n, n / 2]), np.prod((n, 2))),
    lambda n: (F32 * n, n - F32, F32 / (n / 7), np.float32(2) * n, n * np.int16(2), F32[n % 6]),
    lambda n: (np.where(F32 > 2, F32, n), F32.clip(0, n), np.full(2, n), np.result_type(F32, n)),
    lambda n: (np.float32(n), np.uint8(n), np.linspace(0, n, n, dtype="f4"), np.eye(n)),
    lambda n: np.random.default_rng(n).random(n),
    lambda n: (kw.add(F32, n), kw.multiply(n / 3, F32), kw.sum(np.ones((2, 3)), axis=n % 2)),
    lambda n: (repeated(F32, n), repeated(F32, times=n / 2), kw.jit(operator.mul)(F32, n)),
    lambda n: (pickle.loads(pickle.dumps(n)), copy.copy(n), copy.deepcopy([n / 2])),
    lambda n: {n: Pair(n, [n + 1]), "half": n / 2},
    lambda n: json.dumps(n),
    lambda n: type(n) is int and n > 100,
    lambda n: {int: 1}.get(type(n)),
    lambda n: n is THREE,
    swallowing,
]


@pytest.mark.parametrize("use", USES)
def test_an_int_acts_as_an_int(use):
    by_argument = kw.jit(lambda x, n: (x + 1, use(n)))
    by_shape = kw.jit(lambda x: (x + 1, use(x.shape[0])))
    with kw.config(kernel="reference"):
        for n in (5, 4, 3, 200, 4):
            x = np.ones(n)
            assert_same_tree(by_argument(F32, n), (F32 + 1, use(n)))
            assert_same_tree(by_shape(x), (x + 1, use(n)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: (x * len(x), [row * 2 for row in x[:n]], x.shape, repr(x) != ""),
        lambda x, n: x + np.arange(x.shape[1]) + np.zeros(x.shape, "f4"),
        lambda x, n: kw.sum(np.rint(x), axis=n % 2) + x.transpose(n % 2, 1 - n % 2)[0, 0],
        lambda x, n: repeated(x * 2, n) + n,
        lambda x, n: x[::n] + kw.max(x) + kw.sum(n),
    ],
)
def test_sizes_that_python_needs(function):
    jitted = kw.jit(function)
    for rows, columns, n in [(3, 4, 2), (5, 4, 2), (5, 5, 3), (2, 9, 1), (6, 4, 2), (5, 4, 2)]:
        x = ordinary((rows, columns))
        assert_same_tree(jitted(x, n), function(x, n))


def test_a_stored_int_is_a_plain_one():
    kept = []
    jitted = kw.jit(lambda x, n: kept.append((n, n / 2, x)) or x * n)
    for n in range(2, 8):
        assert_same(jitted(np.ones(n), n), np.full(n, float(n)))
    assert_same_tree(kept, [(n, n / 2, np.ones(n)) for n in range(2, 8)])


def test_a_function_that_needs_its_sizes_runs_once_for_each():
    draws, expected = np.random.default_rng(0), np.random.default_rng(0)
    jitted = kw.jit(lambda x: x + draws.random(x.shape))
    for n in range(2, 12):
        assert_same(jitted(np.zeros(n)), expected.random(n))


def test_one_size_may_be_needed_while_another_stays_symbolic(traces):
    jitted = kw.jit(lambda x, n: x * sum(range(n)) / x.shape[0])
    for size in range(2, 30):
        x, n = np.ones(size), 3 + size % 2
        assert_same(jitted(x, n), x * sum(range(n)) / size)
    assert len(traces) == 3


def checking_type(x, n):
    if type(n) is not int:
        raise ValueError("not an int")
    return x * n


@pytest.mark.parametrize(
    "function", [checking_type, lambda x, n: x * swallowing(n), lambda x, n: x * len(json.dumps(n))]
)
def test_a_function_that_looks_at_an_ints_type_sees_an_int(function):
    jitted = kw.jit(function)
    for n in range(2, 12):
        assert_same(jitted(F32, n), function(F32, n))


def test_a_users_op_pins_only_the_sizes_that_it_is_given(traces):
    def function(x, y):
        return kw.softmax(x * 2) * repeated(y + 1, 2)[:1]

    jitted = kw.jit(function)
    for size in range(2, 9):
        x, y = ordinary(size), ordinary(3 + size % 2)
        assert_same(jitted(x, y), function(x, y))
    assert len(traces) == 3


def test_bools_keywords_tuples_and_defaults(simd):
    def function(x, pair, flag=False, *, shift=7):
        return (x * pair[0] + flag if flag is True else x - flag) + shift

    jitted = kw.jit(function)
    for n, flag in enumerate([False, 0, 1, True, 2, 1, True, 0]):
        x = np.ones(n + 2, "i2")
        assert_same(jitted(x, (n % 2, 1), flag, shift=n), function(x, (n % 2, 1), flag, shift=n))
        assert_same(jitted(x, (1, 1), flag=flag), function(x, (1, 1), flag))


def test_constants_stay_as_traced_when_a_size_gets_another_program(monkeypatch, traces):
    offset = np.ones(3)
    jitted = kw.jit(lambda x, n: x * n / (n / 4) + offset)
    for n in (2, 4):
        jitted(np.ones((n, 3)), n)
    offset[:] = 9
    for sizes_earn_programs in (False, True):
        if sizes_earn_programs:
            monkeypatch.setattr(SizeHistory, "varying", lambda *_: set())
        kw.set_config()
        for n in (2, 4, 8):
            assert_same(jitted(np.ones((n, 3)), n), np.full((n, 3), 5.0))
    (step,) = kw.explain(jitted, np.ones((8, 3)), 8).steps
    assert len(traces) == 2 and len(step.problem.inputs) == 2


def test_a_wrong_size_gives_the_same_error_and_spoils_nothing(traces):
    jitted = kw.jit(lambda x, y, n: x[n] + y)
    for n in (2, 3):
        jitted(np.ones((9, n)), np.ones(n), n)
    with pytest.raises(kw.ShapeError, match=r"shapes \(4,\) and \(5,\) do not broadcast"):
        jitted(np.ones((9, 4)), np.ones(5), 2)
    with pytest.raises(kw.Error, match="index 9 is out of bounds for an axis of 9"):
        jitted(np.ones((9, 4)), np.ones(4), 9)
    traces.clear()
    assert_same(jitted(np.ones((9, 6)), np.ones(6), 8), np.full(6, 2.0))
    assert not traces


def test_new_sizes_and_ints_enter_no_python_and_take_no_memory(simd):
    jitted, x = kw.jit(lambda x, n: x[1:] * n + 1 / x.shape[0]), np.ones(3000, "f4")
    for n in (10, 11):
        jitted(x[:n], n)
    gc.collect()
    entered, blocks = [], sys.getallocatedblocks()
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    try:
        for n in range(12, 3000):
            jitted(x[:n], n)
    finally:
        sys.setprofile(None)
    assert len(entered) < 30  # a review now and then is all
    assert sys.getallocatedblocks() - blocks < 300


def test_an_int_stays_symbolic_through_another_jit_function(traces):
    inner = kw.jit(lambda y, m: kw.multiply(m, y))
    outer = kw.jit(lambda x, n: inner(x, n) + 1)
    with general_programs():
        for n in (9, 7, 40):
            assert_same(outer(np.ones(n), n), np.full(n, n + 1.0))
    assert len(traces) == 1
