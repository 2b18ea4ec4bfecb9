"""Measures one engine in a process of its own: `python worker.py JOB.json`.

This runs as a script, so that a peer's process holds nothing of Sessile.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Inputs = dict[str, Any]
Runner = Callable[[], Sequence[Any]]
Loader = Callable[[str, Inputs], Runner]

FEWEST_WARM_UP_RUNS = 2
FEWEST_TIMED_RUNS = 5


class SessileRunner:
    """Each run gets the donated inputs back as the one before returned them, as a decoder would."""

    def __init__(self, model: Any, inputs: Inputs) -> None:
        self.model, self.inputs = model, inputs
        donors = enumerate(model._compiled.donors())
        self.feedback = {model.input_names[donor]: output for output, donor in donors if donor >= 0}

    def __call__(self) -> Sequence[Any]:
        outputs: Sequence[Any] = self.model.run(self.inputs)
        for name, position in self.feedback.items():
            self.inputs[name] = outputs[position]
        return outputs

    def describe_work(self) -> dict[str, int]:
        report = self.model.report()
        return {
            "kernels": len(report["kernels"]),
            "copied_bytes": sum(copy["bytes"] for copy in report["copies"]),
            **{key: report[key] for key in ("workspace_bytes", "least_flops", "least_bytes")},
        }


def import_sessile(job: dict[str, Any]) -> tuple[str, Loader]:
    sys.path.insert(0, str(Path(__file__).parents[2]))
    import sessile

    def load(path: str, inputs: Inputs) -> Runner:
        if job.get("is_saved"):
            return SessileRunner(sessile.load(path, job["threads"]), inputs)
        return SessileRunner(
            sessile.compile(path, job["target"], job["threads"], **job["options"]), inputs
        )

    return sessile.__version__, load


def import_onnxruntime(job: dict[str, Any]) -> tuple[str, Loader]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    def load(path: str, inputs: Inputs) -> Runner:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = job["threads"]
        if job.get("is_exact"):
            # Its int8 sums otherwise saturate on a CPU without VNNI.
            options.add_session_config_entry("session.x64quantprecision", "1")
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda: session.run(None, inputs)

    return onnxruntime.__version__, load


def import_openvino(job: dict[str, Any]) -> tuple[str, Loader]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    def load(path: str, inputs: Inputs) -> Runner:
        settings = {
            # Left to itself it may compute in bfloat16.
            "INFERENCE_PRECISION_HINT": "bf16" if job["options"].get("bf16") else "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": job["threads"],
            "ENABLE_HYPER_THREADING": True,
        }
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

    return openvino.__version__.partition("-")[0], load


IMPORTERS = {
    "sessile": import_sessile,
    "onnxruntime": import_onnxruntime,
    "openvino": import_openvino,
}


def repeat(run: Runner, seconds: float, fewest: int) -> tuple[list[float], Sequence[Any]]:
    """The time of each run, which includes releasing the one before, and the last outputs."""
    times: list[float] = []
    outputs: Sequence[Any] = ()
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < fewest:
        del outputs
        outputs = run()
        times.append(time.perf_counter() - start)
    return times, outputs


def save(outputs: Sequence[Any], folder: Path) -> None:
    folder.mkdir()
    for position, output in enumerate(outputs):
        np.save(folder / f"{position}.npy", output, allow_pickle=False)


def peak_memory_bytes() -> int:
    # getrusage would count the peak of the parent process too.
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def read_input(dtype: str, path: str) -> Any:
    if dtype not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 (It teaches NumPy the name.)
    return np.load(path).view(dtype)


def measure(job: dict[str, Any], folder: Path) -> dict[str, Any]:
    version, load = IMPORTERS[job["engine"]](job)
    inputs = {name: read_input(dtype, path) for name, dtype, path in job["inputs"]}

    start = time.perf_counter()
    run = load(job["model"], inputs)
    outputs = run()
    ready = time.perf_counter() - start
    save(outputs, folder / "first")
    del outputs

    repeat(run, job["seconds"] / 4, FEWEST_WARM_UP_RUNS)
    times, outputs = repeat(run, job["seconds"], FEWEST_TIMED_RUNS)
    memory = peak_memory_bytes()
    work = None
    if isinstance(run, SessileRunner):
        work = run.describe_work()
        # Updates may pile up over the runs, so the one that is checked starts from the reference's.
        for name, dtype, path in job["inputs"]:
            if name in run.feedback:
                inputs[name][...] = read_input(dtype, path)
        if run.feedback:
            outputs = run()
    save(outputs, folder / "last")
    if job.get("is_reference"):
        del run, outputs
        exact = IMPORTERS[job["engine"]]({**job, "is_exact": True})[1]
        save(exact(job["model"], inputs)(), folder / "expected")
    return {
        "work": work,
        "version": version,
        "seconds": statistics.median(times),
        "runs": len(times),
        "ready_seconds": ready,
        "peak_memory_bytes": memory,
    }


def main() -> None:
    path = Path(sys.argv[1])
    try:
        result = measure(json.loads(path.read_text()), path.parent)
    except Exception as error:  # Every engine has its own exceptions, and the parent reports them.
        result = {"failure": " ".join(str(error).split()) or type(error).__name__}
    path.with_name("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
