"""`sessile bench` and the benchmark report. No test here depends on how fast anything is."""

import importlib.util
import json
import math
import shutil
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import report
from sessile._arrays import relative_error
from sessile._bench import race
from sessile._cli import main
from support import SMALL_NETWORK, make_model

QUICK = ["bench", str(SMALL_NETWORK), "--seconds", "0.01"]


@pytest.fixture
def started(monkeypatch):
    """The engines in the order of their processes."""
    engines, run_worker = [], race._run_worker

    def record(job, folder):
        engines.append(job["engine"])
        return run_worker(job, folder)

    monkeypatch.setattr(race, "_run_worker", record)
    return engines


def test_race(started, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("SESSILE_CACHE_DIR", str(tmp_path / "cache"))
    assert main([*QUICK, "--rounds", "2", "--size", "batch=2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    turns = len(started) // 3
    assert 2 <= turns <= 4
    assert started == ["onnxruntime", "openvino", "sessile"] * turns
    assert not (tmp_path / "cache").exists()
    assert result["inputs"] == {"image": [2, 3, 32, 32]}
    assert (result["reference"], result["skipped"]) == ("onnxruntime", {})
    engines = result["engines"]
    for engine in engines.values():
        assert engine["agrees"]
        assert len(engine["round_seconds"]) == turns
        assert min(engine["ready_seconds"], engine["peak_memory_bytes"]) > 0
    fastest = min(engines[peer]["seconds"] for peer in race.PEERS)
    assert result["speedup"] == fastest / engines["sessile"]["seconds"]


def test_absent_peers_are_named(started, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    shutil.copy(SMALL_NETWORK, tmp_path / "model.onnx")
    np.savez(tmp_path / "model.npz", image=np.ones((1, 3, 32, 32), np.float32))
    assert main(["bench", str(tmp_path / "model.onnx"), "--rounds=1", "--seconds=0.01"]) == 0
    out, err = capsys.readouterr()
    assert started == ["sessile"]
    assert "model.npz" in err
    assert "not checked" in out
    assert all(f"Skipped {peer}: not installed" in out for peer in race.PEERS)


def test_updates_that_pile_up_in_a_donated_input_are_checked_soundly(tmp_path, capsys):
    node = make_node("ScatterND", ["totals", "row", "gain"], ["updated"], reduction="add")
    inputs = {"totals": ("float32", [64, 8]), "row": ("int64", [1, 1]), "gain": ("float32", [1, 8])}
    onnx.save(make_model([node], inputs, {"updated": inputs["totals"]}), tmp_path / "model.onnx")

    def bench(*flags):
        words = ["--rounds=1", "--seconds=0.01", "--peer=onnxruntime", "--json", *flags]
        assert main(["bench", str(tmp_path / "model.onnx"), *words]) == 0
        return json.loads(capsys.readouterr().out)

    donated, copied = bench("--donate=totals"), bench("--no-virtual-tensors")
    assert donated["engines"]["sessile"]["error"] == 0
    assert (donated["donate"], copied["virtual_tensors"]) == (["totals"], False)
    assert copied["copied_bytes"] - donated["copied_bytes"] >= 2 * 64 * 8 * 4
    assert 0 < donated["least_bytes"] < 64 * 8 * 4 < copied["least_bytes"]
    assert donated["floor_seconds"] > 0


def test_a_wrong_result_fails_and_has_no_speedup(capsys, monkeypatch):
    run_worker = race._run_worker

    def spoil(job, folder):
        if job["engine"] == "openvino":
            folder.mkdir()
            return {"failure": "cannot read it"}
        figures = run_worker(job, folder)
        if job["engine"] == "sessile":
            np.save(folder / "last/0.npy", np.load(folder / "last/0.npy") * 1.001)
        return figures

    monkeypatch.setattr(race, "_run_worker", spoil)
    assert main([*QUICK, "--rounds=1", "--json"]) == 1
    out, err = capsys.readouterr()
    result = json.loads(out)
    assert result["speedup"] is None
    assert result["skipped"] == {"openvino": "failed: cannot read it"}
    assert result["engines"]["sessile"]["error"] == pytest.approx(1e-3, rel=0.01)
    assert "differ from those of onnxruntime" in err


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3, 5], [3, 4], 0.2),
        ([3e300, 5e300], [3e300, 4e300], 0.2),
        ([3, 5, np.nan, -np.inf], [3, 4, np.nan, -np.inf], 0.2),
        ([0, 0], [0, 0], 0),
        ([], [], 0),
        (2, 1, 1),
        ([1], [0], math.inf),
        ([np.nan], [1], math.inf),
        ([np.inf], [-np.inf], math.inf),
        ([[1]], [1], math.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(np.array(actual), np.array(expected)) == pytest.approx(error)


def workload(group, name, seconds, agrees=(True, True, True)):
    engines = {
        engine: {
            "version": "1",
            "seconds": time,
            "ready_seconds": 10 * time,
            "peak_memory_bytes": 1e9 * time,
            "agrees": right,
        }
        for engine, time, right in zip(report.ENGINES, seconds, agrees, strict=True)
    }
    return {"group": group, "model": name, "engines": engines, **race.compare(engines)}


def test_report(tmp_path):
    results = {
        "device": {"name": "A processor", "threads": 2, "instructions": "avx2"},
        "workloads": [
            workload("good", "a<b", [0.001, 0.008, 0.016]),
            workload("good", "wrong_peer", [0.004, 0.002, 0.001], (True, True, False)),
            workload("bad", "right", [0.001, 0.002, 0.002]),
            workload("bad", "wrong", [0.001, 0.002, 0.002], (False, True, True)),
        ],
    }
    page = tmp_path / "page.md"
    start = "<!-- results: written by benchmarks/run.py -->"
    page.write_text(f"before\n{start}\nstale\n{report.END}\nafter\n")
    report.publish(results, page)
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1], "stale" in lines) == ("before", "after", False)
    assert "| good | 2 | 2.00 | 0.50 | 0.50 | 0.50 |" in lines
    assert "| bad | 2 | - | - | - | - |" in lines
    assert json.loads((tmp_path / "page/results.json").read_text()) == results
    words = {element.text for element in ElementTree.parse(tmp_path / "page/speedup.svg").iter()}
    assert {"a<b", "8.00", "0.50", "no checked result"} <= words


def test_report_of_floors_and_torch_compile():
    def measured(name, flops_per_second):
        return {
            **workload("movement", name, [0.002, 0.008, 0.016]),
            "peaks": {"flops_per_second": flops_per_second, "bytes_per_second": 1e9},
            "least_flops": 1e6,
            "least_bytes": 1e5,
        }

    workloads = [
        {
            **measured("busy", 1e9),
            "torch_compile": {"version": "2", "seconds": 0.05, "agrees": True},
        },
        {**measured("quiet", 2e9), "torch_compile": None},
    ]
    device = {"name": "A processor", "threads": 2, "instructions": "avx2"}
    results = {"device": device, "workloads": workloads}
    text = report.markdown(results, "chart.svg")
    assert "| OpenVINO (ms) | torch.compile (ms) | Floor (ms) | Speed-up |" in text
    assert "| busy | 2.00 | 8.00 | 16.0 | 50.0 | 0.500 | 4.00 |" in text
    assert "| 2.00 / 8.00 / 16.0 | 0.25 |" in text
    assert [report.is_disturbed(each, results) for each in workloads] == [True, False]


@pytest.mark.parametrize(
    ("times", "turns", "seconds", "is_disturbed"),
    [([1, 1.1], 2, 1.05, False), ([2, 1, 1], 3, 1, False), ([1, 2, 3, 4], 4, 1.5, True)],
)
def test_a_disturbed_round_is_repeated(times, turns, seconds, is_disturbed):
    rest = dict.fromkeys(("ready_seconds", "peak_memory_bytes", "runs", "version"), 1)
    rounds, waiting = {"steady": [], "noisy": []}, iter(times)
    for engine in race._turns(rounds, 2):
        rounds[engine].append(
            {"seconds": next(waiting) if engine == "noisy" else 1, "error": 0, **rest}
        )
    assert [len(each) for each in rounds.values()] == [turns, turns]
    summary = race._summarise(rounds["noisy"], race.Rules(threads=1, rounds=2))
    assert (summary["seconds"], summary["disturbed"]) == (seconds, is_disturbed)
