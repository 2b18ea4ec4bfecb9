"""The least time that some work can take on this machine."""

from sessile import _native

Peaks = dict[str, float]


def measure_peaks(target: str, threads: int) -> Peaks | None:
    """The arithmetic and the reads that fit in a second. Only a CPU's can be measured."""
    return _native.measure_peaks(threads) if target == "cpu" else None


def floor_seconds(flops: int, bytes_moved: int, peaks: Peaks | None) -> float | None:
    if peaks is None:
        return None
    return max(flops / peaks["flops_per_second"], bytes_moved / peaks["bytes_per_second"])
