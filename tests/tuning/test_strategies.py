"""Time here is a clock that only the kernels move, so every figure is exact."""

import itertools
import time

import numpy as np
import pytest
from tuning.kit import candidate, chosen, forget, served, step, timed_op

import kernelwise as kw
from kernelwise.core import settings
from kernelwise.core.kernels.kernel import Generator
from kernelwise.core.kernels.plan import python_plan
from kernelwise.tuning.measure import race
from kernelwise.tuning.select import adaptive, strategies, tuner, validator

X = np.arange(100.0)


def test_the_strategies_choose_differently(clock, monkeypatch):
    double, add = timed_op(clock, reference=0.02)
    pool = {"asleep": False}
    monkeypatch.setattr(race._kwnative, "rest_workers", lambda: pool.update(asleep=True))

    def after_waking(x):
        asleep, pool["asleep"] = pool["asleep"], False
        return 1e-4 + 1e-3 * asleep

    add("spinning", after_waking, cores=64)
    add("prompt", 2e-4, cores=16)
    add("middling", 3e-4, cores=4)
    add("frugal", 9e-4)
    winners = {}
    for strategy in ("throughput", "latency", "energy", "balanced"):
        with kw.config(strategy=strategy):
            double(X)
            winners[strategy] = clock.log[-1][0]
            assert step(double, X).measured
    assert winners == {
        "throughput": "spinning",
        "latency": "prompt",
        "energy": "frugal",
        "balanced": "middling",
    }


def test_without_a_sensor_energy_is_labelled_a_proxy(clock):
    double, add = timed_op(clock, reference=0.02)
    add("only", 0.003, cores=2)
    with kw.config(strategy="energy"):
        report = kw.tune(double, X)
    best = report.steps[0].candidates[0]
    assert (best.score, best.seconds) == pytest.approx((0.006, 0.003))
    assert "CPU-s (proxy)" in str(report)


@pytest.mark.parametrize("budget", [0, 0.05, 0.5])
@pytest.mark.parametrize("on_first_use", [False, True])
def test_tuning_stays_within_the_budget(clock, budget, on_first_use):
    double, add = timed_op(clock, reference=0.004)
    for number in range(8):
        add(f"k{number}", 0.004 + number * 1e-5)
    double(X)  # the checks are not part of it
    start = clock.now
    with kw.config(budget=budget, strategy="throughput"):
        double(X) if on_first_use else kw.tune(double, X)
    assert budget / 2 <= clock.now - start <= budget + 0.005 * on_first_use + 1e-9


def test_a_candidate_too_slow_for_the_budget_does_not_prolong_tuning(clock):
    double, add = timed_op(clock, reference=5)
    add("only", 0.01)
    with kw.config(strategy="throughput", budget=1):
        double(np.arange(1007.0))
        clock.log.clear()
        double(np.arange(1003.0))
    assert [name for name, _ in clock.log] == ["only"]


def test_rounds_are_interleaved_and_clear_losers_leave_early(clock):
    double, add = timed_op(clock, reference=0.1)
    add("a", 0.0100)
    add("b", 0.0101)
    add("loser", 0.03)
    double(X)
    clock.log.clear()
    kw.tune(double, X)
    assert clock.runs("loser") <= 5 < 20 <= min(clock.runs("a"), clock.runs("b"))
    streaks = [len(list(run)) for _, run in itertools.groupby(name for name, _ in clock.log)]
    assert max(streaks) <= 3


def test_a_machine_that_slows_down_does_not_favour_an_early_loser(clock):
    double, add = timed_op(clock, reference=0.1)
    load = lambda: 1 if clock.now - start < 0.35 else 3  # noqa: E731
    start = 0
    add("a", lambda x: 0.0100 * load())
    add("b", lambda x: 0.0101 * load())
    add("loser", lambda x: 0.016 * load())
    double(X)
    start = clock.now + 0.3
    listed = kw.tune(double, X).steps[0].candidates
    assert [each.kernel.variant for each in listed] == ["a", "b", "loser", "reference"]


