"""Runs the engines in turn, checks their outputs and compares their figures."""

import importlib.util
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sessile._arrays import relative_error, restore_type
from sessile._error import Error
from sessile._floor import floor_seconds, measure_peaks
from sessile._saving import is_saved_model
from sessile._signature import Array, Port

PEERS = ("onnxruntime", "openvino")
"""The first that runs the model is the reference for outputs."""

DISTURBANCE = 1.15
"""A round that takes so many times as long as its engine's best shared the machine with others."""

Figures = dict[str, Any]


@dataclass(frozen=True)
class Rules:
    threads: int
    target: str = "cpu"
    donate: Sequence[str] = ()
    virtual_tensors: bool = True
    fuse_contractions: bool = True
    tf32: bool = False
    bf16: bool = False
    peers: Sequence[str] = PEERS
    rounds: int = 3
    seconds: float = 1.0
    tolerance: float = 1e-4


def race(model: Path, inputs: dict[str, Array], outputs: Sequence[Port], rules: Rules) -> Figures:
    """The result that `sessile bench --json` prints."""
    wanted = [peer for peer in PEERS if peer in rules.peers]
    skipped = {peer: "not installed" for peer in wanted if not importlib.util.find_spec(peer)}
    if is_saved := is_saved_model(model):
        skipped = dict.fromkeys(wanted, "it cannot open a saved model")
    engines = [*(peer for peer in wanted if peer not in skipped), "sessile"]
    rounds: dict[str, list[Figures]] = {engine: [] for engine in engines}
    reference = None
    options = {
        "donate": list(rules.donate),
        "virtual_tensors": rules.virtual_tensors,
        "fuse_contractions": rules.fuse_contractions,
        "tf32": rules.tf32,
        "bf16": rules.bf16,
    }
    with tempfile.TemporaryDirectory(prefix="sessile-bench-") as scratch:
        folder, expected = Path(scratch, "round"), Path(scratch, "expected")
        job = {
            "model": str(model.absolute()),
            "is_saved": is_saved,
            "inputs": _save_inputs(inputs, Path(scratch)),
            "target": rules.target,
            "threads": rules.threads,
            "options": options,
            "seconds": rules.seconds,
        }
        for engine in _turns(rounds, rules.rounds):
            if engine in skipped:
                continue
            is_reference = reference is None and engine != "sessile"
            figures = _run_worker({**job, "engine": engine, "is_reference": is_reference}, folder)
            if "failure" not in figures:
                if is_reference:
                    reference = engine
                    (folder / "expected").rename(expected)
                figures["error"] = _largest_error(folder, expected, outputs) if reference else None
                rounds[engine].append(figures)
            elif engine == "sessile":
                raise Error(figures["failure"])
            else:
                skipped[engine] = f"failed: {figures['failure']}"
            shutil.rmtree(folder)
    results = {
        engine: _summarise(rounds[engine], rules)
        for engine in ("sessile", *engines[:-1])
        if engine not in skipped
    }
    work, peaks = rounds["sessile"][0]["work"], measure_peaks(rules.target, rules.threads)
    return {
        "model": str(model),
        "inputs": {name: list(array.shape) for name, array in inputs.items()},
        "target": rules.target,
        "threads": rules.threads,
        **options,
        **work,
        "peaks": peaks,
        "floor_seconds": floor_seconds(work["least_flops"], work["least_bytes"], peaks),
        "tolerance": rules.tolerance,
        "reference": reference,
        "engines": results,
        "skipped": skipped,
        **compare(results),
    }


def _quietest(rounds: list[Figures], count: int) -> list[Figures]:
    return sorted(rounds, key=lambda figures: figures["seconds"])[:count]


def _is_disturbed(rounds: list[Figures], count: int) -> bool:
    times = [figures["seconds"] for figures in _quietest(rounds, count)]
    return bool(times) and statistics.median_high(times) > DISTURBANCE * times[0]


def _turns(rounds: dict[str, list[Figures]], count: int) -> Iterator[str]:
    """If any engine's rounds disagree, all take another turn, so that none has more chances."""
    for number in range(2 * count):
        if number >= count and not any(_is_disturbed(each, count) for each in rounds.values()):
            return
        yield from rounds


