"""When layouts are searched for, and that tuning allows time for that."""

import numpy as np
import pytest
from tuning.kit import clock, registry  # noqa: F401

import kernelwise as kw
from kernelwise.graph import planned_graph
from kernelwise.graph.layout import planner, tune_graph

WEIGHT = np.ones((32, 32, 1, 1), "f4")


def network(x, layers):
    for _ in range(layers):
        x = kw.conv(x, WEIGHT)
    return x


@pytest.fixture
def slow(monkeypatch, clock):  # noqa: F811
    """A search takes 0.3 s, compiling a step 0.1 s, and tuning steps all the time that it gets."""

    def charge(owner, name, seconds):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args: clock.spend(name, seconds) or original(*args)
        )

    def tune_all(tasks, settings, deadline, progress):
        clock.spend("tune_all", max(0, deadline - clock.now))

    charge(planner, "CostCache", 0.3)  # each search makes one
    charge(planned_graph, "prepare_kernel", 0.1)
    monkeypatch.setattr(tune_graph.strategies, "tune_all", tune_all)
    for module in (planner, tune_graph):
        monkeypatch.setattr(module, "perf_counter", clock.perf_counter)
    return clock


@pytest.mark.parametrize("budget", [1.2, 2, 3, 5])
@pytest.mark.parametrize("planned_before", [False, True])
def test_pricing_and_compiling_come_out_of_the_budget(slow, budget, planned_before):
    function, x = kw.jit(network), np.ones((1, 32, 8, 8), "f4")
    with kw.config(budget=budget):
        if planned_before:
            kw.explain(function, x, 20)
        start = slow.now
        kw.tune(function, x, 20)
    assert slow.runs("tune_all")
    assert 0.8 * budget <= slow.now - start <= budget


def test_a_plan_is_not_handed_on_from_size_to_size_without_end(slow):
    function, searches = kw.jit(network), []
    for width in (16, 32, 64, 128, 256, 512):
        kw.explain(function, np.ones((1, 32, 8, width), "f4"), 2)
        searches.append(slow.runs("CostCache"))
    assert searches == [1, 1, 1, 1, 2, 2]


def test_a_rival_that_only_the_last_pricing_finds_has_its_steps_tuned(monkeypatch):
    kept = iter([["planned", "channels first", "channels last"], ["planned", "blocked"], []])
    monkeypatch.setattr(
        tune_graph, "_plausible", lambda plans, *_: {n: plans[n] for n in next(kept)}
    )
    layouts = []
    monkeypatch.setattr(
        tune_graph.strategies,
        "tune_all",
        lambda tasks, *_: layouts.append({task.problem.layout for task, _ in tasks}),
    )
    with kw.config(budget=30):
        kw.tune(kw.jit(network), np.ones((1, 32, 8, 8), "f4"), 3)
    assert any(name.endswith("c") for name in set().union(*layouts) - {None})
