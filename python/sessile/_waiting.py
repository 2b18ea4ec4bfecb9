"""Tells a person at a terminal that a long step is still going on."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

QUIET_SECONDS = 1.5


@contextlib.contextmanager
def showing_progress(activity: str, share: Callable[[], float] | None = None) -> Iterator[None]:
    """After a while, counts the seconds on one line of standard error, and clears it at the end."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    start, is_done = time.monotonic(), threading.Event()

    def show() -> None:
        line = ""
        while not is_done.wait(0.2 if line else QUIET_SECONDS):
            done = f"{share():4.0%}, " if share else ""
            line = f"{activity}... {done}{time.monotonic() - start:.1f} s"
            print(line, end="\r", file=sys.stderr, flush=True)
        if line:
            print(" " * len(line), end="\r", file=sys.stderr, flush=True)

    thread = threading.Thread(target=show)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
