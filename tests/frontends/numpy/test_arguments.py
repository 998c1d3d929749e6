"""Arguments that hold arrays, and arrays that are aliased, read-only or large."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
from plain_calls import check, whole

import kernelwise as kw

from support import THREADED, assert_same


@dataclasses.dataclass
class Particles:
    position: np.ndarray
    velocity: np.ndarray
    dt: float = 2.0

    @property
    def count(self):
        return len(self.position)

    def drift(self, steps):
        for _ in range(steps):
            self.position[:] += self.velocity * self.dt
        return self.position.sum() / self.count

    def kick(self, force):
        self.velocity += force * self.dt

    @kw.jit(strict=True)
    def energy(self):
        return (self.velocity**2).sum() / 2


class Layer(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray


def particles(n, dt=2.0):
    return Particles(whole((n, 3)), whole((n, 3), seed=1), dt)


def test_dicts_and_tuples():
    def f(state, bounds):
        low, (high, step) = bounds
        for name in "u", "v":
            state[name][low:high] += step * state.get("gain", 1.0)
        return {"u": state["u"], "totals": [x.sum() for x in (state["u"], state["v"])]}

    first, second = {"u": whole(6), "v": whole(9)}, {"v": whole(7), "u": whole(8), "gain": 3.0}
    check(f, (first, (1, (4, 2.0))), (second, (2, (-1, whole(1)))))


def test_lists_of_arrays_and_named_tuples():
    def f(layers, x, sums):
        for n, layer in enumerate(layers):
            x = np.maximum(layer.weight @ x + layer.bias, 0)
            sums[n][...] = x.sum()
        return Layer(x, sums[-1])

    def call(depth, n):
        layers = [Layer(whole((n, n), seed=d), whole(n)) for d in range(depth)]
        return layers, whole(n), [np.zeros(2) for _ in layers]

    check(f, call(2, 5), call(3, 6))


def test_a_dataclass_with_methods_and_properties():
    def f(own, steps):
        return own.drift(steps), Particles(own.velocity, -own.position).drift(1)

    check(f, (particles(5), 3), (particles(8, 3.0), 0))


def test_an_attribute_is_updated_in_place():
    check(Particles.kick, (particles(5), whole(3)), (particles(8), whole(3)))


def test_an_item_of_a_dict_is_updated_in_place():
    def f(state, dt):
        state["u"] += dt * state["v"]

    check(f, ({"u": whole(5), "v": whole(5, seed=1)}, 2.0))


def test_a_decorated_method_reads_its_own_instance():
    for own in particles(5), particles(5), particles(9):
        for _ in range(2):
            own.velocity += 1
            assert_same(own.energy(), (own.velocity**2).sum() / 2)


def test_containers_are_changed_for_the_caller():
    def f(own, state, history):
        own.position, own.dt = own.position + own.velocity, own.dt / 2
        state["old"], state["new"] = state["new"], state["old"] * 2
        history[0] = history.pop() + own.position[0]

    call = particles(5), {"old": whole(4), "new": whole(4, seed=1)}, [whole(3), whole(3, seed=2)]
    check(f, call, call, strict=False)


def test_defaults_keywords_and_stars():
    def f(x, /, *rest, scale=2.0, out=None, **options):
        x[0] = len(rest) + len(options)
        return np.multiply(x + sum(rest), scale * options.get("gain", 1), out=out)

    function, out = kw.jit(f, strict=True), np.zeros(2)
    assert_same(function(np.ones(2)), np.array([0.0, 2]))
    assert function(np.ones(2), np.ones(2), 3.0, gain=2, scale=0.5, out=out) is out
    assert_same(out, np.array([7.0, 5]))
    with pytest.raises(TypeError, match="missing 1 required"):
        function()


def test_aliases_that_come_after_a_call_without_any():
    def f(a, b):
        a[1:] += b[:-1]
        a[0] = 9
        return b * 2

    def pair(first, second):
        return lambda: ((base := whole(41))[first], base[second])

    low, high, shifted = slice(20), slice(20, 40), slice(1, 21)
    pairs = (low, high), (low, low), (shifted, low), (low, shifted), (low, slice(19, None, -1))
    check(f, *(pair(*each) for each in pairs))


def test_a_read_only_argument_fails_after_the_earlier_effects():
    def f(a, b):
        a += 1
        b[0] = 1

    check(f, lambda: (whole(5), np.broadcast_to(1.0, 5)), strict=False, raises=ValueError)


def test_overlap_in_arrays_that_are_large_enough_for_threads(four_cores):
    def f(a, u, rows):
        a[1:-1, 1:-1] = a[:-2, 1:-1] + a[2:, 1:-1] - a[1:-1, :-2] + a[1:-1, 2:]
        a += a.T
        u[1:] += u[:-1]
        np.add.at(u, rows, 1.0)
        for i in range(1, len(u)):
            u[i] = u[i - 1] - u[i]
        return a.sum(0), u[u > 0]

    check(f, (whole((700, 700)), whole(2 * THREADED), whole(THREADED, "i8")))
