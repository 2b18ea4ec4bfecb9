"""Tunes each workload from nothing, and then races the result against the default afresh."""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np

import report
import sessile
from run import add_workload_arguments, ask_sessile, export_chosen
from sessile._bench.worker import SessileRunner, repeat

PAGE = Path(__file__).resolve().parents[1] / "docs/tuning.md"
ROUNDS = 21


def measure(name: str, path: Path, seconds: float, donated: tuple[str, ...]) -> str:
    inputs = dict(np.load(path.with_suffix(".npz")))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SESSILE_CACHE_DIR"] = cache
        flags = [f"--donate={each}" for each in donated]
        result = ask_sessile("tune", path, "--seconds", seconds, *flags)
        row = [name, f"{result['seconds']:.0f}", str(result["candidates"])]
        if result["record"]["speedup"] == 1:
            return report.cells([*row, "default kept", ""])
        tuned = SessileRunner(sessile.compile(path, donate=donated), inputs)
        os.remove(result["records"])
        usual = SessileRunner(sessile.compile(path, donate=donated), inputs)
    ratios = []
    for _ in range(ROUNDS):
        before, after = (statistics.median(repeat(run, 0.04, 1)[0]) for run in (usual, tuned))
        ratios.append(before / after)
    return report.cells(
        [*row, f"{result['record']['speedup']:.2f}", f"{statistics.median(ratios):.2f}"]
    )


def main() -> None:
    from workloads import DONATED

    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_arguments(parser)
    parser.add_argument("--seconds", type=float, default=60, help="the budget of each workload")
    parser.add_argument("--publish", action="store_true", help="also put the results in docs/")
    arguments = parser.parse_args()
    rows = []
    for _, name, path in export_chosen(arguments):
        rows.append(measure(name, path, arguments.seconds, DONATED.get(name, ())))
        print(rows[-1], flush=True)
    heading = ["Workload", "Seconds", "Candidates", "Speed-up as recorded", "Measured again"]
    if arguments.publish:
        report.replace_section(PAGE, "tuning.py", report.table(heading, 1, rows))


if __name__ == "__main__":
    main()
