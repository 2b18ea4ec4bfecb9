"""Races the workloads with `sessile bench`, and writes the results, a table and a chart."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import report

ROOT = Path(__file__).resolve().parents[1]


def ask_sessile(*words: object) -> Any:
    """The command's JSON, or nothing if it failed before it had a result."""
    command = [sys.executable, "-m", "sessile", *map(str, words), "--json"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output) if output else None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads or groups (default: all)")
    parser.add_argument(
        "--models", type=Path, default=ROOT / "build/models", help="where exported models are kept"
    )
    parser.add_argument(
        "--output", type=Path, default=ROOT / "build/benchmarks", help="where the results go"
    )
    parser.add_argument("--publish", action="store_true", help="also put the results in docs/")
    parser.add_argument("--rounds", default="3", help="as for `sessile bench`")
    parser.add_argument("--seconds", default="1", help="as for `sessile bench`")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import workloads  # Slow, as it imports PyTorch.

    wanted = set(arguments.names or workloads.GROUPS)
    if unknown := wanted.difference(workloads.GROUPS, *workloads.GROUPS.values()):
        sys.exit(f"no such workload or group: {', '.join(sorted(unknown))}")
    chosen = [
        (group, name, arguments.models / f"{name}.onnx")
        for group, builders in workloads.GROUPS.items()
        for name in builders
        if wanted & {group, name}
    ]
    arguments.models.mkdir(parents=True, exist_ok=True)
    for group, name, path in chosen:
        if not path.with_suffix(".npz").exists():
            print(f"Exporting {name}", flush=True)
            workloads.export(workloads.GROUPS[group][name], path)

    results = {"device": ask_sessile("devices")[0], "workloads": []}
    options = ("--rounds", arguments.rounds, "--seconds", arguments.seconds)
    for group, name, path in chosen:
        result = ask_sessile("bench", path, "--input", path.with_suffix(".npz"), *options)
        workload = {"engines": {}, "speedup": None, **(result or {}), "model": name, "group": group}
        results["workloads"].append(workload)
        print(report.row(workload), flush=True)

    report.write(results, arguments.output)
    print(f"\n{report.summary(results)}\n\nThe results are in {arguments.output}.")
    if failed := [each["model"] for each in results["workloads"] if each["speedup"] is None]:
        sys.exit(f"no checked result for {', '.join(failed)}")
    if arguments.publish:
        report.publish(results, ROOT / "docs/benchmarks.md")


if __name__ == "__main__":
    main()
