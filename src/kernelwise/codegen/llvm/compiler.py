"""Compiles and loads a kernel-language function, with a cache in memory and one on disk."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from kernelwise._kwnative import Code
from kernelwise.codegen.language.builder import generate
from kernelwise.codegen.targets import PTX, Target
from kernelwise.core.system import hardware
from kernelwise.core.system.locks import fork_safe_lock
from kernelwise.runtime import object_cache

if TYPE_CHECKING:
    from kernelwise.codegen.language.gpu import Source

MAX_LOADED = 2048
_FORMAT = "image 1"  # change this when the same IR must give other code

counts: Counter[str] = Counter()
"""How many kernels this process has `compiled`, and how many it has `read` from disk."""

# A child forked in the middle of a compile would inherit LLVM's locks held.
_lock = fork_safe_lock()


@cache
def _compiler_key(target: Target) -> str:
    """All that the code depends on apart from its IR, found without loading LLVM."""
    import llvmlite

    parts = [_FORMAT, llvmlite.__version__, target.name]
    if target.isa is not PTX:
        machine = hardware.host()
        parts += [sys.platform, machine.model, *sorted(machine.features)]
    return " ".join(parts)


def _compile_or_read(ir: str, target: Target) -> bytes:
    """A linked image, or for a GPU the text of its PTX."""
    with _lock:
        name = object_cache.entry_name(ir, _compiler_key(target))
        code = object_cache.read(name)
        counts["read" if code else "compiled"] += 1
        if not code:
            from kernelwise.codegen.linker import link
            from kernelwise.codegen.llvm import bindings

            if target.isa is PTX:
                code = bindings.assembly(ir, target).encode()
            else:
                code = link(bindings.object_code(ir, target))
            object_cache.write(name, code)
        return code


@lru_cache(maxsize=MAX_LOADED)
def compiled(kernel: Callable[..., None], target: Target, *arguments: Hashable) -> Code:
    """The machine code of `kernel(k, *arguments)`."""
    return Code(_compile_or_read(generate(kernel, target.isa, *arguments), target))


def ptx(source: "Source", target: Target) -> bytes:
    from kernelwise.codegen.language import gpu

    return _compile_or_read(gpu.generate(source), target)
