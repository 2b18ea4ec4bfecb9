"""What a failure leaves: the smallest part of the graph that still fails, and its kernels."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import sessile
from sessile import _native
from sessile._arrays import read_arrays, relative_error, write_arrays
from sessile._files import write_file
from sessile._model import Model, compile_graph, make_options
from sessile._saving import Original
from sessile._signature import Array, Signature

LARGEST_CASE_BYTES = 64 << 20
SHORTEST_TRIAL_SECONDS = 8


class Subject(NamedTuple):
    graph: _native.Graph
    options: dict[str, Any]
    inputs: list[Array]

    def compile(self) -> Model:
        return compile_graph(self.graph, **self.options)

    def named_inputs(self) -> dict[str, Array]:
        return {port[0]: each for port, each in zip(self.graph.inputs(), self.inputs, strict=True)}

    def reference(self) -> dict[str, Array]:
        """From the CPU back end, since the interpreter is too slow for whole models."""
        model = compile_graph(self.graph)
        return dict(zip(model.output_names, model.run(self.inputs), strict=True))

    def excerpt(self, begin: int, end: int) -> "Subject":
        """The nodes in this range, on the values that the earlier ones give."""
        values = self.named_inputs()
        if begin > 0:
            values |= self.excerpt(0, begin).reference()
        graph = self.graph.excerpt(begin, end)
        options = {**self.options, "donate": ()}
        return Subject(graph, options, [values[name] for name, _, _ in graph.inputs()])

    def write_source(self, folder: Path) -> None:
        options = make_options(Signature(self.graph), **self.options)
        files = {}
        if options.target == "cuda":
            architecture = int(_native.describe_gpus()[0]["architecture"].removeprefix("sm_"))
            files = _native.cuda_sources(self.graph, options, architecture)
        elif options.target != "cpu":
            files = _native.opencl_sources(self.graph, options)
        for name, text in files.items():
            (folder / name).write_text(text)

    def write_case(self, folder: Path) -> None:
        contents = Original(lambda: self.graph, self.options, {})
        write_file(folder / "model.sessile", lambda file: contents.write(file.write, False))
        write_arrays(folder / "inputs.npz", self.named_inputs())


def _keep(subject: Subject, written: Path, folder: Path) -> None:
    """Replaces a larger case."""
    for path in folder.glob("kernel_*"):
        path.unlink()
    subject.write_source(folder)
    files = list(written.iterdir())
    if sum(path.stat().st_size for path in files) <= LARGEST_CASE_BYTES:
        for path in files:
            shutil.copy(path, folder)


def _boundary(failing: int, passing: int, fails: Callable[[int], bool]) -> int:
    """The failing value that is nearest to those that pass."""
    while abs(failing - passing) > 1:
        middle = (failing + passing) // 2
        failing, passing = (middle, passing) if fails(middle) else (failing, middle)
    return failing


def gather(subject: Subject, folder: Path, shrinks: bool) -> None:
    """The folder always holds the smallest case so far, so this may be stopped at any time."""
    with tempfile.TemporaryDirectory() as whole:
        subject.write_case(Path(whole))
        _keep(subject, Path(whole), folder)

    def fails(begin: int, end: int) -> bool:
        with tempfile.TemporaryDirectory() as trial:
            start = time.monotonic()
            try:
                part = subject.excerpt(begin, end)
                write_arrays(Path(trial, "expected.npz"), part.reference())
            except sessile.Error:
                return False
            part.write_case(Path(trial))
            # The CPU's time to compile and run it shows how long it should take.
            seconds = SHORTEST_TRIAL_SECONDS + 10 * (time.monotonic() - start)
            try:
                subprocess.run([sys.executable, "-m", __name__, trial], timeout=seconds, check=True)
            except subprocess.SubprocessError:
                _keep(part, Path(trial), folder)
                return True
        return False

    if shrinks and fails(0, len(subject.graph)):
        end = _boundary(len(subject.graph), 0, lambda end: fails(0, end))
        _boundary(0, end, lambda begin: fails(begin, end))


def replay(folder: Path) -> None:
    """Raises unless the case in the folder gives what it should. The later runs replay a graph."""
    model = sessile.load(folder / "model.sessile")
    ports = model._signature
    inputs = read_arrays([folder / "inputs.npz"], ports.inputs)
    expected = read_arrays([folder / "expected.npz"], ports.outputs)
    is_narrow = any(port.dtype.name.endswith("float16") for port in ports.inputs + ports.outputs)
    for _ in range(3):
        for name, actual in zip(model.output_names, model.run(inputs), strict=True):
            error = relative_error(actual, expected[name])
            assert error <= (5e-2 if is_narrow else 1e-4), f"{name} has the error {error:.1e}"


if __name__ == "__main__":
    replay(Path(sys.argv[1]))