@pytest.mark.parametrize(("seconds", "winner"), [(0.0098, "incumbent"), (0.0096, "challenger")])
def test_the_incumbent_stays_unless_beaten_by_the_margin(clock, seconds, winner):
    double, add = timed_op(clock, reference=0.1)
    add("incumbent", 0.01)
    kw.tune(double, X)
    add("challenger", seconds)
    assert kw.tune(double, X).steps[0].kernel.variant == winner


def in_a_spell(clock, seconds, start, length):
    """What takes 1.5 times as long for a while."""
    return lambda x: seconds * (1.5 if 0 <= clock.now - start[0] < length else 1)


@pytest.mark.parametrize("seconds", [2e-4, 0.01])
@pytest.mark.parametrize("length", [0.05, 0.5])
def test_a_spell_that_slows_only_the_incumbent_does_not_unseat_it(clock, seconds, length):
    double, add = timed_op(clock, reference=0.02)
    start = [-1]
    add("incumbent", in_a_spell(clock, seconds, start, length), cost=lambda problem: 0)
    add("challenger", 1.1 * seconds)
    double(X)
    start[0] = clock.now
    assert kw.tune(double, X).steps[0].kernel.variant == "incumbent"


@pytest.mark.parametrize(
    ("budget", "seconds", "winner"),
    [
        (0.045, 0.008, "incumbent"),  # a sample each
        (0.045, 0.005, "challenger"),
        (0.3, 0.0095, "incumbent"),  # rounds, but for less time than a spell may last
        (0.3, 0.0085, "challenger"),
        (3, 0.0095, "challenger"),
    ],
)
def test_the_less_evidence_the_wider_the_lead_must_be(clock, budget, seconds, winner):
    double, add = timed_op(clock, reference=0.1)
    add("incumbent", 0.01)
    add("challenger", seconds)
    double(X)
    with kw.config(budget=budget):
        (tuned,) = kw.tune(double, X).steps
    assert all(each.measured for each in tuned.candidates[:2])
    assert tuned.kernel.variant == winner


def test_a_former_loser_must_win_on_two_sets_of_arrays(clock):
    double, add = timed_op(clock, reference=0.1)
    lucky = {"arrays": 0, "seen": []}

    def by_placement(x):
        if not any(x is other for other in lucky["seen"]):
            lucky["seen"].append(x)
            lucky["arrays"] -= 1
        return 0.009 if lucky["arrays"] >= 0 else 0.011

    add("steady", 0.01)
    add("fickle", by_placement)
    for arrays, winner in [(0, "steady"), (1, "steady"), (2, "fickle")]:
        lucky["arrays"] = arrays
        assert kw.tune(double, X).steps[0].kernel.variant == winner


def test_every_point_of_a_grid_is_a_candidate(clock):
    double, _ = timed_op(clock, reference=0.1)

    @double.kernel(params={"block": [1, 2, 4], "unroll": [False, True]})
    def blocked(x, *, block, unroll):
        clock.spend("blocked", 0.01 * (abs(block - 2) + 2 - unroll))
        return x * 2

    (tuned,) = kw.tune(double, X).steps
    assert dict(tuned.kernel.params) == {"block": 2, "unroll": True}
    assert sum(each.measured for each in tuned.candidates) == 7


def test_threads_tiles_and_streaming_are_among_the_candidates(four_cores):
    listed = step(kw.permute, np.ones((512, 512), "f4"), (1, 0)).candidates
    eligible = [each for each in listed if not each.rejected]
    assert {each.threads for each in eligible} == {1, 2, 4}
    assert {each.kernel.params.get("stream") for each in eligible} >= {False, True}
    assert {each.kernel.params.get("direct") for each in eligible} >= {False, True}


def test_frozen_measures_nothing(clock):
    double, add = timed_op(clock, reference=0.1)
    add("claims_speed", 0.02, cost=lambda problem: 1e-6)
    add("has_speed", 0.01, cost=lambda problem: 1e-3)
    with kw.config(frozen=True, strategy="throughput"):
        double(X)
        assert not any(each.measured for each in step(double, X).candidates)
    assert (served(), clock.runs("has_speed")) == ({"claims_speed"}, 0)


