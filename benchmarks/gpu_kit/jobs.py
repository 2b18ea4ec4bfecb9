"""Runs jobs side by side, each in a process, and survives whatever those do."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from gpu_kit.tasks import SANITIZERS, Settings, Task

POLL_SECONDS = 0.02
LONGEST_TURN_SECONDS = 30
SANITIZER_STATUS = 86


class Job(NamedTuple):
    tasks: list[Task]
    """A worker ends at the first of them that fails."""
    seconds: float
    """For each task, while it is not paused."""
    action: str = "run"
    """Or "keep" or "shrink", which write the evidence of a task that has failed."""


def find_sanitizer() -> str | None:
    return shutil.which("compute-sanitizer", path=f"{os.getenv('PATH')}:/usr/local/cuda/bin")


class Worker:
    def __init__(self, job: Job, settings: Settings, scratch: Path) -> None:
        self.job, self.position = job, 0
        self.values: dict[str, Any] = {}
        self.seconds = self.turn_seconds = 0.0
        self.wants_turn = False
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        (self.folder / "messages").touch()
        self._bytes_read = 0
        (self.folder / "job").write_text(json.dumps([settings, job.action, job.tasks]))
        command = [sys.executable, "-X", "faulthandler", "-m", "gpu_kit.worker"]
        if job.action == "run" and (tool := job.tasks[0].engine) in SANITIZERS:
            flags = ["--tool", tool, "--error-exitcode", str(SANITIZER_STATUS)]
            command = [str(find_sanitizer()), *flags, *command]
        # Empty caches make times to compile true, and leave nothing behind.
        private = ("TMPDIR", "SESSILE_CACHE_DIR", "POCL_CACHE_DIR", "TRITON_CACHE_DIR")
        environment = {
            **os.environ,
            **dict.fromkeys(private, str(self.folder)),
            # Each of these would start a thread or a process for each core, in each job.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "ORT_DISABLE_TELEMETRY": "1",
        }
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=environment,
                process_group=0,
            )

    def messages(self) -> list[dict[str, Any]]:
        with (self.folder / "messages").open("rb") as file:
            file.seek(self._bytes_read)
            lines = file.read().split(b"\n")[:-1]
        self._bytes_read += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        # A process that is stuck in the driver may not die.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=2)
        shutil.rmtree(self.folder, ignore_errors=True)


class Pool:
    """`report` gets each task's result with its worker's log, and `resume` what a worker left."""

    def __init__(
        self,
        settings: Settings,
        scratch: Path,
        report: Callable[[Job, Task, dict[str, Any], str], None],
        resume: Callable[[Job], None],
    ) -> None:
        self._settings, self._scratch = settings, scratch
        self._report, self._resume = report, resume
        self.workers: list[Worker] = []
        self.alone: Worker | None = None
        """The worker that is being timed, while the others are paused."""

    def start(self, job: Job) -> None:
        self.workers.append(Worker(job, self._settings, self._scratch))

    def advance(self) -> None:
        start = time.monotonic()
        time.sleep(POLL_SECONDS)
        elapsed = time.monotonic() - start
        for worker in [self.alone] if self.alone else list(self.workers):
            worker.seconds += elapsed
            worker.turn_seconds += elapsed if worker is self.alone else 0
            self._listen(worker)
        if not self.alone and (waiting := [each for each in self.workers if each.wants_turn]):
            self._give_turn(waiting[0])

    def stop(self) -> None:
        for worker in list(self.workers):
            self._end(worker, {"status": "unfinished", "detail": "the run ended first"})

    def _listen(self, worker: Worker) -> None:
        status = worker.process.poll()
        for message in worker.messages():
            if "values" in message:
                worker.values.update(message["values"])
            elif "turn" in message:
                worker.wants_turn = message["turn"]
                self._end_turn(worker)
            else:
                self._finish_task(worker, "")
        if status is not None:
            self._end(worker, _outcome(status, worker))
        elif worker.seconds > worker.job.seconds or worker.turn_seconds > LONGEST_TURN_SECONDS:
            self._end(worker, {"status": "hung", "detail": f"no end in {worker.seconds:.0f} s"})

    def _finish_task(self, worker: Worker, log: str) -> None:
        values = {**worker.values, "seconds": round(worker.seconds, 2)}
        self._report(worker.job, worker.job.tasks[worker.position], values, log)
        worker.position, worker.values, worker.seconds = worker.position + 1, {}, 0

    def _end(self, worker: Worker, outcome: dict[str, str]) -> None:
        worker.values.update(outcome)
        log = worker.log()
        worker.close()
        self.workers.remove(worker)
        self._end_turn(worker)
        self._finish_task(worker, log)
        if rest := worker.job.tasks[worker.position :]:
            self._resume(worker.job._replace(tasks=rest))

    def _give_turn(self, worker: Worker) -> None:
        self.alone, worker.wants_turn, worker.turn_seconds = worker, False, 0
        for other in self.workers:
            if other is not worker:
                other.signal(signal.SIGSTOP)
        assert worker.process.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(worker.process.stdin.fileno(), b"\n")

    def _end_turn(self, worker: Worker) -> None:
        if self.alone is worker:
            self.alone = None
            for other in self.workers:
                other.signal(signal.SIGCONT)


def _outcome(status: int, worker: Worker) -> dict[str, str]:
    """What the end of a process adds to what it said."""
    if status == 0 and "status" in worker.values:
        return {}
    if worker.job.tasks[0].engine in SANITIZERS and "Device not supported" in worker.log():
        return {"status": "skipped", "detail": "compute-sanitizer does not support this device"}
    if status == SANITIZER_STATUS:
        return {"status": "wrong", "detail": "compute-sanitizer reports errors"}
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return {"status": "crashed", "detail": str(cause)}
