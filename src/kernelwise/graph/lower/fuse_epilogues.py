"""Fuses a sweep into the call before it as an epilogue, or into the one after it as a prologue."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from math import prod

from kernelwise.core import settings
from kernelwise.core.arrays import dtypes, shapes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import same
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer, View
from kernelwise.ops import terms
from kernelwise.ops.definition import Op
from kernelwise.ops.sweeps import instruction_count

# An epilogue is compiled once for each vector of a tile, and each operand takes address registers.
_MAX_INSTRUCTIONS = 80
_MAX_VIEWS = 6
# With fewer lanes than this, a long epilogue is faster as a sweep with full vectors.
_NARROW, _MAX_NARROW_INSTRUCTIONS = 4, 16


def _is_fusable_sweep(step: Step) -> bool:
    return step.expr is not None and len(step.inputs) <= _MAX_VIEWS and _is_short(step.expr)


@lru_cache(maxsize=4096)
def _is_short(expr: Expr) -> bool:
    return instruction_count(expr) <= _MAX_INSTRUCTIONS and _is_real_and_safe(expr)


def _is_real_and_safe(expr: Expr) -> bool:
    """An expression that may raise an error needs a pass of its own."""
    real = all(node.dtype.kind != "c" for node in expr.nodes())
    return real and terms.negative_exponents(expr) is None


def can_be_prologue(expr: Expr, op: Op) -> bool:
    """Whether the op can compute the expression, however long that is."""
    info = dtypes.lookup(expr.dtype)
    plain = bool(info and info.builtin) and _is_real_and_safe(expr)
    return plain and op.takes_prologue and not must_run_alone(op)


def must_run_alone(op: Op) -> bool:
    """Users' kernels take no epilogue, and `validate` checks each op against its own bound."""
    current = settings.current()
    return current.validate or op.has_user_kernels(current.registry)


def _is_plain_call(step: Step) -> bool:
    if step.epilogue or step.prologue or len(step.outputs) > 1:
        return False
    infos = [dtypes.lookup(view.dtype) for view in step.inputs]
    real = all(info and info.builtin and info.dtype.kind != "c" for info in infos)
    return real and not must_run_alone(step.op)


def _matching_axes(read: View, written: View) -> list[int | None] | None:
    """The axis of `read` for each of `written`, if they differ only in their axis order."""
    if read.dtype != written.dtype or not same(read.offset, written.offset) or 0 in read.shape:
        return None
    unmatched = {
        axis: pair
        for axis, pair in enumerate(zip(read.shape, read.strides, strict=True))
        if pair[0] != 1
    }
    found: list[int | None] = []
    for pair in zip(written.shape, written.strides, strict=True):
        axis = next((axis for axis, other in unmatched.items() if same(pair, other)), None)
        if axis is not None:
            del unmatched[axis]
        elif pair[0] != 1:
            return None
        found.append(axis)
    return None if unmatched else found


def _in_shape_of(call: Step, sweep: Step) -> Step:
    """The sweep over the call's shape, if it reads the result with its rows split or merged.

    A call that states a layout is left out, since the planner could then not reorder its result.
    """
    shape, old, roles = call.output.shape, sweep.output.shape, call.axis_roles
    if len(shape) == len(old) or (roles and roles.layout) or not same(shape[-1:], old[-1:]):
        return sweep
    if not same(prod(shape), prod(old)):
        return sweep
    views = []
    for view in sweep.views:
        if (strides := shapes.reshaped_strides(view.shape, view.strides, shape)) is None:
            return sweep
        views.append(view._replace(shape=shape, strides=strides))
    return sweep._replace(inputs=tuple(views[:-1]), outputs=(views[-1],))


def _with_epilogue(call: Step, sweep: Step) -> Step | None:
    reads = [view for view in sweep.inputs if view.buffer is call.output.buffer]
    axes = _matching_axes(reads[0], call.output) if len(set(reads)) == 1 else None
    if axes is None or sweep.expr is None:
        return None
    narrow = call.op.epilogue_lanes(call.call.problem) < _NARROW
    if narrow and instruction_count(sweep.expr) > _MAX_NARROW_INSTRUCTIONS:
        return None
    others = [view for view in sweep.inputs if view != reads[0]]
    numbers = [[reads[0], *others].index(view) for view in sweep.inputs]
    expr = sweep.expr.renumbered(numbers)
    *extra, output = (view.transposed(axes) for view in (*others, sweep.output))
    return Step((*call.inputs, *extra), (output,), (*call.origins, *sweep.origins), epilogue=expr)


def _with_prologue(sweep: Step, call: Step) -> Step | None:
    axes = _matching_axes(sweep.output, call.inputs[0])
    if axes is None or not sweep.inputs:
        return None
    inputs = tuple(view.transposed(axes) for view in sweep.inputs)
    return Step(inputs, call.outputs, (*call.origins, *sweep.origins), prologue=sweep.expr)


def fuse_epilogues(steps: Sequence[Step]) -> list[Step]:
    """Two steps merge if no other uses the buffer between them. They run when the later one did."""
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
            if _is_fusable_sweep(step) and before.op.takes_epilogue and _is_plain_call(before):
                merged = _with_epilogue(before, step)
                merged = merged or _with_epilogue(before, _in_shape_of(before, step))
            elif _is_fusable_sweep(before) and step.op.takes_prologue and _is_plain_call(step):
                merged = _with_prologue(before, step)
            if merged is not None:
                del done[earlier]
                step = merged
                break
        done[time] = step
    return list(done.values())
