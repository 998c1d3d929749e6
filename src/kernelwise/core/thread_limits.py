"""Lets threadpoolctl see and limit the thread pool. Importing this registers it."""

from __future__ import annotations

import threadpoolctl

from kernelwise.core import settings


class _ThreadCount(int):
    """A thread count that remembers the cap in force when it was read.

    threadpoolctl ends a limit by setting the count that it read before, which would otherwise stay
    behind as a new cap.
    """

    cap: int | None


class Controller(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = "kernelwise"
    internal_api = "kernelwise"
    filename_prefixes = ("_kwnative",)
    check_symbols = ("kernelwise_threads_started",)

    def get_num_threads(self) -> int:
        count = _ThreadCount(settings.current().threads)
        count.cap = settings.thread_cap()
        return count

    def set_num_threads(self, num_threads: int) -> None:
        restoring = isinstance(num_threads, _ThreadCount)
        settings.set_thread_cap(num_threads.cap if restoring else max(1, num_threads))  # type: ignore[attr-defined]

    def get_version(self) -> str:
        from kernelwise import __version__  # a copied or frozen package has no metadata

        return __version__


threadpoolctl.register(Controller)
