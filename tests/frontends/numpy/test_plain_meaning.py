"""A jit function means what the plain one means, where a proxy array alone would see otherwise."""

import sys
import types
from functools import partial
from itertools import combinations

import numpy as np
import pytest
from plain_calls import check

import kernelwise as kw

from support import assert_same

X = np.array([1.0, 2.0])
DT, TABLE = 0.1, np.array([0.1])


def test_a_users_ufunc_is_not_taken_for_numpys_of_the_same_name():
    numba = pytest.importorskip("numba")

    @numba.vectorize(["float64(float64, float64)"])
    def power(v, i):
        return v * i

    for function in power, power.ufunc:
        watts = kw.jit(lambda v, i, function=function: function(v, i) / 1000)
        assert_same(watts(np.array([230.0]), np.array([3.0])), np.array([0.69]))


def test_nor_is_a_function_or_a_ufunc_made_from_it():
    def power(v, i):
        return v * i

    ufunc, args = np.frompyfunc(power, 2, 1), (np.array([230.0]), np.array([3.0]))
    assert_same(kw.jit(lambda v, i: power(v, i) / 1000, strict=True)(*args), np.array([0.69]))
    assert kw.jit(lambda v, i: ufunc(v, i) / 1000)(*args).tolist() == [0.69]


def test_isinstance_and_type_see_the_real_types():
    def f(x, s):
        doubled = x * 2 if isinstance(x, np.ndarray) else x
        scaled = x * s if isinstance(s, float) else -x
        return doubled, scaled, x * (type(s) is int), x * np.isscalar(s), x * hasattr(s, "dtype")

    assert check(f, (X, 2.0), (X, 2), (X, np.float64(2)))(X, 2.0)[1].tolist() == [2, 4]


def by_global():
    return lambda x, _: x * DT, lambda new: setattr(sys.modules[__name__], "DT", new)


def by_global_of_a_callee():
    inner, change = by_global()
    return lambda x, _: inner(x, None), change


def by_closure():
    def change(new):
        nonlocal dt
        dt = new

    dt = None
    return lambda x, _: x * dt, change


def by_attribute_of_self():
    class Amplifier:
        def apply(self, x, _):
            return x * self.gain

    return (own := Amplifier()).apply, lambda new: setattr(own, "gain", new)


def by_attribute_of_an_argument():
    return lambda x, options: x * options.dt, lambda new: None


def by_item_of_a_dict():
    options = {}
    return lambda x, _: x * options["dt"], lambda new: options.update(dt=new)


def by_another_array():
    return lambda x, _: x * TABLE, lambda new: globals().update(TABLE=np.array([new]))


class Options:
    pass


@pytest.mark.parametrize("in_a_loop", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        by_global,
        by_global_of_a_callee,
        by_closure,
        by_attribute_of_self,
        by_attribute_of_an_argument,
        by_item_of_a_dict,
        by_another_array,
    ],
)
def test_a_name_that_is_bound_anew_is_noticed_at_the_next_call(make, in_a_loop):
    def looped(x, options):
        total = np.zeros_like(x)
        for i in range(len(x)):
            total[i] = formula(x, options)[i]
        return total

    (formula, change), options = make(), Options()
    function = kw.jit(looped if in_a_loop else formula, strict=True)
    for options.dt in 0.1, 0.5, 0.25, 0.1:
        change(options.dt)
        assert_same(function(X, options), X * options.dt)


def test_a_function_that_is_bound_anew_is_noticed():
    module = types.ModuleType("activations")
    function = kw.jit(lambda x: module.apply(x) + 1, strict=True)
    for module.apply in np.negative, np.square, lambda x: x * 3:
        assert_same(function(X), module.apply(X) + 1)


def test_a_closed_over_array_keeps_its_first_contents_in_a_formula_at_every_shape():
    table = np.array([3.0])
    function = kw.jit(lambda x: x * table, strict=True)
    assert_same(function(X), X * 3)
    table[0] = 5
    assert_same(function(np.ones(7)), np.full(7, 3.0))


def test_noise_is_fresh_at_each_call():
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    function = kw.jit(lambda x: x + rng.standard_normal(x.shape))
    for _ in range(3):
        assert_same(function(X), X + twin.standard_normal(2))


def test_lists_are_joined_and_not_added():
    function = kw.jit(lambda a, b: np.concatenate(a + b), strict=True)
    assert_same(function([X], [10 * X]), np.array([1.0, 2, 10, 20]))


def test_python_floats_raise_where_numpys_give_infinity():
    function = check(lambda x, s: x * (1 / s), (X, 2.0), (X, np.float64(0)))
    with pytest.raises(ZeroDivisionError):
        function(X, 0.0)
    assert_same(function(X, 4.0), X / 4)


def test_powers_take_the_installed_numpys_shortcuts():
    def in_a_routine(x, flags):
        x[1] = 4
        return x**0.5, flags**2

    for function in in_a_routine, lambda x, flags: (x**0.5, flags**2):
        check(function, (np.array([-np.inf, -0.0]), np.array([True, False])))


def test_errstate_raises_outside_and_inside():
    def inside(x):
        with np.errstate(all="raise"):
            return 1 / x

    function, zero = kw.jit(lambda x: 1 / x), np.zeros(1)
    assert_same(function(X), 1 / X)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        function(zero)
    with np.errstate(all="ignore"):
        assert_same(function(zero), np.array([np.inf]))
    with pytest.raises(FloatingPointError):
        kw.jit(inside)(zero)


def test_adding_to_a_new_array():
    def f(x):
        total = np.zeros(2)
        total += x
        return total

    function = check(f, (X,), (X,))
    assert function(X) is not function(X)


