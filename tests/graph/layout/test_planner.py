"""What the planner chooses, and that no choice changes a result."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product
from math import prod

import numpy as np
import pytest
from graph.layout.networks import check, layers, random_network, whole

import kernelwise as kw
from kernelwise.core import settings
from kernelwise.graph.layout import layout_costs, layout_problem, planner, tune_graph
from kernelwise.graph.layout.planner import Planner
from kernelwise.graph.lower import arena
from kernelwise.tuning.measure.race import Sample
from kernelwise.tuning.select.candidate_table import CandidateTable
from kernelwise.tuning.select.tuner import Tuner

from support import assert_same, ordinary

X, W = whole(1, 16, 12, 12), whole(16, 16, 3, 3, seed=1)


def planner_of(function, *args):
    return kw.jit(function)._plan(args, ()).planned.planner


@pytest.mark.parametrize(("seed", "rank"), list(enumerate([1, 2, 3, 2] * 3)))
def test_any_layouts_give_the_same_results(monkeypatch, seed, rank):
    draw = np.random.default_rng(seed)

    def at_random(problem):
        return problem.plan_for([draw.integers(len(each)) for each in problem._options])

    monkeypatch.setattr(layout_problem.LayoutProblem, "best", at_random)
    check(*random_network(seed, rank))


@pytest.mark.parametrize("seed", range(12))
def test_the_plan_is_the_cheapest_of_all(monkeypatch, seed):
    """Each plan is really laid out, conversions and all, and its steps' random costs are summed."""

    def random_cost(cache, step):
        strides = [view.strides for view in step.views]
        number = sum(i * s for i, s in enumerate(sum(strides, ()), seed + 1))
        return layout_costs.Cost(1 + number % 997 / 100, None)

    monkeypatch.setattr(layout_costs.CostCache, "cost", random_cost)
    monkeypatch.setattr(layout_costs, "_MIN_GAIN", 1)
    own = planner_of(*random_network(seed, length=3))
    cache, draw = layout_costs.CostCache(settings.current()), np.random.default_rng(seed)
    listed = [
        cache.options(*each, None, []) for each in zip(own.steps, own.step_labels, strict=True)
    ]
    while prod(map(len, listed)) > 300:
        longest = max(range(len(listed)), key=lambda n: len(listed[n]))
        listed[longest] = [listed[longest][n] for n in draw.permutation(len(listed[longest]))[1:]]

    def cost(layouts):
        laid_out = own.apply(layouts)
        return sum(cache.cost(each.step).seconds for each in laid_out)

    problem = layout_problem.LayoutProblem(own.steps, listed, cache)
    least = min(cost([option.pair for option in plan]) for plan in product(*listed))
    assert cost(problem.best().layouts) == pytest.approx(least)


def only_in(layout, seconds):
    """A conv kernel for one layout. It notes what it is given."""
    seen = []

    @kw.conv.kernel(layout=layout, cost=lambda problem: seconds, name=f"only_{layout}")
    def kernel(x, weight, padding):
        seen.append((x.shape, x.flags.c_contiguous))
        with kw.config(kernel="reference"):
            return kw.conv(x, weight, padding=padding, layout=layout)

    return seen


def test_it_converts_for_a_kernel_only_where_that_pays(registry):
    registry.clear()
    for kernel in kw.builtin_kernels().filter(lambda kernel: kernel.key.op == "fused"):
        registry.register(kernel)

    def network(x):
        return kw.conv(x, W, padding=1) + kw.conv(x, W[::-1], padding=1)

    only_in("NCHW", 1e-3)
    only_in("NHWC", 1e-3 - 1e-8)
    assert kw.explain(kw.jit(network), X).conversions == ()

    seen = only_in("NHWC", 1e-6)
    report = kw.explain(kw.jit(network), X)
    steps = [(s.op, s.input_layouts[0], s.layout) for s in report.steps]
    assert steps[:3] == [("convert_layout", "NCHW", "NHWC"), *[("conv", "NHWC", "NHWC")] * 2]
    assert steps[-1][1:] == ("NHWC", "NCHW")
    assert report.gain > 100
    assert_same(kw.jit(network)(X), network(X), signed_zeros=False)
    assert ((1, 12, 12, 16), True) in seen


