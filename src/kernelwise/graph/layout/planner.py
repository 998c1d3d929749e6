"""Picks a graph's layouts: a tuned plan, one cached for a similar size, or a newly solved one."""

from collections.abc import Container, Hashable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple

from kernelwise.core.arrays.layout_hint import LayoutHint
from kernelwise.core.kernels.kernel import Kernel
from kernelwise.core.settings import Settings
from kernelwise.core.system import digests
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.core.system.locks import cached_property
from kernelwise.graph.layout import layout_hints, step_layouts
from kernelwise.graph.layout.apply_layouts import LaidOutStep, apply_layouts
from kernelwise.graph.layout.axis_labels import label_axes
from kernelwise.graph.layout.layout_costs import CostCache, LayoutOption
from kernelwise.graph.layout.layout_problem import LayoutPlan, LayoutProblem
from kernelwise.graph.layout.step_layouts import AS_WRITTEN, LayoutPair
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer
from kernelwise.ops.definition import ProblemKey, moving_strides, stride_pattern
from kernelwise.tuning.measure.race import metric_of
from kernelwise.tuning.measure.runners import in_tuning_run
from kernelwise.tuning.select import candidate_table, candidates
from kernelwise.tuning.store import record_files
from kernelwise.tuning.store.records import Record, RecordKey, distance

# Timings of whole plans are stored under this op name. In each `Measurement`, `kernel` holds the
# plan's name and `problem` lists its layouts.
RECORD_OP = "graph"
PLANNED = "planned"  # the plan that is cheapest by its steps' costs
_NEAR = 3  # A plan is reused for input sizes within this many doublings of its own.
_MAX_SIZES = 256


class Decision(NamedTuple):
    layouts: tuple[LayoutPair, ...]
    method: str
    size: tuple[int, ...]  # the input size that it was found for
    search_seconds: float = 0


_decisions: BoundedCache[Hashable, dict[tuple[int, ...], Decision]] = BoundedCache(256)
_attempted: BoundedCache[Hashable, bool] = BoundedCache(4096)


