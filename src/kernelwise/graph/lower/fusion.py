"""Lowers a graph to steps, each one pass over memory.

An elementwise value is not computed where it stands. It stays an expression over views of buffers,
through which transposes, slices and reshapes pass by changing the views, until something needs it
in memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from kernelwise.core import settings
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import example
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.traversal import topological_order
from kernelwise.graph.ir import nodes as ir
from kernelwise.graph.ir.nodes import Node
from kernelwise.graph.lower.eager_order import eager_orders
from kernelwise.graph.lower.fuse_epilogues import can_be_prologue, fuse_epilogues, must_run_alone
from kernelwise.graph.lower.readers import readers_of
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer, View, constant_buffer, new_buffer
from kernelwise.graph.passes.fold_affine import as_arithmetic
from kernelwise.ops.sweeps import instruction_count

# Beyond these a kernel spills its pointers and takes long to compile, so the chain is cut.
_MAX_VIEWS = 16
_MAX_INSTRUCTIONS = 600
# A broadcast that is only reduced is cut far later, since storing it may take more memory than
# there is. A launch can take 64 arrays.
_MAX_REDUCED_VIEWS = 56
_MAX_REDUCED_INSTRUCTIONS = 8000
# This many instructions take about as long as storing a vector and reading it back.
_CHEAP_INSTRUCTIONS = 16


class LazyValue(NamedTuple):
    """A value that is not in memory: input `i` of the expression is `views[i]`."""

    expr: Expr
    views: tuple[View, ...]
    origins: tuple[ir.Operation, ...] = ()  # the nodes that it computes, for reports to name

    @staticmethod
    def of(view: View) -> LazyValue:
        return LazyValue(Expr.input(0, view.dtype), (view,))


def _apply_map(node: ir.Map, args: Sequence[LazyValue]) -> LazyValue:
    views: dict[View, int] = {}
    exprs, origins = [], list[ir.Operation]()
    for arg in args:
        numbers = [views.setdefault(view.broadcast(node.shape), len(views)) for view in arg.views]
        exprs.append(arg.expr.renumbered(numbers))
        origins += arg.origins
    if node.name:
        origins.append(node)
    return LazyValue(node.expr.substitute(exprs), tuple(views), tuple(dict.fromkeys(origins)))


def _is_broadcast(value: LazyValue, node: Node) -> bool:
    """Whether it is at least twice as large as each array that it is made from."""
    sizes = (example(view.operand.distinct_bytes) // view.dtype.itemsize for view in value.views)
    return 0 < 2 * max(sizes, default=0) <= prod(example(node.shape))


def _follows_a_step(value: LazyValue) -> bool:
    """Whether it is computed from a step's result. Storing it as that step's epilogue is free."""
    return value.expr.op != "input" and any(v.buffer.role == "temporary" for v in value.views)


def _reshaped_results(results: dict[Node, Buffer]) -> dict[Node, Buffer]:
    """The values that a result only reshapes. Storing one in the result's place spares a copy.

    A value whose layout the planner may choose is left out, since that place has other axes.
    """
    places: dict[Node, Buffer] = {}
    for node, buffer in results.items():
        while isinstance(node, ir.Reshape) and buffer.operand.contiguous:
            node = node.args[0]
            has_layout = isinstance(node, ir.Call) and node.op.takes_layout
            if not has_layout and not isinstance(node, ir.Concatenate):
                places.setdefault(node, buffer)
    return places


class Lowering:
    def __init__(
        self,
        results: Sequence[Node],
        inputs: Sequence[Operand],
        out: Operand | None,
        keep_copies: bool,
    ) -> None:
        """With `keep_copies`, a `Copy` makes a call's input contiguous even if it need not be."""
        self._keep_copies = keep_copies
        self.steps: list[Step] = []
        self._inputs = [Buffer("input", operand, index) for index, operand in enumerate(inputs)]
        self._values: dict[Node, LazyValue] = {}
        nodes = topological_order(results)
        self._orders = eager_orders(nodes, inputs)
        self.results = [
            Buffer("result", out)
            if out
            else new_buffer("result", node.dtype, node.shape, self._orders[node])
            for node in results
        ]
        # A result that is computed by a step of its own is written straight to its place.
        self._result_buffers = dict(zip(results, self.results, strict=True))
        self._reshaped_results = _reshaped_results(self._result_buffers)
        self._readers = readers_of(nodes, results)
        self._concatenations: dict[Node, View] = {}
        self._later_results = {(n.args[0], n.index): n for n in nodes if type(n) is ir.LaterResult}
        self._written_parts: set[tuple[Node, int]] = set()
        # Whether a value may be stored in its part of a concatenation, and read from there before
        # the other parts are written. The layout planner assumes that this never happens.
        self._may_store_in_parts = not settings.current().layout_hints and not any(
            isinstance(node, ir.Call) and node.op.takes_layout for node in nodes
        )
        for node in nodes:
            self._values[node] = self._lower(node)
            if node in self._readers.shared and self._is_worth_storing(node):
                self._materialise(node)
        for node, buffer in zip(results, self.results, strict=True):
            value = self._values[node]
            if value.expr.op != "input" or value.views[value.expr.value].buffer is not buffer:
                self._write(value, buffer.whole)
        self.steps = fuse_epilogues(self.steps)

    def _is_reduced_broadcast(self, node: Node, value: LazyValue) -> bool:
        return node in self._readers.only_reduced and _is_broadcast(value, node)

    def _is_worth_storing(self, shared: Node) -> bool:
        """Whether storing the value beats computing it again for each reader."""
        value = self._values[shared]
        if self._is_reduced_broadcast(shared, value):
            return False
        has_a_place = shared in self._result_buffers or shared in self._readers.parts
        if has_a_place or _follows_a_step(value):
            return True
        return (
            prod(example(shared.shape)) > 1 and instruction_count(value.expr) > _CHEAP_INSTRUCTIONS
        )

    def _write(self, value: LazyValue, output: View) -> None:
        self.steps.append(Step(value.views, (output,), value.origins, value.expr))

    def _place_for(self, node: Node, order: list[int] | None) -> View:
        result = self._result_buffers.get(node)
        if result is not None and (order is not None or result.operand.contiguous):
            return result.whole
        if order is None and (result := self._reshaped_results.get(node)):
            return View(result, 0, node.dtype, node.shape, Operand(node.dtype, node.shape).strides)
        if (
            order is None
            and isinstance(node, ir.Map)
            and (part := self._place_in_concatenation(node))
        ):
            return part
        return new_buffer("temporary", node.dtype, node.shape, order).whole

    def _concatenation(self, node: Node) -> View:
        if node not in self._concatenations:
            self._concatenations[node] = self._place_for(node, self._orders[node])
        return self._concatenations[node]

    def _place_in_concatenation(self, node: Node) -> View | None:
        """The value's place in a concatenation, if its other readers can read it there."""
        if not self._may_store_in_parts or node not in self._readers.parts:
            return None
        whole, number, start = self._readers.parts[node]
        extent = whole.args[number].shape[whole.axis]
        part = self._concatenation(whole).part(whole.axis, start, extent)
        if not part.operand.contiguous:
            return None
        self._written_parts.add((whole, number))
        return part._replace(shape=node.shape, strides=Operand(node.dtype, node.shape).strides)

    def _materialise(self, node: Node, contiguous: bool = False) -> View:
        value = self._values[node]
        if value.expr.op == "input":
            view: View = value.views[value.expr.value]
            contiguous |= self._keep_copies and isinstance(node, ir.Copy)
            # Only sweeps can read a Python scalar as an array, so it is copied to a buffer.
            if view.buffer.operand.scalar is None and (not contiguous or view.operand.contiguous):
                return view
        view = self._place_for(node, None if contiguous else self._orders[node])
        self._write(value, view)
        self._values[node] = LazyValue.of(view)
        return view

    def _lower(self, node: Node) -> LazyValue:
        match node:
            case ir.Input():
                return LazyValue.of(self._inputs[node.index].whole)
            case ir.Constant():
                return LazyValue.of(constant_buffer(node.array).whole)
            case ir.SizeArray():
                words = Buffer("sizes", Operand(dtypes.int64, node.shape), sizes=node.sizes)
                return LazyValue(Expr.input(0, dtypes.int64).cast(node.dtype), (words.whole,))
            case ir.Map():
                return self._lower_map(node)
            case ir.Reindex():
                return self._lower_reindex(node)
            case ir.Reinterpret():
                view = self._materialise(node.args[0], contiguous=True)
                strides = Operand(node.dtype, node.shape).strides
                return LazyValue.of(View(view.buffer, view.offset, node.dtype, node.shape, strides))
            case ir.Copy():
                value = self._values[node.args[0]]
                return value._replace(origins=(*value.origins, node))
            case ir.Concatenate():
                return self._lower_concatenate(node)
            case ir.Call():
                return self._lower_as_arithmetic(node) or self._lower_call(node)
        return self._values[node]  # a call's second or later output, set by `_lower_call`

    def _lower_map(self, node: ir.Map) -> LazyValue:
        value = _apply_map(node, [self._values[arg] for arg in node.args])
        views, instructions = len(value.views), instruction_count(value.expr)
        if (views <= _MAX_VIEWS and instructions <= _MAX_INSTRUCTIONS) or (
            views <= _MAX_REDUCED_VIEWS
            and instructions <= _MAX_REDUCED_INSTRUCTIONS
            and self._is_reduced_broadcast(node, value)
        ):
            return value
        return _apply_map(node, [LazyValue.of(self._materialise(arg)) for arg in node.args])

    def _lower_reindex(self, node: ir.Reindex) -> LazyValue:
        value = self._values[node.args[0]]
        views = tuple(filter(None, (view.reindex(node) for view in value.views)))
        if len(views) == len(value.views):
            return value._replace(views=views)
        view = self._materialise(node.args[0], contiguous=True).reindex(node)
        assert view is not None
        return LazyValue.of(view)

    def _lower_concatenate(self, node: ir.Concatenate) -> LazyValue:
        whole, start = self._concatenation(node), 0
        for number, arg in enumerate(node.args):
            value = self._values[arg]
            part = whole.part(node.axis, start, arg.shape[node.axis])
            if (node, number) not in self._written_parts:
                self._write(value._replace(origins=(*value.origins, node)), part)
            start += arg.shape[node.axis]
        return LazyValue.of(whole)

    def _lower_call(self, node: ir.Call) -> LazyValue:
        outputs, first = [self._place_for(node, self._orders[node])], self._values[node.args[0]]
        for index, output in enumerate(node.problem.later_outputs, start=1):
            # A result that nothing reads has no node, but the kernel still writes it.
            later = self._later_results.get((node, index)) or Node(output.shape, output.dtype, ())
            outputs.append(self._place_for(later, None))
            self._values[later] = LazyValue.of(outputs[-1])
        reduced = first.expr.op != "input" and self._is_reduced_broadcast(node.args[0], first)
        if reduced and can_be_prologue(first.expr, node.op):
            step = Step(first.views, tuple(outputs), (node, *first.origins), prologue=first.expr)
        else:
            if node.op.reads_contiguous:
                self._materialise(node.args[0], contiguous=True)
            step = Step(tuple(map(self._materialise, node.args)), tuple(outputs), (node,))
        self.steps.append(step)
        return LazyValue.of(outputs[0])

    def _lower_as_arithmetic(self, call: ir.Call) -> LazyValue | None:
        """A per-channel scale that follows another step can join that step's epilogue or sweep."""
        follows = any(view.buffer.role == "temporary" for view in self._values[call.args[0]].views)
        node = as_arithmetic(call) if follows and not must_run_alone(call.op) else None
        if node is None:
            return None
        self._values |= {arg: self._lower(arg) for arg in node.args[1:]}
        return self._lower_map(node)
