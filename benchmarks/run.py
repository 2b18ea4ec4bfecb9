"""Races the workloads with `sessile bench`, and writes the results, a table and a chart."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import report

ROOT = Path(__file__).resolve().parents[1]
ROUNDING = {"quantised": ["--tolerance=0.3"], "bf16": ["--tolerance=0.3", "--bf16"]}
"""Seeded weights magnify rounding, so that no two engines agree closely on these groups."""


def ask(*words: object, environment: dict[str, str] | None = None) -> Any:
    """The JSON of a Python command, or nothing if it failed before it had a result."""
    command = [sys.executable, *map(str, words)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment).stdout
    return json.loads(output) if output else None


def ask_sessile(*words: object) -> Any:
    return ask("-m", "sessile", *words, "--json")


def time_torch_compile(group: str, name: str, threads: int, seconds: str, *options: object) -> Any:
    script = Path(__file__).with_name("torch_compile.py")
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "SESSILE_CACHE_DIR": cache}
        words = (script, group, name, "--threads", threads, "--seconds", seconds, *options)
        return ask(*words, environment=environment)


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help="workloads or groups (default: all)")
    parser.add_argument(
        "--models", type=Path, default=ROOT / "build/models", help="where exported models are kept"
    )


def export_chosen(
    arguments: argparse.Namespace, with_open: bool = False
) -> list[tuple[str, str, Path]]:
    """The group, name and file of each chosen workload. Exports those that are missing."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import open_workloads  # Slow, as it imports PyTorch.
    import workloads

    groups = {group: list(builders) for group, builders in workloads.GROUPS.items()}
    if with_open:
        for label in open_workloads.SIZES:
            groups.setdefault(open_workloads.group_of(label), []).append(label)
        if "avx512_bf16" in Path("/proc/cpuinfo").read_text():
            groups["bf16"] = groups["networks"]
    wanted = set(arguments.names or groups)
    if unknown := wanted.difference(groups, *groups.values()):
        sys.exit(f"no such workload or group: {', '.join(sorted(unknown))}")
    chosen = [
        (group, name, arguments.models / f"{name}.onnx")
        for group, names in groups.items()
        for name in names
        if wanted & {group, name}
    ]
    arguments.models.mkdir(parents=True, exist_ok=True)
    for group, name, path in chosen:
        if path.with_suffix(".npz").exists():
            continue
        print(f"Exporting {name}", flush=True)
        if name in open_workloads.SIZES:
            open_workloads.export(name, path)
        else:
            workloads.export(workloads.GROUPS["networks" if group == "bf16" else group][name], path)
    return chosen


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_arguments(parser)
    parser.add_argument(
        "--output", type=Path, default=ROOT / "build/benchmarks", help="where the results go"
    )
    parser.add_argument("--publish", action="store_true", help="also put the results in docs/")
    parser.add_argument(
        "--torch-compile", action="store_true", help="also time torch.compile, which is slow"
    )
    parser.add_argument("--rounds", default="3", help="as for `sessile bench`")
    parser.add_argument("--seconds", default="1", help="as for `sessile bench`")
    return parser.parse_args()


def is_as_close_as_openvino(engines: dict[str, Any]) -> bool:
    """To the reference. Where OpenVINO does not round at all, one rounding of 1% may show."""
    ours, theirs = (engines.get(name, {}).get("error") for name in ("sessile", "openvino"))
    return None not in (ours, theirs) and ours <= max(1.25 * theirs, 0.01)


def measure(
    group: str, name: str, path: Path, threads: int, arguments: argparse.Namespace
) -> report.Workload:
    import workloads

    bench = ["bench", path, "--input", path.with_suffix(".npz")]
    bench += ["--rounds", arguments.rounds, "--seconds", arguments.seconds]
    bench += [f"--donate={input_name}" for input_name in workloads.DONATED.get(name, ())]
    bench += ROUNDING.get(group, [])
    result = ask_sessile(*bench)
    if group in ROUNDING and result and not is_as_close_as_openvino(result["engines"]):
        result["speedup"] = None
    workload = {"engines": {}, "speedup": None, **(result or {}), "model": name, "group": group}
    if arguments.torch_compile and group in workloads.GROUPS:
        workload["torch_compile"] = time_torch_compile(group, name, threads, arguments.seconds)
    print(report.row(workload, workload.get("peaks")), flush=True)
    return workload


def main() -> None:
    arguments = parse_arguments()
    chosen = export_chosen(arguments, with_open=True)
    device = ask_sessile("devices")[0]
    measured = [measure(*each, device["threads"], arguments) for each in chosen]
    results = {"device": device, "workloads": measured}
    for position, each in enumerate(chosen):
        if report.is_disturbed(measured[position], results):
            print(f"The machine was busy during {each[1]}: measuring it again", flush=True)
            again = measure(*each, device["threads"], arguments)
            measured[position] = min(measured[position], again, key=report.slowness)

    report.write(results, arguments.output)
    print(f"\n{report.summary(results)}\n\nThe results are in {arguments.output}.")
    if failed := [each["model"] for each in results["workloads"] if not report.is_checked(each)]:
        sys.exit(f"no checked result for {', '.join(failed)}")
    if arguments.publish:
        report.publish(results, ROOT / "docs/benchmarks.md")


if __name__ == "__main__":
    main()
