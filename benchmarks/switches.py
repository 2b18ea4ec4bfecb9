"""Times each workload against itself: without virtual tensors or fusion, or with fixed shapes.

Both take turns in one process, so that a busy machine slows them alike.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import report
import sessile
from run import ROOT, add_workload_arguments, export_chosen

FEWEST_TURNS, SECONDS = 5, 1.5
TITLES = {
    "movement": "Without virtual tensors",
    "chains": "Without fusion of contractions",
    "open": "With `shapes=` fixed",
}


def switched(group: str, inputs: dict[str, Any]) -> dict[str, Any]:
    if group == "open":
        return {"shapes": {name: array.shape for name, array in inputs.items()}}
    return {"virtual_tensors" if group == "movement" else "fuse_contractions": False}


def measure(group: str, name: str, path: Path) -> tuple[float, str]:
    import workloads

    inputs = dict(np.load(path.with_suffix(".npz")))
    donate = workloads.DONATED.get(name, ())
    models = [
        sessile.compile(path, donate=donate, **each) for each in ({}, switched(group, inputs))
    ]
    usual, other = (model.run(inputs)[0] for model in models)
    assert np.linalg.norm(usual - other) <= 1e-4 * np.linalg.norm(usual), name
    times: list[list[float]] = [[], []]
    deadline = time.perf_counter() + SECONDS
    while len(times[0]) < FEWEST_TURNS or time.perf_counter() < deadline:
        for model, series in zip(models, times, strict=True):
            model.run(inputs)  # Brings its weights back into the caches.
            start = time.perf_counter()
            model.run(inputs)
            series.append(time.perf_counter() - start)
    gain = statistics.median(second / first for first, second in zip(*times, strict=True))
    reports = [model.report() for model in models]
    pairs = [
        [f"{1e3 * statistics.median(series):.4g}" for series in times],
        [str(len(each["kernels"])) for each in reports],
        [f"{each['workspace_bytes'] / 1e6:.1f}" for each in reports],
        [f"{sum(copy['bytes'] for copy in each['copies']) / 1e6:.1f}" for each in reports],
    ]
    return gain, report.cells([name, f"{gain:.2f}", *map(" / ".join, pairs)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_arguments(parser)
    parser.add_argument("--publish", action="store_true", help="also put the results in docs/")
    arguments = parser.parse_args()
    arguments.names = arguments.names or list(TITLES)
    chosen = export_chosen(arguments, with_open=True)
    heading = [
        "Workload",
        "Default's speed",
        "Time (ms)",
        "Kernels",
        "Workspace (MB)",
        "Copied (MB)",
    ]
    parts = []
    for group, title in TITLES.items():
        if results := [measure(*each) for each in chosen if each[0] == group]:
            gains, rows = zip(*results, strict=True)
            mean = report.cells(["Mean", f"{statistics.geometric_mean(gains):.2f}", *[""] * 4])
            parts += [f"### {title}", report.table(heading, 1, [*rows, mean])]
    print(text := "\n\n".join(parts))
    if arguments.publish:
        report.replace_section(ROOT / "docs/benchmarks.md", "switches.py", text)


if __name__ == "__main__":
    main()