def test_a_numpy_integer_is_an_axis():
    x = np.arange(6.0).reshape(2, 3)
    with_op = kw.jit(lambda x, axis: kw.sum(x, axis=axis))
    for jitted in with_op, kw.jit(lambda x, axis: x.sum(axis=axis), strict=True):
        for axis in 0, 1:
            assert_same(jitted(x, axis=np.int64(axis)), x.sum(axis))


def test_a_users_op_whose_shape_depends_on_values_or_that_returns_a_tuple():
    @kw.op
    def totals(g, v):
        return np.bincount(g, v, minlength=2)

    @kw.op
    def halves(x):
        return x[:1], x[1:]

    function = kw.jit(lambda g, v: totals(g, v * 2) + 1)
    assert_same(function(np.array([1, 1]), X), np.array([1.0, 7]))
    assert_same(function(np.array([0, 3]), X), np.array([3.0, 1, 1, 5]))
    assert_same(kw.jit(lambda x: halves(x * 2)[1] + 1)(X), np.array([5.0]))


@pytest.mark.parametrize(
    "formula",
    [
        pytest.param(lambda x, s: (x, x + s), id="an argument"),
        pytest.param(lambda x, s: (x[1:], x + s), id="a view of an argument"),
        pytest.param(lambda x, s: ((y := x + s), y[1:]), id="a view of another result"),
        pytest.param(lambda x, s: ((y := x + s), y), id="one result twice"),
    ],
)
def test_a_formulas_results_are_new_arrays(formula):
    results = kw.jit(formula, strict=True)(X, 2.0)
    for result, expected in zip(results, formula(X, 2.0), strict=True):
        assert_same(result, expected)
    assert not any(np.shares_memory(*pair) for pair in combinations([X, *results], 2))


@pytest.mark.parametrize(
    "formula",
    [
        pytest.param(lambda x, s: (x + s, x + s), id="two equal results"),
        pytest.param(lambda x, s: (x + s, s * 2), id="a Python float"),
        pytest.param(lambda x, s: np.where(x[0] > s, 1, 2), id="an array without axes"),
    ],
)
def test_a_formula_returns_what_the_plain_one_does(formula):
    check(formula, (X, 2.0))


def test_recursion_goes_nearly_as_deep_as_in_the_plain_function():
    @kw.jit
    def total(x, at):
        return 0.0 if at == len(x) else x[at] + total(x, at + 1)

    def plain(x, at):
        return 0.0 if at == len(x) else x[at] + plain(x, at + 1)

    for function in total, kw.jit(plain):
        assert [function(np.ones(n), 0) for n in (3, 40, 400)] == [3, 40, 400]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, p: x * p[0] + p[1],
        lambda x, p: [784] + p + [10],  # noqa: RUF005
        lambda x, p: p[1:] + p[:1],
        lambda x, p: x * 2 if isinstance(p, list) else x * 3,
    ],
)
def test_a_list_of_numbers_stays_a_list(function):
    check(function, (np.uint8([200]), [2, 1]), (np.float32([3]), [2.0, 1.5]), strict=False)


def test_the_arrays_of_a_bound_method_a_partial_and_a_default_are_read_by_each_call():
    class Model:
        weight = np.ones(2)

        def scaled(self, x):
            return x * self.weight

    model = Model()
    weight = model.weight
    plain = [model.scaled, partial(lambda w, x: x * w, weight), lambda x, w=weight: x * w]
    functions = [kw.jit(each, strict=True) for each in plain]
    for value in 1, 5:
        weight[:] = value
        assert [function(X).tolist() for function in functions] == [(X * value).tolist()] * 3


def test_an_argument_is_returned_itself_even_if_the_loop_makes_no_trip():
    def f(u, n):
        for _ in range(n):
            u[1:] += u[:-1]
        return u

    jitted, u = kw.jit(f), np.ones(3)
    assert jitted(u, 0) is u and jitted(u, 2) is u


def test_closures_in_a_comprehension_keep_its_own_variable():
    def f(x):
        functions = [lambda t: t * i for i in range(3)]  # noqa: B023
        for i in range(3):
            x[i] = functions[i](x[i])

    check(f, (np.ones(3),), strict=False)


@pytest.mark.parametrize(
    ("function", "call"),
    [
        (lambda x: x / len(x), lambda n: (np.ones(n),)),
        (lambda x, p: p[0] * x + p[1], lambda n: (X, (n / 8, n / 4))),
        (lambda x, p: x[0] * sum(p), lambda n: (X, [n % 3, 7 - n, n % 5, n * n])),
    ],
)
def test_values_that_keep_changing_stop_compiling(function, call):
    jitted, before = kw.jit(function, strict=True), kw.stats().programs_chosen
    for n in range(2, 60):
        assert_same(jitted(*call(n)), function(*call(n)))
    assert kw.stats().programs_chosen - before <= 14


@pytest.mark.parametrize(
    "text",
    [repr, str, "{}".format, lambda x: f"{[x]}", lambda x: "%s" % (x,), lambda x: format(x[0])],  # noqa: UP031
)
def test_text_that_is_made_of_an_array_has_its_values(text):
    check(lambda x, s: (x + s, text(x * s), text(x[:1] + s)), (X, 2.0), (X * 3, 0.5), strict=False)


def test_an_empty_argument_is_returned_itself():
    def f(a, u):
        u[0] = 1
        return a

    check(f, (np.ones((0, 3)), np.ones(2)), (np.ones((4, 3))[:, 3:], np.ones(2)))
