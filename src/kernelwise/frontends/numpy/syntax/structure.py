"""Finds the `if`, `for`, `while` and `with` statements in a graph of statement blocks."""

import ast
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .flow_graph import Block, Edge, Op, UnsupportedError, postorder
from .stack_machine import Context, Machine
from .trees import located


class _Arrival(NamedTuple):
    """Control reaches a block along `paths` edges. It is emitted when all of its edges have."""

    block: Block
    paths: int = 1


@dataclass
class _Loop:
    header: Block | None = None
    end: Block | None = None
    breaks: list[_Arrival | None] = field(default_factory=list)


def _joined(*arrivals: _Arrival | None) -> _Arrival | None:
    live = [arrival for arrival in arrivals if arrival]
    if len({arrival.block for arrival in live}) > 1:
        raise UnsupportedError("branches that do not meet")
    return _Arrival(live[0].block, sum(arrival.paths for arrival in live)) if live else None


class Structure:
    def __init__(self, start: Block, context: Context) -> None:
        self.context = context
        self.rank = {block: rank for rank, block in enumerate(postorder(start))}
        self.sources: dict[Block, list[Block]] = {block: [] for block in self.rank}
        self.entries: Counter[Block] = Counter()
        for block, rank in self.rank.items():
            for edge in block.edges:
                self.sources[edge.target].append(block)
                self.entries[edge.target] += self.rank[edge.target] < rank
        self.body = self.follow(Edge(start), _Loop(), 0)[0]

    def follow(
        self, edge: Edge, loop: _Loop, line: int, paths: int = 1
    ) -> tuple[list[Any], _Arrival | None]:
        """Emits statements until control leaves, or reaches a block that outer paths reach too."""
        body: list[Any] = []
        arrival: _Arrival | None = _Arrival(edge.target, paths)
        self.line = edge.line or line
        while arrival:
            block = arrival.block
            if block is loop.header:
                return [*body, located(ast.Continue(), self.line)], None
            if block is loop.end:
                loop.breaks.append(arrival)
                return [*body, located(ast.Break(), self.line)], None
            if arrival.paths < self.entries[block]:
                break
            if len(self.sources.get(block, ())) > self.entries[block]:
                arrival = self.emit_while(block, body)
            else:
                arrival = self.emit(block, body, loop)
        return body, arrival

    def emit(self, block: Block, body: list[Any], loop: _Loop) -> _Arrival | None:
        machine = Machine(block.ops, self.context)
        statements, line = machine.statements, block.ops[-1].line or self.line
        for index, statement in enumerate(statements):
            if not isinstance(statement, ast.Break):
                body.append(statement)
            elif not _only_returns(statements[index:]):
                body.append(statement)
                loop.breaks.append(self.after_break(block, machine.breaks[0]))
                return None
        if not block.edges:
            return None
        if block.name == "BRANCH":
            (yes, first), (no, second) = (self.follow(edge, loop, line) for edge in block.edges)
            body.append(located(ast.If(machine.pop(), yes, no), line))
            return _joined(first, second)
        if block.name == "WITH":
            (first_step, *inner), arrival = self.follow(block.edges[0], loop, line)
            target = first_step.targets[0] if isinstance(first_step, ast.Assign) else None
            body.append(located(ast.With([ast.withitem(machine.pop(), target)], inner), line))
            return _joined(arrival, _Arrival(block.edges[1].target))
        if machine.stack:
            return self.emit_for(block.next, machine.pop(), body, loop)
        self.line = block.edges[0].line or line
        return _Arrival(block.next)

    def after_break(self, block: Block, index: int) -> _Arrival:
        """If only this `break` reaches the code after the loop, that code is in the same block."""
        rest = block.ops[index + 1 :]
        return _Arrival(Block([Op("NOP"), *rest], block.edges) if rest else block.next)

    def emit_for(self, header: Block, items: Any, body: list[Any], outer: _Loop) -> _Arrival | None:
        loop, line = _Loop(header), header.ops[0].line
        (first_step, *inner), _ = self.follow(header.edges[0], loop, line)
        orelse: list[Any] = []
        arrival: _Arrival | None = _Arrival(header.edges[1].target)
        if loop.breaks:
            orelse, arrival = self.follow(header.edges[1], outer, line)
        body.append(located(ast.For(first_step.targets[0], items, inner, orelse), line))
        return _joined(arrival, *loop.breaks)

    def emit_while(self, header: Block, body: list[Any]) -> _Arrival | None:
        loop, line = _Loop(header, self.end_of_while(header)), self.line
        inner: list[Any] = []
        if arrival := self.emit(header, inner, loop):
            inner += self.follow(Edge(arrival.block), loop, self.line, arrival.paths)[0]
        body.append(located(ast.While(ast.Constant(True), inner, []), line))
        return _joined(*loop.breaks)

    def end_of_while(self, header: Block) -> Block | None:
        """Chooses where `break` goes. The other exits must return, or lead to the same place."""
        top = self.rank[header]
        inside, pending = {header}, [b for b in self.sources[header] if self.rank[b] <= top]
        while pending:
            if (block := pending.pop()) not in inside:
                inside.add(block)
                pending += self.sources[block]
        exits = {edge.target for block in inside for edge in block.edges} - inside
        reached = {block: self.reached_from(block, top) for block in exits}
        own = inside.union(*reached.values())

        def merit(block: Block) -> tuple[bool, bool, int, int]:
            goes_on = any(not own.issuperset(self.sources[b]) for b in reached[block])
            last_line = max(b.ops[0].line for b in reached[block])
            return goes_on, header in self.sources[block], last_line, -self.rank[block]

        if not exits:
            return None
        best = reached[max(exits, key=merit)]
        common = best.intersection(*(other for other in reached.values() if other & best))
        return max(common, key=lambda block: self.rank[block] if self.rank[block] < top else -1)

    def reached_from(self, block: Block, top: int) -> set[Block]:
        """The search stops at the headers of enclosing loops, which rank above `top`."""
        found, pending = set(), [block]
        while pending:
            if (block := pending.pop()) not in found:
                found.add(block)
                pending += [edge.target for edge in block.edges if self.rank[block] < top]
        return found


def _only_returns(statements: list[ast.stmt]) -> bool:
    """To return a constant from loops, the compiler first pops their iterators as `break` does."""
    *pops, last = statements
    if not isinstance(last, ast.Return) or not all(isinstance(pop, ast.Break) for pop in pops):
        return False
    constant_parts = ast.Return | ast.Constant | ast.Tuple | ast.Load | ast.UnaryOp | ast.USub
    return all(isinstance(node, constant_parts) for node in ast.walk(last))
