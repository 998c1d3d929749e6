"""The CUDA kernels, as a table. None of their modules is imported until a GPU is in play.

A kernel is a function `(problem, **params)` that returns a `CostedPlan`, or raises a
`NoKernelError` that says why it cannot run the problem.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

from kernelwise.core import settings
from kernelwise.core.errors import NoKernelError
from kernelwise.core.kernels.kernel import Generator, Kernel, Unsupported
from kernelwise.core.kernels.keys import KernelKey
from kernelwise.core.kernels.memoise import once_per_problem
from kernelwise.core.kernels.plan import Plan
from kernelwise.core.kernels.problem import Problem
from kernelwise.core.system import digests
from kernelwise.ops.sweep_catalogue import SWEEP_OPS

_SWEEPS = tuple(SWEEP_OPS)
_PRODUCTS = ("matmul", "linear", "conv", "conv_transpose")
_POOLS = ("max_pool", "avg_pool")


def _params(names: str, *values: tuple[Any, ...]) -> list[Mapping[str, Any]]:
    return [dict(zip(names.split(), row, strict=True)) for row in values]


# A row gives a kernel, its module, its ops and its candidates. The first wins a tied prediction.
# fmt: off
_TABLE: list[tuple[str, str, Sequence[str], Sequence[Mapping[str, Any]]]] = [
    ("cuda_rows", "sweep.plan", _SWEEPS,
     _params("block pack_bytes unroll", (128, 16, 2), (256, 16, 1), (256, 8, 4))),
    ("cuda_tiles", "sweep.plan", _SWEEPS, _params("block side", (256, 64), (128, 32))),
    ("cuda_blocks", "sweep.plan", ("convert_layout",), [{}]),
    ("cuda_gather", "index.gather", ("gather",), [{}]),
    ("cuda_positions", "index.add_index", ("add_index",), [{}]),
    ("cuda_reduce", "reduce.plan", ("sum", "mean", "prod", "max", "min"), [{}]),
    ("cuda_direct", "direct.plan", _POOLS + _PRODUCTS,
     _params("block pack_bytes", (256, 16), (128, 4))),
    ("cuda_lines", "norm.plan", ("softmax", "log_softmax", "layer_norm", "rms_norm"),
     _params("block pack_bytes", (256, 16), (512, 16), (128, 4))),
    ("cuda_scale", "norm.plan", ("batch_norm",), [{}]),
    ("cuda_attention", "attention.plan", ("attention", "fused_attention"),
     _params("rows", (8,), (1,))),
    ("cuda_blas", "gemm.blas", ("matmul", "linear"), [{}]),
    ("cuda_gemm", "gemm.plan", _PRODUCTS,
     _params("rows columns", (128, 128), (128, 64), (64, 128), (64, 64), (32, 32))),
]
# fmt: on


@once_per_problem
def _costed_plan(problem: Problem, /, module: str, variant: str, **params: Any) -> Any:
    """Returns a `CostedPlan`, or `Unsupported`."""
    if problem.detail is None:
        return Unsupported("a registered dtype needs a kernel of its own for this op")
    kernel = getattr(import_module(f"{__name__}.{module}"), variant)
    try:
        return kernel(problem, **params)
    except NoKernelError as error:
        return Unsupported(str(error))


@cache
def _source_digest(module: str) -> str:
    import_module(f"{__name__}.{module}")
    return digests.of_sources(
        f"{__name__}.{module}", (f"{__name__}.", "kernelwise.codegen", "kernelwise.runtime")
    )


def _declare(
    variant: str, module: str, ops: Sequence[str], candidates: Sequence[Mapping[str, Any]]
) -> list[Kernel]:
    def costed(problem: Problem, **params: Any) -> Any:
        return _costed_plan(problem, module, variant, **params)

    def plan(problem: Problem, threads: int, **params: Any) -> Plan:
        return costed(problem, **params).plan  # type: ignore[no-any-return]

    def cost(problem: Problem, **params: Any) -> float:
        return costed(problem, **params).seconds  # type: ignore[no-any-return]

    generator, kernels = Generator(plan, partial(_source_digest, module)), []
    for params in candidates:
        key = KernelKey(ops[0], variant, device="cuda", params=params)
        check, predict = partial(costed, **key.params), partial(cost, **key.params)
        kernels += [Kernel(key.with_op(op), generator, supports=check, cost=predict) for op in ops]
    return kernels


def _offload() -> Any:
    return import_module(f"{__name__}.offload")


def _may_offload(problem: Problem) -> object:
    if not settings.current().offload:
        return Unsupported("the offload option is off")
    if problem.later_outputs:
        return Unsupported("only an op with one result can be offloaded")
    return _offload().supports(problem, _ON_GPU)


_ON_GPU = [kernel for row in _TABLE for kernel in _declare(*row)]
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
