"""Turns the nodes of an ATen graph into the builder's values, and finds those that cannot be."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import fx

from kernelwise.core.arrays import sizes
from kernelwise.frontends.torch.operators import CONVERTERS
from kernelwise.frontends.torch.operators.declare import Types, require
from kernelwise.frontends.torch.tensors import dtype_of, example_size, memory_order
from kernelwise.graph.ir import builder

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
_ON_SIZES: dict[Any, Callable[..., Any]] = {each: each for each in (*_ARITHMETIC, operator.neg)} | {
    torch.sym_max: sizes.maximum,
    torch.sym_min: sizes.minimum,
    torch.sym_sum: sum,
    torch.ops.aten.sym_size.int: lambda x, dim: x.shape[dim],
    torch.ops.aten.sym_numel.default: lambda x: prod(x.shape),
}


def example(node: fx.Node) -> Any:
    """The fake tensors or the `SymInt` that tracing found for it."""
    return node.meta.get("val")


def name_of(target: Any) -> str:
    return str(target).removeprefix("aten.").removesuffix(".default")


def is_size(node: fx.Node) -> bool:
    return isinstance(example(node), int | torch.SymInt)


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or name_of(node.target) == "_unsafe_view"


def as_results(found: Any) -> Sequence[Any]:
    return found if isinstance(found, tuple | list) else [found]


def convert(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    if node.target is operator.getitem:
        return args[0][args[1]]
    if node.target in _ON_SIZES:
        return _ON_SIZES[node.target](*args)

    def common() -> Any:
        given = fx.map_arg(node.args[:2], example)
        return dtype_of(
            torch.result_type(*(1 if isinstance(x, torch.SymInt) else x for x in given))
        )

    dtypes = [dtype_of(x.dtype) for x in as_results(example(node))]
    found = CONVERTERS[name_of(node.target)](Types(dtypes[0], common), *args, **kwargs)
    pairs = zip(as_results(found), dtypes, strict=True)
    results = [None if x is None else builder.cast(x, dtype) for x, dtype in pairs]
    return results if isinstance(found, list) else results[0]


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(example_size, tensor.shape))


def _stand_in(node: fx.Node) -> Any:
    found = example(node)
    if isinstance(found, int | torch.SymInt):
        return example_size(found)
    require(isinstance(found, torch.Tensor), f"it takes a {type(found).__name__}")
    is_plain = found.layout == torch.strided and not (found.is_neg() or found.is_nested)
    require(found.device.type == "cpu" and is_plain, "a tensor is not a dense one on the CPU")
    return builder.parameter(0, _shape(found), dtype_of(found.dtype))


def _try(node: fx.Node) -> None:
    if node.target is operator.getitem:
        return
    is_known = node.target in _ON_SIZES or name_of(node.target) in CONVERTERS
    require(is_known and (is_size(node) or node.target not in _ON_SIZES), "it has no converter")
    found = convert(node, _stand_in)
    if is_size(node):
        return
    used = {user.args[1] for user in node.users} if isinstance(found, list) else {0}
    for number, (made, wanted) in enumerate(
        zip(as_results(found), as_results(example(node)), strict=True)
    ):
        if number in used:
            require(made is not None, f"its result {number} is used")
            require(wanted.device.type == "cpu", "its result is not on the CPU")
            require(made.shape == _shape(wanted), f"it would have the shape {made.shape}")
            require(is_view(node) or _is_dense(wanted), "its result has gaps in memory")


def _is_dense(tensor: torch.Tensor) -> bool:
    size, extents = 1, _shape(tensor)
    for axis in reversed(memory_order(tensor)):
        if extents[axis] > 1 and example_size(tensor.stride(axis)) != size and all(extents):
            return False
        size *= extents[axis]
    return True


def refusal(node: fx.Node) -> str | None:
    """Why PyTorch must run the node, if it must. Converting it at the traced sizes shows that."""
    try:
        _try(node)
    except Exception as error:
        return str(error)
    return None
