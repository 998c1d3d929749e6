"""Compiles and loads a kernel-language function, with a cache in memory and one on disk."""

from __future__ import annotations

import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import chain
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from kernelwise._kwnative import Code
from kernelwise.codegen.language.builder import generate
from kernelwise.codegen.targets import PTX, Target
from kernelwise.core.kernels.plan import PendingCode
from kernelwise.core.system import hardware
from kernelwise.core.system.locks import fork_safe_lock
from kernelwise.runtime import object_cache

if TYPE_CHECKING:
    from kernelwise.codegen.language.gpu import Source
    from kernelwise.codegen.llvm.bindings import Module

MAX_LOADED = 2048
_FORMAT = "image 1"  # change this when the same IR must give other code

counts: Counter[str] = Counter()
"""How many kernels this process has `compiled`, and how many it has `read` from disk."""

# A child forked in the middle of a compile would inherit LLVM's locks held.
_lock = fork_safe_lock()
# A worker holds its lane's lock while it is in LLVM. One planning thread cannot keep more busy.
_lanes = [fork_safe_lock() for _ in range(7)]
_workers: ContextVar[_Workers | None] = ContextVar("compiler_workers", default=None)


@cache
def _compiler_key(target: Target) -> str:
    """All that the code depends on apart from its IR, found without loading LLVM."""
    import llvmlite

    parts = [_FORMAT, llvmlite.__version__, target.name]
    if target.isa is not PTX:
        machine = hardware.host()
        parts += [sys.platform, machine.model, *sorted(machine.features)]
    return " ".join(parts)


def _read(ir: str, target: Target) -> tuple[str, bytes | None]:
    """The name of the kernel's entry in the object cache, and its content if it is there."""
    name = object_cache.entry_name(ir, _compiler_key(target))
    code = object_cache.read(name)
    counts["read" if code else "compiled"] += 1
    return name, code


class _Compilation(PendingCode):
    """A worker may do the long part ahead. Whoever waits does what is left, and gets any error.

    So a compilation completes even if its workers are gone, as after a fork or an interrupt.
    """

    def __init__(self, ir: str, target: Target, name: str) -> None:
        self._ir, self.target, self._name = ir, target, name
        self._module: Module | None = None
        self._busy = threading.RLock()  # held only within `_lock` or a lane, so never across a fork

    @property
    def is_emitted(self) -> bool:
        return self.code is not None or bool((module := self._module) and module.is_emitted)

    def parse(self) -> None:
        from kernelwise.codegen.llvm.bindings import Module

        with _lock:
            self._module = Module(self._ir, self.target)

    def emit_ahead(self, machine: object) -> None:
        if self._busy.acquire(blocking=False):
            try:
                if self._module:
                    self._module.emit_ahead(machine)
            finally:
                self._busy.release()

    def wait(self) -> Code:
        with _lock, self._busy:
            if self.code is None:
                from kernelwise.codegen.linker import link
                from kernelwise.codegen.llvm.bindings import Module

                module, self._module = self._module, None
                with closing(module or Module(self._ir, self.target)) as module:
                    image = link(module.object_code())
                object_cache.write(self._name, image)
                self.code, self._ir = Code(image), ""
            return self.code

    def abandon(self) -> None:
        """Frees LLVM's memory now, since the garbage collector would do so without the lock."""
        with _lock, self._busy:
            module, self._module = self._module, None
            if module:
                module.close()


class _Workers:
    """The threads that compile for one planning thread. They start as the work requires."""

    def __init__(self, limit: int) -> None:
        self._limit, self._threads = min(limit, len(_lanes)), list[threading.Thread]()
        self._queue: SimpleQueue[_Compilation | None] = SimpleQueue()
        self._unfinished: deque[_Compilation] = deque()

    def _work(self, lane: int, machine: object) -> None:
        while compilation := self._queue.get():
            with _lanes[lane]:
                compilation.emit_ahead(machine)

    def _start_thread(self, target: Target) -> None:
        from kernelwise.codegen.llvm.bindings import target_machine

        lane = len(self._threads)
        with _lock:
            arguments = lane, target_machine(target, lane + 1)
        thread = threading.Thread(None, self._work, "kernelwise compiler", arguments)
        self._threads.append(thread)
        with suppress(RuntimeError):  # with no more threads to be had, the caller does the work
            thread.start()

    def submit(self, compilation: _Compilation) -> None:
        while self._unfinished and self._unfinished[0].is_emitted:
            self._unfinished.popleft().wait()
        self._unfinished.append(compilation)
        compilation.parse()
        self._queue.put(compilation)
        if len(self._threads) < min(self._limit, len(self._unfinished)):
            self._start_thread(compilation.target)

    def _take_back(self) -> Iterator[_Compilation]:
        with suppress(Empty):
            while compilation := self._queue.get_nowait():
                yield compilation

    def finish(self) -> None:
        for compilation in chain(self._take_back(), self._unfinished):
            compilation.wait()

    def stop(self) -> None:
        try:
            list(self._take_back())
        finally:
            for _ in self._threads:
                self._queue.put(None)
        for compilation in self._unfinished:
            compilation.abandon()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()


@contextmanager
def in_parallel(threads: int) -> Iterator[None]:
    """Within the block, kernels of one target compile while the caller plans on.

    Up to `threads` are busy, the caller among them. All is compiled when the block ends, and no
    thread outlives it.
    """
    if threads < 2 or _workers.get():
        yield
        return
    workers = _Workers(threads - 1)
    token = _workers.set(workers)
    try:
        yield
        workers.finish()
    finally:
        _workers.reset(token)
        workers.stop()


@lru_cache(maxsize=MAX_LOADED)
def compiled(
    kernel: Callable[..., None], target: Target, *arguments: Hashable
) -> Code | PendingCode:
    """The machine code of `kernel(k, *arguments)`. Only `in_parallel` makes it pending."""
    return compiled_ir(generate(kernel, target.isa, *arguments), target)


def compiled_ir(ir: str, target: Target) -> Code | PendingCode:
    name, image = _read(ir, target)
    if image:
        return Code(image)
    compilation = _Compilation(ir, target, name)
    if (workers := _workers.get()) is None:
        return compilation.wait()
    workers.submit(compilation)
    return compilation


def ptx(source: Source, target: Target) -> bytes:
    from kernelwise.codegen.language import gpu

    ir = gpu.generate(source)
    with _lock:
        name, text = _read(ir, target)
        if not text:
            from kernelwise.codegen.llvm.bindings import assembly

            object_cache.write(name, text := assembly(ir, target).encode())
        return text
