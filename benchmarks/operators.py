"""Races one ONNX operator of each kind against ONNX Runtime, at a usual size and at ten times that.

Both have one thread, so that the algorithm shows, and take turns in one process.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper, parser

import report
import sessile

GROWTH = 10
FEWEST_TURNS, SECONDS = 5, 0.15
LEAST_SPEEDUP = 0.5
MOST_EXCESS = 2.0
"""Of the growth in time, over both the job's and ONNX Runtime's. Leaving a cache costs less."""

random = np.random.default_rng(0)


def floats(*values: float) -> Any:
    return np.array(values, np.float32)


def normal(*shape: int) -> Any:
    return random.standard_normal(shape, np.float32)


def weight(*shape: int) -> Any:
    return normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)


def below(limit: int, *shape: int) -> Any:
    return random.integers(0, limit, shape)


def octets(*shape: int) -> Any:
    return random.integers(0, 128, shape, np.uint8)


def boxes(count: int, side: int) -> Any:
    corners = random.uniform(0, 0.8 * side, (count, 2))
    far = corners + random.uniform(0.05 * side, 0.2 * side, (count, 2))
    return np.concatenate([corners, far], 1).astype(np.float32)


class Case(NamedTuple):
    node: str
    """In ONNX's text syntax. Names in capitals are constants, and the others inputs."""
    arrays: Callable[[int], dict[str, Any]]
    """For a factor on the size."""


def of_x(node: str, *shape: int, **constants: Any) -> Case:
    """One input of floats, whose first axis grows."""
    return Case(node, lambda n: {"x": normal(n * shape[0], *shape[1:]), **constants})


def recurrent(node: str, gates: int, batch: int) -> Case:
    weights = {"W": weight(1, gates * 128, 128), "R": weight(1, gates * 128, 128)}
    return of_x(f"y = {node}<hidden_size=128>(x, W, R)", 50, batch, 128, **weights)


def suppression(classes: int, count: int, rarity: int) -> Case:
    limits = {"M": [100], "O": floats(0.5), "T": floats(0.25)}
    return Case(
        "y = NonMaxSuppression(b, s, M, O, T)",
        lambda n: {
            "b": boxes(n * count, 600)[None],
            "s": random.random((1, classes, n * count), np.float32) ** rarity,
            **limits,
        },
    )


def regions(ratio: int) -> Case:
    return Case(
        f"y = RoiAlign<output_height=7, output_width=7, sampling_ratio={ratio}>(x, r, b)",
        lambda n: {"x": normal(1, 256, 50, 50), "r": boxes(30 * n, 50), "b": below(1, 30 * n)},
    )


IMAGE = (1, 64, 56, 56)
CASES = {
    "Elementwise": {
        "Erf": of_x("y = Erf(x)", 128, 1024),
        "Pow": of_x("t = Abs(x) y = Pow(t, E)", 128, 1024, E=np.float32(1.7)),
        "Cast": of_x("y = Cast<to=10>(x)", 128, 1024),
        "OneHot": Case(
            "y = OneHot(x, D, V)",
            lambda n: {"x": below(1000, 128 * n), "D": 1000, "V": floats(0, 1)},
        ),
    },
    "Movement": {
        "Transpose": of_x("y = Transpose<perm=[0, 2, 3, 1]>(x)", *IMAGE),
        "Pad": of_x('y = Pad<mode="reflect">(x, P)', *IMAGE, P=[0, 0, 2, 2] * 2),
        "Tile": of_x("y = Tile(x, R)", 128, 250, R=[2, 4]),
        "DepthToSpace": of_x("y = DepthToSpace<blocksize=2>(x)", *IMAGE),
    },
    "Indexing": {
        "Gather": Case(
            "y = Gather(W, i)", lambda n: {"W": normal(5000, 256), "i": below(5000, 512 * n)}
        ),
        "GatherElements": Case(
            "y = GatherElements<axis=1>(x, i)",
            lambda n: {"x": normal(64 * n, 1000), "i": below(1000, 64 * n, 1000)},
        ),
        "ScatterElements": Case(
            'y = ScatterElements<reduction="add">(x, i, u)',
            lambda n: {"x": normal(9999), "i": below(9999, 50000 * n), "u": normal(50000 * n)},
        ),
        "NonZero": Case("y = NonZero(x)", lambda n: {"x": normal(100 * n, 1000) > 1}),
        "Compress": Case(
            "y = Compress<axis=0>(x, c)",
            lambda n: {"x": normal(10000 * n, 8), "c": normal(10000 * n) > 0},
        ),
    },
    "Reductions": {
        "ReduceSum, columns": of_x("y = ReduceSum(x, A)", 256, 1000, A=[0]),
        "ArgMax": of_x("y = ArgMax<axis=1>(x)", 256, 1000),
        "CumSum, rows": of_x("y = CumSum(x, A)", 128, 1000, A=1),
        "CumSum, columns": of_x("y = CumSum(x, A)", 128, 1000, A=0),
        "CumSum, one list": of_x("y = CumSum(x, A)", 100000, A=0),
    },
    "Sorting": {
        "TopK, 5 of each row": of_x("y, z = TopK(x, K)", 64, 1000, K=[5]),
        "TopK, 50 of one list": of_x("y, z = TopK(x, K)", 50000, K=[50]),
        "TopK, 1000 of one list": of_x("y, z = TopK(x, K)", 20000, K=[1000]),
        "TopK, all of each row": of_x("y, z = TopK(x, K)", 64, 200, K=[200]),
        "TopK, all of one list": Case(
            "y, z = TopK(x, K)", lambda n: {"x": normal(20000 * n), "K": [20000 * n]}
        ),
        "Unique": Case("y, z = Unique(x)", lambda n: {"x": below(5000 * n, 20000 * n)}),
    },
    "Normalisation": {
        "Softmax": of_x("y = Softmax(x)", 256, 1000),
        "LayerNormalization": of_x("y = LayerNormalization(x, S)", 128, 768, S=normal(768)),
        "InstanceNormalization": of_x(
            "y = InstanceNormalization(x, S, S)", *IMAGE, S=normal(IMAGE[1])
        ),
        "LRN": of_x("y = LRN<size=5>(x)", *IMAGE),
    },
    "Products and windows": {
        "MatMul": of_x("y = MatMul(x, W)", 64, 512, W=weight(512, 512)),
        "MatMulInteger": Case(
            "y = MatMulInteger(x, W)", lambda n: {"x": octets(64 * n, 512), "W": octets(512, 512)}
        ),
        "Det": of_x("y = Det(x)", 500, 4, 4),
        "Conv": of_x("y = Conv(x, W)", *IMAGE, W=weight(64, 64, 3, 3)),
        "ConvTranspose": of_x(
            "y = ConvTranspose<strides=[2, 2]>(x, W)", 1, 64, 28, 28, W=weight(64, 32, 4, 4)
        ),
        "MaxPool": of_x("y = MaxPool<kernel_shape=[3, 3], strides=[2, 2]>(x)", *IMAGE),
    },
    "Resampling": {
        "Resize": of_x('y = Resize<mode="linear">(x, "", S)', *IMAGE, S=floats(1, 1, 1.5, 1.5)),
        "GridSample": Case(
            "y = GridSample(x, g)",
            lambda n: {"x": normal(n, 32, 56, 56), "g": np.tanh(normal(n, 56, 56, 2))},
        ),
    },
    "Detection": {
        "NonMaxSuppression, 80 classes": suppression(80, 8400, 200),
        "NonMaxSuppression, one class": suppression(1, 1000, 1),
        "RoiAlign, 2 samples": regions(2),
        "RoiAlign, adaptive": regions(0),
    },
    "Spectra": {
        # ONNX Runtime is wrong in the third digit at lengths that are no power of two.
        "DFT": Case(
            "y = DFT(x)", lambda n: {"x": normal(8, 4096, 2) if n == 1 else normal(5, 65536, 2)}
        ),
        "STFT": Case(
            "y = STFT(x, S, W)",
            lambda n: {"x": normal(1, 16000 * n, 1), "S": 160, "W": normal(512)},
        ),
    },
    "Recurrent layers": {
        "LSTM": recurrent("LSTM", 4, 1),
        "LSTM, 16 in a batch": recurrent("LSTM", 4, 16),
        "GRU": recurrent("GRU", 3, 1),
        "Scan": of_x(
            "z, y = Scan<num_scan_inputs=1, body = step (s, r) => (t, o) "
            "{ u = Add(s, r) t = Tanh(u) o = Identity(t) }>(S, x)",
            *(200, 64),
            S=normal(64),
        ),
    },
}


