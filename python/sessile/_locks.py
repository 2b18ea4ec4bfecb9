"""Locks that a forked child finds open, whichever thread held them."""

import os
import threading
import weakref

_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()


def make_lock() -> "threading.Lock":
    """For filling a cache, which an abandoned attempt leaves as it was."""
    _locks.add(lock := threading.Lock())
    return lock


def _open_all() -> None:
    for lock in _locks:
        if lock.locked():
            lock.release()


os.register_at_fork(after_in_child=_open_all)
