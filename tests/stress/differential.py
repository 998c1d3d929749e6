"""Runs random cases on random candidates, thread counts and layouts, and compares with NumPy."""

import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from unittest import mock
from zlib import crc32

import numpy as np
from stress import graph_cases, op_cases
from stress.drawing import Draw, Form

import kernelwise as kw
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Operand
from kernelwise.graph.layout import layout_problem
from kernelwise.testing.guard_pages import Guarded, Placement
from kernelwise.tuning.measure import runners
from kernelwise.tuning.select import candidates, strategies
from kernelwise.tuning.store import record_files

# A seed picks one of these, and runs so many cases of one pattern. Ten seeds make 250 cases.
FAMILIES = (
    (op_cases.elementwise, 60),
    (graph_cases.graphs, 5),
    (op_cases.windows, 20),
    (op_cases.copies, 50),
    (graph_cases.graphs, 5),
    (op_cases.windows, 20),
    (op_cases.products, 30),
    (graph_cases.graphs, 5),
    (op_cases.windows, 20),
    (op_cases.reductions, 35),
)
# Few problems suit these, so they are usually taken where they may run.
_RARE = (
    "simd_winograd",
    "simd_sliding",
    "simd_indirect",
    "simd_terms",
    "simd_channels",
    "simd_planes",
    "simd_narrow",
)
_HINTED = ("convolution", "pooling", "normalization", "elementwise", "reduction", "max_pool")


def _against_a_guard_page(extra):
    """A constant's copy, or a workspace of NaN. Both stay aligned to a cache line."""
    size = extra if isinstance(extra, int) else extra.nbytes
    memory = Guarded(Placement.END, Operand(np.dtype("u1"), (size + -size % 64,))).array
    memory[...] = 255
    if isinstance(extra, int):
        return memory
    copy = np.ndarray(extra.shape, extra.dtype, memory, 0, extra.strides)
    copy[...] = extra
    return copy


def _guarded_plan(task, contender, make=runners.native_plan):
    """Packed weights, workspaces and a lone thread's scratch end at guard pages too."""
    if (plan := make(task, contender)) is None:
        return None
    extras, launches = list(plan.extras), []
    for launch in plan.launches:
        if launch.scratch and launch.threads == 1:
            extras.append(launch.scratch)
            place = len(task.problem.inputs) + len(extras), 0
            launch = launch._replace(places=(*launch.places, place), scratch=0)
        launches.append(launch)
    return Plan(tuple(launches), tuple(map(_against_a_guard_page, extras)))


@contextmanager
def _choosing_at_random(seed, draw, served):
    """A pattern's sizes mostly get the same kernels, so that they are compiled once."""

    def rank(*traits):
        return crc32(repr((seed, *traits)).encode()) * 2654435761 % 2**32

    def choose(task, settings, values, deadline=None):
        op, problem, _ = task
        listed = candidates.list_candidates(op, problem, settings)
        eligible = [each for each in listed if each.kernel and not each.rejected]
        if problem.inputs[0].dtype.itemsize < 4:  # Winograd's error would decide ties in rounding
            eligible = [each for each in eligible if each.key.variant != "simd_winograd"]
        step = op.name, len(problem.inputs)
        if rank("rare") // 7 % 2:
            eligible = [each for each in eligible if each.key.variant in _RARE] or eligible
        chosen = min(
            eligible or [each for each in listed if not each.kernel],
            key=lambda each: (rank(step, each.key.variant), rank(step, each.key.identifier)),
        )
        served[chosen.key.variant] += 1
        return chosen._replace(threads=draw.one(1, 1, 2, 3)) if chosen.compiles else chosen

    def any_layouts(problem):
        return problem.plan_for(
            [rank(n) // 7 % len(each) for n, each in enumerate(problem._options)]
        )

    best = any_layouts if rank("modes") // 7 % 3 else layout_problem.LayoutProblem.best
    with (
        mock.patch.object(strategies, "choose", choose),
        mock.patch.object(strategies, "is_adaptive", lambda settings: False),
        mock.patch.object(runners, "native_plan", _guarded_plan),
        mock.patch.object(layout_problem.LayoutProblem, "best", best),
    ):
        record_files.invalidate_choices()
        try:
            yield
        finally:
            record_files.invalidate_choices()


def _settings(pattern):
    hints = [
        kw.LayoutHint(
            pattern.choice(_HINTED), op_cases.any_layout(pattern, pattern.one(3, 4, 4, 5))
        )
        for _ in range(pattern.one(0, 0, 2, 5))
    ]
    return kw.config(layout_hints=hints, auto_layout=pattern.chance(0.9))


def _compare(result, expected, error):
    result, expected = np.asarray(result), np.asarray(expected)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    right = result == expected
    if not right.all():
        result, expected = result.astype("f8"), expected.astype("f8")
        right |= np.isnan(result) & np.isnan(expected)
        if np.any(error):
            right |= abs(result - expected) <= error
    assert right.all(), f"{(~right).sum()} wrong of {right.shape}, first {np.argwhere(~right)[0]}"


def _check(case, draw, out_seed):
    arrays = [each.array for each in case.inputs]
    before, guarded = [x.tobytes() for x in arrays], list(case.inputs)
    several = isinstance(case.expected, tuple)
    if several or out_seed is None:
        result = case.function(*arrays)
    else:
        form, wanted = Form(Draw(out_seed), case.expected.ndim), case.expected
        if out_seed // 10 % 3 or (arrays[0].dtype, arrays[0].shape) != (wanted.dtype, wanted.shape):
            guarded.append(form.empty(draw, wanted.dtype, wanted.shape))
            out = guarded[-1].array
        else:  # in place
            out, before[0] = arrays[0], None
        result = case.function(*arrays, out=out)
        assert result is out
    pairs = zip(result, case.expected, strict=True) if several else [(result, case.expected)]
    for each, expected in pairs:
        _compare(each, expected, case.error)
    for x, old in zip(arrays, before, strict=True):
        assert old in (None, x.tobytes()), "an input was changed"
    assert all(each.margins_intact for each in guarded), "memory beside an array was written"


def run_seed(seed, cases, served):
    """Counts the cases that pass by family, and the steps that are planned by variant."""
    family, count = FAMILIES[seed % len(FAMILIES)]
    pattern, draw = Draw(seed), Draw(-seed - 1)
    make = family(pattern)
    out_seed = seed if pattern.chance(0.6) else None
    with (
        _settings(pattern),
        _choosing_at_random(seed, draw, served),
        warnings.catch_warnings(),
        np.errstate(all="ignore"),
    ):
        warnings.filterwarnings("ignore", ".*LayoutHint.* is not followed")
        for _ in range(count):
            _check(make(draw), draw, out_seed)
            cases[family.__name__] += 1


def run(seeds):
    """Goes on after a failure. A crash's seed is the last one printed."""
    cases, served, failed = Counter(), Counter(), []
    for seed in seeds:
        print(f"seed {seed}", end="\r", flush=True)
        try:
            run_seed(seed, cases, served)
        except Exception:
            failed.append(seed)
            print(f"\nseed {seed} failed:", traceback.format_exc(-3))
    print(f"\n{cases.total()} cases passed: {dict(cases)}\nsteps by variant: {dict(served)}")
    assert not failed, f"these seeds failed: {failed}"
