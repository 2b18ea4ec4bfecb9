"""Compares the cost model's estimate for each kernel of the workloads with its measured time."""

import argparse
import statistics
from pathlib import Path

import numpy as np

import report
import sessile
from run import ROOT, add_workload_arguments, export_chosen

RUNS = 5
SHORTEST_SECONDS = 5e-6
"""The clock's own cost would decide the error of a shorter kernel."""


def measure(path: Path) -> list[tuple[str, float]]:
    """The kind of each distinct kernel, and its estimate over its time."""
    inputs = dict(np.load(path.with_suffix(".npz")))
    model = sessile.compile(path)
    seconds = np.min([model._profile(inputs) for _ in range(RUNS)], axis=0)
    ratios = {
        (kernel["name"], kernel["flops"]): kernel["estimated_seconds"] / elapsed
        for kernel, elapsed in zip(model.report()["kernels"], seconds, strict=True)
        if elapsed >= SHORTEST_SECONDS
    }
    return [(name.partition("_")[0], ratio) for (name, _), ratio in ratios.items()]


def row(kind: str, ratios: list[float]) -> str:
    errors = np.exp(np.abs(np.log(ratios)))
    figures = [statistics.geometric_mean(ratios), *np.percentile(errors, [50, 90, 100])]
    return report.cells([kind, str(len(ratios)), *(f"{figure:.2f}" for figure in figures)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_arguments(parser)
    parser.add_argument("--publish", action="store_true", help="also put the results in docs/")
    arguments = parser.parse_args()
    kinds: dict[str, list[float]] = {"all": []}
    for _, _, path in export_chosen(arguments, with_open=True):
        for kind, ratio in measure(path):
            kinds.setdefault(kind, []).append(ratio)
            kinds["all"].append(ratio)
    heading = [
        "Kind",
        "Kernels",
        "Mean of estimate over time",
        "Median error",
        "90% are within",
        "Worst",
    ]
    print(table := report.table(heading, 1, [row(*each) for each in sorted(kinds.items())]))
    if arguments.publish:
        report.replace_section(ROOT / "docs/planning.md", "cost_model.py", table)


if __name__ == "__main__":
    main()
