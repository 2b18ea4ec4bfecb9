"""Races the "kernels" workloads, written in Tile, and their gradients.

All engines share one process and take turns. Ready time is from nothing in the cache to the end of
the first run, with the engine already imported.
"""

import argparse
import importlib.util
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

import report
import sessile
import workloads
from sessile import _native
from sessile._arrays import relative_error
from sessile._bench import race, worker

PAGE = Path(__file__).resolve().parents[1] / "docs/kernel-benchmarks.md"
BATCHES = (1, 2, 8, 128)
ROUNDS = 7
TURN_SECONDS = 0.03
LONGEST_TVM_SECONDS = 10
"""Larger batches are left out for an engine that they would take longer than this."""
COLOURS = {
    "Tile, constant weights": "#1f77b4",
    "Tile, weights as arguments": "#17becf",
    "Sessile from ONNX": "#1f2328",
    "ONNX Runtime": "#e08214",
    "OpenVINO": "#9467bd",
    "TVM, untuned": "#2ca02c",
}
DENSE = """function (X[N, M, L], K[L, J]) -> (Y) {
    Y[n, m, j : N, M, J] = +(X[n, m, l] * K[l, j]);
}"""

Results = dict[str, dict[int, dict[str, dict[str, float]]]]


class Case(NamedTuple):
    input: tuple[int, ...]
    """Without the batch."""
    weights: tuple[int, ...]
    stride: int = 1
    padding: int = 0

    @property
    def text(self) -> str:
        stride, padding = self.stride, self.padding
        return (
            DENSE
            if len(self.weights) == 2
            else f"""
            function (X[N, C, H, W], K[D, C, I, J]) -> (Y) {{
                Y[n, d, y, x : N, D, (H + {2 * padding} - I) / {stride} + 1,
                                     (W + {2 * padding} - J) / {stride} + 1] =
                    +(X[n, c, {stride}y + i - {padding}, {stride}x + j - {padding}]
                      * K[d, c, i, j]);
            }}"""
        )

    def arrays(self, batch: int) -> tuple[Any, Any]:
        random = np.random.default_rng(0)
        x, weights = (
            random.standard_normal(shape, np.float32)
            for shape in ((batch, *self.input), self.weights)
        )
        return x, weights


def kernel_cases() -> dict[str, Case]:
    cases = {}
    for name, builder in workloads.GROUPS["kernels"].items():
        layer, inputs = builder()
        shape, weights = tuple(inputs["x"].shape), tuple(layer.weight.shape)
        cases[name] = Case(shape, weights[::-1]) if len(weights) == 2 else Case(shape[1:], weights)
    return cases


def save_onnx(path: Path, x: Any, weights: Any) -> None:
    node = helper.make_node("MatMul" if weights.ndim == 2 else "Conv", ["x", "w"], ["y"])
    ports = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("x", x.shape), ("y", [None] * x.ndim))
    ]
    graph = helper.make_graph(
        [node], "kernel", ports[0], ports[1], [numpy_helper.from_array(weights, "w")]
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), path
    )


def load_tvm(path: str, inputs: dict[str, Any]) -> worker.Runner:
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    built = tvm.compile(
        from_onnx(onnx.load(path)), target, relax_pipeline=tvm.relax.get_default_pipeline(target)
    )
    machine, x = tvm.relax.VirtualMachine(built, tvm.cpu()), tvm.runtime.tensor(inputs["x"])
    return lambda: [np.from_dlpack(machine["main"](x))]


def loaders(
    case: Case, x: Any, weights: Any, path: Path
) -> dict[str, Callable[[], Callable[[], Any]]]:
    """In the order of `COLOURS`."""

    def tile(*arguments: Any, **constants: Any) -> Callable[[], Any]:
        kernel = sessile.kernel(case.text, constants=constants)
        return lambda: kernel(*arguments)

    def own() -> Callable[[], Any]:
        model = sessile.compile(path)
        return lambda: model.run([x])

    job = {"threads": _native.default_threads()}
    peers = [worker.IMPORTERS[peer](job)[1] for peer in race.PEERS]
    if importlib.util.find_spec("tvm"):
        importlib.import_module("tvm.relax.frontend.onnx")
        peers.append(load_tvm)
    starts: list[Any] = [lambda: tile(x, K=weights), lambda: tile(x, weights), own]
    starts += [lambda load=load: load(str(path), {"x": x}) for load in peers]
    return dict(zip(COLOURS, starts, strict=False))


