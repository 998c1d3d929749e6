"""Turns the bytecode of CPython 3.11 to 3.14 into a control-flow graph with one set of ops.

The verifier trusts this file, so every rewrite here must preserve meaning. The one liberty is the
compiler's own: a value whose truth was just tested need not be tested again.
"""

import dis
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

_NO_EFFECT = {"NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN"}
_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_EXITS = {"RETURN_VALUE", "RAISE_VARARGS", "RERAISE"}
_SYNONYMS = {"LOAD_SMALL_INT": "LOAD_CONST", "LOAD_FAST_CHECK": "LOAD_FAST", "POP_ITER": "POP_TOP"}
_NAMED = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_NOT, _NULL = ("UNARY_NOT", None), ("PUSH_NULL", None)


class UnsupportedError(Exception):
    """The bytecode has a form that the decompiler does not know."""


class Op(NamedTuple):
    name: str
    arg: Any = None
    line: int = 0
    span: dis.Positions | None = None


class Edge(NamedTuple):
    target: "Block"
    keeps: bool = False  # A branch leaves the value that it tested on the stack.
    line: int = 0  # This is the line of a `break`, `continue` or `while True` on the way.


@dataclass(eq=False, repr=False)
class Block:
    """A BRANCH has its true edge first, and a FOR_ITER has its body first."""

    ops: list[Op]
    edges: list[Edge] = field(default_factory=list)
    handler: "tuple[Block, int, bool] | None" = None

    @property
    def name(self) -> str:
        return self.ops[-1].name

    @property
    def next(self) -> "Block":
        return self.edges[0].target


def flow_graph(code: CodeType) -> Block:
    """Returns the entry of a graph that has one op in each block, and no jumps."""
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    runs: dict[int, list[Block]] = {}
    for each in instructions:
        line = (each.positions and each.positions.lineno) or 0
        ops = [Op(*op, line, each.positions) for op in _ops(each, code)]
        if len(ops) == 2 and ops[1].name == "LOAD_FAST":
            ops[1] = ops[1]._replace(span=None)
        runs[each.offset] = [Block([op]) for op in ops]
    blocks = [block for run in runs.values() for block in run]
    for block, following in pairwise(blocks):
        block.edges = [] if block.name in _EXITS else [Edge(following)]
    for each in instructions:
        if each.opcode in dis.hasjrel:
            _link(runs[each.offset][-1], each.opname, runs[each.argval][0])
    for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
        for offset in range(entry.start, entry.end, 2):
            for block in runs.get(offset, ()):
                block.handler = runs[entry.target][0], entry.depth, entry.lasti
    start = Block([Op("NOP")], [Edge(blocks[0])])
    while sum(map(_simplify, reversed([start, *blocks]))):
        pass
    return start


def _ops(instruction: dis.Instruction, code: CodeType) -> list[tuple[str, Any]]:
    name, value, arg = (
        instruction.opname.replace("_BORROW", ""),
        instruction.argval,
        instruction.arg,
    )
    bits = arg or 0
    if name in _NO_EFFECT or name in _JUMPS:
        return [("NOP", None)]
    if "JUMP" in name:
        tests = [("LOAD_CONST", None), ("IS_OP", 0)] if name.endswith("NONE") else []
        return [*tests, ("BRANCH", None)]
    match name:
        case "LOAD_FAST_LOAD_FAST" | "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
            first, second, _ = name.split("FAST")
            return [(f"{first}FAST", value[0]), (f"{second[1:]}FAST", value[1])]
        case "LOAD_GLOBAL" if bits & 1:
            return [(name, value), _NULL] if sys.version_info >= (3, 13) else [_NULL, (name, value)]
        case "LOAD_ATTR" if bits & 1 and sys.version_info >= (3, 12):
            return [("LOAD_METHOD", value)]
        case "LOAD_SUPER_ATTR":
            return [(name, (value, bits & 1, bits & 2))]
        case "LOAD_CONST" | "KW_NAMES":
            return [(name, code.co_consts[bits])]
        case "RETURN_CONST":
            return [("LOAD_CONST", value), ("RETURN_VALUE", None)]
        case "TO_BOOL":
            return [_NOT, _NOT]
        case "COMPARE_OP":
            return [(name, value), *[_NOT, _NOT] * instruction.argrepr.startswith("bool")]
        case "IS_OP" | "CONTAINS_OP":
            return [(name, 0), *[_NOT] * bits]
        case "BINARY_OP":
            return [(name, instruction.argrepr)]
        case "FOR_ITER":
            return [(name, None)]
    return [(_SYNONYMS.get(name, name), value if instruction.opcode in _NAMED else arg)]


def _link(block: Block, opname: str, target: Block) -> None:
    if opname in _JUMPS:
        block.edges = [Edge(target)]
    elif opname == "FOR_ITER":
        # An exhausted loop pops its own iterator, and skips the ops that seem to do so.
        if target.name == "END_FOR":
            target = target.next.next if sys.version_info >= (3, 13) else target.next
        block.edges.append(Edge(target))
    elif block.name == "BRANCH":
        jumps_if_false = "FALSE" in opname or "NOT_NONE" in opname
        block.edges.insert(jumps_if_false, Edge(target, keeps=opname.endswith("OR_POP")))
    else:
        raise UnsupportedError(opname)


def _simplify(block: Block) -> bool:
    """Brings the many spellings of a branch to one, and says whether anything changed."""
    before = list(block.edges)
    for side, edge in enumerate(block.edges):
        line, seen = edge.line, set()
        while edge.target.name == "NOP" or (edge.keeps and edge.target.name == "POP_TOP"):
            skipped = edge.target
            if skipped in seen:
                raise UnsupportedError("an empty endless loop")
            seen.add(skipped)
            if skipped.ops[0].line != block.ops[0].line and block.ops[0].line:
                line = line or skipped.ops[0].line
            line = line or skipped.edges[0].line
            edge = Edge(skipped.next, edge.keeps and skipped.name == "NOP", line)
        is_retested = edge.keeps and edge.target.name == "BRANCH"
        block.edges[side] = edge.target.edges[side] if is_retested else edge
    if len(block.edges) == 1 and block.next.name == "BRANCH":
        branch, op = block.next, block.ops[0]
        if not any(edge.keeps for edge in branch.edges):
            if op[:2] == _NOT:
                block.ops, block.edges = list(branch.ops), branch.edges[::-1]
            elif op[:2] == ("COPY", 1) and branch.handler == block.handler:
                block.ops = list(branch.ops)
                block.edges = [edge._replace(keeps=True) for edge in branch.edges]
    elif block.name == "UNARY_NOT" == block.next.name == block.next.next.name:
        block.edges = list(block.next.next.edges)
    return block.edges != before


def postorder(start: Block) -> list[Block]:
    """Lists the blocks so that only an edge that closes a loop leads to a later one."""
    order, seen = [], {start}
    path: list[tuple[Block, Iterator[Edge]]] = [(start, iter(start.edges))]
    while path:
        edge = next(path[-1][1], None)
        if edge is None:
            order.append(path.pop()[0])
        elif edge.target not in seen:
            seen.add(edge.target)
            path.append((edge.target, iter(edge.target.edges)))
    return order
