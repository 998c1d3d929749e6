"""Each side effect happens once and in its order, also when an exception follows."""

import numpy as np
import pytest
from plain_calls import check, whole

import kernelwise as kw

from support import assert_same

LOG, calls = [], 0


@pytest.fixture(autouse=True)
def empty_log():
    LOG.clear()


def test_print_shows_the_values_once(capsys):
    def f(x, steps):
        print("start", x.shape)
        for step in range(steps):
            x = x * 2 + 1
            if step % 2:
                print(f"{step}: {x.sum():.1f}")
        return x

    function = kw.jit(f)
    for size, steps in (3, 4), (3, 4), (6, 25):
        expected, text = f(np.ones(size), steps), capsys.readouterr().out
        assert_same(function(np.ones(size), steps), expected)
        assert capsys.readouterr().out == text


def test_a_generator_of_random_numbers_ends_in_the_same_state():
    def f(x, rng):
        for _ in range(3):
            x += rng.integers(0, 9, len(x)) * 2.0
            x[rng.integers(len(x))] = 0
        return x + rng.random(x.shape)

    function, rng, twin = kw.jit(f), np.random.default_rng(1), np.random.default_rng(1)
    for size in 5, 5, 8:
        assert_same(function(np.ones(size), rng), f(np.ones(size), twin))
        assert rng.bit_generator.state == twin.bit_generator.state


def test_a_global_list_gets_real_arrays():
    function = kw.jit(lambda x: LOG.append(x * 2) or x + 1)
    for value in 1.0, 2.0, 3.0:
        assert_same(function(np.full(2, value)), np.full(2, value + 1))
    assert [(type(x), x[0]) for x in LOG] == [(np.ndarray, n) for n in (2, 4, 6)]


def test_a_global_counter_and_an_iterator_advance_once_for_each_call():
    def f(x):
        global calls
        calls += 1
        return x * next(numbers)

    function, numbers, before = kw.jit(f), iter([1.0, 2.0, 3.0]), calls
    assert [function(np.ones(1))[0] for _ in range(3)] == [1, 2, 3]
    assert calls == before + 3


@pytest.mark.parametrize(
    ("fail", "error"),
    [
        (lambda x, i: x[2 * i], IndexError),
        (lambda x, i: x[:2] + x[: i // 3 + 2], ValueError),
        (lambda x, i: x[2 * i :].max(), ValueError),
        (lambda x, i: 1 / (3 - i), ZeroDivisionError),
        (lambda x, i: np.linalg.inv(np.eye(2) * (3 - i)), np.linalg.LinAlgError),
    ],
)
def test_effects_before_an_exception_happen_once(fail, error):
    def f(x):
        for i in range(9):
            x += 1
            LOG.append(i)
            fail(x, i)
            x[0] -= 1

    function = kw.jit(f)
    for _ in range(2):
        with pytest.raises(error):
            function(x := np.zeros(6))
        assert x.tolist() == [1, 4, 4, 4, 4, 4]
    assert LOG == [0, 1, 2, 3] * 2


def test_print_and_a_draw_happen_once_before_a_formula_fails(capsys):
    def f(x, y):
        print("once")
        return x * rng.random() + y

    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    with pytest.raises(ValueError, match="broadcast"):
        kw.jit(f)(np.ones(2), np.ones(3))
    assert (capsys.readouterr().out, rng.random()) == ("once\n", twin.random(2)[1])


def test_the_users_own_exception_keeps_its_arguments():
    def f(x):
        for i in range(len(x)):
            x[i] -= 1
            if x[i] < 0:
                raise KeyError(i, "negative")

    with pytest.raises(KeyError) as raised:
        kw.jit(f)(x := np.array([3.0, 2, 0, 5]))
    assert (raised.value.args, x.tolist()) == ((2, "negative"), [2, 1, -1, 5])


def test_handlers_see_the_variables_as_they_were():
    def f(x):
        total = 0.0
        try:
            for i in range(99):
                total += x[i]
        except IndexError:
            x[0] = i
        finally:
            x[1] += total
        return x * total

    check(f, (whole(5),), (whole(8),), strict=False)


def test_an_int_that_outgrows_64_bits_repeats_no_effect():
    def f(x, history, steps):
        product = 1
        for _ in range(steps):
            x += 1
            product *= 1000
            history.append(product)
        return product

    check(f, (whole(5), [], 3), (whole(5), [], 9), strict=False)


def test_explain_has_no_effects(capsys):
    def f(x):
        x += 1
        LOG.append(1)
        print(x)

    kw.explain(kw.jit(f), x := np.zeros(2))
    assert (x.tolist(), LOG, capsys.readouterr().out) == ([0, 0], [], "")
