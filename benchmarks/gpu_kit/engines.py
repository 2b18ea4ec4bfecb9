"""A whole model in one engine: checked against PyTorch in float32, and then timed."""

import copy
import shutil
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import sessile
from gpu_kit import floors, quantised, timing
from gpu_kit.catalogue import GROUPS, WEIGHTS_FILE, Case, stored_weights
from gpu_kit.evidence import Subject
from gpu_kit.tasks import PEERS, Settings, SkippedError, Task, record
from sessile._dynamo import segment
from sessile._source import read_graph
from sessile._torch import to_array, to_tensor

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2}

Inputs = dict[str, Tensor]
Binder = Callable[[Inputs], timing.Call]
"""Gives a call on these inputs, which it may change."""


def _as_tensors(outputs: Any) -> list[Tensor]:
    def tensor(each: Any) -> Tensor:
        if torch.is_tensor(each):
            return each
        return to_tensor(each) if hasattr(each, "flags") else torch.from_dlpack(each)

    return [tensor(each) for each in (outputs if isinstance(outputs, tuple | list) else [outputs])]


def _distance(outputs: Any, expected: list[Tensor]) -> float:
    pairs = list(zip(_as_tensors(outputs), expected, strict=True))
    assert [x.shape for x, _ in pairs] == [y.shape for _, y in pairs], "the shapes differ"
    return float(torch.stack([(x.float() - y).norm() / y.norm() for x, y in pairs]).max())


def _copied(inputs: Inputs) -> Inputs:
    return {name: x.clone() for name, x in inputs.items()}


