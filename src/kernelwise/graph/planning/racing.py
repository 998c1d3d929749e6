"""Tunes a graph: its steps, in the layouts that could win, and then whole plans against each other.

Steps that are timed alone find their weights in the cache, so only a whole plan's time is sure.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from math import inf
from time import perf_counter
from typing import Any

from kernelwise.graph.planning.choices import FAMILIES
from kernelwise.graph.planning.planner import Planner
from kernelwise.graph.planning.solving import Solved
from kernelwise.graph.stages import task_of
from kernelwise.graph.steps import Step
from kernelwise.tuning import measuring, store, strategies
from kernelwise.tuning.contest import Contest
from kernelwise.tuning.measuring import Race
from kernelwise.tuning.records import Measurement, Ranking, RecordKey
from kernelwise.tuning.referee import Progress, trials_of
from kernelwise.tuning.runners import Runner

PLANNED, GREEDY = "planned", "greedy"
_PLAUSIBLE_WITHIN = 1.25  # times the best plan's cost; the cost model errs by about as much
# When each round of tuning steps must end, as a share of the budget. The race has the rest.
_FIRST_PLAN, _RIVALS, _FINAL_PLAN = 0.5, 0.7, 0.8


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
        GREEDY: puzzle.greedy(),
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
) -> None:
    """Those whose kind and size have not been `seen`, which they are from then on."""
    tasks = [task_of(step, planner.settings) for step in steps]
    keys = [Contest(task, planner.settings).record.key for task in tasks]
    fresh = [(task, None) for task, key in zip(tasks, keys, strict=True) if key not in seen]
    seen.update(keys)
    strategies.tune_all(fresh, planner.settings, deadline, progress)


def tune(
    planner: Planner,
    program: Callable[[Sequence[Step]], Runner],
    operands: Sequence[Any],
    deadline: float,
    progress: Progress,
) -> None:
    settings, start = planner.settings, perf_counter()
    seen: set[RecordKey] = set()

    def tune_plans(plans: Iterable[Solved], until: float) -> None:
        since = min(until, (perf_counter() - start) / max(deadline - start, 1e-9))
        steps = [step for plan in plans for step in steps_of(planner, plan)]
        ends = start + until * (deadline - start)
        tune_steps(
            planner, steps, seen, ends, lambda done: progress(since + done * (until - since))
        )

    tune_plans([planner.puzzle().best()], _FIRST_PLAN)
    # The model knows nothing of a user's kernel, which may be for any one layout.
    users = any(settings.registry._has_users_kernels(step.op.name) for step in planner.steps)
    tune_plans(_plausible(rivals(planner), inf if users else _PLAUSIBLE_WITHIN).values(), _RIVALS)
    tune_plans([planner.puzzle().best()], _FINAL_PLAN)
    plans, metric = _plausible(rivals(planner)), measuring.metric_of(settings.strategy)
    with strategies.stopwatch(deadline - perf_counter()), trials_of("graph"):
        race: Race[str] = Race(_Arguments(operands), metric, settings.site, deadline)  # type: ignore[arg-type]
        for name, plan in plans.items():
            if race.has_time_for(plan.seconds):
                race.enter(name, partial(program, steps_of(planner, plan)))
        race.run(on_round=lambda done: progress(_FINAL_PLAN + done * (1 - _FINAL_PLAN)))
    results, record = race.results(), planner.record
    if PLANNED in results:
        unit, threads = measuring.unit_of(metric, settings.site.kind), settings.threads
        rows: list[Any] = [
            Measurement(
                metric,
                name,
                threads,
                planner.code,
                *sample,
                unit,
                1.0,
                " ".join(map(str, plans[name].modes)),
                record.now(),
            )
            for name, sample in results.items()
        ]
        order = sorted(results, key=lambda name: results[name].score)
        store.save(
            record, [*rows, Ranking(metric, tuple((name, threads) for name in order), record.now())]
        )
    store.reconsider()
