"""An ONNX file that the user names."""

import time
from importlib.util import find_spec
from pathlib import Path

import torch

import sessile
from gpu_kit import timing
from gpu_kit.evidence import Subject
from gpu_kit.tasks import Settings, Task, record
from sessile._arrays import read_arrays, relative_error, seeded_arrays
from sessile._signature import Array, Signature
from sessile._source import read_graph
from sessile._torch import to_tensor

USUAL_SIZE = 128
TUNING_SECONDS = 10
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}


def _inputs(path: Path, settings: Settings) -> dict[str, Array]:
    ports = Signature(read_graph(path)).inputs
    if (beside := path.with_suffix(".npz")).is_file():
        return read_arrays([beside], ports)
    sizes = {size: USUAL_SIZE for port in ports for size in port.shape if isinstance(size, str)}
    sizes |= {size: 1 for port in ports for size in port.shape[:1] if isinstance(size, str)}
    return seeded_arrays(ports, sizes | settings.sizes)


def _reference(path: Path, inputs: dict[str, Array]) -> list[Array]:
    if not find_spec("onnxruntime"):
        record(reference="Sessile on the CPU")
        return sessile.compile(path).run(inputs)
    import onnxruntime

    record(reference=f"ONNX Runtime {onnxruntime.__version__}")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return list(session.run(None, inputs))


def run(task: Task, settings: Settings) -> None:
    path = Path(settings.models[task.case])
    inputs = _inputs(path, settings)
    expected = _reference(path, inputs)
    start = time.perf_counter()
    if task.engine == "tuned":
        shapes = {name: array.shape for name, array in inputs.items()}
        model = sessile.compile(path, settings.target, shapes=shapes, tune=TUNING_SECONDS)
    else:
        model = sessile.compile(path, settings.target)
    record(ready_seconds=time.perf_counter() - start)
    # The first run launches its kernels one by one, and the last replays a graph.
    pairs = [pair for _ in range(3) for pair in zip(model.run(inputs), expected, strict=True)]
    error = max(relative_error(*pair) for pair in pairs)
    types = [each.dtype.name for each in (*inputs.values(), *expected)]
    tolerance = max(TOLERANCES.get(name, 1e-4) for name in types)
    record(error=error, tolerance=tolerance)
    assert error <= tolerance, f"the relative error is {error:.1e}, above {tolerance:.0e}"

    label = "x".join(map(str, next(iter(inputs.values())).shape)) if inputs else ""
    given: dict[str, Array | torch.Tensor] = dict(inputs)
    if settings.device == "cuda":
        given = {name: to_tensor(array).cuda() for name, array in inputs.items()}
    record(sizes=timing.measure({label: lambda: model.run(given)}, settings.device))


def subject(task: Task, settings: Settings) -> Subject:
    path = Path(settings.models[task.case])
    graph = read_graph(path)
    inputs = Signature(graph).arrange(_inputs(path, settings))
    return Subject(graph, {"target": settings.target}, inputs)
