"""One job of benchmarks/gpu.py: Sessile and eager PyTorch on a case, or torch.compile on it.

It writes a line of JSON for each result, and for the start and the end of each turn on the GPU.
"""

import contextlib
import copy
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity

import sessile
from gpu_cases import BUILDERS, donated
from workloads import build

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2}
PROFILED_RUNS = 5
TIMED_SECONDS = 0.04
VARIANTS = {
    "sessile": {"_SESSILE_CUBLAS": "never", "_SESSILE_OVERLAP": "never"},
    "overlap": {"_SESSILE_CUBLAS": "never", "_SESSILE_OVERLAP": "always"},
    "cublas": {"_SESSILE_CUBLAS": "always", "_SESSILE_OVERLAP": "never"},
}

Result = dict[str, Any]
Run = Callable[[], object]


def send(**message: object) -> None:
    print(json.dumps(message), file=CHANNEL, flush=True)


def record(engine: str, **values: object) -> None:
    send(engine=engine, values=values)


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """All other jobs are paused meanwhile."""
    send(turn=True)
    sys.stdin.readline()
    try:
        yield
    finally:
        send(turn=False)


def call_microseconds(run: Run) -> float:
    """The median time of a call that waits for its result."""
    times: list[float] = []
    while len(times) < 2 * PROFILED_RUNS or sum(times) < TIMED_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def trace(run: Run, device: str) -> Result:
    """The time from the first kernel's start to the last one's end, and that of each kernel."""
    activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        for _ in range(PROFILED_RUNS):
            run()
    events = [event for event in profile.events() if event.device_type.name == device.upper()]
    events.sort(key=lambda event: event.time_range.start)
    count, rest = divmod(len(events), PROFILED_RUNS)
    if count == 0 or rest != 0:
        return {"note": f"the profiler saw {len(events)} kernels in {PROFILED_RUNS} runs"}
    spans = [
        max(event.time_range.end for event in events[first : first + count])
        - events[first].time_range.start
        for first in range(0, len(events), count)
    ]
    kernels = [
        {
            "function": events[number].name[:100],
            "us": statistics.median(each.time_range.elapsed_us() for each in events[number::count]),
        }
        for number in range(count)
    ]
    return {"gpu_us": statistics.median(spans), "kernels": kernels}


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def listed(outputs: Any) -> list[Tensor]:
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def distance(found: list[Tensor], wanted: list[Tensor]) -> float:
    errors = [(x.float() - y).norm() / y.norm() for x, y in zip(found, wanted, strict=True)]
    return float(torch.stack(errors).max())


