"""Compiles and loads a kernel-language function, with a cache in memory and one on disk."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from kernelwise.codegen.language.builder import generate
from kernelwise.codegen.targets import PTX, Target
from kernelwise.core.system.locks import fork_safe_lock
from kernelwise.runtime import object_cache

if TYPE_CHECKING:
    from kernelwise.codegen.language.gpu import Source

MAX_LOADED = 2048

counts: Counter[str] = Counter()
"""How many kernels this process has `compiled`, and how many it has `read` from disk."""

# A child forked in the middle of a compile would inherit LLVM's locks held.
_lock = fork_safe_lock()


class Code(NamedTuple):
    address: int
    owner: object  # the code is unloaded when this is no longer referenced


def _compile_or_read(ir: str, target: Target) -> bytes:
    """Object code, or for a GPU the text of its PTX."""
    with _lock:
        from kernelwise.codegen.llvm import bindings

        name = object_cache.entry_name(ir, *bindings.machine_description(target), bindings.VERSION)
        code = object_cache.read(name)
        counts["read" if code else "compiled"] += 1
        if not code:
            if target.isa is PTX:
                code = bindings.assembly(ir, target).encode()
            else:
                code = bindings.object_code(ir, target)
            object_cache.write(name, code)
        return code


@lru_cache(maxsize=MAX_LOADED)
def compiled(kernel: Callable[..., None], target: Target, *arguments: Hashable) -> Code:
    """The machine code of `kernel(k, *arguments)`."""
    code = _compile_or_read(generate(kernel, target.isa, *arguments), target)
    with _lock:
        from kernelwise.codegen.llvm import bindings

        return Code(*bindings.load(code))


def ptx(source: "Source", target: Target) -> bytes:
    from kernelwise.codegen.language import gpu

    return _compile_or_read(gpu.generate(source), target)
