"""Times calls on the device, and the host's part in them."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from gpu_kit.tasks import turn

FEWEST_RUNS = 3
TIMED_SECONDS = 0.05
PROFILED_RUNS = 3
LISTED_KERNELS = 12
CYCLES_IN_A_MICROSECOND = 3000
"""More than any GPU's clock has."""

Call = Callable[[], object]


def _median(sample: Callable[[], float]) -> float:
    start = time.perf_counter()
    samples: list[float] = []
    while len(samples) < FEWEST_RUNS or time.perf_counter() - start < TIMED_SECONDS:
        samples.append(sample())
    return statistics.median(samples)


def _whole_call(call: Call, device: str) -> float:
    start = time.perf_counter()
    call()
    if device == "cuda":
        torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start)


def _between_events(call: Call, lead_us: float) -> float:
    """The GPU spins while the host queues the work, so that it never waits for the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(lead_us * CYCLES_IN_A_MICROSECOND))
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(1e3 * start.elapsed_time(end))


def _times(call: Call, device: str) -> dict[str, Any]:
    _median(lambda: _whole_call(call, device))  # The clocks rise, and others' work drains.
    whole = _median(lambda: _whole_call(call, device))
    inside = _median(lambda: _between_events(call, whole)) if device == "cuda" else whole
    return {"call_us": whole, "device_us": inside, "host_us": max(whole - inside, 0)}


def _kernels(call: Call, device: str) -> dict[str, Any]:
    """The profiler's view of the last of a few calls."""
    activity = getattr(torch.profiler.ProfilerActivity, device.upper())
    with torch.profiler.profile(activities=[activity]) as profile:
        for _ in range(PROFILED_RUNS):
            _whole_call(call, device)
    events = [each for each in profile.events() if each.device_type.name == device.upper()]
    events.sort(key=lambda each: each.time_range.end)
    count = len(events) // PROFILED_RUNS
    totals: dict[str, float] = {}
    launches, previous_end = [], 0.0
    for event in events[len(events) - count :]:
        # A kernel may start early, and wait for the one before it.
        span, name = event.time_range, event.name[:80]
        launches.append(max(span.end - max(span.start, previous_end), 0))
        totals[name], previous_end = totals.get(name, 0) + launches[-1], span.end
    longest = sorted(totals.items(), key=lambda each: -each[1])[:LISTED_KERNELS]
    return {"kernels_us": sum(launches), "longest_kernels": dict(longest), "launches_us": launches}


def measure(calls: dict[str, Call], device: str) -> dict[str, dict[str, Any]]:
    with turn():
        results = {label: _times(call, device) for label, call in calls.items()}
    # The profiler is slow to start, and slows all later launches a little.
    try:
        _kernels(lambda: torch.ones(1, device=device), device)
    except RuntimeError as error:
        return {label: {**each, "profiler": str(error)} for label, each in results.items()}
    with turn():
        return {label: results[label] | _kernels(call, device) for label, call in calls.items()}