def test_ctrl_c_during_tuning_leaves_all_usable(clock):
    double, add = timed_op(clock, reference=0.1)
    calls = itertools.count()

    def interrupted_once(x):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return 0.01

    add("only", interrupted_once)
    with kw.config(strategy="throughput"):
        with pytest.raises(KeyboardInterrupt):
            double(X)
        assert not strategies._benchmark_lock._is_owned()
        np.testing.assert_array_equal(double(X), X * 2)
        assert candidate("only", double, X).measured


class Program:
    """Calls an op as the call cache does, with reviews by the clock instead of by real time."""

    def __init__(self, clock, function):
        self.clock, self.function = clock, function
        self.serving = self.tuning = 0.0

    def run(self, seconds):
        clock, end, current = self.clock, self.serving + seconds, None
        while self.serving < end:
            task = self.function._describe((X,), ()).task
            choice = strategies.choose(task, settings.current(), [X])
            if current != choice.name:
                review = adaptive.AdaptiveTuner([(task, choice)], settings.current(), True)
                current, wait = choice.name, adaptive.FIRST_REVIEW_SECONDS
            start = clock.now
            with kw.config(kernel=choice.key, frozen=True):
                self.function(X)
            call = clock.now - start
            elapsed = max(wait, call)
            clock.sleep(elapsed - call)
            start = clock.now
            wait = review(elapsed, call, X)
            self.serving, self.tuning = self.serving + elapsed, self.tuning + clock.now - start
            assert self.tuning <= 0.05 * self.serving


def test_adaptive_finds_the_best_within_its_share(clock):
    double, add = timed_op(clock, reference=0.05)
    add("predicted", 0.002, cost=lambda problem: 1e-6)
    add("dreadful", 0.04, cost=lambda problem: 2e-6)
    add("best", 0.001, cost=lambda problem: 3e-6)
    double(X)
    assert served() == {"predicted"}
    program = Program(clock, double)
    program.run(60)
    assert chosen(double, X) == "best"
    spent = program.tuning
    program.run(20)
    assert 0 < spent == pytest.approx(program.tuning)
    add("dreadful", 0.0005, cost=lambda problem: 2e-6)  # edited, so it gets another chance
    program.run(20)
    forget()
    assert chosen(double, X) == "dreadful"


def test_adaptive_measures_again_when_timings_drift(clock):
    double, add = timed_op(clock, reference=0.005)
    add("fickle", lambda x: 0.001 if clock.now < 100 else 0.004)
    add("steady", 0.002)
    kw.tune(double, X)
    program = Program(clock, double)
    program.run(5)
    assert (chosen(double, X), program.tuning) == ("fickle", 0)
    clock.now = 100
    program.run(10)
    assert chosen(double, X) == "steady"


def test_adaptive_does_not_start_on_a_kernel_whose_check_was_far_slower(clock):
    double, add = timed_op(clock, reference=0.01)
    add("crawls", 0.1)
    add("runs", 0.011)
    double(X)
    assert served() == {"runs"}


def test_the_call_cache_asks_for_reviews_by_itself():
    double = kw.op(lambda x: x * 2, name="double")
    double.kernel(lambda x: (time.sleep(5e-4), x * 2)[1], name="sleepy", cost=lambda problem: 0)
    give_up = time.monotonic() + 60
    while "reference" not in served() and time.monotonic() < give_up:
        for _ in range(100):
            np.testing.assert_array_equal(double(X), X * 2)
    assert served() == {"sleepy", "reference"}


@pytest.fixture
def with_library(clock, four_cores):
    """`negative` with one generated kernel of 10 ms, and a library's whose threads then spin."""

    def register(seconds, predicted, generated=0.01):
        registry = kw.Registry()
        for name, taken, cost in [("simd", generated, 0.01), ("blas", seconds, predicted)]:

            def plan(problem, threads, name=name, taken=taken):
                def run(x, out):
                    clock.spend(name, taken(x) if callable(taken) else taken)
                    np.negative(x, out=out)

                return python_plan(problem, run)

            generator = Generator(plan, lambda: "1", name == "blas", 0.1 * (name == "blas"))
            key = kw.KernelKey("negative", name)
            registry.register(kw.Kernel(key, generator, cost=lambda problem, cost=cost: cost))
        return kw.config(registry=registry, kernel="[sb]*")

    return register