def test_with_auto_layout_off_the_layouts_stay_as_written():
    def network(x):
        last = kw.convert_layout(kw.max_pool(kw.conv(x, W), 2), "NCHW", "NHWC")
        return kw.conv(last, W, layout="NHWC")

    with kw.config(auto_layout=False):
        report = kw.explain(kw.jit(network), X)
        check(network, X)
    assert [(s.op, s.layout) for s in report.steps] == [
        ("conv", "NCHW"),
        ("max_pool", "NCHW"),
        ("convert_layout", "NHWC"),
        ("conv", "NHWC"),
    ]
    assert report.gain == 1


@pytest.mark.parametrize(
    "x", [X[:, :, ::-1], np.asfortranarray(X), np.broadcast_to(X[:, :1], X.shape), X[:0]]
)
def test_inputs_and_outs_of_any_strides(x):
    conv = layers(2)[0]

    def network(x):
        return conv(conv(x, x), x) + x

    check(network, x)
    for out in (np.empty(x.shape, "f4", "F"), np.empty((*x.shape, 2), "f4")[..., 0]):
        assert kw.jit(network)(x, out=out) is out
        assert_same(out, network(x), signed_zeros=False)


def test_many_threads_each_get_their_own_result():
    network, x = random_network(3)
    function, inputs = kw.jit(network), [np.roll(x, n) for n in range(8)] * 10
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(function, inputs))
    for x, result in zip(inputs[-8:] * 10, results, strict=True):
        assert_same(result[0], network(x)[0], signed_zeros=False)


def test_the_arena_is_near_the_peak_of_what_is_live():
    weights = [whole(2 * n, n, 3, 3) for n in (8, 16, 32)]

    def network(x):
        skips = []
        for weight in weights:
            x = kw.relu(kw.conv(x, weight, padding=1))
            skips.append(x + kw.max_pool(x, 3, stride=1, padding=1))
            x = kw.max_pool(skips[-1], 2)
        return sum(kw.mean(skip * kw.max(x)) for skip in skips)

    for function, x in [
        (network, whole(1, 8, 40, 40)),
        *(random_network(n, 2, 12) for n in range(9)),
    ]:
        planned = kw.jit(function)._plan((x,), ()).planned
        steps = [[view.buffer for view in step.views] for step in planned.steps]
        spans = arena.lifetimes(steps).items()
        live = [sum(b.operand.nbytes for b, span in spans if n in span) for n in range(len(steps))]
        assert arena.place(steps)[1] <= 1.3 * max(live) + 256


def test_a_new_size_is_not_planned_again_and_shares_packed_weights(monkeypatch):
    weight, norm = ordinary((32, 16, 3, 3)), abs(ordinary((2, 32)))
    function = kw.jit(lambda x: kw.max_pool(kw.batch_norm(kw.conv(x, weight), *norm), 2))

    def packed(width):
        lowered = function._plan((np.ones((1, 16, 30, width), "f4"),), ()).planned
        services = lowered.program(lowered.steps)[1]
        return next(s.plan.extras[0] for s in services if s.task.op.name == "conv")

    first = packed(70)
    monkeypatch.setattr(Planner, "layout_problem", None)
    assert packed(90) is first