class Planner:
    def __init__(self, steps: Sequence[Step], settings: Settings) -> None:
        self.steps, self.settings = steps, settings
        hints = settings.layout_hints
        layout_hints.require_known_targets(hints)
        self.step_labels = label_axes(steps, layout_hints.target_matmuls(hints))
        self.ignored_hints: list[str] = []
        self._hinted = [self._hinted_layout(n, hints) if hints else None for n in range(len(steps))]
        spatial = any(own and step_layouts.spatial_labels(own[0] or ()) for own in self.step_labels)
        self.has_choices = settings.auto_layout and (spatial or any(self._hinted))
        self.layouts: Sequence[LayoutPair] = [AS_WRITTEN] * len(steps)  # as last planned
        self.search_seconds = 0.0  # how long the search for the plan took; 0 if it was stored

    def _hinted_layout(self, number: int, hints: Sequence[LayoutHint]) -> LayoutPair | None:
        step, step_labels = self.steps[number], self.step_labels[number]
        for hint in layout_hints.hints_for(step, step_labels, hints):
            pair: LayoutPair | str = "auto_layout is off"
            if self.settings.auto_layout:
                pair = layout_hints.hinted_layout(step, step_labels, hint.layout)
            if isinstance(pair, LayoutPair):
                return pair
            where = f"{step.names[0]} to {step.output.operand}"
            self.ignored_hints.append(f"{hint!r} is not followed for {where}: {pair}")
        return None

    @cached_property
    def _structure(self) -> Hashable:
        """The graph without the sizes of its activations. Its repr names the stored record."""
        numbers: dict[Buffer, int] = {}

        def of_step(step: Step) -> Hashable:
            views = [
                (view.dtype, view.buffer.operand.shape)
                if view.buffer.role == "constant"
                else (view.dtype, numbers.setdefault(view.buffer, len(numbers)))
                for view in step.views
            ]
            return step.op.name, *step.computation, *views

        listed = tuple(map(of_step, self.steps))
        ends = [buffer.operand for buffer in numbers if buffer.role != "temporary"]
        orders = tuple(stride_pattern(moving_strides(end), end.dtype.itemsize) for end in ends)
        labels = tuple(self.step_labels)
        return listed, labels, orders, tuple(self._hinted), self.settings.data_hints

    @cached_property
    def _extents(self) -> tuple[int, ...]:
        buffers = dict.fromkeys(view.buffer for step in self.steps for view in step.inputs)
        inputs = [buffer for buffer in buffers if buffer.role == "input"]
        return tuple(n for buffer in inputs for n in buffer.operand.shape)

    @cached_property
    def _kernels(self) -> tuple[Kernel, ...]:
        ops = sorted({step.op.name for step in self.steps})
        listed = (kernel for op in ops for kernel in self.settings.registry.kernels_for(op))
        return tuple(
            kernel for kernel in listed if candidates.usable_in_graph(kernel, self.settings)
        )

    @cached_property
    def code(self) -> str:
        """A digest of the usable kernels. A stored plan is valid only while this is unchanged."""
        versions = [(kernel.key.identifier, kernel.code) for kernel in self._kernels]
        return digests.of_text(repr((versions, self.settings.kernel)))

    @cached_property
    def record(self) -> Record:
        kind, size = digests.of_text(repr(self._structure)), ProblemKey((), self._extents).bucket
        site = self.settings.site
        threads = site.threads(self.settings.threads)
        return record_files.load(RecordKey(site.fingerprint, RECORD_OP, kind, threads, size))

    def _winner(self, record: Record) -> Decision | None:
        metric = metric_of(self.settings.strategy)
        for name in record.order(metric)[:1]:
            won = record.measurements.get((metric, *name))
            with suppress(ValueError):
                if won and won.code == self.code:
                    chosen = tuple(map(LayoutPair.parse, won.problem.split()))
                    which = "cheapest" if won.kernel == PLANNED else won.kernel
                    method = f"the {which} plan, which won when whole plans were timed"
                    return Decision(chosen, method, record.key.size)
        return None

    def wants_tuning(self) -> bool:
        """Whether to tune now: the strategy measures on first use, and no timed plan is stored.

        It notes the attempt, so asking again returns False.
        """
        settings = self.settings
        if (
            not self.has_choices
            or settings.frozen
            or settings.strategy == "adaptive"
            or in_tuning_run()
        ):
            return False
        attempt = self.record, self.code, settings.strategy, settings.budget
        if self._winner(self.record) or _attempted.get(attempt) or settings.site.capturing():
            return False
        return _attempted.put(attempt, True)

    def _stored(self) -> Decision | None:
        key = self.record.key
        near = (r for r in record_files.neighbours(key) if distance(r.key.size, key.size) <= _NEAR)
        return self._winner(self.record) or next(filter(None, map(self._winner, near)), None)

    def _options(self, cache: CostCache, guessed: Container[int] = ()) -> list[list[LayoutOption]]:
        extra = [hint.layout for hint in self.settings.layout_hints]
        each_step = enumerate(zip(self.steps, self.step_labels, self._hinted, strict=True))
        return [cache.options(*each, extra, number in guessed) for number, each in each_step]

    def layout_problem(self) -> LayoutProblem:
        """Builds the cost tables from the latest measurements and predictions."""
        cache = CostCache(self.settings)
        return LayoutProblem(self.steps, self._options(cache), cache)

    def _cheapest_plan(self) -> LayoutPlan:
        """Most options change the layout, and few are taken. So those are priced only if taken."""
        cache, guessed = CostCache(self.settings), set(range(len(self.steps)))
        while True:
            options = self._options(cache, guessed)
            plan = LayoutProblem(self.steps, options, cache).best()
            taken = {
                number
                for number, pair in enumerate(plan.layouts)
                if any(option.is_guess and option.pair == pair for option in options[number])
            }
            if not taken:
                return plan
            guessed -= taken

    def apply(self, layouts: Sequence[LayoutPair]) -> list[LaidOutStep] | None:
        return apply_layouts(self.steps, self.step_labels, layouts)

    def _solve(self, size: tuple[int, ...]) -> Decision:
        start = perf_counter()
        plan = self._cheapest_plan()
        method = "the cheapest plan by the steps' costs"
        if not plan.exact:
            method = "an approximate plan: the graph is too wide to solve exactly"
        return Decision(plan.layouts, method, size, perf_counter() - start)

    def plan(self) -> tuple[list[LaidOutStep], str | None]:
        """The steps to run, and how their layouts were found if there was any choice."""
        if not self.has_choices:
            return self.apply(self.layouts) or [], None
        key = (
            self._structure,
            self.settings,
            self._kernels,
            candidate_table.generation_without_races(),
        )
        known = _decisions.get(key) or _decisions.put(key, {})
        # With frozen choices, results must not depend on which size came first.
        frozen = self.settings.frozen
        size = self._extents if frozen else ProblemKey((), self._extents).bucket
        if (decision := known.get(size) or self._stored()) is None and not frozen:
            near = [each for each in list(known.values()) if distance(each.size, size) <= _NEAR]
            decision = min(near, key=lambda each: distance(each.size, size), default=None)
        laid_out = decision and self.apply(decision.layouts)
        if decision is None or laid_out is None:
            decision = self._solve(size)
            laid_out = self.apply(decision.layouts)
        if len(known) > _MAX_SIZES:
            known.clear()
        known[size], self.search_seconds = decision, decision.search_seconds
        self.layouts = decision.layouts
        return laid_out or [], decision.method
