"""The tuner's progress bar, on standard error."""

import sys
import time

WIDTH = 24


class Progress:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.start = time.monotonic()
        self.is_terminal = sys.stderr.isatty()
        self.shown = -1

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def show(self, trials: int, speedup: float, is_last: bool = False) -> None:
        filled = WIDTH if is_last else min(int(WIDTH * self.elapsed / self.seconds), WIDTH - 1)
        # A log gets a line for each quarter.
        if not self.is_terminal and 4 * filled // WIDTH == self.shown:
            return
        self.shown = 4 * filled // WIDTH
        line = (
            f"Tuning [{'#' * filled:.<{WIDTH}}] {self.elapsed:.0f}/{self.seconds:g} s, "
            f"{trials} candidates, speed-up {speedup:.2f}"
        )
        end = "\r" if self.is_terminal and not is_last else "\n"
        print(line, end=end, file=sys.stderr, flush=True)