def test_tuning_races_whole_plans_and_the_winner_is_kept(monkeypatch):
    from tuning.kit import forget

    conv = layers(2)[0]

    def network(x):
        return conv(kw.max_pool(conv(x, x), 2), x)

    out = np.full((1, 16, 6, 6), 7, "f4")
    with kw.config(budget=30):
        report = kw.tune(kw.jit(network), X, out=out)
    assert (out == 7).all()
    assert all(step.measured for step in report.steps)
    assert "won when whole plans were timed" in str(report)
    timed = {m.kernel: m for m in planner_of(network, X).record.measurements.values()}
    assert "planned" in timed
    (winner, _), *_ = planner_of(network, X).record.order("throughput")
    assert timed[winner].score * 0.97 <= min(each.score for each in timed.values())

    forget()
    monkeypatch.setattr(planner.Planner, "layout_problem", None)
    again = kw.explain(kw.jit(network), X)
    assert [(s.kernel, s.layout) for s in again.steps] == [
        (s.kernel, s.layout) for s in report.steps
    ]


def test_a_single_layout_is_kept_if_it_wins_the_race(monkeypatch):
    def network(x):
        return kw.max_pool(kw.conv(kw.conv(x, W), W), 2)

    class Rigged(tune_graph.Race):
        def results(self):
            return {name: Sample(1, 2 - (name == "channels first")) for name in super().results()}

    monkeypatch.setattr(tune_graph, "Race", Rigged)
    monkeypatch.setattr(tune_graph, "_plausible", lambda plans, within=None: plans)
    monkeypatch.setattr(tune_graph.strategies, "tune_all", lambda *arguments: None)
    assert "NHWC" in {step.layout for step in kw.explain(kw.jit(network), X).steps}
    with kw.config(budget=30):
        assert {step.layout for step in kw.tune(kw.jit(network), X).steps} == {"NCHW"}


def test_a_shape_mismatch_is_reported_at_the_users_line():
    def network(x):
        y = kw.conv(x, W)
        return y + x

    with pytest.raises(kw.ShapeError, match="do not broadcast") as caught:
        kw.jit(network)(X)
    assert "return y + x" in [str(entry.statement).strip() for entry in caught.traceback]


def test_preferred_layout():
    weight = whole(16, 1, 3, 3)
    only_in("NHWC", 1e-9)
    assert kw.preferred_layout(kw.conv, X, W, padding=1) == "NHWC"
    only_in("NCHW", 1e-10)
    assert kw.preferred_layout(kw.conv, X.transpose(0, 2, 3, 1), W, layout="NHWC") == "NCHW"
    for function, args in [
        (kw.max_pool, (2,)),
        (kw.conv_transpose, (weight,)),
        (kw.batch_norm, (W[0, :, 0, 0],) * 2),
    ]:
        layout = kw.preferred_layout(function, X, *args)
        function(kw.convert_layout(X, "NCHW", layout), *args, layout=layout)
    assert kw.preferred_layout(kw.avg_pool, X[0, :3], (2, 2)).axes in ("CHW", "HWC")
    with pytest.raises(TypeError, match="takes one of conv"):
        kw.preferred_layout(kw.add, X, X)


def test_a_graph_leaves_out_blas_whose_threads_would_slow_its_other_steps(four_cores):
    function, a = kw.jit(lambda a: kw.relu(a @ a) @ a), np.ones((64, 64), "f4")
    for step in kw.explain(function, a).steps:
        (blas,) = [each for each in step.candidates if each.kernel.variant == "blas"]
        assert "spinning" in blas.rejected


@pytest.mark.parametrize(("alone", "threads"), [(0.9, 2), (0.7, 1)])
def test_one_thread_must_clearly_beat_two_that_should_have_paid(four_cores, alone, threads):
    with kw.config(threads=2, kernel="simd_sliding"):
        (stage,) = kw.max_pool.steps((np.ones((1, 99, 99, 64), "f4"), 3, "NHWC"), ("layout",))
        contest = CandidateTable(stage.task, settings.current())
        two, one = contest.ranked()
        samples = {two: Sample(1, 1), one: Sample(alone, alone)}
        contest.store_results(Tuner(contest, None)._measurements(samples), two)
        assert contest.ranked()[0].threads == threads
