"""The entry point of `torch.compile(..., backend="kernelwise")`.

Dynamo captures a graph, and AOTAutograd makes it a functional one of Core ATen. That handles
mutation, aliasing, autocast and tensor subclasses, so what reaches us is pure and dense.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch._guards import TracingContext
from torch.autograd import forward_ad

from kernelwise.core import settings
from kernelwise.core.errors import ArgumentError, ArgumentTypeError, TraceError, warn
from kernelwise.dispatch import explain
from kernelwise.frontends.torch import partition, reports
from kernelwise.frontends.torch.conversion import name_of
from kernelwise.frontends.torch.operators import CONVERTERS
from kernelwise.frontends.torch.part import Part

_NEEDS_GRADIENT = "a gradient is needed; use torch.no_grad() or torch.inference_mode()"

explain.ADAPTERS.append(reports.as_function)
_warn_once = cache(warn)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    table = core_aten_decompositions().items()
    return {op: function for op, function in table if name_of(op) not in CONVERTERS}


def _obstacle(module: fx.GraphModule) -> str | None:
    """Why PyTorch must run the whole of Dynamo's graph, if it must."""
    for node in module.graph.nodes:
        for found in torch.utils._pytree.tree_leaves(node.meta.get("example_value")):  # noqa: SLF001
            if not isinstance(found, torch.Tensor):
                continue
            if found.device.type != "cpu":
                return f"a tensor is on {found.device.type}"
            if node.op != "placeholder" and found.grad_fn is not None:
                return _NEEDS_GRADIENT
    return None


def _in_pytorch(run: Callable[..., Any], reason: str, is_strict: bool) -> Callable[..., Any]:
    line = f"PyTorch runs the graph, because {reason}"
    if is_strict:
        raise TraceError(f"strict is set, but {line}")
    _warn_once(f"kernelwise: {line}")
    reports.left_to_pytorch(f"{line}.")

    def noted(*args: Any) -> Any:
        reports.note([f"{line}."])
        return run(*args)

    return noted


def _is_weight(node: fx.Node, value: Any) -> bool:
    source = getattr(getattr(node, "_dynamo_source", None), "name", "")
    return isinstance(value, torch.nn.Parameter) or "._buffers[" in source


def _unwritten(module: fx.GraphModule, weights: Collection[int]) -> set[str]:
    """The names of the ATen graph's inputs that are these of Dynamo's, unless it writes them."""
    written = {*TracingContext.get().fw_metadata.mutated_inp_runtime_indices}
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    plain = ((at, x) for at, x in inputs if isinstance(x.meta.get("desc"), PlainAOTInput))
    return {x.name for at, x in plain if x.meta["desc"].idx in weights and at not in written}


def _compile_aten(
    options: dict[str, Any],
    is_strict: bool,
    marked: Collection[int],
    module: fx.GraphModule,
    inputs: Sequence[Any],
) -> Callable[..., Any]:
    weights, left = _unwritten(module, marked), Counter(partition.split(module))
    lines = [
        f"{op} stays with PyTorch{f' ({number} nodes)' * (number > 1)}, because {reason}."
        for (op, reason), number in left.items()
    ]
    if is_strict and lines:
        raise TraceError(f"strict is set, but {' '.join(lines)}")
    for line in lines:
        reports.left_to_pytorch(line)
    for number, node in enumerate(module.graph.find_nodes(op="call_module"), 1):
        if node.target.startswith(partition.PREFIX):
            own = [at for at, arg in enumerate(node.args) if arg.name in weights]
            plain = module.get_submodule(node.target)
            module.set_submodule(
                node.target, Part(f"part {number}", plain, own, options, is_strict)
            )
    forward = module.forward

    def run(args: list[Any]) -> Any:
        reports.note(lines)
        return forward(*args)

    run._boxed_call = True  # type: ignore[attr-defined]  # noqa: SLF001
    return run


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are those of `kw.config`, and `strict`."""
    if mode is not None:
        raise ArgumentError(f'the backend "kernelwise" has no mode {mode!r}; it takes options=')
    given = dict(options or {})
    if not isinstance(is_strict := given.pop("strict", False), bool):
        raise ArgumentTypeError(f"strict must be True or False, not {is_strict!r}")
    checked = settings.checked_options(given)  # type: ignore[arg-type]
    if reason := _obstacle(module):
        return _in_pytorch(module.forward, reason, is_strict)

    def for_training(graph: fx.GraphModule, _: Any) -> Any:
        return make_boxed_func(_in_pytorch(graph.forward, _NEEDS_GRADIENT, is_strict))

    pairs = enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    weights = {at for at, pair in pairs if _is_weight(*pair)}
    compiled = aot_module_simplified(
        module,
        inputs,
        fw_compiler=for_training,
        bw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        inference_compiler=partial(_compile_aten, checked, is_strict, weights),
        decompositions=_decompositions(),
    )

    def run(*args: Any) -> Any:
        if forward_ad._current_level >= 0:  # noqa: SLF001
            return _in_pytorch(module.forward, "a tangent may be needed", is_strict)(*args)
        return compiled(*args)

    return run
