"""Finds how each value of a graph is read, from which fusion decides what to store."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

from kernelwise.core.arrays.sizes import typical
from kernelwise.graph.ir.nodes import Call, Concatenate, Copy, Map, Node, Reindex, Reshape, Slice

# A value counts as shared if a broadcast repeats it this often,
_REPEATS = 4
# or if its slices together read this many times its size.
_OVERLAP = 1.5
# A slice this many times smaller than a value recomputes its elements, so the value is not stored.
_THIN = 4
_TYPICAL_EXTENT = 8


class Part(NamedTuple):
    """One argument of a concatenation."""

    whole: Concatenate
    number: int
    start: int


class Readers(NamedTuple):
    shared: set[Node]  # the elementwise values that fusing would compute more than once
    only_reduced: set[Node]  # the values that only reductions and thin slices read
    parts: dict[Node, Part]  # the values that a concatenation holds, perhaps reshaped


def _size(node: Node) -> int:
    return prod(typical(extent, _TYPICAL_EXTENT) for extent in node.shape)


def _shared(nodes: Sequence[Node], results: Sequence[Node]) -> set[Node]:
    # The passes over memory that would compute each node, each named by what it stores. None
    # counts as one more pass, and is added to make a value shared.
    passes: dict[Node, set[Hashable]] = defaultdict(set)
    for number, node in enumerate(results):
        passes[node].add(number)
    sliced = Counter[Node]()  # how many of its elements are read through slices
    read_whole, shared = set[Node](), set[Node]()
    for node in reversed(nodes):
        size = _size(node)
        overlaps = sliced[node] + size * (node in read_whole) >= _OVERLAP * size > 0
        if isinstance(node, Map) and (len(passes[node]) > 1 or overlaps):
            shared.add(node)
        for index, arg in enumerate(node.args):
            if isinstance(node, Slice):
                sliced[arg] += size
            else:
                read_whole.add(arg)
            repeated = isinstance(node, Map) and size >= _REPEATS * _size(arg)
            # A reshape or slice that only calls read must be stored anyway. Its argument is stored
            # instead, because an epilogue cannot be fused through such a view.
            viewed = isinstance(node, Reshape | Slice) and all(
                isinstance(each, Reindex) for each in passes[node]
            )
            if repeated or viewed:
                passes[arg].add(None)
            if isinstance(node, Call | Concatenate):
                passes[arg].add((node, index) if isinstance(node, Concatenate) else arg)
            else:
                passes[arg] |= {node} if node in shared else passes[node]
    return shared


def _only_reduced(nodes: Sequence[Node], results: Sequence[Node]) -> set[Node]:
    read_otherwise = set(results)
    for node in reversed(nodes):
        fuses = isinstance(node, Map | Copy | Reindex) and node not in read_otherwise
        thin = isinstance(node, Slice) and _THIN * _size(node) <= _size(node.args[0])
        if not (fuses or thin or (isinstance(node, Call) and node.op.takes_prologue)):
            read_otherwise.update(node.args)
    return set(nodes) - read_otherwise


def _parts(nodes: Sequence[Node]) -> dict[Node, Part]:
    parts: dict[Node, Part] = {}
    for whole in (node for node in nodes if isinstance(node, Concatenate)):
        start = 0
        for index, arg in enumerate(whole.args):
            source = arg
            while isinstance(source, Reshape):
                source = source.args[0]
            parts.setdefault(source, Part(whole, index, start))
            start += arg.shape[whole.axis]
    return parts


def readers_of(nodes: Sequence[Node], results: Sequence[Node]) -> Readers:
    """`nodes` is in topological order."""
    return Readers(_shared(nodes, results), _only_reduced(nodes, results), _parts(nodes))
