"""Compiles a kernel for its parameters, and describes one launch of it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from kernelwise.backends.cpu.common.declare import target
from kernelwise.backends.cpu.common.lifted_constants import lift_constants
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.llvm.compiler import compiled
from kernelwise.core.arrays.sizes import pin
from kernelwise.core.kernels.plan import Launch, PendingCode, Place, choose_chunk
from kernelwise.runtime.parameters import bind, split


def _emit(
    k: KernelBuilder,
    kernel: Callable[..., None],
    style: Hashable,
    signature: Hashable,
    first_word: int,
) -> None:
    kernel(k, style, bind(signature, (k.parameters + first_word).scalar))


def _without_constants(style: Any) -> tuple[Hashable, tuple[int, ...]]:
    """Layers that differ only in the learned numbers of their epilogues share their code."""
    if (epilogue := getattr(style, "epilogue", None)) is None:
        return style, ()
    expr, words = lift_constants(epilogue.expr)
    return style._replace(epilogue=epilogue._replace(expr=expr)) if words else style, words


def make_launch(
    kernel: Callable[..., None],
    style: Hashable,
    parameters: tuple[Any, ...],
    places: Sequence[Place],
    units: int,
    seconds: float,
    threads: int,
    scratch: int = 0,
) -> Launch:
    """A launch of `kernel(k, style, parameters)`.

    `style` is compiled into the code, and `parameters` follow the schema of `runtime.parameters`.
    `seconds` is a guess at how long the launch takes on one thread, at the example sizes.
    """
    signature, words = split(parameters)
    style, constants = _without_constants(pin(style))
    code = compiled(_emit, target(), kernel, style, signature, len(constants))
    if isinstance(code, PendingCode):
        code = code.code or code
    address, words = 0 if isinstance(code, PendingCode) else code.address, (*constants, *words)
    chunk, brief = choose_chunk(units, seconds, threads)
    pacing = units, chunk, threads, scratch, brief
    return Launch(address, tuple(places), words, *pacing, owner=code, seconds=seconds)
