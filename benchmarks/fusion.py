"""Measures what tiling and fusion gain on two products in a row, as they widen."""

import argparse
import math
import statistics
import time
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

import report
from sessile._model import Model, compile_graph
from sessile._source import read_graph

PAGE = Path(__file__).resolve().parents[1] / "docs/fusion.md"
WIDTHS = (16, 32, 64, 128, 256, 512, 1024)
ELEMENTS = 2**24
ROUNDS = 5
PANELS_IN_TASK = {"2D tiling": 1, "1D tiling": max(WIDTHS)}
COLOURS = {
    "2D tiling": "#6e7781",
    "1D tiling": "#e08214",
    "Default": "#1f77b4",
    "Predicted": "#1f77b4",
}


def make_chain(width: int, random: np.random.Generator) -> onnx.ModelProto:
    shape = f"float[{ELEMENTS // width}, {width}]"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        chain ({shape} x) => ({shape} y) {{
            hidden = MatMul(x, first)
            active = Relu(hidden)
            y = MatMul(active, second)
        }}""")
    for name in ("first", "second"):
        weights = random.standard_normal((width, width), np.float32) / np.float32(math.sqrt(width))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def predicted_seconds(model: Model) -> float:
    return float(sum(kernel["estimated_seconds"] for kernel in model.report()["kernels"]))


def measure(width: int) -> dict[str, Any]:
    random = np.random.default_rng(width)
    source = make_chain(width, random)
    x = random.standard_normal((ELEMENTS // width, width), np.float32)
    graph = read_graph(source)
    keys = compile_graph(graph, fuse_contractions=False)._compiled.knobs()
    models = {
        name: compile_graph(
            graph, fuse_contractions=False, schedules={key: {"task_panels": panels} for key in keys}
        )
        for name, panels in PANELS_IN_TASK.items()
    }
    models["Default"] = compile_graph(graph)
    first, second = (onnx.numpy_helper.to_array(weights) for weights in source.graph.initializer)
    expected = np.maximum(x[-64:] @ first, 0) @ second
    for model in models.values():
        np.testing.assert_allclose(model.run([x])[0][-64:], expected, atol=1e-4)
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            start = time.perf_counter()
            model.run([x])
            times[name].append(time.perf_counter() - start)
    seconds = {name: statistics.median(each) for name, each in times.items()}
    summary = models["Default"].report()
    gains = {name: seconds["2D tiling"] / each for name, each in seconds.items()}
    gains["Predicted"] = predicted_seconds(models["2D tiling"]) / predicted_seconds(
        models["Default"]
    )
    return {
        "width": width,
        "seconds": seconds,
        "gains": gains,
        "fused": len(summary["kernels"]) == 1,
    }


def chart(results: list[dict[str, Any]]) -> str:
    left, right, top, bottom = 60, 560, 44, 300
    highest = math.ceil(2 * max(max(each["gains"].values()) for each in results)) / 2

    def x_of(position: int) -> float:
        return round(left + (right - left) * position / (len(results) - 1), 1)

    def y_of(gain: float) -> float:
        return round(float(bottom - (bottom - top) * gain / highest), 1)

    def text(x: float, y: float, words: object, anchor: str = "start") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(str(words))}</text>'

    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="720" height="350" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(12, 22, "Speed of two products in a row, relative to 2D tiling without fusion"),
        text((left + right) / 2, bottom + 40, "Width", "middle"),
    ]
    for gain in np.arange(0, highest + 0.1, 0.5):
        parts.append(f'<path d="M{left} {y_of(gain)}H{right}" stroke="#d8dee4"/>')
        parts.append(text(left - 8, y_of(gain) + 4, f"{gain:g}", "end"))
    parts += [
        text(x_of(at), bottom + 20, each["width"], "middle") for at, each in enumerate(results)
    ]
    for line, (name, colour) in enumerate(COLOURS.items()):
        style = f'fill="none" stroke="{colour}" stroke-width="2"'
        style += ' stroke-dasharray="5 4"' if name == "Predicted" else ""
        points = " ".join(
            f"{x_of(at)},{y_of(each['gains'][name])}" for at, each in enumerate(results)
        )
        parts.append(f'<polyline points="{points}" {style}/>')
        parts.append(f'<path d="M{right + 20} {top + 20 * line}h28" {style}/>')
        parts.append(text(right + 56, top + 20 * line + 4, name))
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--publish", action="store_true", help="also put the results in docs/")
    arguments = parser.parse_args()
    results = [measure(width) for width in WIDTHS]
    heading = [
        "Width",
        "Fused by default",
        *(f"{name}, ms" for name in results[0]["seconds"]),
        "Gain",
        "Predicted",
    ]
    rows = [
        report.cells(
            [
                str(each["width"]),
                "yes" if each["fused"] else "no",
                *(f"{seconds * 1e3:.1f}" for seconds in each["seconds"].values()),
                *(f"{each['gains'][name]:.2f}" for name in ("Default", "Predicted")),
            ]
        )
        for each in results
    ]
    table = report.table(heading, 2, rows)
    print(table)
    if arguments.publish:
        (PAGE.parent / "benchmarks/fusion.svg").write_text(chart(results))
        picture = "![The gain of tiling and fusion against width](benchmarks/fusion.svg)"
        report.replace_section(PAGE, "fusion.py", f"{picture}\n\n{table}")


if __name__ == "__main__":
    main()
