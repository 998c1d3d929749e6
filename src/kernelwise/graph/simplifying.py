"""Passes over a traced graph. Dead work needs none: only what the results depend on is visited."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from kernelwise.core import dtypes
from kernelwise.core.traversal import in_order
from kernelwise.graph import building
from kernelwise.graph.nodes import Node
from kernelwise.ops import windows


def _rewritten(results: Sequence[Node], rewrite: Callable[[Node, Node], Node]) -> tuple[Node, ...]:
    """`rewrite(old, new)` gets each node as it was, and with its arguments rewritten."""
    new: dict[Node, Node] = {}
    for node in in_order(results):
        args = tuple(new[arg] for arg in node.args)
        new[node] = rewrite(node, node if args == node.args else replace(node, args=args))
    return tuple(new[node] for node in results)


def _without_repeats(results: Sequence[Node]) -> tuple[Node, ...]:
    first: dict[Hashable, Node] = {}

    def shared(_: Node, node: Node) -> Node:
        detail = node.detail
        if node.kind == "constant" or (node.kind == "call" and not detail.function._op.builtin):
            return node  # a user's op may differ from call to call
        if node.kind == "call":
            detail = (detail.names, repr(dict(detail.options)))
        return first.setdefault(
            (node.kind, node.name, node.shape, node.dtype, node.args, detail, node.layouts), node
        )

    return _rewritten(results, shared)


def _constants(node: Node) -> dict[str, np.ndarray] | None:
    """A call's arguments after the first, by name, if they are all constant floats."""
    named = dict(zip(node.detail.names[1:], node.args[1:], strict=True))
    if not all(arg.kind == "constant" and dtypes.is_float(arg.dtype) for arg in named.values()):
        return None
    return {name: arg.detail.astype(np.float64) for name, arg in named.items()}


def _channel_axis(node: Node) -> int:
    if node.name == "linear":
        return len(node.shape) - 1
    rank = None if node.name == "batch_norm" else len(node.args[1].shape) - 2
    return windows.roles_of(
        node.name or "", node.detail.options["layout"], node.shape, rank, least=0
    ).channel


def _folded(layer: Node, norm: Node) -> Node | None:
    """The layer with the batch norm that follows it worked into its weight and bias."""
    # Narrow weights would lose more by being rounded again than the pass is worth.
    if not layer.dtype == norm.dtype == layer.args[1].dtype or layer.dtype not in (
        dtypes.float32,
        dtypes.float64,
    ):
        return None
    own, stated = _constants(layer), _constants(norm)
    if own is None or stated is None or _channel_axis(layer) != _channel_axis(norm):
        return None
    with np.errstate(all="ignore"):
        scale = stated.get("weight", 1) / np.sqrt(stated["var"] + norm.detail.options["eps"])
        bias = (own.get("bias", 0) - stated["mean"]) * scale + stated.get("bias", 0)
        weight = own["weight"]
        if layer.name == "conv_transpose":  # a group's outputs lie along the second axis
            groups = layer.detail.options["groups"]
            scale = np.repeat(scale.reshape(groups, weight.shape[1]), len(weight) // groups, axis=0)
        weight = weight * scale.reshape(scale.shape + (1,) * (weight.ndim - scale.ndim))
        folded = [array.astype(layer.dtype) for array in (weight, bias)]
    if not all(np.isfinite(array).all() for array in folded):
        return None
    call = layer.detail._replace(names=("x", "weight", "bias"))
    return replace(layer, args=(layer.args[0], *map(building.constant, folded)), detail=call)


def _without_batch_norms(results: Sequence[Node]) -> tuple[Node, ...]:
    readers = Counter([*results, *(arg for node in in_order(results) for arg in node.args)])

    def fold(old: Node, node: Node) -> Node:
        if node.name != "batch_norm" or readers[old.args[0]] > 1:
            return node
        layer = node.args[0]
        return (
            _folded(layer, node) if layer.name in ("conv", "conv_transpose", "linear") else None
        ) or node

    return _rewritten(results, fold)


def simplified(results: Sequence[Node]) -> tuple[Node, ...]:
    return _without_batch_norms(_without_repeats(results))
