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
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.kernels.problem import Operand
from kernelwise.core.traversal import in_order
from kernelwise.graph.ir.nodes import Node
from kernelwise.graph.layout.frames import TAKES_LAYOUT
from kernelwise.graph.lower.eager_order import written_orders
from kernelwise.graph.lower.fuse_epilogues import absorbed, can_be_prologue, keeps_apart
from kernelwise.graph.lower.readers import is_reduction, readers_of
from kernelwise.graph.lower.steps import Step
from kernelwise.graph.lower.views import Buffer, View, constant_buffer, new_buffer
from kernelwise.graph.passes.fold_batch_norms import spelt_out
from kernelwise.ops.sweeps import instruction_count

# Beyond these a kernel spills its pointers and takes long to compile, so the chain is cut.
_MAX_VIEWS = 16
_MAX_INSTRUCTIONS = 600
# A broadcast that is only reduced is cut far later, since storing it may take more memory than
# there is. A launch can take 64 arrays.
_MAX_REDUCED_VIEWS = 56
_MAX_REDUCED_INSTRUCTIONS = 8000
_CHEAP_INSTRUCTIONS = 16  # for a vector, which take about as long as storing and reading it


class Pending(NamedTuple):
    """A value that is not in memory: input `i` of the expression is `views[i]`."""

    expr: Expr
    views: tuple[View, ...]
    origins: tuple[Node, ...] = ()  # the named nodes that it covers

    @staticmethod
    def of(view: View) -> Pending:
        return Pending(Expr.input(0, view.dtype), (view,))


def _combined(node: Node, args: Sequence[Pending]) -> Pending:
    views: dict[View, int] = {}
    exprs, origins = [], list[Node]()
    for arg in args:
        numbers = [views.setdefault(view.broadcast(node.shape), len(views)) for view in arg.views]
        exprs.append(arg.expr.renumbered(numbers))
        origins += arg.origins
    if node.name:
        origins.append(node)
    return Pending(node.detail.substitute(exprs), tuple(views), tuple(dict.fromkeys(origins)))


