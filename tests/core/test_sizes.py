"""Random expressions of symbolic sizes, run by the native evaluator, against Python's ints."""

import operator
from itertools import product
from random import Random

import numpy as np
import pytest

from kernelwise.core.arrays import polynomials
from kernelwise.core.arrays.sizes import (
    Symbols,
    Variable,
    at_least,
    example,
    is_symbolic,
    known_factor,
    maximum,
    minimum,
    pin,
    same,
    typical,
    where,
)
from kernelwise.runtime.formulas import Formulas, guard_text

ARITHMETIC = [
    (operator.add,) * 2,
    (operator.sub,) * 2,
    (operator.mul,) * 2,
    (operator.floordiv,) * 2,
    (operator.mod,) * 2,
    (lambda a, b: -(-a // b),) * 2,
    (minimum, min),
    (maximum, max),
    (at_least, lambda a, b: int(a >= b)),
    (lambda a, b: where(at_least(a, 3), a - 1, b), lambda a, b: a - 1 if a >= 3 else b),
]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
QUESTIONS = [*COMPARISONS, lambda a, b: bool(a), lambda a, b: a.bit_length(), lambda a, b: int(a)]


def symbols_at(values):
    """Two extents, which are never negative, and an int argument."""
    symbols, kinds = Symbols(), ("extent", "extent", "integer")
    each = zip(kinds, "abc", values, strict=True)
    return symbols, [symbols.symbol(Variable(k, at, 0), n, v) for at, (k, n, v) in enumerate(each)]


def operands(a, b, c):
    return np.broadcast_to(False, a), np.broadcast_to(False, b), c


def random_values(draw):
    top = draw.choice([3, 3, 9, 9, 40, 1000])
    return draw.randint(0, top), draw.randint(0, top), draw.randint(-top, top)


def random_program(draw, values, asks):
    """Steps on a growing list of numbers. A share `asks` of them are questions, not arithmetic."""
    numbers = [*values, *draw.sample([-6, -1, 0, 1, 2, 3, 4, 8, 12], 3)]
    steps, constants = [], numbers[3:]
    while len(steps) < 12:
        a, b = (draw.randrange(len(numbers)) for _ in range(2))
        if draw.random() < asks:
            steps.append((draw.choices(QUESTIONS, [4] * 6 + [2, 2, 1])[0], None, a, b))
            continue
        symbolic, plain = draw.choice(ARITHMETIC)
        try:
            number = plain(numbers[a], numbers[b])
        except ZeroDivisionError:
            continue
        if abs(number) < 10**6:
            numbers.append(number)
            steps.append((symbolic, plain, a, b))
    return constants, steps


def run(program, values):
    """Returns every number that the program computes, and its questions' answers."""
    (constants, steps), symbolic = program, is_symbolic(*values)
    numbers, answers = [*values, *constants], []
    for function, plain, a, b in steps:
        if plain is None:
            answers.append(function(numbers[a], numbers[b]))
        else:
            numbers.append((function if symbolic else plain)(numbers[a], numbers[b]))
    return numbers, answers


@pytest.mark.parametrize("asks", [0, 0.15, 0.4])
def test_formulas_and_answers_hold_wherever_the_guards_do(asks):
    accepted = 0
    for seed in range(400):
        draw = Random(seed)
        first = random_values(draw)
        program, (symbols, sizes) = random_program(draw, first, asks), symbols_at(first)
        numbers, answers = run(program, sizes)
        assert (example(tuple(numbers)), answers) == (
            tuple(run(program, first)[0]),
            run(program, first)[1],
        )
        bounds, formulas = [*map(symbols.least, numbers)], Formulas(symbols, range(3))
        places, evaluate = [*map(formulas.register, numbers)], formulas.evaluator()
        assert evaluate(operands(*first)), seed
        nearby = [[abs(n + draw.randint(-2, 2)) for n in first] for _ in range(10)]
        nearby = [(a, b, -c if first[2] < 0 else c) for a, b, c in nearby]
        for values in [*nearby, *(random_values(draw) for _ in range(15))]:
            if (registers := evaluate(operands(*values))) is None:
                continue
            accepted += values != first
            found = [registers[place] for place in places]
            assert (found, answers) == run(program, values), (seed, values)
            for size, value, least in zip(numbers, found, bounds, strict=True):
                assert least is None or least <= value, (seed, size)
                assert value % (known_factor(size) or 1) == 0, (seed, size)
    assert accepted > 1000


def test_a_guard_fails_exactly_when_its_comparison_changes():
    sides = [
        lambda a, b, c: (a, b),
        lambda a, b, c: (a * b, a),
        lambda a, b, c: (4 * c + 2, 6 * a),
        lambda a, b, c: (-3 * c, 7),
        lambda a, b, c: (2 * a + 1, 2 * b),
        lambda a, b, c: ((a - 3) // 2, c % 3),
        lambda a, b, c: (minimum(a, c), maximum(b, 2)),
    ]
    grid = [*product(range(4), range(4), range(-3, 4))]
    for pair, compare, first in product(sides, COMPARISONS, Random(0).sample(grid, 6)):
        symbols, sizes = symbols_at(first)
        answer = compare(*pair(*sizes))
        texts, formulas = [*map(guard_text, symbols.guards)], Formulas(symbols, range(3))
        for values in grid:
            unchanged = compare(*pair(*values)) == answer
            assert formulas.accepts(operands(*values)) == unchanged, (texts, values)
            assert (
                all(eval(text, dict(zip("abc", values, strict=True))) for text in texts)
                == unchanged
            )


def test_arithmetic_by_constants_records_no_guard():
    symbols, (a, b, c) = symbols_at((5, 5, -2))
    where(at_least(a * b - c, 7), minimum(a, b, 9) % 4, maximum(-(-c // 8), a << 2, b >> 1))
    assert (example((a, (c, 3))), typical(a, 64), typical(7, 64)) == ((5, (-2, 3)), 64, 7)
    assert not same(a, c) and same((a, 2), (a, 2)) and a + 1 > a and a >= 0
    assert not symbols.guards and not symbols.has_pins


@pytest.mark.parametrize(
    "use", [int, pin, range, lambda n: n / 2, lambda n: n * 0.5, lambda n: [0] * n]
)
def test_using_a_sizes_value_pins_it(use):
    symbols, (a, b, _) = symbols_at((3, 4, 0))
    assert use(a + b) == use(7) and symbols.has_pins
    formulas = Formulas(symbols, range(3))
    assert formulas.accepts(operands(1, 6, 9)) and not formulas.accepts(operands(3, 5, 0))


def test_equal_formulas_are_one_object():
    _, (a, b, c) = symbols_at((3, 4, 5))
    assert (a + b) * (a - b) is a * a - b * b
    assert (6 * a * b + 4 * b) // 2 is (3 * a + 2) * b
    assert (c + 8) // 4 is c // 4 + 2
    assert type(a - a) is type(8 * c % 4) is int


def test_a_deeply_nested_formula_prints_briefly():
    _, (a, b, _) = symbols_at((3, 4, 5))
    for _ in range(40):
        a = minimum(a // 2 + a % 3, b)
    assert len(str(a)) < 500 and "..." in str(a)


def test_a_guard_that_comes_too_late_is_refused():
    symbols, (a, b, _) = symbols_at((3, 4, 5))
    Formulas(symbols, range(3))
    with pytest.raises(AssertionError, match="after its program was made"):
        assert a < b


def test_a_product_of_polynomials_divides_exactly():
    draw, monomials = Random(0), [(), (0,), (1,), (2,), (0, 0), (0, 1), (1, 2)]
    for _ in range(300):
        a, b = ({m: draw.choice([-3, -1, 1, 2]) for m in draw.sample(monomials, 3)} for _ in "ab")
        whole = polynomials.multiply(a, b)
        assert polynomials.exact_quotient(whole, b) == a
        assert polynomials.exact_quotient(polynomials.add(whole, {(): 1}), b) is None
