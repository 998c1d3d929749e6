"""Who serves a function that runs in parts. The clock is a fake one, which the programs move on."""

import numpy as np
import pytest
from plain_calls import whole

import kernelwise as kw
from kernelwise.frontends.numpy.loops.compiled import Compiled
from kernelwise.frontends.numpy.parts import script, tree
from kernelwise.frontends.numpy.parts.race import Race


class Clock:
    now, routines, routine_ns = 1, 0, 0


@pytest.fixture
def clock(monkeypatch):
    own, run = Clock(), Compiled.run

    def timed(*args):
        own.now, own.routines = own.now + own.routine_ns, own.routines + 1
        return run(*args)

    monkeypatch.setattr(Compiled, "run", timed)
    for module in script, tree:
        monkeypatch.setattr(module, "perf_counter_ns", lambda: own.now)
    return own


def test_parts_lose_even_if_the_estimate_for_numpy_is_too_high(clock):
    def step(x):
        clock.now += 10_000
        x += x * 0.5 - x * 0.25

    function, clock.routine_ns = kw.jit(step), 100_000
    for _ in range(8):  # NumPy's estimate is 150 µs.
        function(np.zeros(50_000))
    before = clock.routines
    function(np.zeros(50_000))
    assert 0 < before == clock.routines


def test_a_routine_that_has_held_its_own_races_again_when_it_slows():
    race = Race()
    for took in 2_000_000, 3_000_000:
        for _ in range(3):
            assert not race.wants_numpy()
            race.routine_took(took, 1_000_000)
        assert race.wants_numpy()
        race.numpy_took(2_000_000)
    assert race.numpy_wins


def test_the_small_calls_of_a_recursion_do_not_decide_for_the_large_ones(clock):
    def halve(x):
        if len(x) > 1:
            for i in range(1, len(x)):
                x[i] = (x[i] + x[i - 1]) % 7
            halve(x[: len(x) // 2])
            halve(x[len(x) // 2 :])

    function = kw.jit(halve)
    for _ in range(6):
        before, x, expected = clock.routines, whole(300), whole(300)
        function(x)
        halve(expected)
        assert clock.routines > before
        np.testing.assert_array_equal(x, expected)
