"""Folds the branches and loops within expressions into single ops.

What remains of the graph has a block for each run of statements.
"""

import ast
from collections import Counter
from typing import Any

from .flow_graph import Block, Edge, Op, UnsupportedError, postorder
from .stack_machine import ITEM, LINK, Context, Machine
from .trees import negated

_ENTER = ["COPY", "LOAD_SPECIAL", "SWAP", "SWAP", "LOAD_SPECIAL", "CALL"]
_EXIT = ["LOAD_CONST", "LOAD_CONST", "LOAD_CONST", "CALL"]


def fold_expressions(start: Block, context: Context) -> None:
    # A rewritten `with` may lead to blocks that only its handler reached before.
    done: set[Block] = set()
    while fresh := [block for block in reversed(postorder(start)) if block not in done]:
        done.update(fresh)
        for block in fresh:
            _rewrite_idioms(block)
    _merge_copies(start)
    for block in postorder(start):
        if block.name in ("FOR_ITER", "WITH"):
            item = Op("PUSH", ITEM, block.ops[0].line)
            block.edges[0] = Edge(Block([item], [block.edges[0]]))
    folder = _Folder(start, context)
    for block in postorder(start):
        while folder.fold(block):
            pass
    # The `return`s within one `with` share its exit, but a value cannot cross between statements.
    for block in postorder(start):
        while len(block.edges) == 1 and block.next.name != "FOR_ITER" and folder.run(block).stack:
            block.ops, block.edges = block.ops + block.next.ops, block.next.edges


def _ahead(block: Block, count: int) -> list[Block]:
    run = [block]
    while len(run) < count and len(run[-1].edges) == 1:
        run.append(run[-1].next)
    return run


def _rewrite_idioms(block: Block) -> None:
    run = _ahead(block, 6)
    names, op = [each.name for each in run], block.ops[0]
    if names == _ENTER or op.name == "BEFORE_WITH":
        body = (run[-1] if names == _ENTER else block).edges[0]
        # The handler shows where the statement ends: it goes there if it swallows the exception.
        assert body.target.handler
        after = _ahead(body.target.handler[0], 3)[-1].edges[0]
        for _ in range(5 if names == _ENTER else 4):
            after = after.target.edges[0]
        block.ops, block.edges = [op._replace(name="WITH")], [body, after]
    elif names == ["COPY", "LOAD_COMMON_CONSTANT", "IS_OP", "BRANCH"]:
        # Python 3.14 inlines `any`, `all` and `tuple`, and keeps the plain call as the other path.
        block.ops, block.edges = [Op("NOP")], [run[-1].edges[1]]
    elif [each.ops[0][:2] for each in run[:2]] == [("SWAP", 2), ("COPY", 2)] and len(run) > 3:
        if run[-1].name != "BRANCH":
            return
        # A link of a chained comparison becomes an `and`, whose false path has nothing to drop.
        block.ops, block.edges = [Op("NOP")], run[1].edges
        branch = run[-1]
        side = int(branch.edges[1].target.name in ("SWAP", "POP_TOP") or branch.edges[1].keeps)
        goes_on, fails = branch.edges[1 - side], branch.edges[side]
        drop = fails.target
        if drop.name == "STORE_FAST":
            # The compiler may store the result before it drops the operand, to save a swap.
            after = Edge(Block(drop.ops, drop.next.edges))
        else:
            after = (drop.next if drop.name == "SWAP" else drop).edges[0]
        link = Edge(Block([Op("PUSH", LINK, op.line, op.span)], [goes_on]))
        branch.edges = [link, after._replace(keeps=fails.keeps)]
        if not side:
            branch.ops = [Op("UNARY_NOT", None, op.line), *branch.ops]


def _merge_copies(start: Block) -> None:
    """Undoes the compiler's copying of exits and loop tests. Copies share their source span."""
    blocks = postorder(start)
    keys: dict[Block, Any] = {b: (b.name, repr(b.ops[-1].arg), b.ops[-1].span) for b in blocks}
    # A load that was fused with the op before it has no span, but another copy of it may have.
    loads = [(b, (b.ops[0].arg, b.next.ops[0].span)) for b in blocks if b.name == "LOAD_FAST"]
    twins = {place: keys[block] for block, place in loads if block.ops[0].span}
    keys |= {b: twins.get(place, place) for b, place in loads if not b.ops[0].span}
    # The `return`s within a `with` all have its span, without being copies of each other.
    for source in reversed(blocks):
        for edge in source.edges:
            for block in _constant_return_from_with(edge.target):
                keys[block] = block
                block.ops = [block.ops[0]._replace(line=edge.line or source.ops[0].line)]
    count, chosen = -1, dict[Any, Block]()
    while count != len(chosen):
        count, chosen = len(chosen), {keys[block]: block for block in blocks}
        same = {block: chosen[keys[block]] for block in blocks}
        keys = {b: (same[b], *((same[e.target], e.keeps) for e in b.edges)) for b in blocks}
    for block in blocks:
        block.edges = [edge._replace(target=same[edge.target]) for edge in block.edges]


def _constant_return_from_with(start: Block) -> list[Block]:
    run = _ahead(start, 16) if start.name == "LOAD_CONST" else []
    names = [block.name for block in run]
    if names[:4] != _EXIT or set(names) != {*_EXIT, "POP_TOP", "RETURN_VALUE"}:
        return []
    spans = [block.ops[0].span for block in run]
    return run if spans[-1] in spans[:-2] else []


