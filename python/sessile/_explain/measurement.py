"""Times a model's kernels, and adds the times and their floors to its report."""

import statistics
import time
from typing import Any

from sessile._floor import floor_seconds, measure_peaks
from sessile._model import Model
from sessile._signature import Array

Explanation = dict[str, Any]

FEWEST_RUNS, MOST_RUNS = 3, 200


def _time(model: Model, inputs: dict[str, Array], seconds: float) -> tuple[float, list[float]]:
    """The median of a run, and of each kernel. They take turns, so that noise hits both alike."""
    runs: list[float] = []
    profiles = []
    deadline = time.perf_counter() + seconds
    while len(runs) < FEWEST_RUNS or (time.perf_counter() < deadline and len(runs) < MOST_RUNS):
        profiles.append(model._profile(inputs))
        start = time.perf_counter()
        model.run(inputs)
        runs.append(time.perf_counter() - start)
    return statistics.median(runs), list(map(statistics.median, zip(*profiles, strict=True)))


def measure(name: str, model: Model, inputs: dict[str, Array], seconds: float) -> Explanation:
    """What `sessile explain --json` prints. Donated inputs are overwritten."""
    outputs = model.run(inputs)
    report = model.report()
    in_place = {donation["output"] for donation in report["donations"]}
    output_bytes = sum(
        output.nbytes
        for port, output in zip(model.output_names, outputs, strict=True)
        if port not in in_place
    )
    del outputs
    run_seconds, kernel_seconds = _time(model, inputs, seconds)
    peaks = measure_peaks(report["target"], report["threads"])
    for kernel, elapsed in zip(report["kernels"], kernel_seconds, strict=True):
        kernel["seconds"] = elapsed
        kernel["floor_seconds"] = floor_seconds(kernel["flops"], kernel["bytes"], peaks)
    return {
        "model": name,
        "inputs": {port: list(array.shape) for port, array in inputs.items()},
        "seconds": run_seconds,
        "floor_seconds": floor_seconds(report["least_flops"], report["least_bytes"], peaks),
        "peaks": peaks,
        "input_bytes": sum(array.nbytes for array in inputs.values()),
        "output_bytes": output_bytes,
        **report,
    }
