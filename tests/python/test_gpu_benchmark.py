"""A rehearsal of benchmarks/gpu.py on the CPU, so that a GPU's time is not lost to a slip in it."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from support import ROOT

pytestmark = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("onnxscript")), reason="needs PyTorch and its exporter"
)
CASE = "dense_odd_sml_f32"


def rehearse(folder, *arguments):
    output = folder / "gpu.json"
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--device", "cpu", "--output", output]
    # Inductor would spend a minute on C++ for the CPU.
    environment = {**os.environ, "TORCH_COMPILE_DISABLE": "1"}
    result = subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True)
    return result, json.loads(output.read_text())


def test_every_step_runs(tmp_path):
    result, summary = rehearse(tmp_path, "tests", CASE, "--compile", CASE)
    assert result.returncode == 0, result.stdout + result.stderr
    assert summary["tests"]["tests"] > summary["tests"]["skipped"]
    engines = summary["cases"][CASE]
    for engine in ("sessile", "eager", "compile"):
        assert engines[engine]["agrees"]
        assert engines[engine]["call_us"] > 0
    assert engines["sessile"]["peak_bytes"] > 0
    assert "call_us of torch.compile over Sessile's, on 1 cases" in result.stdout


def test_jobs_end_at_the_time_limit(tmp_path):
    result, summary = rehearse(tmp_path, CASE, "--seconds", "0.2")
    assert result.returncode == 1
    assert "unfinished" in summary["cases"][CASE]["sessile"]
