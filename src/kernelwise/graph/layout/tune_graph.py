"""Tunes a graph: its steps, in the layouts that could win, and then whole plans against each other.

Steps that are timed alone find their weights in the cache, so only a whole plan's time is sure.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import inf
from time import perf_counter
from types import SimpleNamespace
from typing import Any

from kernelwise.graph.layout.layout_costs import FAMILIES
from kernelwise.graph.layout.layout_problem import LayoutPlan
from kernelwise.graph.layout.planner import PLANNED, Planner
from kernelwise.graph.lower.step_tasks import task_of
from kernelwise.graph.lower.steps import Step
from kernelwise.tuning.measure.race import MARGIN, Race, Sample, metric_of, unit_of
from kernelwise.tuning.measure.runners import Runner, tuning_runs
from kernelwise.tuning.select import strategies
from kernelwise.tuning.select.candidate_table import CandidateTable
from kernelwise.tuning.select.tuner import Progress
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import Measurement, Ranking, RecordKey
from kernelwise.tuning.task import Task

_PLAUSIBLE_WITHIN = 1.25  # times the best plan's cost; the cost model errs by about as much
# When each round of tuning steps must end, as a share of the budget. The race has the rest.
_FIRST_PLAN, _ALTERNATIVES, _FINALISTS = 0.55, 0.7, 0.8
_LEAST_ROUNDS = 6
_SEARCHES_AFTER = 1.5  # time is kept to plan the graph once more after tuning, and to report on it

Linker = Callable[[Sequence[Step], Iterable[Task], float], tuple[Runner, Any]]


def alternative_plans(planner: Planner) -> dict[str, LayoutPlan]:
    """The plans that may be timed, by their stored names. The cheapest comes first."""
    problem = planner.layout_problem()
    singles = {name: problem.single(name) for name in FAMILIES}
    return {PLANNED: problem.best(), **singles, "greedy": problem.greedy()}


def steps_of(planner: Planner, plan: LayoutPlan) -> list[Step]:
    return [each.step for each in planner.apply(plan.layouts) or ()]


def _plausible(
    plans: Mapping[str, LayoutPlan], within: float = _PLAUSIBLE_WITHIN
) -> dict[str, LayoutPlan]:
    """The distinct plans that cost little more than the best. The best single layout stays too."""
    single = min(FAMILIES, key=lambda name: plans[name].seconds)
    bound = within * plans[PLANNED].seconds
    names: dict[object, str] = {}
    for name, plan in plans.items():
        if name == single or plan.seconds <= bound:
            names.setdefault(plan.layouts, name)
    return {name: plans[name] for name in names.values()}


def tune_steps(
    planner: Planner,
    steps: Sequence[Step],
    seen: set[RecordKey],
    deadline: float,
    progress: Progress = lambda done: None,
) -> bool:
    """Tunes the steps whose keys are not in `seen`, and adds those. False if there were none."""
    settings = planner.settings
    tasks = [task_of(step, settings) for step in steps]
    keys = [CandidateTable(task, settings).record.key for task in tasks]
    fresh = [(task, None) for task, key in zip(tasks, keys, strict=True) if key not in seen]
    seen.update(keys)
    strategies.tune_all(fresh, settings, deadline, progress)
    return bool(fresh)


def _store(
    planner: Planner, plans: Mapping[str, LayoutPlan], results: Mapping[str, Sample]
) -> None:
    settings, record = planner.settings, planner.record
    metric, threads = metric_of(settings.strategy), settings.threads
    unit, now = unit_of(metric, settings.site), record.now()
    listed = {name: " ".join(map(str, plan.layouts)) for name, plan in plans.items()}
    rows = [
        Measurement(metric, name, threads, planner.code, *sample, unit, 1.0, listed[name], now)
        for name, sample in results.items()
    ]
    # A mixed plan is the best of many noisy costs, and so tends to look better than it is.
    single = min((plans[name] for name in FAMILIES), key=lambda plan: plan.seconds).layouts
    scores = {
        name: sample.score * (1 - MARGIN * (plans[name].layouts == single))
        for name, sample in results.items()
    }
    order = tuple((name, threads) for name in sorted(scores, key=scores.__getitem__))
    record_files.save(record, [*rows, Ranking(metric, order, now)])


def _race(
    planner: Planner,
    plans: Mapping[str, LayoutPlan],
    link: Linker,
    operands: Sequence[Any],
    deadline: float,
    progress: Progress,
) -> None:
    settings = planner.settings

    def tasks(steps: Sequence[Step], until: float) -> Iterator[Task]:
        for step in steps:
            if perf_counter() > until:
                raise TimeoutError  # which takes the plan out of the race
            yield task_of(step, settings)

    def compiled(plan: LayoutPlan, until: float) -> Runner:
        steps = steps_of(planner, plan)
        return link(steps, tasks(steps, until), until)[0]

    metric, rounds = metric_of(settings.strategy), 0.0
    with strategies.benchmark_lock(deadline - perf_counter()), tuning_runs("graph"):
        # No plan changes its inputs, so they need no refreshing between runs.
        copies: Any = SimpleNamespace(operands=operands, refresh=lambda: None)
        race: Race[str] = Race(copies, metric, settings.site, deadline)
        for name, plan in _plausible(plans).items():
            # A plan that could not be timed well might win by chance.
            rounds += _LEAST_ROUNDS * plan.seconds
            timing = plan.seconds if name == PLANNED else rounds
            if race.has_time_for(timing):
                race.enter(name, partial(compiled, plan, deadline - timing))
        race.run(on_round=progress)
    if PLANNED in (results := race.results()):
        _store(planner, plans, results)


def tune(
    planner: Planner, link: Linker, operands: Sequence[Any], deadline: float, progress: Progress
) -> None:
    """A round for which no time is left is skipped, but never the first."""
    first = [laid_out.step for laid_out in planner.plan()[0]]
    start, search = perf_counter(), planner.search_seconds
    # Half of the time goes on measuring even so, or a short budget would buy nothing.
    allowed = max(deadline - start - _SEARCHES_AFTER * search, (deadline - start) / 2, 1e-9)
    seen: set[RecordKey] = set()

    def tuned(steps: Iterable[Step], until: float) -> bool:
        since = (perf_counter() - start) / allowed
        return (since < until or not seen) and tune_steps(
            planner,
            list(steps),
            seen,
            start + until * allowed,
            lambda done: progress(min(until, since + done * (until - since))),
        )

    if search > (1 - _FIRST_PLAN) * allowed:  # there is no time to search for other plans
        tuned(first, 1)
    else:
        tuned(first, _FIRST_PLAN)
        plans = alternative_plans(planner)
        # The model knows nothing of a user's kernel, which may be for any one layout.
        registry = planner.settings.registry
        users = any(step.op.has_user_kernels(registry) for step in planner.steps)
        plausible = _plausible(plans, inf if users else _PLAUSIBLE_WITHIN).values()
        if tuned((step for plan in plausible for step in steps_of(planner, plan)), _ALTERNATIVES):
            plans = alternative_plans(planner)
            for plan in _plausible(plans).values():  # all that will race, the planned one first
                tuned(steps_of(planner, plan), _FINALISTS)
        end, rest = start + allowed, 1 - _FINALISTS
        _race(planner, plans, link, operands, end, lambda done: progress(_FINALISTS + done * rest))
    record_files.invalidate_choices()
