"""Compiles a kernel for its parameters, and describes one launch of it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from kernelwise.backends.cpu.common.declare import target
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.llvm.compiler import compiled
from kernelwise.core.arrays.sizes import pin
from kernelwise.core.kernels.plan import Launch, Place, choose_chunk
from kernelwise.runtime.parameters import bind, split


def _emit(
    k: KernelBuilder, kernel: Callable[..., None], style: Hashable, signature: Hashable
) -> None:
    kernel(k, style, bind(signature, k.parameters.scalar))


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
    code = compiled(_emit, target(), kernel, pin(style), signature)
    chunk, brief = choose_chunk(units, seconds, threads)
    launch = Launch(code.address, tuple(places), words, units, chunk, threads, scratch, brief)
    return launch._replace(owner=code, seconds=seconds)
