"""Lists the layouts that a step can run in, each with the time of its best kernel on this device.

A family is one of the three usual layouts: channels first, channels last or blocked.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import product
from statistics import fmean, geometric_mean
from typing import NamedTuple

from kernelwise.codegen.targets import channel_block
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.settings import Settings
from kernelwise.graph.layout import step_layouts
from kernelwise.graph.layout.apply_layouts import conversions
from kernelwise.graph.layout.axis_labels import StepLabels
from kernelwise.graph.layout.memory_order import Labels, MemoryOrder, reorder_view
from kernelwise.graph.layout.step_layouts import AS_WRITTEN, LayoutPair, Orders
from kernelwise.graph.lower.step_tasks import task_of
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import View
from kernelwise.tuning.select.candidate_table import CandidateTable
from kernelwise.tuning.task import Task

FAMILIES = ("channels first", "channels last", "blocked")
NO_KERNEL_SECONDS = 1e6  # finite, so that if nothing can run, the step itself reports why
_MIN_GAIN = 1.005  # a layout other than the written one must gain this much


class Cost(NamedTuple):
    seconds: float
    predicted: float | None  # what the model says, if `seconds` is a measurement


class LayoutOption(NamedTuple):
    pair: LayoutPair
    families: frozenset[str] = frozenset()  # the single-layout plans that may include it
    pure: frozenset[str] = frozenset()  # the families whose layout it both reads and writes
    orders: Orders = ()
    seconds: float = 0
    is_guess: bool = False  # no kernel has been asked for its time


def _geometry(view: View) -> Hashable:
    """Everything about a view except the identity of its buffer."""
    buffer, *within = view
    whole = buffer.operand
    return buffer.role, whole.shape, whole.strides, whole.kind, *within


def _access_pattern(view: View) -> Hashable:
    """What a kernel's time depends on, which is not where in its buffer the view lies."""
    strides = tuple([s if n > 1 else 0 for n, s in zip(view.shape, view.strides, strict=True)])
    constant, aligned = view.buffer.role == "constant", view.offset % 16 == 0
    return constant, view.buffer.operand.kind, view.dtype, view.shape, strides, aligned


def family_layouts(labels: Labels) -> dict[str, Layout]:
    batch, spatial = "N" * ("N" in labels), step_layouts.spatial_labels(labels)
    names = f"{batch}C{spatial}", f"{batch}{spatial}C", f"{batch}C{spatial}{channel_block()}c"
    return dict(zip(FAMILIES, map(Layout, names), strict=True))


def cost_of(task: Task, settings: Settings) -> Cost:
    if not (best := CandidateTable(task, settings).best()):
        return Cost(NO_KERNEL_SECONDS, None)
    return Cost(best.expected, None if best.expected == best.predicted else best.predicted)


def calibrate(costs: Sequence[Cost]) -> list[float]:
    """Scales the predicted times of a step by the model's mean error on its measured ones."""
    errors = [seconds / predicted for seconds, predicted in costs if predicted and seconds]
    error = geometric_mean(errors or [1])
    return [seconds * (1 if predicted else error) for seconds, predicted in costs]


class CostCache:
    """Caches the costs of steps while one graph is planned, since a network repeats its layers."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._costs: dict[Hashable, Cost] = {}
        self._options: dict[Hashable, list[LayoutOption]] = {}

    def cost(self, step: Step) -> Cost:
        signature = step.op, step.computation, *map(_access_pattern, step.views)
        if signature not in self._costs:
            self._costs[signature] = cost_of(task_of(step, self._settings), self._settings)
        return self._costs[signature]

    def conversion(self, view: View, old: MemoryOrder | None, new: MemoryOrder | None) -> float:
        return sum(self.cost(step).seconds for step, *_ in conversions(view, old, new))

    def _offers(self, step: Step, labels: Labels, extra: list[Layout]) -> Iterator[LayoutOption]:
        named, hinted = family_layouts(labels), (step_layouts.relabel(e, labels) for e in extra)
        layouts = [*named.values(), *filter(None, hinted), None]
        # A user's kernel is promised the layout that it is registered for, on both sides.
        alike = step.op.has_user_kernels(self._settings.registry)
        takes_argument = any(view.buffer.role == "input" for view in step.inputs)
        gives_result = step.output.buffer.role == "result"
        yield LayoutOption(AS_WRITTEN)
        for read, write in product(layouts, layouts):
            families = frozenset(name for name, layout in named.items() if layout == read)
            if read == write:
                yield LayoutOption(LayoutPair(read, write), families, families)
            elif not alike:
                families = families if gives_result and write is None else frozenset()
                yield LayoutOption(LayoutPair(read, write), families)
            if takes_argument and not alike:
                yield LayoutOption(LayoutPair(read, write, direct=True), families)

    def options(
        self,
        step: Step,
        labels: StepLabels | None,
        hint: LayoutPair | None,
        extra: list[Layout],
        guess: bool = False,
    ) -> list[LayoutOption]:
        """`extra` are layouts to try beside the usual ones.

        With `guess`, changing the layout within a step is not priced, but guessed.
        """
        guess = guess and all(view.buffer.role in ("temporary", "constant") for view in step.views)
        signature = step.op, step.computation, *map(_geometry, step.views), labels, hint, guess
        if signature not in self._options:
            offered = [LayoutOption(hint or AS_WRITTEN, frozenset(FAMILIES), frozenset(FAMILIES))]
            if hint is None and labels is not None and labels[0] is not None:
                offered = list(self._offers(step, labels[0], extra))
            self._options[signature] = self._with_costs(step, labels, offered, guess)
        return self._options[signature]

    def _with_costs(
        self, step: Step, labels: StepLabels | None, offered: list[LayoutOption], guess: bool
    ) -> list[LayoutOption]:
        """Drops the options that cannot run, and merges those that need the same memory orders."""
        users = step.op.has_user_kernels(self._settings.registry)
        distinct: dict[Hashable, LayoutOption] = {}
        for pair, families, pure, *_ in offered:
            if (orders := step_layouts.orders_for(step, labels, pair)) is not None:
                key: Hashable = (orders, pair.write if users else None)
                old = distinct.get(key, LayoutOption(pair, orders=orders))
                distinct[key] = old._replace(families=old.families | families, pure=old.pure | pure)
        if len(distinct) == 1:
            return list(distinct.values())
        costs = {}
        for key, option in distinct.items():
            if not guess or option.pure or option.pair.read == option.pair.write:
                views = [*map(reorder_view, step.views, option.orders)]
                costs[key] = self.cost(step_layouts.with_layout(step, labels, option.pair, views))
        known = dict(zip(costs, calibrate([*costs.values()]), strict=True))
        priced = [(distinct[key].orders, seconds) for key, seconds in known.items()]

        def guessed(orders: Orders) -> float:
            """The mean of the times in the layout that is read and in the one that is written."""
            alike = ([s for own, s in priced if own[at] == orders[at]] for at in (0, -1))
            return fmean(min(times or known.values()) for times in alike) * _MIN_GAIN

        return [
            option._replace(
                seconds=(known[key] if key in known else guessed(option.orders))
                * (1 if option.pair == AS_WRITTEN else _MIN_GAIN),
                is_guess=key not in known,
            )
            for key, option in distinct.items()
        ]
