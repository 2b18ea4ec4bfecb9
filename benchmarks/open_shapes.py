"""Races MiniLM, compiled once, against ONNX Runtime over random batch sizes and lengths."""

import argparse
import functools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import report

PAGE = Path(__file__).resolve().parents[1] / "docs/benchmarks.md"
REPOSITORY = "Xenova/all-MiniLM-L6-v2"
FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
ENGINES = ("sessile", "onnxruntime")
SHAPES, ROUNDS = 24, 3
PAUSE_SECONDS, PAUSES, SHORT_TEXT = 0.1, 15, 16


def make_inputs() -> list[dict[str, Any]]:
    random = np.random.default_rng(0)
    shapes = [(random.integers(1, 9), random.integers(8, 257)) for _ in range(SHAPES)]
    return [
        {
            "input_ids": random.integers(1000, 30000, shape),
            "attention_mask": np.ones(shape, np.int64),
            "token_type_ids": np.zeros(shape, np.int64),
        }
        for shape in shapes
    ]


def measure(engine: str, path: str) -> tuple[float, float, Any]:
    """The seconds of a pass over all shapes and of a call after a pause, and the embeddings."""
    run: Any
    if engine == "sessile":
        import sessile

        run = sessile.compile(path).run
    else:
        import onnxruntime

        run = functools.partial(onnxruntime.InferenceSession(path).run, None)
    inputs = make_inputs()
    embeddings = np.concatenate([run(feeds)[0].mean(1) for feeds in inputs])
    start = time.perf_counter()
    for feeds in inputs:
        run(feeds)
    whole = time.perf_counter() - start
    text, calls = {name: array[:1, :SHORT_TEXT].copy() for name, array in inputs[0].items()}, []
    for _ in range(PAUSES):
        time.sleep(PAUSE_SECONDS)
        start = time.perf_counter()
        run(text)
        calls.append(time.perf_counter() - start)
    return whole, statistics.median(calls), embeddings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--publish", action="store_true", help="also put the results in docs/")
    arguments = parser.parse_args()
    paths = {kind: hf_hub_download(REPOSITORY, name) for kind, name in FILES.items()}
    times: dict[tuple[str, str], list[list[float]]] = {
        (kind, engine): [] for kind in FILES for engine in ENGINES
    }
    embeddings = {}
    for kind, engine in [*times] * ROUNDS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            *seconds, embeddings[kind, engine] = process.submit(
                measure, engine, paths[kind]
            ).result()
        times[kind, engine].append(seconds)

    reference = embeddings["float32", "onnxruntime"]
    rows = []
    for kind in FILES:
        ours, theirs = (np.median(times[kind, engine], axis=0) for engine in ENGINES)
        errors = (
            np.linalg.norm(embeddings[kind, engine] - reference) / np.linalg.norm(reference)
            for engine in ENGINES
        )
        figures = [
            f"{ours[0] * 1e3:.0f}",
            f"{theirs[0] * 1e3:.0f}",
            *(f"{ratio:.2f}" for ratio in theirs / ours),
        ]
        rows.append(report.cells([kind, *figures, *(f"{error:.2g}" for error in errors)]))
    heading = [
        "Model",
        "Sessile, ms",
        "ONNX Runtime, ms",
        "Speed-up",
        "After a pause",
        "Sessile's error",
        "ONNX Runtime's error",
    ]
    table = report.table(heading, 1, rows)
    print(table)
    if arguments.publish:
        report.replace_section(PAGE, "open_shapes.py", table)


if __name__ == "__main__":
    main()