def test_a_library_is_one_candidate_and_is_not_vectorised(with_library):
    with with_library(0.001, predicted=0.001):
        listed = [c for c in step(kw.negative, X).candidates if c.kernel.variant == "blas"]
        assert [(c.threads, c.seconds) for c in listed] == [(4, 0.001)]
        kw.negative(X)
    assert served() == {"blas"}
    assert kw.stats().ops["negative"].vectorised_share == 0


@pytest.mark.parametrize(("seconds", "winner"), [(0.0095, "simd"), (0.0085, "blas")])
def test_a_library_wins_only_by_a_margin(with_library, seconds, winner):
    with with_library(seconds, predicted=seconds / 4):
        assert chosen(kw.negative, X) == winner
        assert kw.tune(kw.negative, X).steps[0].kernel.variant == winner


@pytest.mark.parametrize(("budget", "stored"), [(3, 0.01), (0.4, 0.015)])
def test_a_spell_before_a_librarys_turn_does_not_make_it_win(clock, with_library, budget, stored):
    generated = in_a_spell(clock, 0.01, [0], 0.8)
    with with_library(0.012, 0.02, generated), kw.config(budget=budget):
        (tuned,) = kw.tune(kw.negative, X).steps
    assert (tuned.kernel.variant, clock.runs("blas") > 0) == ("simd", True)
    assert tuned.seconds == pytest.approx(stored)


def test_nobody_wins_because_the_incumbent_never_got_its_turn(clock, with_library):
    stalling = itertools.chain([0.01, 0.01], itertools.repeat(0.2))
    with with_library(0.001, 0.001, lambda x: next(stalling)), kw.config(budget=0.25):
        assert kw.tune(kw.negative, X).steps[0].kernel.variant == "blas"
    assert (clock.runs("simd"), clock.runs("blas")) == (3, 0)


def test_a_library_that_is_faster_unseats_a_generated_kernel(with_library):
    with with_library(0.008, predicted=0.02):
        assert kw.tune(kw.negative, X).steps[0].kernel.variant == "blas"


@pytest.mark.parametrize("budget", [3, 0.15])
@pytest.mark.parametrize("predicted", [0.001, 0.005])
def test_no_rival_is_sampled_while_a_librarys_threads_spin(clock, with_library, predicted, budget):
    with with_library(0.005, predicted), kw.config(budget=budget):
        for _ in range(2):
            start = clock.now
            assert kw.tune(kw.negative, X).steps[0].measured
            assert clock.now - start <= budget
    for (before, then), (after, now) in itertools.pairwise(clock.log):
        assert (before, after) != ("blas", "simd") or now - then >= 0.1
    assert budget < 1 or min(clock.runs("blas"), clock.runs("simd")) > 0


def test_a_small_problem_wakes_no_library_thread(clock, with_library):
    with with_library(0.005, predicted=1e-5):
        kw.tune(kw.negative, X)
    assert clock.now == pytest.approx(clock.cpu)  # nobody slept


def test_adaptive_pays_for_the_wait_for_idle_threads(clock, with_library):
    with with_library(0.02, predicted=0.002):
        Program(clock, kw.negative).run(60)
        assert chosen(kw.negative, X) == "simd"


def test_nothing_is_prepared_once_the_budget_is_spent(monkeypatch):
    tables, copies = [], []
    monkeypatch.setattr(strategies, "CandidateTable", lambda *given: tables.append(given))
    monkeypatch.setattr(tuner, "OperandCopies", lambda *given, **named: copies.append(given))
    with kw.config(budget=0):
        report = kw.tune(kw.jit(lambda x: kw.softmax(x) + kw.sum(x)), X)
        assert (tables, any(each.measured for each in report.steps)) == ([], False)
        monkeypatch.setattr(strategies, "CandidateTable", validator.CandidateTable)
        kw.tune(kw.op(lambda x: x * 2, name="double"), X)
    assert copies == []