def in_turns(runs: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Sessile's variants are close, and so take more turns. Peers' threads spin after theirs."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    own = [name for name in runs if "Tile" in name or "Sessile" in name]
    for _ in range(ROUNDS):
        for name in [*own, *own[::-1], *own, *(name for name in runs if name not in own)]:
            if sum(times[name]) < 3:
                times[name].append(statistics.median(worker.repeat(runs[name], TURN_SECONDS, 1)[0]))
                time.sleep(0 if name in own else 0.05)
    return {name: statistics.median(each) for name, each in times.items()}


def race_forward(case: Case) -> dict[int, dict[str, dict[str, float]]]:
    results: dict[int, dict[str, dict[str, float]]] = {}
    for batch in BATCHES:
        x, weights = case.arrays(batch)
        runs, ready, expected = {}, {}, None
        with tempfile.TemporaryDirectory() as folder:
            save_onnx(path := Path(folder, "kernel.onnx"), x, weights)
            for name, load in loaders(case, x, weights, path).items():
                if (
                    "TVM" in name
                    and results
                    and batch * results[1][name]["seconds"] > LONGEST_TVM_SECONDS
                ):
                    continue
                os.environ["SESSILE_CACHE_DIR"] = os.path.join(folder, name)
                start = time.perf_counter()
                runs[name] = load()
                output = runs[name]()
                ready[name] = time.perf_counter() - start
                output = output if isinstance(output, np.ndarray) else output[0]
                expected = output if expected is None else expected
                if not relative_error(output, expected) < race.Rules.tolerance:
                    raise SystemExit(f"{name} disagrees on {case}")
        results[batch] = {
            name: {"seconds": seconds, "ready": ready[name]}
            for name, seconds in in_turns(runs).items()
        }
    return results


def race_gradient(name: str, case: Case, batch: int) -> str:
    x, weights = case.arrays(batch)
    tensors = [torch.from_numpy(each).requires_grad_() for each in (x, weights)]
    if weights.ndim == 2:
        y = tensors[0] @ tensors[1]
    else:
        y = torch.nn.functional.conv2d(*tensors, stride=case.stride, padding=case.padding)
    cotangent = torch.randn_like(y)
    gradient, array = sessile.grad(sessile.kernel(case.text), ["X", "K"]), cotangent.numpy()
    runs: dict[str, Callable[[], Any]] = {
        "Tile": lambda: gradient(x, weights, array),
        "PyTorch": lambda: torch.autograd.grad(y, tensors, cotangent, retain_graph=True),
    }
    for own, other in zip(runs["Tile"](), runs["PyTorch"](), strict=True):
        if not relative_error(own, other.numpy()) < race.Rules.tolerance:
            raise SystemExit(f"the gradients of {name} disagree")
    own, other = in_turns(runs).values()
    return report.cells(
        [name, str(batch), f"{1e3 * own:.3f}", f"{1e3 * other:.3f}", f"{other / own:.2f}"]
    )


def chart(results: Results, figure: str, title: str) -> str:
    """A panel for each workload, with logarithmic axes."""
    width, height, plot = 230, 200, 140

    def text(x: float, y: float, words: object, anchor: str = "start") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(str(words))}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{4 * width}" height="{2 * height + 40}" '
        'font-family="sans-serif" font-size="12" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(12, 20, title),
    ]
    for number, (name, batches) in enumerate(results.items()):
        left, top = number % 4 * width + 55, number // 4 * height + 60
        logs = {
            (batch, engine): math.log10(1e3 * figures[figure])
            for batch, engines in batches.items()
            for engine, figures in engines.items()
        }
        low, high = math.floor(min(logs.values())), math.ceil(max(logs.values()))
        step = plot / (high - low)
        across = {batch: left + 160 * math.log(batch, BATCHES[-1]) for batch in batches}
        parts.append(text(left, top - 10, name))
        for power in range(low, high + 1):
            y = top + step * (high - power)
            parts.append(f'<path d="M{left} {y:.0f}h160" stroke="#d8dee4"/>')
            parts.append(text(left - 6, y + 4, f"{10.0**power:g}", "end"))
        parts += [text(x, top + plot + 16, batch, "middle") for batch, x in across.items()]
        for engine, colour in reversed(COLOURS.items()):
            points = " ".join(
                f"{across[batch]:.1f},{top + step * (high - log):.1f}"
                for (batch, each), log in logs.items()
                if each == engine
            )
            parts.append(
                f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
            )
    for line, (engine, colour) in enumerate(COLOURS.items()):
        x, y = 3 * width + 20, height + 70 + 20 * line
        parts += [
            f'<path d="M{x} {y}h20" stroke="{colour}" stroke-width="2"/>',
            text(x + 26, y + 4, engine),
        ]
    return "\n".join([*parts, "</svg>\n"])


def forward_table(results: Results) -> str:
    rows = []
    for name, batches in results.items():
        for batch, engines in batches.items():
            times = [
                f"{1e3 * engines[each]['seconds']:.3f}" if each in engines else ""
                for each in COLOURS
            ]
            constant, passed, own = list(engines.values())[:3]
            ratios = [f"{each['seconds'] / own['seconds']:.2f}" for each in (constant, passed)]
            ready = max(constant["ready"], passed["ready"])
            rows.append(
                report.cells([name, str(batch), *times, " / ".join(ratios), f"{ready:.2f}"])
            )
    heading = ["Workload", "Batch", *(f"{name} (ms)" for name in COLOURS)]
    return report.table([*heading, "Tile's time over ONNX's", "Tile ready (s)"], 1, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--publish", action="store_true", help="also put the results in docs/")
    arguments = parser.parse_args()
    cases = kernel_cases()
    layers = {
        "64 to 64 channels, 56 by 56, padded": Case((64, 56, 56), (64, 64, 3, 3), 1, 1),
        "64 to 128 channels, 56 by 56, stride 2": Case((64, 56, 56), (128, 64, 3, 3), 2, 1),
        "3 to 32 channels, 64 by 64, padded": Case((3, 64, 64), (32, 3, 3, 3), 1, 1),
    }
    rows = [
        race_gradient(name, case, batch)
        for name, case in {**cases, **layers}.items()
        for batch in (1, 8)
    ]
    gradients = report.table(
        ["Layer", "Batch", "Sessile (ms)", "PyTorch (ms)", "Speed-up"], 1, rows
    )
    results = {name: race_forward(case) for name, case in cases.items()}
    parts = [
        forward_table(results),
        f"### Gradients against PyTorch {torch.__version__}",
        gradients,
    ]
    print(*parts, sep="\n\n")
    if arguments.publish:
        for figure, title in (("ready", "Ready time"), ("seconds", "Run time")):
            picture = f"benchmarks/notation_{figure}.svg"
            (PAGE.parent / picture).write_text(
                chart(results, figure, f"{title} in ms, against batch size")
            )
            parts.insert(0, f"![{title} against batch size]({picture})")
        report.replace_section(PAGE, "notation.py", "\n\n".join(parts))


if __name__ == "__main__":
    main()
