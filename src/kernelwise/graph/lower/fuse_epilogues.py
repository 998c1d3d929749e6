"""Takes sweeps into the kernels beside them: after a product, or before a reduction."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from kernelwise.core import settings
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer, View
from kernelwise.ops import terms
from kernelwise.ops.convolutions import Conv
from kernelwise.ops.products import SumOfProducts
from kernelwise.ops.reductions import Reduce
from kernelwise.ops.sweeps import instruction_count

# An epilogue is compiled once for each vector of a tile, and each operand takes address registers.
_MAX_INSTRUCTIONS = 80
_MAX_VIEWS = 6
# Below so many lanes, a long epilogue is faster as a sweep with full vectors.
_NARROW, _MAX_NARROW_INSTRUCTIONS = 4, 16


def _is_light(step: Step) -> bool:
    """Whether it is a sweep that another kernel can do. One that may raise needs its own pass."""
    return step.expr is not None and len(step.inputs) <= _MAX_VIEWS and _is_brief(step.expr)


@lru_cache(maxsize=4096)
def _is_brief(expr: Expr) -> bool:
    return instruction_count(expr) <= _MAX_INSTRUCTIONS and _is_real_and_safe(expr)


def _is_real_and_safe(expr: Expr) -> bool:
    real = all(node.dtype.kind != "c" for node in expr.nodes())
    return real and terms.negative_exponents(expr) is None


def can_be_prologue(expr: Expr, reduction: str) -> bool:
    """Whatever its length."""
    info = dtypes.lookup(expr.dtype)
    return bool(info and info.builtin) and _is_real_and_safe(expr) and not keeps_apart(reduction)


def keeps_apart(op: str) -> bool:
    """Users' kernels take no epilogue, and `validate` checks each op against its own bound."""
    current = settings.current()
    return current.validate or current.registry.has_user_kernels(op)


def _is_plain_call(step: Step, kind: type) -> bool:
    if not isinstance(step.op, kind) or step.epilogue is not None or step.prologue is not None:
        return False
    infos = [dtypes.lookup(view.dtype) for view in step.inputs]
    real = all(info and info.builtin and info.dtype.kind != "c" for info in infos)
    return real and not keeps_apart(step.op.name)


def _axes_onto(read: View, written: View) -> list[int | None] | None:
    """The axis of `read` for each of `written`, if they differ only in their axis order."""
    axes = {
        (n, stride): axis
        for axis, (n, stride) in enumerate(zip(read.shape, read.strides, strict=True))
        if n != 1
    }
    found = [axes.get(pair) for pair in zip(written.shape, written.strides, strict=True)]
    lengths = [sorted(n for n in view.shape if n != 1) for view in (read, written)]
    matched = all(axis is not None or n == 1 for axis, n in zip(found, written.shape, strict=True))
    same = (read.offset, read.dtype) == (written.offset, written.dtype) and 0 not in read.shape
    return found if same and matched and lengths[0] == lengths[1] else None


def _is_narrow(step: Step) -> bool:
    """Whether it is a convolution with too few results in each pixel to fill a vector."""
    if not isinstance(op := step.op, Conv):
        return False
    weight, groups = step.inputs[1].shape, step.call.options["groups"]
    return bool((weight[1] * groups if op.transposed else weight[0]) < _NARROW)


def _with_epilogue(call: Step, sweep: Step) -> Step | None:
    reads = [view for view in sweep.inputs if view.buffer is call.output.buffer]
    axes = _axes_onto(reads[0], call.output) if len(set(reads)) == 1 else None
    if axes is None or sweep.expr is None:
        return None
    if _is_narrow(call) and instruction_count(sweep.expr) > _MAX_NARROW_INSTRUCTIONS:
        return None
    others = [view for view in sweep.inputs if view != reads[0]]
    numbers = [[reads[0], *others].index(view) for view in sweep.inputs]
    expr = sweep.expr.renumbered(numbers)
    *extra, output = (view.transposed(axes) for view in (*others, sweep.output))
    return Step((*call.inputs, *extra), output, (*call.origins, *sweep.origins), epilogue=expr)


def _with_prologue(sweep: Step, call: Step) -> Step | None:
    axes = _axes_onto(sweep.output, call.inputs[0])
    if axes is None or not sweep.inputs:
        return None
    inputs = tuple(view.transposed(axes) for view in sweep.inputs)
    return Step(inputs, call.output, (*call.origins, *sweep.origins), prologue=sweep.expr)


def absorbed(steps: Sequence[Step]) -> list[Step]:
    """Two steps merge, in the later one's place, if nothing else uses the buffer between them."""
    users: dict[Buffer, set[int]] = defaultdict(set)
    for time, step in enumerate(steps):
        for view in step.views:
            users[view.buffer].add(time)

    done: dict[int, Step] = {}
    for time, step in enumerate(steps):
        private = {
            min(users[v.buffer])
            for v in step.inputs
            if v.buffer.role == "temporary" and len(users[v.buffer]) == 2
        }
        for earlier in sorted(private & done.keys(), reverse=True):
            before, merged = done[earlier], None
            if _is_light(step) and _is_plain_call(before, SumOfProducts):
                merged = _with_epilogue(before, step)
            elif _is_light(before) and _is_plain_call(step, Reduce):
                merged = _with_prologue(before, step)
            if merged is not None:
                del done[earlier]
                step = merged
                break
        done[time] = step
    return list(done.values())