class Trial:
    def __init__(self, task: Task, settings: Settings) -> None:
        if settings.device == "cuda" and not torch.cuda.is_available():
            raise SkippedError("PyTorch finds no GPU")
        torch.set_grad_enabled(False)
        # Sessile's float32 is true float32.
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = task.engine in PEERS
        self.settings = settings
        self.model: sessile.Model | None = None
        self.case: Case = GROUPS[task.group][task.case]
        sizes = self.case.small_sizes() if settings.is_small else self.case.sizes
        with torch.device(settings.device):
            self.module = self.case.module()
            self.inputs = {"x".join(map(str, size)): self.case.inputs(size) for size in sizes}
        for each in self.module.modules():
            each.in_place = True

    def call(self, module: Any, *inputs: Tensor) -> Any:
        if not self.case.model.trains:
            return module(*inputs)
        with torch.enable_grad():
            return torch.autograd.grad(module(*inputs), list(module.parameters()))

    def references(self) -> dict[str, tuple[list[Tensor], float]]:
        """The same weights in float32, with nothing rounded, and how far an engine may be."""
        wide, results = quantised.decode(copy.deepcopy(self.module).float()), {}
        # PyTorch runs a model of bytes in bfloat16.
        least = TOLERANCES[torch.bfloat16 if self.case.model.in_bytes else self.case.dtype]
        for label, inputs in self.inputs.items():
            widened = [x.float() if x.is_floating_point() else x for x in _copied(inputs).values()]
            expected = _as_tensors(self.call(wide, *widened))
            # Rounding builds up in a deep network, for PyTorch as for Sessile.
            rounding = _distance(self.call(self.module, *_copied(inputs).values()), expected)
            results[label] = expected, max(least, 2 * rounding)
        return results

    def write_onnx(self) -> Path:
        path = shutil.copy(Path(self.settings.data, "models", self.case.file_name), ".")
        with open(WEIGHTS_FILE, "wb") as file:
            for _, tensor, offset in stored_weights(self.module):
                file.seek(offset)
                file.write(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return Path(path)

    def fixed_shapes(self) -> dict[str, tuple[int, ...]] | None:
        first = next(iter(self.inputs.values()))
        return None if self.case.is_open else {name: tuple(x.shape) for name, x in first.items()}

    def through_onnx(self) -> Binder:
        path, donate = self.write_onnx(), self.case.model.donated
        start = time.perf_counter()
        model = sessile.compile(path, self.settings.target, None, self.fixed_shapes(), donate)
        self.model, report = model, model.report()
        kernels = report["kernels"]
        record(compile_seconds=time.perf_counter() - start, launches=len(kernels))
        record(**{key: report[key] for key in ("weight_bytes", "workspace_bytes", "donations")})

        def bind(inputs: Inputs) -> timing.Call:
            if self.settings.device == "cuda":
                return partial(model.run, inputs)
            return partial(model.run, {name: to_array(x, name) for name, x in inputs.items()})

        return bind

    def through_dynamo(self) -> Binder:
        # An operator that stays in PyTorch would be timed as Sessile's.
        warnings.filterwarnings("error", "Sessile leaves")
        options = {"target": self.settings.target}
        compiled = torch.compile(self.module, backend="sessile", options=options, fullgraph=True)
        return lambda inputs: partial(self.call, compiled, *self._marked(inputs))

    def _marked(self, inputs: Inputs) -> list[Tensor]:
        for name, axes in self.case.model.open_axes.items() if self.case.is_open else ():
            for axis in axes:
                torch._dynamo.maybe_mark_dynamic(inputs[name], axis)
        return list(inputs.values())

    def in_pytorch(self, engine: str) -> Binder:
        module, dtype = quantised.decode(self.module), self.case.dtype
        if self.case.model.in_bytes:
            module.to(dtype := torch.bfloat16)
        has_images = any(x.dim() == 4 for x in module.state_dict().values())
        if has_images:
            module = module.to(memory_format=torch.channels_last)
        if engine == "inductor":
            module = torch.compile(module, mode="reduce-overhead", fullgraph=True)

        def bind(inputs: Inputs) -> timing.Call:
            if has_images:
                layout = torch.channels_last
                inputs = {key: x.to(dtype, memory_format=layout) for key, x in inputs.items()}
            call = partial(self.call, module, *self._marked(inputs))
            if self.settings.device == "cpu":
                return call
            if engine == "eager":
                return _as_graph(call)
            # Its graphs would otherwise copy the inputs, and refuse to update a cache.
            for x in inputs.values():
                torch._dynamo.mark_static_address(x, guard=False)
            return call

        return bind


def _as_graph(call: timing.Call) -> timing.Call:
    """So that Python's time for each operator does not count."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()

    # The graph holds only the addresses of the inputs that `call` owns.
    def replay(owner: timing.Call = call) -> Any:
        graph.replay()
        return outputs

    return replay


def run(task: Task, settings: Settings) -> None:
    trial = Trial(task, settings)
    references = trial.references()
    start = time.perf_counter()
    if task.engine in PEERS:
        bind = trial.in_pytorch(task.engine)
    else:
        bind = trial.through_dynamo() if task.engine == "dynamo" else trial.through_onnx()
    calls: dict[str, timing.Call] = {}
    errors: dict[str, dict[str, float]] = {}
    for label, (expected, tolerance) in references.items():
        calls[label] = bind(_copied(trial.inputs[label]))
        # The first run launches its kernels one by one, and the last replays a graph.
        for _ in range(3):
            error = _distance(calls[label](), expected)
            if not errors:
                record(ready_seconds=time.perf_counter() - start)
            errors[label] = {"error": error, "tolerance": tolerance}
            assert error <= tolerance, f"the error at {label} is {error:.1e}, above {tolerance:.1e}"
    times = timing.measure(calls, settings.device)
    dtype = torch.int8 if trial.case.model.in_bytes else trial.case.dtype
    for label, each in times.items():
        launches = each.pop("launches_us", [])
        if trial.model and settings.device == "cuda":
            calls[label]()  # The report is that of the latest sizes.
            each["kernels"] = floors.compare(trial.model.report(), launches, dtype)
    record(sizes={label: errors[label] | times[label] for label in calls})


def subject(task: Task, settings: Settings) -> Subject:
    trial = Trial(task, settings)
    inputs = next(iter(trial.inputs.values()))
    options: dict[str, Any] = {"target": settings.target}
    if task.engine != "dynamo":
        graph, tensors = read_graph(trial.write_onnx(), trial.fixed_shapes()), [*inputs.values()]
        options["donate"] = trial.case.model.donated
    else:
        # The graph and its inputs are taken from the back end, which stops short of running them.
        compiler = mock.patch.object(segment, "compile_graph")
        runner = mock.patch.object(segment.Program, "_run_stored", side_effect=InterruptedError)
        with compiler as compiled, runner as ran:
            compiled.return_value._donors = mock.MagicMock()
            try:
                trial.through_dynamo()(inputs)()
            except InterruptedError:
                graph, tensors = compiled.call_args.args[0], ran.call_args.args[0]
    return Subject(graph, options, [to_array(x.cpu().contiguous(), "") for x in tensors])
