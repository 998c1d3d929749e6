"""Chooses a problem's kernel by the cost model, once for all problems of a kind and size."""

from collections.abc import Hashable

from kernelwise.core.cache import BoundedCache
from kernelwise.core.problem import Problem
from kernelwise.core.settings import Settings
from kernelwise.ops.definition import Op
from kernelwise.tuning.candidates import Contender, contenders, no_kernel_error, rejection

_chosen: BoundedCache[Hashable, Contender] = BoundedCache(4096)


def choose(op: Op, problem: Problem, settings: Settings) -> Contender:
    profile = op.profile(problem)
    key = (
        settings,
        settings.registry._for_op(op.name),
        profile.pattern,
        profile.bucket,
        problem.in_place,
    )
    known = _chosen.get(key)
    if known is not None and (known.kernel is None or rejection(known.kernel, problem) is None):
        return known
    field = contenders(op, problem, settings)
    eligible = [contender for contender in field if contender.rejected is None]
    if not eligible:
        raise no_kernel_error(problem, field)
    return _chosen.put(
        key, min(eligible, key=lambda contender: contender.predicted or float("inf"))
    )
