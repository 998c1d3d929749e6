"""Tunes a graph: its steps, in the layouts that could win, and then whole plans against each other.

Steps that are timed alone find their weights in the cache, so only a whole plan's time is sure.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import inf
from time import perf_counter
from typing import Any

from kernelwise.graph.layout.choices import FAMILIES
from kernelwise.graph.layout.layout_problem import Solved
from kernelwise.graph.layout.planner import PLANNED, Planner
from kernelwise.graph.lower.step_tasks import task_of
from kernelwise.graph.lower.steps import Step
from kernelwise.tuning.measure.race import MARGIN, Race, Sample, metric_of, unit_of
from kernelwise.tuning.measure.runners import Runner
from kernelwise.tuning.select import strategies
from kernelwise.tuning.select.contest import Contest
from kernelwise.tuning.select.referee import Progress, trials_of
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import Measurement, Ranking, RecordKey
from kernelwise.tuning.task import Task

_PLAUSIBLE_WITHIN = 1.25  # times the best plan's cost; the cost model errs by about as much
# When each round of tuning steps must end, as a share of the budget. The race has the rest.
_FIRST_PLAN, _RIVALS, _FINALISTS = 0.55, 0.7, 0.8
_LEAST_ROUNDS = 6
_CLOSING = 1.5  # pricings: the graph is planned once more after tuning, and then reported on

Linker = Callable[[Sequence[Step], Iterable[Task], float], tuple[Runner, Any]]


class _Arguments:
    """What a race needs of a trial. No plan changes its inputs, so they are not copied."""

    def __init__(self, operands: Sequence[Any]) -> None:
        self.operands = operands

    def refresh(self) -> None:
        pass


def rivals(planner: Planner) -> dict[str, Solved]:
    """The planned one first."""
    puzzle = planner.puzzle()
    return {
        PLANNED: puzzle.best(),
        **{name: puzzle.single(name) for name in FAMILIES},
        "greedy": puzzle.greedy(),
    }


def steps_of(planner: Planner, solved: Solved) -> list[Step]:
    return [placed.step for placed in planner.arranged(solved.modes) or ()]


def _plausible(plans: Mapping[str, Solved], within: float = _PLAUSIBLE_WITHIN) -> dict[str, Solved]:
    """Without twins. The best single layout always stays."""
    single = min(FAMILIES, key=lambda name: plans[name].seconds)
    bound = within * plans[PLANNED].seconds
    names: dict[object, str] = {}
    for name, plan in plans.items():
        if name == single or plan.seconds <= bound:
            names.setdefault(plan.modes, name)
    return {name: plans[name] for name in names.values()}


def tune_steps(
    planner: Planner,
    steps: Sequence[Step],
    seen: set[RecordKey],
    deadline: float,
    progress: Progress = lambda done: None,
) -> bool:
    """Those whose kind and size have not been `seen`, which they then are. False if none is new."""
    settings = planner.settings
    tasks = [task_of(step, settings) for step in steps]
    keys = [Contest(task, settings).record.key for task in tasks]
    fresh = [(task, None) for task, key in zip(tasks, keys, strict=True) if key not in seen]
    seen.update(keys)
    strategies.tune_all(fresh, settings, deadline, progress)
    return bool(fresh)


def _listed(plan: Solved) -> str:
    return " ".join(map(str, plan.modes))


def _store(planner: Planner, plans: Mapping[str, Solved], results: Mapping[str, Sample]) -> None:
    settings, record = planner.settings, planner.record
    metric, threads = metric_of(settings.strategy), settings.threads
    unit, now = unit_of(metric, settings.site), record.now()
    rows = [
        Measurement(
            metric, name, threads, planner.code, *sample, unit, 1.0, _listed(plans[name]), now
        )
        for name, sample in results.items()
    ]
    # A mixed plan is the best of many noisy prices, and so tends to look better than it is.
    single = min((plans[name] for name in FAMILIES), key=lambda plan: plan.seconds).modes
    scores = {
        name: sample.score * (1 - MARGIN * (plans[name].modes == single))
        for name, sample in results.items()
    }
    order = tuple((name, threads) for name in sorted(scores, key=scores.__getitem__))
    record_files.save(record, [*rows, Ranking(metric, order, now)])


def _race(
    planner: Planner,
    plans: Mapping[str, Solved],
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

    def compiled(plan: Solved, until: float) -> Runner:
        steps = steps_of(planner, plan)
        return link(steps, tasks(steps, until), until)[0]

    metric, rounds = metric_of(settings.strategy), 0.0
    with strategies.stopwatch(deadline - perf_counter()), trials_of("graph"):
        race: Race[str] = Race(_Arguments(operands), metric, settings.site, deadline)  # type: ignore[arg-type]
        for name, plan in _plausible(plans).items():
            # A rival that could not be timed well might win by chance.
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
    first = [placed.step for placed in planner.plan()[0]]
    start, pricing = perf_counter(), planner.pricing_seconds
    # Half of the time goes on measuring even so, or a short budget would buy nothing.
    allowed = max(deadline - start - _CLOSING * pricing, (deadline - start) / 2, 1e-9)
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

    def racing(done: float) -> None:
        progress(_FINALISTS + done * (1 - _FINALISTS))

    if pricing > (1 - _FIRST_PLAN) * allowed:  # rivals could not even be priced
        tuned(first, 1)
    else:
        tuned(first, _FIRST_PLAN)
        plans = rivals(planner)
        # The model knows nothing of a user's kernel, which may be for any one layout.
        registry = planner.settings.registry
        users = any(registry.has_user_kernels(step.op.name) for step in planner.steps)
        contenders = _plausible(plans, inf if users else _PLAUSIBLE_WITHIN).values()
        if tuned((step for plan in contenders for step in steps_of(planner, plan)), _RIVALS):
            plans = rivals(planner)
            for plan in _plausible(plans).values():  # all that will race, the planned one first
                tuned(steps_of(planner, plan), _FINALISTS)
        _race(planner, plans, link, operands, start + allowed, racing)
    record_files.reconsider()
