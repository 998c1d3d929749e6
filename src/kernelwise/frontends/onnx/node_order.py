"""Checks that a graph's nodes are connected, and sorts them topologically."""

from collections.abc import Sequence, Set
from graphlib import CycleError, TopologicalSorter

from kernelwise.core.errors import ModelError
from kernelwise.frontends.onnx.protos import NodeProto
from kernelwise.frontends.onnx.scopes import reads

_SHOWN = 8


def label(node: NodeProto) -> str:
    """Names are quoted, so that a terminal shows their control characters and obeys none."""
    name = node.name or next(iter(node.output), "")
    return f"{repr(node.op_type).strip(chr(39))} node {name!r}"


def sort_nodes(
    written: Sequence[NodeProto], given: Set[str], outputs: Sequence[str]
) -> list[NodeProto]:
    """`given` are the names of the inputs, the weights and the values from around a subgraph."""
    nodes, makers = list(written), {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers or name in given:
                raise ModelError(f"the value {name!r} is defined twice")
            makers[name] = index
    for output in outputs:
        if output not in makers and output not in given:
            raise ModelError(f"nothing defines the output {output!r}")
    needs = {}
    for index, node in enumerate(nodes):
        read = [name for name in reads(node) if name not in given]
        if missing := [name for name in read if name not in makers]:
            raise ModelError(f"{label(node)} reads {missing[0]!r}, which nothing defines")
        needs[index] = [makers[name] for name in read]
    if all(need < index for index, each in needs.items() for need in each):
        return nodes
    try:
        return [nodes[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        cycle = [label(nodes[index]) for index in error.args[1]]
        shown = " -> ".join(cycle[:_SHOWN] + ["..."] * (len(cycle) > _SHOWN))
        raise ModelError(f"the graph has a cycle: {shown}") from None
