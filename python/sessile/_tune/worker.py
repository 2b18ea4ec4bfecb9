"""A process that measures, so that a candidate which crashes or hangs ends only that process."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from sessile._devices import describe_device
from sessile._error import Error
from sessile._tune.measurement import Job

PROGRAM = """
import sys
sys.path.insert(0, sys.argv[2])
from sessile._tune.measurement import main
main()
"""


class LostError(Error):
    """The worker is gone, through no fault of the candidate's."""


class Worker(Protocol):
    device: str

    def call(self, seconds: float | None, method: str, *arguments: Any) -> Any:
        """A method of `Bench`. A failure, a crash and the end of the time all raise `Error`."""

    def close(self) -> None: ...


class LocalWorker:
    def __init__(self, job: Job) -> None:
        self.device = describe_device(job.options["target"], job.options["threads"])
        self.job = pickle.dumps(job)
        # Candidates would crowd useful kernels out of the user's cache.
        self.cache = tempfile.TemporaryDirectory(prefix="sessile-tune-", ignore_cleanup_errors=True)
        self.running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self.baseline: Any = None
        self.is_closed = False

    def call(self, seconds: float | None, method: str, *arguments: Any) -> Any:
        if self.is_closed:
            raise LostError("the worker has been closed")
        if self.running is None:
            self.start()
            self.baseline = self.exchange(None, ("baseline",), self.job)
        return (
            self.baseline if method == "baseline" else self.exchange(seconds, (method, *arguments))
        )

    def start(self) -> None:
        near, far = socket.socketpair()
        with far:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", PROGRAM, str(far.fileno()), Path(__file__).parents[2]],
                env={**os.environ, "SESSILE_CACHE_DIR": self.cache.name},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
                process_group=0,  # Ctrl-C is for the tuner, which then ends this.
            )
        self.running = process, Connection(near.detach())

    def exchange(self, seconds: float | None, request: tuple[Any, ...], job: bytes = b"") -> Any:
        assert self.running
        process, connection = self.running
        try:
            if job:
                connection.send_bytes(job)
            connection.send(request)
            if not connection.poll(seconds):
                self.stop()
                raise Error(f"it took longer than {seconds:.0f} s")
            answer = connection.recv()
        except (EOFError, OSError):
            self.stop()
            raise Error(f"its process ended with status {process.wait()}") from None
        if isinstance(answer, Error):
            raise answer
        return answer

    def stop(self) -> None:
        if running := self.running:
            self.running = None
            running[0].kill()
            running[0].wait()

    def close(self) -> None:
        self.is_closed = True
        self.stop()
        self.cache.cleanup()