def build(case: Case, factor: int) -> tuple[bytes, dict[str, Any]]:
    arrays = {name: np.asarray(value) for name, value in case.arrays(factor).items()}
    feeds = {name: array for name, array in arrays.items() if name.islower()}
    outputs = "y, z" if "z" in case.node.partition("=")[0] else "y"
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    model = parser.parse_model(f"{header} case () => ({outputs}) {{ {case.node} }}")
    for name, array in arrays.items():
        if name in feeds:
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
        else:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model.SerializeToString(), feeds


def race(case: Case, factor: int) -> tuple[float, float]:
    """The seconds of Sessile and of ONNX Runtime."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    source, feeds = build(case, factor)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [engine.InferenceSession(source, options) for engine in (sessile, onnxruntime)]
    ours, theirs = (session.run(None, feeds)[0].astype(np.float64) for session in sessions)
    assert ours.shape == theirs.shape, case.node
    assert np.square(ours - theirs).sum() <= 1e-6 * np.square(theirs).sum(), case.node
    times: list[list[float]] = [[], []]
    deadline = time.perf_counter() + SECONDS
    while len(times[0]) < FEWEST_TURNS or time.perf_counter() < deadline:
        for session, series in zip(sessions, times, strict=True):
            start = time.perf_counter()
            session.run(None, feeds)
            series.append(time.perf_counter() - start)
    return statistics.median(times[0]), statistics.median(times[1])


def measure(family: str, name: str, case: Case) -> str:
    (small, small_peer), (large, large_peer) = race(case, 1), race(case, GROWTH)
    faults = ["slow"] * (min(small_peer / small, large_peer / large) < LEAST_SPEEDUP)
    faults += ["grows"] * (large / small > MOST_EXCESS * max(GROWTH, large_peer / small_peer))
    speedups = [f"{small_peer / small:.2f}", f"{large_peer / large:.2f}"]
    times = f"{1e3 * small:.3g} / {1e3 * large:.3g}"
    print(row := report.cells([family, name, times, *speedups, ", ".join(faults)]), flush=True)
    return row


def main() -> None:
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("names", nargs="*", help="the starts of names (default: all)")
    command.add_argument("--publish", action="store_true", help="also put the results in docs/")
    arguments = command.parse_args()
    rows = [
        measure(family, name, case)
        for family, cases in CASES.items()
        for name, case in cases.items()
        if name.startswith(tuple(arguments.names or [""]))
    ]
    if arguments.publish:
        heading = [
            "Family",
            "Operator",
            "Sessile (ms)",
            "Speed-up",
            "At ten times the size",
            "Fault",
        ]
        page = Path(__file__).resolve().parents[1] / "docs/operator-benchmarks.md"
        report.replace_section(page, "operators.py", report.table(heading, 2, rows))


if __name__ == "__main__":
    main()
