"""From a kernel-language function to an address, through the caches in memory and on disk."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple

from kernelwise.codegen import object_cache
from kernelwise.codegen.builder import generate
from kernelwise.codegen.targets import Target
from kernelwise.core.locks import fork_safe_lock

MAX_LOADED = 2048

counts: Counter[str] = Counter()
"""How many kernels this process has `compiled`, and how many it has `read` from disk."""

# A child forked in the middle of a compile would inherit LLVM's locks held.
_lock = fork_safe_lock()


class Code(NamedTuple):
    address: int
    owner: object  # the code is unloaded when this is no longer referenced


@lru_cache(maxsize=MAX_LOADED)
def compiled(kernel: Callable[..., None], target: Target, *arguments: Hashable) -> Code:
    """The machine code of `kernel(k, *arguments)`."""
    ir = generate(kernel, target.isa, *arguments)
    with _lock:
        from kernelwise.codegen import llvm

        name = object_cache.entry_name(ir, *llvm.machine_description(target), llvm.VERSION)
        code = object_cache.read(name)
        counts["read" if code else "compiled"] += 1
        if not code:
            code = llvm.object_code(ir, target)
            object_cache.write(name, code)
        return Code(*llvm.load(code))
