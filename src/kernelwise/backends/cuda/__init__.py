"""The CUDA kernels, as a table. None of their modules is imported until a GPU is in play.

A kernel is a function `(problem, **params)` that gives a `Draft` of a plan, or raises a
`NoKernelError` that says why it cannot.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

from kernelwise.core import settings
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernels.derived import once_per_problem
from kernelwise.core.kernels.kernel import Generator, Kernel, Unsupported
from kernelwise.core.kernels.keys import KernelKey
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.core.system import digests
from kernelwise.ops.catalogue import SWEEP_OPS

_SWEEPS = tuple(op.name for op in SWEEP_OPS)
_PRODUCTS = ("matmul", "linear", "conv", "conv_transpose")
_POOLS = ("max_pool", "avg_pool")


def _each(names: str, *values: tuple[Any, ...]) -> list[Mapping[str, Any]]:
    return [dict(zip(names.split(), row, strict=True)) for row in values]


# The kernel, its module, its ops and its candidates. Of equal predictions the first wins.
# fmt: off
_TABLE: list[tuple[str, str, Sequence[str], Sequence[Mapping[str, Any]]]] = [
    ("cuda_rows", "sweep_kernels", _SWEEPS,
     _each("block pack_bytes unroll", (128, 16, 2), (256, 16, 1), (256, 8, 4))),
    ("cuda_tiles", "sweep_kernels", _SWEEPS, _each("block side", (256, 64), (128, 32))),
    ("cuda_blocks", "sweep_kernels", ("convert_layout",), [{}]),
    ("cuda_gather", "gather_kernels", ("gather",), [{}]),
    ("cuda_reduce", "fold_kernels", ("sum", "mean", "max", "min"), [{}]),
    ("cuda_direct", "fold_kernels", _POOLS + _PRODUCTS,
     _each("block pack_bytes", (256, 16), (128, 4))),
    ("cuda_lines", "normalisation_kernels", ("softmax", "layer_norm"),
     _each("block pack_bytes", (256, 16), (512, 16), (128, 4))),
    ("cuda_scale", "normalisation_kernels", ("batch_norm",), [{}]),
    ("cuda_blas", "blas", ("matmul", "linear"), [{}]),
    ("cuda_gemm", "product_kernels", _PRODUCTS,
     _each("rows columns", (128, 128), (128, 64), (64, 128), (64, 64), (32, 32))),
]
# fmt: on


@once_per_problem
def _draft(problem: Problem, /, module: str, variant: str, **params: Any) -> Any:
    """A `Draft`, or `Unsupported`."""
    if problem.detail is None:
        return Unsupported("a registered dtype needs a kernel of its own for this op")
    kernel = getattr(import_module(f"{__name__}.{module}"), variant)
    try:
        return kernel(problem, **params)
    except NoKernelError as error:
        return Unsupported(str(error))


@cache
def _code(module: str) -> str:
    import_module(f"{__name__}.{module}")
    return digests.sources(f"{__name__}.{module}", (f"{__name__}.", "kernelwise.codegen"))


def _declared(
    variant: str, module: str, ops: Sequence[str], candidates: Sequence[Mapping[str, Any]]
) -> list[Kernel]:
    def draft(problem: Problem, **params: Any) -> Any:
        return _draft(problem, module, variant, **params)

    def plan(problem: Problem, threads: int, **params: Any) -> Plan:
        return draft(problem, **params).plan  # type: ignore[no-any-return]

    def cost(problem: Problem, **params: Any) -> float:
        return draft(problem, **params).seconds  # type: ignore[no-any-return]

    generator, kernels = Generator(plan, partial(_code, module)), []
    for params in candidates:
        key = KernelKey(ops[0], variant, device="cuda", params=params)
        asked, priced = partial(draft, **key.params), partial(cost, **key.params)
        kernels += [Kernel(key.with_op(op), generator, supports=asked, cost=priced) for op in ops]
    return kernels


def _offload() -> Any:
    return import_module(f"{__name__}.offload")


def _may_offload(problem: Problem) -> object:
    if not settings.current().offload:
        return Unsupported("the offload option is off")
    return _offload().supports(problem, _ON_GPU)


_ON_GPU = [kernel for row in _TABLE for kernel in _declared(*row)]
_OFFLOADING = Generator(
    lambda problem, threads: _offload().plan(problem, _ON_GPU),
    lambda: _offload().code(_ON_GPU),
    library=True,
    offloads=True,
)
KERNELS = _ON_GPU + [
    Kernel(
        KernelKey(op, "cuda_offload"),
        _OFFLOADING,
        supports=_may_offload,
        cost=lambda problem: _offload().seconds(problem, _ON_GPU),
    )
    for op in dict.fromkeys(kernel.key.op for kernel in _ON_GPU)
]