def _save_inputs(inputs: dict[str, Array], folder: Path) -> list[tuple[str, str, str]]:
    saved = []
    for position, (name, array) in enumerate(inputs.items()):
        path = folder / f"{position}.npy"
        np.save(path, array)
        saved.append((name, array.dtype.name, str(path)))
    return saved


def _run_worker(job: dict[str, Any], folder: Path) -> Figures:
    folder.mkdir()
    (folder / "job.json").write_text(json.dumps(job))
    process = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("worker.py"), folder / "job.json"],
        env={**os.environ, "SESSILE_CACHE_DIR": str(folder / "cache")},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode != 0:
        last_line = process.stderr.strip().rpartition("\n")[2]
        return {"failure": f"{job['engine']} exited with status {process.returncode}. {last_line}"}
    figures: Figures = json.loads((folder / "result.json").read_text())
    return figures


def _largest_error(folder: Path, expected: Path, outputs: Sequence[Port]) -> float:
    def load(where: Path, position: int) -> Array:
        array = np.load(where / f"{position}.npy", mmap_mode="r")
        return restore_type(array, outputs[position].dtype)

    errors = [0.0]
    for result in (folder / "first", folder / "last"):
        if len(os.listdir(result)) != len(outputs):
            return math.inf
        errors += [
            relative_error(load(result, position), load(expected, position))
            for position in range(len(outputs))
        ]
    return max(errors)


def _summarise(rounds: list[Figures], rules: Rules) -> Figures:
    def median(key: str) -> Any:
        return statistics.median(figures[key] for figures in _quietest(rounds, rules.rounds))

    checked = rounds[0]["error"] is not None
    error = max(figures["error"] for figures in rounds) if checked else math.nan
    return {
        "version": rounds[0]["version"],
        "seconds": median("seconds"),
        "round_seconds": [figures["seconds"] for figures in rounds],
        "disturbed": _is_disturbed(rounds, rules.rounds),
        "runs": sum(figures["runs"] for figures in rounds),
        "ready_seconds": median("ready_seconds"),
        "peak_memory_bytes": int(median("peak_memory_bytes")),
        "error": error if math.isfinite(error) else None,
        "agrees": error <= rules.tolerance if checked else None,
    }


def compare(engines: dict[str, Figures]) -> Figures:
    """Sessile against the best peer on each count. A wrong result takes no part."""
    ours = engines["sessile"]
    peers = {name: peer for name, peer in engines.items() if name != "sessile" and peer["agrees"]}
    if not peers or not ours["agrees"]:
        return {"fastest_peer": None, "speedup": None, "memory_ratio": None}
    fastest = min(peers, key=lambda name: peers[name]["seconds"])
    leanest = min(peer["peak_memory_bytes"] for peer in peers.values())
    return {
        "fastest_peer": fastest,
        "speedup": peers[fastest]["seconds"] / ours["seconds"],
        "memory_ratio": ours["peak_memory_bytes"] / leanest,
    }


def describe(result: Figures) -> str:
    lines = [f"{'engine':<24}{'time (ms)':>11}{'ready (s)':>11}{'memory (MB)':>13}  relative error"]
    for name, engine in result["engines"].items():
        if engine["agrees"] is None:
            check = "not checked: no peer ran"
        elif name == result["reference"] and engine["error"] == 0:
            check = "reference"
        else:
            check = "unbounded" if engine["error"] is None else f"{engine['error']:.1e}"
            check += "" if engine["agrees"] else " (disagrees)"
        lines.append(
            f"{name + ' ' + engine['version']:<24}{1e3 * engine['seconds']:>11.3f}"
            f"{engine['ready_seconds']:>11.2f}{engine['peak_memory_bytes'] / 1e6:>13.0f}  {check}"
        )
    lines += [f"Skipped {name}: {reason}" for name, reason in result["skipped"].items()]
    if any(engine["disturbed"] for engine in result["engines"].values()):
        lines.append("The rounds disagree even when repeated, so the machine is probably busy.")
    if result["floor_seconds"]:
        lines.append(f"The floor on this machine is {1e3 * result['floor_seconds']:.3f} ms.")
    if result["speedup"] is not None:
        lines.append(
            f"Sessile runs at {result['speedup']:.2f} times the speed of {result['fastest_peer']}, "
            f"the fastest peer (threads: {result['threads']})."
        )
    return "\n".join(lines)
