"""From a kernel-language function to an address, through the caches in memory and on disk."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from kernelwise.codegen import object_cache
from kernelwise.codegen.builder import generate
from kernelwise.codegen.targets import PTX, Target
from kernelwise.core.locks import fork_safe_lock

if TYPE_CHECKING:
    from kernelwise.codegen.gpu import Source

MAX_LOADED = 2048

counts: Counter[str] = Counter()
"""How many kernels this process has `compiled`, and how many it has `read` from disk."""

# A child forked in the middle of a compile would inherit LLVM's locks held.
_lock = fork_safe_lock()


class Code(NamedTuple):
    address: int
    owner: object  # the code is unloaded when this is no longer referenced


def _translated(ir: str, target: Target) -> bytes:
    """Object code, or for a GPU the text of its PTX."""
    with _lock:
        from kernelwise.codegen import llvm

        name = object_cache.entry_name(ir, *llvm.machine_description(target), llvm.VERSION)
        code = object_cache.read(name)
        counts["read" if code else "compiled"] += 1
        if not code:
            as_text = target.isa is PTX
            code = llvm.assembly(ir, target).encode() if as_text else llvm.object_code(ir, target)
            object_cache.write(name, code)
        return code


@lru_cache(maxsize=MAX_LOADED)
def compiled(kernel: Callable[..., None], target: Target, *arguments: Hashable) -> Code:
    """The machine code of `kernel(k, *arguments)`."""
    code = _translated(generate(kernel, target.isa, *arguments), target)
    with _lock:
        from kernelwise.codegen import llvm

        return Code(*llvm.load(code))


def ptx(source: "Source", target: Target) -> bytes:
    from kernelwise.codegen import gpu

    return _translated(gpu.generate(source), target)
