"""Cuts an ATen graph into our parts and the nodes that stay with PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.utils.fuser_utils import fuse_by_partitions

from kernelwise.frontends.torch.conversion import as_results, example, is_size, is_view, refusal

PREFIX, _AFTER = "kernelwise_part_", "kernelwise_after"


class Left(NamedTuple):
    op: str
    reason: str


def _refusals(graph: fx.Graph) -> dict[fx.Node, str | None]:
    found: dict[fx.Node, str | None] = {}
    for node in graph.nodes:
        if node.op == "call_function":
            is_item = node.target is operator.getitem
            found[node] = found.get(node.all_input_nodes[0], "") if is_item else refusal(node)
    return found


def _is_free(node: fx.Node) -> bool:
    """Whether PyTorch runs it with no work on a tensor's elements."""
    return is_view(node) or is_size(node)


def _move_out_free_results(graph: fx.Graph, part: dict[fx.Node, Any]) -> None:
    """PyTorch makes each view that leaves a part, so it has eager's strides and shares memory."""
    for node in reversed([*part]):
        if _is_free(node) and any(user not in part for user in node.users):
            with graph.inserting_after(node):
                outside = graph.node_copy(node)
            node.replace_all_uses_with(outside, lambda user: user not in part)
        if not node.users:
            graph.erase_node(node)
            del part[node]


@contextmanager
def _keeping_order_of_draws(module: fx.GraphModule, ours: Collection[fx.Node]) -> Iterator[None]:
    """Each random op depends on the one before meanwhile, so a seed gives eager's numbers."""
    seeded = torch.Tag.nondeterministic_seeded
    theirs = (node for node in module.graph.nodes if node not in ours)
    draws = [node for node in theirs if seeded in getattr(node.target, "tags", ())]
    for before, node in pairwise(draws):
        node.update_kwarg(_AFTER, before)
    yield
    for node in module.graph.nodes:
        if _AFTER in node.kwargs:
            node.kwargs = {name: x for name, x in node.kwargs.items() if name != _AFTER}


def _fuse(module: fx.GraphModule, ours: dict[fx.Node, None], is_whole: bool) -> None:
    parts: list[dict[fx.Node, Any]] = [ours]
    if not is_whole:  # The partitioner's time grows with the square of the nodes.
        support = create_op_support(lambda _, node: node in ours)
        found = CapabilityBasedPartitioner(module, support, True).propose_partitions()
        parts = [{node: None for node in ours if node in part.nodes} for part in found]
    for part in parts:
        _move_out_free_results(module.graph, part)
    fuse_by_partitions(module, [*filter(None, parts)], PREFIX, always_return_tuple=True)


def split(module: fx.GraphModule) -> list[Left]:
    """Make each part a submodule whose name starts with `PREFIX`. It gives what is left over."""
    refusals = _refusals(module.graph)
    ours = {node: None for node, reason in refusals.items() if reason is None}
    with _keeping_order_of_draws(module, ours):
        _fuse(module, ours, len(ours) == len(refusals))
    module.recompile()
    return [
        Left(str(node.target), reason)
        for node, reason in refusals.items()
        if reason and node.target is not operator.getitem and _does_work(node)
    ]


def _does_work(node: fx.Node) -> bool:
    """Arithmetic on numbers, checks of sizes and views do none."""
    return not is_view(node) and any(hasattr(x, "shape") for x in as_results(example(node)))
