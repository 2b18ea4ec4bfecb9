"""Check Sessile on a GPU, and then race it against PyTorch, within a budget of time."""

import argparse
import importlib.metadata
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import sessile
from gpu_kit.agenda import Agenda, make_agenda
from gpu_kit.jobs import Job, Pool, find_sanitizer
from gpu_kit.results import Results, is_fault
from gpu_kit.tasks import Settings, Task
from sessile import _native
from sessile._cli import named_size, positive
from sessile._devices import describe_device, list_devices

CHECKS_SHARE = 0.45
"""Of the budget. Checks that have not started by then wait for the timings."""
SHRUNK_IN_A_GROUP = 2
EVIDENCE_SECONDS = 60
GPU_BYTES_OF_A_JOB = 4 << 30


class Run:
    def __init__(self, agenda: Agenda, settings: Settings, results: Results) -> None:
        self._agenda, self._settings, self._results = agenda, settings, results
        self._urgent: list[Job] = []
        self._faults: Counter[str] = Counter()

    def finish(self, scratch: Path, start: float, seconds: float, jobs: int) -> None:
        pool = Pool(self._settings, scratch, self._report, self._urgent.append)
        try:
            while (spent := time.monotonic() - start) < seconds:
                checks, timings = self._agenda
                order = [checks, timings] if spent < CHECKS_SHARE * seconds else [timings, checks]
                waiting = next(filter(None, [self._urgent, *order]), None)
                if waiting and len(pool.workers) < jobs and not pool.alone:
                    pool.start(waiting.pop(0))
                elif not pool.workers:
                    break
                else:
                    pool.advance()
                    self._results.write()
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
        finally:
            pool.stop()
            self._results.write()

    def _report(self, job: Job, task: Task, values: dict[str, Any], log: str) -> None:
        folder = self._settings.failure_folder(task)
        if job.action != "run":
            if values["status"] != "passed":
                (folder / "evidence.log").write_text(f"{values['detail']}\n{log}")
            return
        self._results.add(task, values)
        if is_fault(task, values):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "log.txt").write_text(f"{values['detail']}\n{log}")
            self._faults[task.group] += 1
            action = "shrink" if self._faults[task.group] <= SHRUNK_IN_A_GROUP else "keep"
            self._urgent.append(Job([task], EVIDENCE_SECONDS, action))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    add = parser.add_argument
    add(
        "cases",
        nargs="*",
        help="checks, timings, sanitizer, a group, or a pattern for GROUP/CASE[/ENGINE]",
    )
    add("--output", type=Path, metavar="DIR", help="for results.json, results.txt and failures/")
    add("--seconds", type=positive(float), default=480, help="the budget (default: %(default)s)")
    add(
        "--device",
        default="cuda",
        help="cuda (the default), opencl[:N], or cpu, which checks through OpenCL if it is there",
    )
    add("--model", type=Path, action="append", default=[], metavar="FILE", help="an ONNX file")
    add(
        "--size",
        type=named_size,
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="of an open dimension of such a file (default: 1 for a first axis, or else 128)",
    )
    add("--jobs", type=positive(int), metavar="N", help="how many cases are prepared at once")
    add("--case-seconds", type=positive(float), metavar="N", help="when a case counts as hung")
    add("--list", action="store_true", help="print the cases, and run nothing")
    return parser


def is_gpu(target: str, devices: list[dict[str, Any]]) -> bool:
    named = [each for each in devices if target in (each["target"], each["target"].split(":")[0])]
    return target == "cuda" or any(each.get("is_gpu") for each in named)


def check_targets(device: str, devices: list[dict[str, Any]]) -> list[str]:
    opencl = [each for each in devices if each["target"].startswith("opencl")]
    if device == "cuda":
        return ["cuda", "opencl"] if is_gpu("opencl", devices) else ["cuda"]
    return ["opencl"] if device == "cpu" and opencl else [device]


def usual_jobs(device: str, devices: list[dict[str, Any]]) -> int:
    gpus = [each for each in devices if each["target"] == device == "cuda"]
    room = [each["memory_bytes"] // GPU_BYTES_OF_A_JOB for each in gpus[:1]]
    return max(1, min([_native.default_threads(), *room]))


def describe_machine(device: str, devices: list[dict[str, Any]]) -> dict[str, Any]:
    wanted = ("torch", "triton", "onnxruntime")
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    return {
        "device": describe_device(device, _native.default_threads()),
        "versions": {
            "sessile": sessile.__version__,
            "python": sys.version.split()[0],
            **{name: installed[name] for name in wanted if name in installed},
        },
        "sanitizer": find_sanitizer() is not None,
        "devices": devices,
    }


def main(data: Path) -> int:
    start = time.monotonic()
    parser = make_parser()
    arguments = parser.parse_intermixed_args()
    if not arguments.output and not arguments.list:
        parser.error("--output is needed")
    if missing := [path for path in arguments.model if not path.is_file()]:
        parser.error(f"no such file: {missing[0]}")
    index = json.loads((data / "index.json").read_text())
    devices = list_devices()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="sessile-jobs-") as scratch:
        settings = Settings(
            data=str(data.resolve()),
            graphs=scratch,
            output=str(Path(arguments.output or ".").resolve()),
            target=arguments.device,
            is_small=not is_gpu(arguments.device, devices),
            models={
                f"{number}_{path.stem}": str(path.absolute())
                for number, path in enumerate(arguments.model, 1)
            },
            sizes=dict(arguments.size),
        )
        try:
            targets = check_targets(arguments.device, devices)
            agenda = make_agenda(index, settings, targets, arguments.cases)
            tasks = [task for jobs in agenda for job in jobs for task in job.tasks]
            if arguments.list:
                print(*map("/".join, tasks), sep="\n")
                return 0
            machine = describe_machine(arguments.device, devices)
            results = Results(arguments.output, machine, tasks)
        except (ValueError, OSError, sessile.Error) as error:
            parser.exit(2, f"run: error: {error}\n")
        for task in tasks:
            shutil.rmtree(settings.failure_folder(task), ignore_errors=True)
        if groups := {task.group for task in tasks}.intersection(index["generated"]):
            subprocess.check_output([data / "gpu_cases", scratch, *groups])
        if arguments.case_seconds:
            for jobs in agenda:
                jobs[:] = [job._replace(seconds=arguments.case_seconds) for job in jobs]
        count = arguments.jobs or usual_jobs(arguments.device, devices)
        Run(agenda, settings, results).finish(Path(scratch), start, arguments.seconds, count)
    print(f"\n{results.table()}")
    return int(results.has_faults())
