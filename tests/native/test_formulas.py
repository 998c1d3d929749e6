"""The native evaluator of size formulas. core/test_sizes.py runs random formulas through it."""

import operator
from array import array
from itertools import product

import numpy as np
import pytest

from kernelwise import _kwnative
from kernelwise.core.arrays.devices import DeviceArray
from kernelwise.core.arrays.sizes import Symbols, Variable, maximum, minimum
from kernelwise.runtime.formulas import Formulas

EDGES = sorted(
    {sign * 2**bits + d for sign in (1, -1) for bits in (1, 31, 32, 62, 63) for d in (-1, 0, 1)}
    | {0}
)


def fits(number):
    return -(2**63) <= number < 2**63


def compiled(function, *variables):
    """Returns a function of the operands that gives the formula's value, or None."""
    symbols = Symbols()
    variables = variables or (Variable("integer", 0, 0), Variable("integer", 1, 0))
    size = function(*(symbols.symbol(each, "n", 5) for each in variables))
    formulas = Formulas(symbols, range(2))
    register, evaluate = formulas.register(size), formulas.evaluator()
    return lambda *operands: (registers := evaluate(operands)) and registers[register]


@pytest.mark.parametrize(
    ("function", "plain"),
    [(operator.add,) * 2, (operator.mul,) * 2, (minimum, min), (maximum, max)],
    ids=["add", "multiply", "minimum", "maximum"],
)
def test_a_result_is_exact_unless_it_overflows(function, plain):
    evaluate = compiled(function)
    for a, b in product(EDGES, EDGES):
        assert evaluate(a, b) == (plain(a, b) if all(map(fits, (a, b, plain(a, b)))) else None)


def test_division_rounds_down_and_needs_its_examples_sign():
    evaluate = compiled(operator.floordiv)
    for a, b in product(EDGES, EDGES):
        assert evaluate(a, b) == (a // b if fits(a) and fits(b) and b > 0 else None)


@pytest.mark.parametrize(
    "function",
    [
        operator.sub,
        operator.mod,
        lambda a, b: a * a - b * b,
        lambda a, b: (a * b + 7) // 8,
        lambda a, b: -(-a // 3) * 2**40 + minimum(b * b, 9),
    ],
)
def test_an_overflow_on_the_way_refuses_and_never_wraps(function):
    evaluate = compiled(function)
    found = {(a, b): evaluate(a, b) for a, b in product(EDGES, EDGES)}
    assert found[3, 2] is not None and None in found.values()
    assert all(value is None or value == function(*pair) for pair, value in found.items())


def test_an_overflow_in_a_guard_refuses():
    evaluate = compiled(lambda a, b: a if a * b < 100 else b)
    assert [evaluate(9, 11), evaluate(10, 10), evaluate(2**32, 2**32)] == [9, None, None]


def test_sizes_are_read_from_arrays_on_any_device():
    evaluate = compiled(operator.add, Variable("extent", 0, 1), Variable("stride", 1, 0))
    host = np.zeros((3, 7))[::-1]
    device = DeviceArray(None, None, 0, (host.dtype, (2, 2**40), (-16, 0)))
    assert [evaluate(host, device), evaluate(device, host)] == [7 - 16, 2**40 - 56]
    huge = DeviceArray(None, None, 0, (host.dtype, (2, 2**63), (8, 0)))
    for wrong in (np.zeros(3), DeviceArray(None, None, 0, (host.dtype, (3,), (8,))), huge, 3, None):
        assert evaluate(wrong, host) is None


@pytest.mark.parametrize("wrong", [1.0, True, np.int64(1), np.zeros(()), None, 2**63], ids=repr)
def test_an_integer_must_be_an_int_of_64_bits(wrong):
    assert compiled(operator.add)(wrong, 1) is None


def test_a_program_gives_not_implemented_if_a_guard_fails():
    symbols = Symbols()
    n = symbols.symbol(Variable("integer", 0, 0), "n", 5)
    assert n >= 2
    result = (np.dtype("f4"), (n // 2, 3), (12, 4))
    program = _kwnative.Program(1, (), (result,), (), 1, False, Formulas(symbols, [0]))
    assert [program(n).shape for n in (2, 9)] == [(1, 3), (4, 3)]
    assert program(1) is NotImplemented


@pytest.mark.parametrize(
    "words",
    [(0, 1), (12, 0, 0), (-1, 0, 0), (4, 0, 0), (0, 1, 0, 4, 0, -1), (3, 1, 0), (1, -1, 0)],
    ids=[
        "cut short",
        "high opcode",
        "low opcode",
        "own register",
        "low register",
        "high operand",
        "low operand",
    ],
)
def test_code_that_reads_out_of_bounds_is_refused(words):
    with pytest.raises(ValueError, match="not valid"):
        _kwnative.evaluate(array("q", words).tobytes(), (1,))
