"""Random graphs, each compiled for few programs and run at many sizes, against NumPy."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest
from sampling import sweep
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw
from kernelwise.frontends.numpy.traced_function import TracedFunction

from support import assert_same

ORDINARY = (11, 12, 13, 16, 17, 23, 31, 32, 33, 47, 64, 65)  # no slice of them gets down to 1


class Function:
    """A graph over matrices of small whole numbers, so that any order of summing is exact.

    No draw depends on a size. Each value has a label for each axis, and equal labels mean equal
    extents. The inputs are `x[a, b]`, `y[c, b]` and `v[b]`, and an int from 1 to 3.
    """

    def __init__(self, seed, x, y, v, n):
        self.draw, self.n, self.steps = Random(seed), n, []
        self.traced = not isinstance(x, np.ndarray)
        self.ops = kw if self.traced else np
        self.values = [(v[None], ("1", "b")), (y, ("c", "b")), (x, ("a", "b"))]

    def results(self, count):
        for _ in range(self.draw.randint(2, 6)):
            x, axes = self.values[-1] if self.draw.random() < 0.8 else self.any_value()
            self.steps.append(self.draw.choice(_STEPS))
            x, axes = self.steps[-1](self, x, *axes)
            self.values.append((x % 13 - 6 if self.draw.random() < 0.3 else x.clip(-9, 9), axes))
        others = [self.any_value()[0] for _ in range(count - 1)]
        return (self.values[-1][0], *others) if others else self.values[-1][0]

    def any_value(self, fits=lambda rows, columns: True):
        return self.draw.choice([value for value in self.values if fits(*value[1])])

    def arithmetic(self, x, *axes):
        number = self.draw.choice([self.n, 2 - self.n, x.shape[0] % 5, x.size // 7 % 3, self.n / 1])
        return x * number + self.n, axes

    def join(self, x, rows, columns):
        other, _ = self.any_value(lambda r, c: r in (rows, "1") and c in (columns, "1"))
        other = other[self.draw.choice([np.s_[:], np.s_[::-1], np.s_[:1], np.s_[:, -1:]])]
        return self.draw.choice([np.add, np.multiply, np.maximum])(x, other), (rows, columns)

    def transpose(self, x, rows, columns):
        return x.T, (columns, rows)

    def slice(self, x, rows, columns):
        n, half = self.n, x.shape[0] // 2
        cuts = [np.s_[n:], np.s_[:-n], np.s_[1:-1], np.s_[:half], np.s_[half::-1], np.s_[::2]]
        cut = self.draw.randrange(len(cuts))
        if "1" in rows or "cut" in rows:
            return x[::-1], (rows, columns)
        return x[cuts[cut]], (f"cut {'ABCDEF'[cut]} of {rows}", columns)

    def row(self, x, rows, columns):
        return x - x[self.n % x.shape[0]], (rows, columns)

    def reshape(self, x, rows, columns):
        if self.draw.random() < 0.5:
            return x.reshape(x.shape[1], x.shape[0]), (columns, rows)
        return x + x.reshape(-1)[::-1].reshape(x.shape), (rows, columns)

    def concatenate(self, x, rows, columns):
        other, (more, _) = self.any_value(lambda _, c: c == columns)
        return np.concatenate([x, other * 2]), (f"({rows} + {more})", columns)

    def reduce(self, x, rows, columns):
        reduce = getattr(self.ops, self.draw.choice(["sum", "max", "min"]))
        axis = self.draw.randrange(2)
        reduced = reduce(x * self.n - 1, axis, keepdims=True)
        if self.draw.random() < 0.7:
            return x - reduced, (rows, columns)
        return reduced, (rows, "1") if axis else ("1", columns)

    def mean(self, x, *axes):
        return np.rint(self.ops.mean(x, 0) * x.shape[0]) - x, axes

    def softmax(self, x, *axes):
        """Which elements are the largest of their row: that much of the result is exact."""
        x = np.rint(x)
        largest = kw.softmax(x * 50) > 1e-7 if self.traced else x == x.max(1, keepdims=True)
        return np.where(largest, x, -x), axes

    def matmul(self, x, rows, columns):
        other, (more, _) = self.any_value(lambda _, c: c == columns)
        return x @ other.T + self.n, (rows, more)


_STEPS = [
    *[Function.arithmetic, Function.join, Function.transpose, Function.slice] * 2,
    *(Function.row, Function.reshape, Function.concatenate, Function.reduce, Function.mean),
    *(Function.softmax, Function.matmul),
]


def whole(shape, number):
    return guarded(np.random.default_rng(number).integers(-4, 5, shape).astype("f4"), number)


def check(jitted, function, how, sizes, number):
    a, b, c = sizes
    x, y = whole((a, b), number), whole((b, c), number + 1).T
    arguments = x, y, whole(b, number + 2), 1 + number % 3
    try:
        expected = function(*arguments)
    except (IndexError, ValueError, ZeroDivisionError):  # an empty array has no rows and no maximum
        return
    if how == "several":
        for pair in zip(jitted(*arguments), expected, strict=True):
            assert_same(*pair, signed_zeros=False)
        return
    out = {"out": whole(expected.shape, number), "in place": x}.get(how)
    assert_same(jitted(*arguments, out=out), expected, signed_zeros=False)


def random_function(seed):
    how = ("one", "several", "out", "in place")[seed % 4]

    def function(x, *others):
        result = Function(seed, x, *others).results(3 if how == "several" else 1)
        return x - result[0, 0] if how == "in place" else result

    return TracedFunction(function), function, how


def programs_needed(seed):
    """Whether NumPy's reshape copies, and so a result's order, depends on what divides what."""
    function = Function(seed, *(np.ones(shape) for shape in [(20, 20), (20, 20), 20]), 1)
    function.results(1)
    return 4 if Function.reshape in function.steps else 1


@sweep(1 / 8)
@pytest.mark.filterwarnings("ignore:Mean of empty", "ignore:invalid value")
@pytest.mark.parametrize("seed", range(96))
def test_random_graphs(seed):
    case, draw = random_function(seed), Random(seed)
    example = draw.choice([(12, 12, 12), (11, 40, 16), (64, 13, 13)])
    huge = [100 * n if axis == seed % 3 else 11 for axis, n in enumerate(example)]
    if case[2] != "in place":  # writing through a temporary takes a program for each size
        with general_programs(at_most=programs_needed(seed)):
            for number, sizes in enumerate([example, *random_sizes(12, 3, seed, ORDINARY), huge]):
                check(*case, sizes, number)
    with general_programs(at_most=7):
        for number, sizes in enumerate([example, *random_sizes(6, 3, seed, (0, 1, 2, 2, 3, 5, 7))]):
            check(*case, sizes, number)


@pytest.mark.parametrize(
    "function", [lambda x, y, v, n: x * n + v, lambda x, y, v, n: (x - y[n]) / x.shape[0] + x[:, :]]
)
def test_in_place(function):
    jitted = kw.jit(function)
    with general_programs():
        for number, sizes in enumerate(
            [(12, 12, 12), *random_sizes(12, 3, 0, ORDINARY), (2, 3001, 5)]
        ):
            check(jitted, function, "in place", sizes, number)


def test_a_slice_that_is_whole_in_the_example_serves_shorter_ones():
    jitted, x = kw.jit(lambda x, n: x[:n] * 2), whole(40, 0)
    with general_programs():
        for n in (40, 7, 39):
            assert_same(jitted(x, n), x[:n] * 2)


@pytest.mark.parametrize("seed", [1, 2, 4])
def test_many_threads_with_sizes_of_their_own(four_cores, seed):
    case, sizes = random_function(seed), random_sizes(120, 3, seed, (*ORDINARY, 300))

    def run(number):
        with kw.config(kernel="simd*"):
            check(*case, sizes[number], number)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run, range(len(sizes))))
