"""A time limit and a warning filter, for users' code that may hang or warn on special values."""

import ctypes
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_IGNORED = ("ignore", None, RuntimeWarning, None, 0)


class TimeLimitExceeded(BaseException):
    """It is not an `Exception`, so that the interrupted code does not catch it."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises `TimeLimitExceeded` in Python code that overruns. Native code is not interrupted."""
    thread, running, lock = threading.get_ident(), [True], threading.Lock()

    def interrupt() -> None:
        with lock:
            if running:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread), ctypes.py_object(TimeLimitExceeded)
                )

    timer = threading.Timer(seconds, interrupt)
    with suppress(RuntimeError):  # the process may be unable to start a thread
        timer.start()
    try:
        yield
    finally:
        with lock:
            running.clear()
        timer.cancel()
        if timer.is_alive():
            timer.join()


@contextmanager
def without_runtime_warnings() -> Iterator[None]:
    """Unlike `catch_warnings`, it leaves no filter behind when threads overlap in it."""
    filters: Any = warnings.filters
    filters.insert(0, _IGNORED)
    try:
        yield
    finally:
        with suppress(ValueError):  # the filters have been reset meanwhile
            filters.remove(_IGNORED)
