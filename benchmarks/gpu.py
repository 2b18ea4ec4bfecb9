"""Check Sessile on an NVIDIA GPU, then race it against PyTorch.

It needs an installed Sessile, pytest, what workloads.py needs, and no network. Workers prepare
their cases at the same time, and are then timed one at a time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

import sessile
from gpu_cases import BUILDERS, GROUPS
from workloads import build

ROOT = Path(__file__).resolve().parents[1]
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
PROFILED_RUNS = 10
TIMED_SECONDS = 0.1

Result = dict[str, Any]


def measure(run: Callable[[], object]) -> Result:
    """The median time of a call that waits for its result, and the time inside its kernels."""
    for _ in range(5):
        run()
    times: list[float] = []
    while len(times) < PROFILED_RUNS or sum(times) < TIMED_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    with torch.profiler.profile() as profile:
        for _ in range(PROFILED_RUNS):
            run()
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    events.sort(key=lambda event: event.time_range.start)
    count = len(events) // PROFILED_RUNS
    kernels = [
        statistics.median(event.time_range.elapsed_us() for event in events[number::count])
        for number in range(count)
    ]
    return {"call_us": 1e6 * statistics.median(times), "gpu_us": sum(kernels), "kernels": kernels}


def replayed(run: Callable[[], object]) -> Callable[[], object]:
    """The peer as a CUDA graph, so that Python's time for each operator does not count."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay


def prepare(name: str, device: str, peer: str, folder: Path) -> Callable[[], Result]:
    """Compile and check a case. The result times it."""
    module, named = build(BUILDERS[name])
    path = folder / f"{name}.onnx"
    program = torch.onnx.export(
        module, tuple(named.values()), input_names=list(named), dynamo=True, verbose=False
    )
    program.save(path)
    start = time.perf_counter()
    model = sessile.compile(path, target=device)
    result: Result = {"compile_seconds": time.perf_counter() - start}
    module, inputs = module.to(device), [x.to(device) for x in named.values()]

    def run_module(function: Callable[..., Any]) -> list[Any]:
        with torch.device(device):
            outputs = function(*inputs)
        return list(outputs) if isinstance(outputs, tuple) else [outputs]

    expected = run_module(module)
    # The third run replays a graph.
    outputs = [model.run(inputs) for _ in range(3)][-1]
    errors = [
        float((torch.from_dlpack(found).double() - wanted).norm() / wanted.double().norm())
        for found, wanted in zip(outputs, expected, strict=True)
    ]
    result["error"] = max(errors)
    result["agrees"] = all(error <= TOLERANCES[expected[0].dtype] for error in errors)
    result["report"] = model.report()
    rival = torch.compile(module) if peer == "compile" else module
    run_module(rival)

    def time_both() -> Result:
        def run_rival() -> object:
            return run_module(rival)

        result["sessile"] = measure(lambda: model.run(inputs))
        result["pytorch"] = measure(replayed(run_rival) if device == "cuda" else run_rival)
        return result

    return time_both


def work(arguments: argparse.Namespace) -> None:
    """Say when the cases are ready, wait for a line, then time them and print the results."""
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    torch.set_grad_enabled(False)
    torch.set_num_threads(2)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    results: dict[str, Result] = {}

    def attempt(name: str, step: Callable[..., Any], *given: object) -> Any:
        try:
            return step(*given)
        except Exception as error:
            results[name] = {"agrees": False, "failure": f"{type(error).__name__}: {error}"}

    with tempfile.TemporaryDirectory() as folder:
        timers = {
            name: attempt(name, prepare, name, arguments.device, arguments.peer, Path(folder))
            for name in arguments.cases
        }
    print("ready", file=channel)
    sys.stdin.readline()
    for name, timer in timers.items():
        if timer and (result := attempt(name, timer)):
            results[name] = result
    print(json.dumps(results), file=channel)


def check() -> dict[str, Any]:
    """Run the hazards, the operator cases and the tests of the interface."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        paths = f"pythonpath={ROOT / 'tests/python'}"
        options = ["-q", "--tb=short", "-o", paths, "-o", "junit_family=legacy"]
        command = [sys.executable, "-m", "pytest", *options, f"--junitxml={report}"]
        status = subprocess.run([*command, ROOT / "tests/python/test_cuda.py"]).returncode
        tree = ElementTree.parse(report)
    counts = {key: int(tree.getroot()[0].attrib[key]) for key in ("tests", "failures", "skipped")}
    operators = [int(entry.attrib["value"]) for entry in tree.iter("property")]
    return {"passed": status == 0, **counts, "operator_cases": sum(operators)}


def race(names: list[str], arguments: argparse.Namespace, wait: Callable[[], object]) -> Result:
    count = min(len(names), len(os.sched_getaffinity(0)))
    command = [sys.executable, __file__, "--worker", "--peer", arguments.peer]
    command += ["--device", arguments.device]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([*command, *names[first::count]], **pipes) for first in range(count)
    ]
    for worker in workers:
        assert worker.stdout
        worker.stdout.readline()
    wait()
    results = {name: {"agrees": False, "failure": "its worker stopped"} for name in names}
    for worker in workers:
        results |= json.loads(worker.communicate("go\n")[0] or "{}")
    return results


def describe(name: str, result: Result) -> str:
    if "failure" in result:
        return f"{name:24} FAILED: {result['failure'][:300]}"
    columns = [f"{name:24}", f"{result['error']:8.1e}" + (" " if result["agrees"] else "!")]
    for key in ("gpu_us", "call_us"):
        own, peer = result["sessile"][key], result["pytorch"][key]
        columns.append(f"{own:9.1f} {peer:9.1f} {peer / own if own else 0:5.2f}")
    return " ".join(columns)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="groups or cases of gpu_cases.py (default: all)")
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--peer", choices=("eager", "compile"), default="eager")
    parser.add_argument("--no-checks", action="store_true", help="skip the tests")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses the float32 cases"
    )
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        work(arguments)
        return 0
    wanted = arguments.cases or list(GROUPS)
    if unknown := set(wanted).difference(GROUPS, BUILDERS):
        parser.error(f"no such group or case: {', '.join(sorted(unknown))}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    names = list(dict.fromkeys(name for word in wanted for name in GROUPS.get(word, [word])))

    with ThreadPoolExecutor() as pool:
        checks = pool.submit(dict if arguments.no_checks else check)
        results = race(names, arguments, checks.result)
    summary = {
        "gpu": torch.cuda.get_device_name() if arguments.device == "cuda" else None,
        "torch": torch.__version__,
        "peer": arguments.peer,
        "checks": checks.result(),
        "cases": results,
    }
    arguments.output.write_text(json.dumps(summary))
    print(f"{summary['gpu']}; checks: {checks.result()}")
    print(f"{'':24} {'error':>8}  {'kernels, us: own, peer':>25} {'call, us: own, peer':>25}")
    for name, result in results.items():
        print(describe(name, result))
    agrees = all(result["agrees"] for result in results.values())
    return 0 if agrees and checks.result().get("passed", True) else 1


if __name__ == "__main__":
    sys.exit(main())
