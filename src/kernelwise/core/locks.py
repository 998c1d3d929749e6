"""Locks that a forked child never inherits in a held state."""

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """A re-entrant lock that fork waits for. For module-level locks: it lives for good.

    Fork takes the newest lock first, so a holder may only go on to take older ones. That is the
    order of imports: a layer's lock is newer than those of the layers below it.
    """
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock
