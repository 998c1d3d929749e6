"""Lowers a graph to steps, each one pass over memory.

An elementwise value is not computed where it stands. It stays an expression over views of buffers,
through which transposes, slices and reshapes pass by changing the views, until something needs it
in memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from kernelwise.core.expressions import Expr
from kernelwise.core.problem import Operand
from kernelwise.core.traversal import in_order
from kernelwise.graph.absorbing import absorbed, keeps_apart
from kernelwise.graph.batch_norms import spelt_out
from kernelwise.graph.nodes import VIEWS, Node
from kernelwise.graph.steps import Step
from kernelwise.graph.views import Buffer, View, constant_buffer, new_buffer
from kernelwise.graph.written_order import written_orders
from kernelwise.ops.sweeps import instruction_count

# Beyond these a kernel spills its pointers and takes long to compile, so the chain is cut.
_MAX_VIEWS = 16
_MAX_INSTRUCTIONS = 600
_REPEATS = 4  # by a broadcast, from which a value is worth storing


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


def _worth_storing(nodes: Sequence[Node], results: Sequence[Node]) -> set[Node]:
    """The elementwise values that are better stored where they are made than fused onward."""
    passes: dict[Node, set[object]] = defaultdict(set)  # that each is fused into
    for number, node in enumerate(results):
        passes[node].add(number)
    reused = set()
    for node in reversed(nodes):
        if node.kind == "map" and len(passes[node]) > 1:
            reused.add(node)
        for arg in node.args:
            repeated = node.kind == "map" and prod(node.shape) >= _REPEATS * prod(arg.shape)
            # What a call reads is stored anyway, and an epilogue cannot follow these views.
            viewed = node.kind in ("reshape", "slice") and all(
                getattr(each, "kind", None) in VIEWS for each in passes[node]
            )
            if repeated or viewed:
                passes[arg].add(None)
            if node.kind in ("call", "concatenate"):
                passes[arg].add(node if node.kind == "concatenate" else arg)
            else:
                passes[arg] |= {node} if node in reused else passes[node]
    return reused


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
        reused = _worth_storing(nodes, results)
        for node in nodes:
            value = self._values[node] = self._lower(node)
            if node in reused and _follows_a_step(value):
                self._in_memory(node)
        for node, buffer in zip(results, self.results, strict=True):
            if self._values[node] != Pending.of(buffer.whole):
                self._write(self._values[node], buffer.whole)
        self.steps = absorbed(self.steps)

    def _write(self, value: Pending, output: View) -> None:
        self.steps.append(Step(value.views, output, value.origins, value.expr))

    def _place_for(self, node: Node, order: list[int] | None) -> View:
        home = self._homes.get(node)
        if home is not None and (order is not None or home.operand.contiguous):
            return home.whole
        return new_buffer("temporary", node.dtype, node.shape, order).whole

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
        if len(value.views) > _MAX_VIEWS or instruction_count(value.expr) > _MAX_INSTRUCTIONS:
            return _combined(node, [Pending.of(self._in_memory(arg)) for arg in node.args])
        return value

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
        whole, start = self._place_for(node, self._orders[node]), 0
        for arg in node.args:
            value = self._values[arg]
            part = whole.part(node.detail, start, arg.shape[node.detail])
            self._write(value._replace(origins=(*value.origins, node)), part)
            start += arg.shape[node.detail]
        return Pending.of(whole)

    def _lower_call(self, node: Node) -> Pending:
        if node.name == "batch_norm" and (spelt := self._as_arithmetic(node)):
            return spelt
        inputs = tuple(self._in_memory(arg) for arg in node.args)
        output = self._place_for(node, self._orders[node])
        self.steps.append(Step(inputs, output, (node,)))
        return Pending.of(output)

    def _as_arithmetic(self, norm: Node) -> Pending | None:
        """A batch norm that follows another step can be part of an epilogue or a chain."""
        follows = any(view.buffer.role == "temporary" for view in self._values[norm.args[0]].views)
        node = spelt_out(norm) if follows and not keeps_apart("batch_norm") else None
        if node is None:
            return None
        self._values |= {arg: self._lower_constant(arg) for arg in node.args[1:]}
        return self._lower_map(node)