def _is_broadcast(value: Pending, node: Node) -> bool:
    """Whether it is at least twice as large as each array that it is made from."""
    sizes = (view.operand.distinct_bytes // view.dtype.itemsize for view in value.views)
    return 0 < 2 * max(sizes, default=0) <= prod(node.shape)


def _follows_a_step(value: Pending) -> bool:
    """Then storing it costs nothing, as the step can store it in place of its own result."""
    return value.expr.op != "input" and any(v.buffer.role == "temporary" for v in value.views)


class Lowering:
    def __init__(
        self, results: Sequence[Node], inputs: Sequence[Operand], out: Operand | None, literal: bool
    ) -> None:
        """If `literal`, a conversion before a call is done, though the call could do without."""
        self._literal = literal
        self.steps: list[Step] = []
        self._inputs = [Buffer("input", operand, index) for index, operand in enumerate(inputs)]
        self._values: dict[Node, Pending] = {}
        nodes = in_order(results)
        self._orders = written_orders(nodes, inputs)
        self.results = [
            Buffer("result", out)
            if out
            else new_buffer("result", node.dtype, node.shape, self._orders[node])
            for node in results
        ]
        # A result that is computed by a step of its own is written straight to its place.
        self._homes = dict(zip(results, self.results, strict=True))
        self._readers = readers_of(nodes, results)
        self._concatenations: dict[Node, View] = {}
        self._written_parts: set[tuple[Node, int]] = set()
        # The layout planner takes a buffer to be complete before anything reads it.
        self._reads_parts = not settings.current().layout_hints and not any(
            node.name in TAKES_LAYOUT for node in nodes
        )
        for node in nodes:
            self._values[node] = self._lower(node)
            if node in self._readers.shared and self._is_worth_storing(node):
                self._in_memory(node)
        for node, buffer in zip(results, self.results, strict=True):
            if self._values[node] != Pending.of(buffer.whole):
                self._write(self._values[node], buffer.whole)
        self.steps = absorbed(self.steps)

    def _is_reduced_broadcast(self, node: Node, value: Pending) -> bool:
        return node in self._readers.only_reduced and _is_broadcast(value, node)

    def _is_worth_storing(self, shared: Node) -> bool:
        """Whether that beats computing it again for each reader."""
        value = self._values[shared]
        if self._is_reduced_broadcast(shared, value):
            return False
        if _follows_a_step(value) or shared in self._homes or shared in self._readers.parts:
            return True
        return prod(shared.shape) > 1 and instruction_count(value.expr) > _CHEAP_INSTRUCTIONS

    def _write(self, value: Pending, output: View) -> None:
        self.steps.append(Step(value.views, output, value.origins, value.expr))

    def _place_for(self, node: Node, order: list[int] | None) -> View:
        home = self._homes.get(node)
        if home is not None and (order is not None or home.operand.contiguous):
            return home.whole
        if order is None and node.kind == "map" and (part := self._own_part(node)):
            return part
        return new_buffer("temporary", node.dtype, node.shape, order).whole

    def _concatenation(self, node: Node) -> View:
        if node not in self._concatenations:
            self._concatenations[node] = self._place_for(node, self._orders[node])
        return self._concatenations[node]

    def _own_part(self, node: Node) -> View | None:
        """The value's place in a concatenation, if its other readers can read it there."""
        if not self._reads_parts or node not in self._readers.parts:
            return None
        whole, number, start = self._readers.parts[node]
        extent = whole.args[number].shape[whole.detail]
        part = self._concatenation(whole).part(whole.detail, start, extent)
        if not part.operand.contiguous:
            return None
        self._written_parts.add((whole, number))
        return part._replace(shape=node.shape, strides=Operand(node.dtype, node.shape).strides)

    def _in_memory(self, node: Node, contiguous: bool = False) -> View:
        value = self._values[node]
        if value.expr.op == "input":
            view: View = value.views[value.expr.value]
            contiguous |= self._literal and node.kind == "copy"
            # A Python float lives in a cell, which only sweeps can read as an array.
            if view.buffer.operand.scalar is None and (not contiguous or view.operand.contiguous):
                return view
        view = self._place_for(node, None if contiguous else self._orders[node])
        self._write(value, view)
        self._values[node] = Pending.of(view)
        return view

    def _lower(self, node: Node) -> Pending:
        return getattr(self, f"_lower_{node.kind}")(node)  # type: ignore[no-any-return]

    def _lower_input(self, node: Node) -> Pending:
        return Pending.of(self._inputs[node.detail].whole)

    def _lower_constant(self, node: Node) -> Pending:
        return Pending.of(constant_buffer(node.detail).whole)

    def _lower_map(self, node: Node) -> Pending:
        value = _combined(node, [self._values[arg] for arg in node.args])
        views, instructions = len(value.views), instruction_count(value.expr)
        if (views <= _MAX_VIEWS and instructions <= _MAX_INSTRUCTIONS) or (
            views <= _MAX_REDUCED_VIEWS
            and instructions <= _MAX_REDUCED_INSTRUCTIONS
            and self._is_reduced_broadcast(node, value)
        ):
            return value
        return _combined(node, [Pending.of(self._in_memory(arg)) for arg in node.args])

    def _lower_transpose(self, node: Node) -> Pending:
        value = self._values[node.args[0]]
        views = tuple(filter(None, (view.through(node) for view in value.views)))
        if len(views) == len(value.views):
            return value._replace(views=views)
        view = self._in_memory(node.args[0], contiguous=True).through(node)
        assert view is not None
        return Pending.of(view)

    _lower_slice = _lower_reshape = _lower_transpose

    def _lower_reinterpret(self, node: Node) -> Pending:
        view = self._in_memory(node.args[0], contiguous=True)
        strides = Operand(node.dtype, node.shape).strides
        return Pending.of(View(view.buffer, view.offset, node.dtype, node.shape, strides))

    def _lower_copy(self, node: Node) -> Pending:
        value = self._values[node.args[0]]
        return value._replace(origins=(*value.origins, node))

    def _lower_concatenate(self, node: Node) -> Pending:
        whole, start = self._concatenation(node), 0
        for number, arg in enumerate(node.args):
            value = self._values[arg]
            part = whole.part(node.detail, start, arg.shape[node.detail])
            if (node, number) not in self._written_parts:
                self._write(value._replace(origins=(*value.origins, node)), part)
            start += arg.shape[node.detail]
        return Pending.of(whole)

    def _lower_call(self, node: Node) -> Pending:
        if node.name == "batch_norm" and (spelt := self._as_arithmetic(node)):
            return spelt
        output, first = self._place_for(node, self._orders[node]), self._values[node.args[0]]
        if (
            is_reduction(node)
            and first.expr.op != "input"
            and self._is_reduced_broadcast(node.args[0], first)
            and can_be_prologue(first.expr, node.name or "")
        ):
            step = Step(first.views, output, (node, *first.origins), prologue=first.expr)
        else:
            step = Step(tuple(self._in_memory(arg) for arg in node.args), output, (node,))
        self.steps.append(step)
        return Pending.of(output)

    def _as_arithmetic(self, norm: Node) -> Pending | None:
        """A batch norm that follows another step can be part of an epilogue or a chain."""
        follows = any(view.buffer.role == "temporary" for view in self._values[norm.args[0]].views)
        node = spelt_out(norm) if follows and not keeps_apart("batch_norm") else None
        if node is None:
            return None
        self._values |= {arg: self._lower_constant(arg) for arg in node.args[1:]}
        return self._lower_map(node)
