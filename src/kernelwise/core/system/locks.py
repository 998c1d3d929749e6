"""Locks that a forked child never inherits in a held state."""

import functools
import os
import sys
from _thread import RLock  # importing `threading` would slow a warm start
from contextlib import nullcontext
from typing import TYPE_CHECKING

__all__ = ["cached_property", "fork_safe_lock"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Omits the lock that all instances share before Python 3.12."""

        def __init__(self, function):
            super().__init__(function)
            self.lock = nullcontext()


def fork_safe_lock() -> RLock:
    """A re-entrant lock that fork waits for. It is never freed, so use it only at module level.

    Fork acquires the newest lock first, so a thread that holds one may only acquire older ones.
    Imports give that order: a layer's lock is newer than those of the layers below it.
    """
    lock = RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock
