"""The C++ tests' graphs, the hazards and ONNX's operator cases."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import sessile
from gpu_kit.evidence import Subject
from gpu_kit.tasks import SANITIZERS, Settings, Task
from sessile import _native
from sessile._signature import Array
from sessile._source import read_graph

UNITS = {"float16": 2**-10, "bfloat16": 2**-7}


class Example(NamedTuple):
    """An ONNX model with its right answers."""

    model: bytes
    feeds: dict[str, Array]
    expected: list[Array]
    tolerances: list[tuple[float, float]]
    """Relative and absolute, for each output."""


def assert_close(actual: Array, expected: Array, relative: float, absolute: float) -> None:
    """Types, shapes, integers, NaNs and infinities must match exactly."""
    found, wanted = (f"{each.dtype}{list(each.shape)}" for each in (actual, expected))
    assert found == wanted, f"expected {wanted}, found {found}"
    if expected.dtype.kind in "biu":
        agrees = actual == expected
    else:
        wide = actual.astype(np.float64), expected.astype(np.float64)
        agrees = np.isclose(*wide, relative, absolute, equal_nan=True)
    wrong = np.flatnonzero(~agrees)
    assert wrong.size == 0, (
        f"{wrong.size} of {agrees.size} elements differ; "
        f"element {wrong[0]} is {actual.flat[wrong[0]]}, not {expected.flat[wrong[0]]}"
    )


def target_of(task: Task) -> str:
    return "cuda" if task.engine in SANITIZERS else task.engine


def _generated(task: Task, settings: Settings) -> list[Subject] | None:
    """One for each run. A second file's graph gives all their inputs as constants."""
    stem = Path(settings.graphs, task.group, task.case)
    if not stem.parent.is_dir():
        return None
    case, inputs = (_native.SavedModel.open(bytes(stem) + end) for end in (b".graph", b".inputs"))
    graph, about = case.graph(), json.loads(case.settings())
    arrays, count = _native.interpret(inputs.graph(), []), len(graph.inputs())
    options = {"target": target_of(task), "threads": 1, "gpu": about["gpu"]}
    options["schedules"] = about["schedules"]
    return [
        Subject(graph, options, arrays[run * count : (run + 1) * count])
        for run in range(about["runs"])
    ]


def _example(task: Task, settings: Settings) -> tuple[Example, Path]:
    with zipfile.ZipFile(Path(settings.data, "examples.zip")) as archive:
        example: Example = pickle.loads(archive.read(f"{task.group}/{task.case}"))
    path = Path(f"{task.label}.onnx")
    path.write_bytes(example.model)
    return example, path


def run(task: Task, settings: Settings) -> None:
    if runs := _generated(task, settings):
        model = runs[0].compile()
        for each in runs:
            outputs = model.run(each.inputs)
            pairs = zip(outputs, _native.interpret(each.graph, each.inputs), strict=True)
            for actual, expected in pairs:
                # As in the C++ tests. A narrow float may be one unit off.
                sizes = np.abs(expected.astype(np.float64))
                scale = sizes[np.isfinite(sizes)].max(initial=1)
                assert_close(actual, expected, UNITS.get(expected.dtype.name, 0), 2e-5 * scale)
        return
    example, path = _example(task, settings)
    outputs = sessile.compile(path, target_of(task), threads=1).run(example.feeds)
    for actual, expected, bounds in zip(outputs, example.expected, example.tolerances, strict=True):
        assert_close(actual, expected, *bounds)


def subject(task: Task, settings: Settings) -> Subject:
    if runs := _generated(task, settings):
        return runs[0]
    example, path = _example(task, settings)
    inputs = sessile.compile(path)._signature.arrange(example.feeds)
    return Subject(read_graph(path), {"target": target_of(task)}, inputs)