def _lead_to_same(a: Edge, b: Edge) -> bool:
    """Each path that reaches the end of a function may have a `return None` of its own."""
    ends = [[op[:2] for op in edge.target.ops] for edge in (a, b)]
    is_end = ends[0] == [("LOAD_CONST", None), ("RETURN_VALUE", None)] == ends[1]
    return a.keeps == b.keeps and (a.target is b.target or is_end)


class _Folder:
    def __init__(self, start: Block, context: Context) -> None:
        self.context = context
        self.entries = Counter(edge.target for block in postorder(start) for edge in block.edges)

    def run(self, block: Block) -> Machine:
        return Machine(block.ops, self.context)

    def absorb(self, block: Block, parts: list[Block], ops: list[Op], edges: list[Edge]) -> bool:
        self.entries.subtract(edge.target for part in (block, *parts) for edge in part.edges)
        self.entries.update(edge.target for edge in edges)
        block.ops = (block.ops[:-1] if block.name == "BRANCH" else block.ops) + ops
        block.edges = list(edges)
        return True

    def operand(self, edge: Edge) -> Op | None:
        """Returns an op that pushes the block's value, if the block is only an expression."""
        block = edge.target
        if edge.keeps or self.entries[block] > 1 or block.name in ("FOR_ITER", "WITH"):
            return None
        if not block.edges or block.name in ("LIST_APPEND", "SET_ADD", "MAP_ADD", "GET_ITER"):
            return None
        machine = self.run(block)
        if machine.statements or machine.stores or len(machine.stack) != 1:
            return None
        return Op("PUSH", machine.stack[0])

    def fold(self, block: Block) -> bool:
        if block.name == "BRANCH":
            return self.fold_branch(block)
        if len(block.edges) != 1:
            return False
        after = block.next
        if after.name != "FOR_ITER":
            is_alone = self.entries[after] == 1
            return is_alone and self.absorb(block, [after], after.ops, after.edges)
        tail = [op for op in block.ops[-3:] if op.name != "GET_ITER"]
        # An inlined comprehension swaps its result beneath the iterator. Others loop over `.0`.
        if not tail or tail[-1][:2] not in (("SWAP", 2), ("LOAD_FAST", ".0")):
            return False
        parts: list[Block] = []
        op = Op("COMPREHENSION", self.comprehension(after, parts), tail[-1].line)
        return self.absorb(block, parts, [op], after.edges[1:])

    def fold_branch(self, block: Block) -> bool:
        operands = [self.operand(edge) for edge in block.edges]
        for side, operand in enumerate(operands):
            if operand is None:
                continue
            part, skip = block.edges[side].target, block.edges[1 - side]
            join = Op("SHORT_CIRCUIT", side == 0)
            if part.name != "BRANCH":
                if skip.keeps and part.next is skip.target:
                    return self.absorb(block, [part], [operand, join], part.edges)
            elif _lead_to_same(part.edges[1 - side], skip):
                return self.absorb(block, [part], [operand, join, part.ops[-1]], part.edges)
            elif _lead_to_same(part.edges[side], skip) and not skip.keeps:
                # An operand whose value is kept must stay as it is, so the other one is negated.
                if part.edges[1 - side].keeps:
                    ops = [Op("NEGATE_TEST"), operand, Op("SHORT_CIRCUIT", side == 1)]
                    return self.absorb(block, [part], [*ops, part.ops[-1]], part.edges)
                ops = [operand, Op("NEGATE_TEST"), join, part.ops[-1]]
                return self.absorb(block, [part], ops, part.edges[::-1])
        first, second = operands
        a, b = (edge.target for edge in block.edges)
        if first and second and len(a.edges) == len(b.edges):
            for negation, edges in (([], b.edges), ([Op("NEGATE_TEST")], b.edges[::-1])):
                if all(map(_lead_to_same, a.edges, edges)):
                    branch = a.ops[-1:] if a.name == "BRANCH" else []
                    ops = [first, second, *negation, Op("IF_ELSE"), *branch]
                    return self.absorb(block, [a, b], ops, a.edges)
        return False

    def comprehension(self, loop: Block, parts: list[Block]) -> tuple[list[Any], list[Any]]:
        """Returns the clauses and the elements, and adds the blocks that it reads to `parts`."""
        clauses: list[ast.comprehension] = []
        block, source = loop, None
        while block not in parts:
            parts.append(block)
            if block.name == "FOR_ITER":
                loop, block = block, block.next
                continue
            machine = self.run(block)
            for statement in machine.statements:
                if isinstance(statement, ast.Expr):
                    return clauses, [statement.value.value]  # type: ignore[attr-defined]
                # The compiler makes an assignment of `for y in [x]`.
                is_loop = statement.value is ITEM
                items: Any = source if is_loop else ast.List([statement.value], ast.Load())
                clauses.append(ast.comprehension(statement.targets[0], items, [], 0))
            if block.name == "BRANCH":
                side = int(block.next is loop)
                clauses[-1].ifs.append(negated(machine.pop()) if side else machine.pop())
                block = block.edges[side].target
            elif block.next is loop:
                return clauses, machine.stack
            else:
                source, block = machine.pop(), block.next
        raise UnsupportedError("a comprehension")
