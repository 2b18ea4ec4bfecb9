"""What the command and its worker processes say to each other."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

PEERS = ("eager", "inductor")
UNEXPORTED = "training"
"""ONNX's exporter cannot trace the gradients of this group."""
SANITIZERS = ("memcheck", "racecheck", "synccheck")
FAULTS = ("wrong", "failed", "crashed", "hung")


class Task(NamedTuple):
    group: str
    case: str
    engine: str
    """For a check, a target or a tool of compute-sanitizer. For a model, how it is run."""

    @property
    def label(self) -> str:
        """It is safe as a file's name."""
        return re.sub(r"[^\w.-]", "_", "-".join(self), flags=re.ASCII)[:200]


class Settings(NamedTuple):
    data: str
    """What `pack` wrote."""
    graphs: str
    """Where the C++ tests' cases are written."""
    output: str
    target: str
    """Sessile's, for whole models."""
    is_small: bool
    """Whether models get small inputs, since the target is no GPU."""
    models: dict[str, str]
    """The user's files, by the names of their cases."""
    sizes: dict[str, int]

    @property
    def device(self) -> str:
        """PyTorch's."""
        return "cuda" if self.target == "cuda" else "cpu"

    def failure_folder(self, task: Task) -> Path:
        return Path(self.output, "failures", task.label)


class SkippedError(Exception):
    """The case cannot run on this machine."""


def send(**message: Any) -> None:
    """Through a file in the job's own folder, since tools and drivers write to the streams."""
    with open("messages", "a") as file:
        file.write(json.dumps(message) + "\n")


def record(**values: Any) -> None:
    send(values=values)


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """All other jobs are paused meanwhile."""
    send(turn=True)
    sys.stdin.readline()
    try:
        yield
    finally:
        send(turn=False)