class Case:
    def __init__(self, name: str, device: str) -> None:
        self.name, self.device = name, device
        self.module, self.named = build(BUILDERS[name])
        self.reports: dict[str, Result] = {}

    def export(self, path: Path) -> None:
        start = time.perf_counter()
        inputs, names = tuple(self.named.values()), list(self.named)
        program = torch.onnx.export(
            self.module, inputs, input_names=names, dynamo=True, verbose=False
        )
        program.save(path, external_data=True)
        record("sessile", export_seconds=time.perf_counter() - start)

    def fresh_inputs(self) -> list[Tensor]:
        return [x.to(self.device, copy=True) for x in self.named.values()]

    def move_to_device(self) -> None:
        """Also computes the reference: the same weights and inputs, in float32."""
        self.module.to(self.device)
        if donated(self.name):
            self.module.in_place = True
        wide = [x.float() if x.is_floating_point() else x for x in self.fresh_inputs()]
        self.expected = listed(copy.deepcopy(self.module).float()(*wide))
        outputs = listed(self.module(*self.fresh_inputs()))
        # Rounding builds up in a deep network, for PyTorch as for Sessile.
        self.tolerance = max(TOLERANCES[outputs[0].dtype], 2 * distance(outputs, self.expected))

    def check(self, engine: str, *runs: list[Tensor]) -> None:
        errors = [distance(outputs, self.expected) for outputs in runs]
        agrees = all(error <= self.tolerance for error in errors)
        record(engine, errors=errors, tolerance=self.tolerance, agrees=agrees)

    def record_memory(self, engine: str, weights: int, transient: int) -> None:
        held = weights + bytes_of(self.named.values())
        record(engine, peak_bytes=held + transient, transient_bytes=transient)

    def prepare_sessile(self, engine: str, path: Path) -> Run | None:
        """None if the variant changes nothing."""
        if engine == "overlap" and len(self.reports["sessile"]["kernels"]) < 2:
            return None
        os.environ.update(VARIANTS[engine])
        start = time.perf_counter()
        model = sessile.compile(path, target=self.device, donate=donated(self.name))
        report = self.reports[engine] = model.report()
        if engine == "cublas" and not any("cuBLAS" in k["reason"] for k in report["kernels"]):
            return None
        record(engine, compile_seconds=time.perf_counter() - start, donations=report["donations"])
        record(engine, kernels=report["kernels"], copies=report["copies"])
        inputs = self.fresh_inputs()
        if self.device == "cpu":
            inputs = [x.numpy() for x in inputs]
        # The first run launches its kernels one by one, and the last replays a graph.
        runs = [[torch.from_dlpack(y).clone() for y in model.run(inputs)] for _ in range(3)]
        self.check(engine, runs[0], runs[-1])
        in_place = bytes_of(self.named[pair["input"]] for pair in report["donations"])
        transient = report["workspace_bytes"] + bytes_of(runs[0]) - in_place
        self.record_memory(engine, report["weight_bytes"], transient)
        return lambda: model.run(inputs)

    def prepare_peer(self, engine: str, module: nn.Module) -> Run:
        """It runs as a CUDA graph, so that Python's time for each operator does not count."""
        inputs = self.fresh_inputs()
        self.check(engine, listed(module(*inputs)))
        if self.device == "cpu":
            return lambda: module(*inputs)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        module(*inputs)
        transient = torch.cuda.max_memory_allocated() - before
        self.record_memory(engine, bytes_of(self.module.state_dict().values()), transient)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            module(*inputs)

        def replay() -> object:
            graph.replay()
            torch.cuda.synchronize()
            return inputs  # The graph holds only their addresses.

        return replay

    def measure(self, runs: dict[str, Run]) -> None:
        with turn():
            for engine, run in runs.items():
                record(engine, call_us=call_microseconds(run))
        # The profiler is slow to start, and slows all later launches a little.
        trace(lambda: torch.ones(1, device=self.device), self.device)
        with turn():
            for engine, run in runs.items():
                result = trace(run, self.device)
                described = self.reports.get(engine, {}).get("kernels", [])
                if len(described) == len(result.get("kernels", ())):
                    for kernel, description in zip(
                        result.get("kernels", ()), described, strict=True
                    ):
                        kernel.update(description)
                record(engine, **result)


def race_sessile(case: Case, variants: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        case.export(path)
        case.move_to_device()
        own = case.prepare_sessile("sessile", path)
        assert own
        case.measure({"sessile": own, "eager": case.prepare_peer("eager", case.module)})
        for variant in variants:
            try:
                if run := case.prepare_sessile(variant, path):
                    case.measure({variant: run})
                    with turn():
                        record(variant, baseline_call_us=call_microseconds(own))
            except sessile.Error as error:
                record(variant, failure=str(error))


def main(name: str, device: str, engine: str, *variants: str) -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(2)
    torch.backends.cudnn.allow_tf32 = False
    try:
        case = Case(name, device)
    except ModuleNotFoundError as error:
        record(engine, skipped=f"needs the package {error.name}")
        return
    if device == "cuda":
        send(gpu=torch.cuda.get_device_name())
    if engine == "sessile":
        race_sessile(case, list(variants))
    else:
        case.move_to_device()
        case.measure({engine: case.prepare_peer(engine, torch.compile(case.module))})


if __name__ == "__main__":
    CHANNEL = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    main(*sys.argv[1:])
    # Unloading PyTorch takes seconds.
    os._exit(0)
