"""Finds how each value of a graph is read, from which fusion decides what to store."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

from kernelwise.graph.ir.nodes import VIEWS, Node
from kernelwise.ops.reductions import Reduce

_REPEATS = 4  # by a broadcast, from which a value counts as shared
_THIN = 4  # times smaller than a value, from which a slice of it is computed apart
_OVERLAP = 1.5  # times a value's size, that its slices must read in all to count as sharing it


class Part(NamedTuple):
    """One argument of a concatenation."""

    whole: Node
    number: int
    start: int


class Readers(NamedTuple):
    shared: set[Node]  # the elementwise values that fusing would compute more than once
    only_reduced: set[Node]  # those of which nothing but reductions and thin slices is kept
    parts: dict[Node, Part]  # those that a concatenation holds, perhaps reshaped


def is_reduction(node: Node) -> bool:
    return node.kind == "call" and isinstance(node.detail.function.op, Reduce)


def _shared(nodes: Sequence[Node], results: Sequence[Node]) -> set[Node]:
    passes: dict[Node, set[Hashable]] = defaultdict(set)  # that each is fused into
    for number, node in enumerate(results):
        passes[node].add(number)
    sliced = Counter[Node]()  # how many of its elements are read through slices
    read_whole, shared = set(), set()
    for node in reversed(nodes):
        size = prod(node.shape)
        overlaps = sliced[node] + size * (node in read_whole) >= _OVERLAP * size > 0
        if node.kind == "map" and (len(passes[node]) > 1 or overlaps):
            shared.add(node)
        for index, arg in enumerate(node.args):
            if node.kind == "slice":
                sliced[arg] += size
            else:
                read_whole.add(arg)
            repeated = node.kind == "map" and size >= _REPEATS * prod(arg.shape)
            # What a call reads is stored anyway, and an epilogue cannot follow these views.
            viewed = node.kind in ("reshape", "slice") and all(
                getattr(each, "kind", None) in VIEWS for each in passes[node]
            )
            if repeated or viewed:
                passes[arg].add(None)
            if node.kind in ("call", "concatenate"):
                passes[arg].add((node, index) if node.kind == "concatenate" else arg)
            else:
                passes[arg] |= {node} if node in shared else passes[node]
    return shared


def _only_reduced(nodes: Sequence[Node], results: Sequence[Node]) -> set[Node]:
    kept = set(results)
    for node in reversed(nodes):
        fuses = node.kind in ("map", "copy", *VIEWS) and node not in kept
        thin = node.kind == "slice" and _THIN * prod(node.shape) <= prod(node.args[0].shape)
        if not (fuses or thin or is_reduction(node)):
            kept.update(node.args)
    return set(nodes) - kept


def _parts(nodes: Sequence[Node]) -> dict[Node, Part]:
    parts: dict[Node, Part] = {}
    for whole in (node for node in nodes if node.kind == "concatenate"):
        start = 0
        for index, arg in enumerate(whole.args):
            source = arg
            while source.kind == "reshape":
                source = source.args[0]
            parts.setdefault(source, Part(whole, index, start))
            start += arg.shape[whole.detail]
    return parts


def readers_of(nodes: Sequence[Node], results: Sequence[Node]) -> Readers:
    """Each of the nodes comes after its arguments."""
    return Readers(_shared(nodes, results), _only_reduced(nodes, results), _parts(nodes))
