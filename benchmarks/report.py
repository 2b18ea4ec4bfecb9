"""Turns benchmark results into Markdown tables and an SVG chart."""

import json
import math
import statistics
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from sessile._floor import Peaks, floor_seconds

Results = dict[str, Any]
Workload = dict[str, Any]

ENGINES = {"sessile": "Sessile", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
END = "<!-- end of results -->"


QUIET_SHARE = 0.9
"""Of the best peak of a run. Below it, the machine had other work."""


def is_checked(workload: Workload) -> bool:
    """Whether Sessile gave the reference's outputs."""
    return workload["speedup"] is not None


def best_peaks(results: Results) -> Peaks | None:
    """Each race measures them anew, and noise only ever lowers them."""
    measured = [each["peaks"] for each in results["workloads"] if each.get("peaks")]
    return {key: max(each[key] for each in measured) for key in measured[0]} if measured else None


def is_disturbed(workload: Workload, results: Results) -> bool:
    peaks, best = workload.get("peaks"), best_peaks(results)
    if peaks and best and peaks["flops_per_second"] < QUIET_SHARE * best["flops_per_second"]:
        return True
    return any(engine.get("disturbed") for engine in workload["engines"].values())


def slowness(workload: Workload) -> float:
    """Of all engines alike, so that choosing between two measurements favours none."""
    times = [engine["seconds"] for engine in workload["engines"].values()]
    return statistics.geometric_mean(times) if times else math.inf


def _groups(results: Results) -> dict[str, list[Workload]]:
    groups: dict[str, list[Workload]] = {}
    for workload in results["workloads"]:
        groups.setdefault(workload["group"], []).append(workload)
    return groups


def cells(texts: Iterable[str]) -> str:
    return f"| {' | '.join(texts)} |"


def table(heading: list[str], text_columns: int, rows: list[str]) -> str:
    rule = ["---"] * text_columns + ["---:"] * (len(heading) - text_columns)
    return "\n".join([cells(heading), cells(rule), *rows])


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _mean(values: list[float | None]) -> float | None:
    """A mean that left out failures would flatter, so one failure voids it."""
    known = [value for value in values if value is not None]
    return statistics.geometric_mean(known) if len(known) == len(values) else None


def _ready_ratio(workload: Workload) -> float | None:
    engines = workload["engines"]
    if workload["speedup"] is None or "openvino" not in engines:
        return None
    return float(engines["sessile"]["ready_seconds"] / engines["openvino"]["ready_seconds"])


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 or value == 0 else f"{value:#.3g}".rstrip(".")


def _figure(figures: dict[str, Any] | None, key: str, scale: float) -> str:
    if figures is None:
        return "-"
    return "wrong" if figures["agrees"] is False else _number(scale * figures[key])


def row(workload: Workload, peaks: Peaks | None) -> str:
    engines = [workload["engines"].get(engine) for engine in ENGINES]
    timed = [*engines, *([workload["torch_compile"]] if "torch_compile" in workload else [])]
    floor = None
    if "least_flops" in workload:
        floor = floor_seconds(workload["least_flops"], workload["least_bytes"], peaks)
    return cells(
        [
            workload["group"],
            workload["model"] + (" (donated)" if workload.get("donate") else ""),
            *(_figure(engine, "seconds", 1e3) for engine in timed),
            "-" if floor is None else _number(1e3 * floor),
            _ratio(workload["speedup"]),
            *(
                " / ".join(_figure(engine, key, scale) for engine in engines)
                for key, scale in (("ready_seconds", 1), ("peak_memory_bytes", 1e-6))
            ),
            _ratio(workload.get("memory_ratio")),
        ]
    )


def summary(results: Results) -> str:
    rows = []
    for group, members in _groups(results).items():
        speedups = [member["speedup"] for member in members]
        figures = [
            _mean(speedups),
            None if None in speedups else min(speedups),
            _mean([_ready_ratio(member) for member in members]),
            _mean([member.get("memory_ratio") for member in members]),
        ]
        rows.append(cells([group, str(len(members)), *map(_ratio, figures)]))
    heading = ["Group", "Workloads", "Speed-up", "Lowest speed-up"]
    return table([*heading, "Ready, over OpenVINO's", "Memory, over the leaner peer's"], 1, rows)


def markdown(results: Results, chart_path: str) -> str:
    device, workloads = results["device"], results["workloads"]
    versions = {
        ENGINES[name]: engine["version"]
        for workload in workloads
        for name, engine in workload["engines"].items()
    }
    timed = list(ENGINES.values())
    if any("torch_compile" in each for each in workloads):
        timed.append("torch.compile")
    for workload in workloads:
        if workload.get("torch_compile"):
            versions["PyTorch"] = workload["torch_compile"]["version"]
    machine = f"{device['name']}, {device['threads']} threads, {device['instructions']}"
    if peaks := best_peaks(results):
        machine += (
            f": {peaks['flops_per_second'] / 1e9:.0f} GFLOP/s of float32 and "
            f"{peaks['bytes_per_second'] / 1e9:.0f} GB/s of reads"
        )
    heading = ["Group", "Workload", *(f"{name} (ms)" for name in timed), "Floor (ms)", "Speed-up"]
    heading += ["Ready (s)", "Memory (MB)", "Over the leaner peer's"]
    return "\n\n".join(
        [
            f"{machine}. {', '.join(f'{name} {version}' for name, version in versions.items())}.",
            summary(results),
            f"![Speed-up over the faster peer, for each workload]({chart_path})",
            f"Ready time and memory are given as {' / '.join(ENGINES.values())}.",
            table(heading, 2, [row(each, peaks) for each in workloads]),
        ]
    )


def chart(results: Results) -> str:
    """Bars on a logarithmic axis, which start at 1 so that a gain and a loss weigh the same."""
    width, left, right, top, line = 760, 190, 700, 56, 20
    exponents = [math.log2(each["speedup"]) for each in results["workloads"] if each["speedup"]]
    lowest, highest = math.floor(min([0, *exponents])), math.ceil(max([1, *exponents]))
    groups = _groups(results)
    bottom = top + line * (len(results["workloads"]) + len(groups))

    def position(exponent: float) -> float:
        return round(left + (right - left) * (exponent - lowest) / (highest - lowest), 1)

    def text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
        style = f'text-anchor="{anchor}" font-weight="{weight}"'
        return f'<text x="{x:g}" y="{y:g}" {style}>{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 16}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(12, 22, "Speed-up over the faster of ONNX Runtime and OpenVINO", weight="bold"),
    ]
    for exponent in range(lowest, highest + 1):
        x, colour = position(exponent), "#d8dee4" if exponent else "#1f2328"
        parts.append(f'<path d="M{x} {top}V{bottom}" stroke="{colour}"/>')
        parts.append(text(x, top - 6, f"{2.0**exponent:.3g}", "middle"))
    y = top
    for group, members in groups.items():
        parts.append(text(12, y + 15, group, weight="bold"))
        y += line
        for member in members:
            parts.append(text(24, y + 15, member["model"]))
            if speedup := member["speedup"]:
                start, end = sorted((position(0), position(math.log2(speedup))))
                colour = "#1f77b4" if speedup >= 1 else "#e08214"
                size = f'width="{end - start:.1f}" height="{line - 6}"'
                parts.append(f'<rect x="{start}" y="{y + 3}" {size} fill="{colour}"/>')
                # The backing keeps grid lines out of the figure.
                backing = f'x="{end + 1:g}" y="{y + 3}" width="44" height="{line - 6}"'
                parts.append(f'<rect {backing} fill="white"/>')
                parts.append(text(end + 5, y + 15, f"{speedup:.2f}"))
            else:
                parts.append(text(position(0) + 5, y + 15, "no checked result"))
            y += line
    return "\n".join([*parts, "</svg>\n"])


def _write_data(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "speedup.svg").write_text(chart(results))


def write(results: Results, folder: Path) -> None:
    _write_data(results, folder)
    (folder / "results.md").write_text(markdown(results, "speedup.svg") + "\n")


def replace_section(page: Path, script: str, text: str) -> None:
    """Replace the part of the page that the script writes."""
    start = f"<!-- results: written by benchmarks/{script} -->"
    before, rest = page.read_text().split(start)
    page.write_text(f"{before}{start}\n\n{text}\n\n{rest[rest.index(END) :]}")


def publish(results: Results, page: Path) -> None:
    """The data go in a folder with the page's name."""
    _write_data(results, page.with_suffix(""))
    replace_section(page, "run.py", markdown(results, f"{page.stem}/speedup.svg"))
