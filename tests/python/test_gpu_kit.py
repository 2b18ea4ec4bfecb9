"""Rehearsals of a small GPU kit, so that a GPU's time is not lost to a slip in it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision

import sessile
from gpu_kit import vision
from gpu_tensors import needs_shim, shim_environment
from sessile._source import read_graph
from support import ROOT, SMALL_NETWORK, parse_model, relative_error

GENERATOR = ROOT / "build/develop/sessile_gpu_cases"
ON_POCL = {"OCL_ICD_VENDORS": "/etc/OpenCL/vendors/pocl.icd"}
needs_pocl = pytest.mark.skipif(not Path(*ON_POCL.values()).exists(), reason="needs PoCL")


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    """Without wheels, so it runs this checkout's Sessile."""
    if not GENERATOR.exists():
        pytest.skip("needs the development build")
    folder = tmp_path_factory.mktemp("kit")
    cases = ["chains/chain_16", "hazards/zero*", "operators/test_t[ao]*", "operators/*_sequence*"]
    paths = os.pathsep.join(str(ROOT / name) for name in ("python", "benchmarks", "tests/python"))
    command = [sys.executable, "-m", "gpu_kit.pack", folder, "--generator", GENERATOR, "--only"]
    subprocess.run([*command, *cases], env={**os.environ, "PYTHONPATH": paths}, check=True)
    return folder


def rehearse(kit, folder, *words, environment=os.environ, **settings):
    """Gives the process, and each result by its case and engine."""
    command = [sys.executable, kit / "run", "--output", folder / "out", *words]
    process = subprocess.run(
        command, env={**environment, **settings}, capture_output=True, text=True
    )
    assert (folder / "out/results.json").exists(), process.stderr
    results = json.loads((folder / "out/results.json").read_text())["results"]
    return process, {(each["case"], each["engine"]): each for each in results}


def statuses(results):
    return {key: each["status"] for key, each in results.items()}


@needs_pocl
def test_checks_and_timings_run(kit, tmp_path):
    chosen = ["products/0_*", "hazards", "operators/*sequence", "chains/*/[oed]*"]
    process, results = rehearse(
        kit, tmp_path, "--device=cpu", "--model", SMALL_NETWORK, *chosen, **ON_POCL
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert set(statuses(results).values()) == {"passed"}
    assert {engine for _, engine in results} == {"opencl", "onnx", "eager", "dynamo", "tuned"}
    assert results["1_small_network", "tuned"]["reference"].startswith("ONNX Runtime")
    assert results["chain_16", "onnx"]["sizes"]["300"]["call_us"] > 0
    assert "Geometric mean for dynamo, over 1" in (tmp_path / "out/results.txt").read_text()


@needs_pocl
def test_a_wrong_kernel_is_reported_with_its_smallest_case(kit, tmp_path):
    body = "a = MatMul(x, w); b = Softmax(a); c = MatMul(b, w); d = Tanh(c); y = MatMul(d, w)"
    path = tmp_path / "odd name.onnx"
    path.write_bytes(parse_model("float[4, 8] x", "y", body, w=(8, 8)).SerializeToString())
    fault = {**ON_POCL, "POCL_EXTRA_BUILD_FLAGS": "-D_cl_tanh=_cl_sinh"}
    chosen = ["--device=opencl", "--model", path, "operators/test_tan*"]
    process, results = rehearse(kit, tmp_path, *chosen, **fault)
    assert process.returncode == 1
    for (case, _), status in statuses(results).items():
        assert status == ("passed" if case in ("test_tan", "test_tan_example") else "wrong")
    assert len(results) == 6
    folder = tmp_path / "out/failures/model-1_odd_name-onnx"
    (kernel,) = folder.glob("kernel_*")
    assert "hyperbolic_tangent" in kernel.read_text()
    smallest = sessile.load(folder / "model.sessile")
    (x,), (y,) = (np.load(folder / f"{name}.npz").values() for name in ("inputs", "expected"))
    assert relative_error(y, np.tanh(x)) < 1e-6
    assert relative_error(smallest.run([x])[0], y) < 1e-6


PLANT = """
import ctypes, sys
if "gpu_kit.worker" in sys.orig_argv:
    import sessile
    usual = sessile.Model.run
    def run(self, inputs):
        return {} if "Tanh" in str(self.report()) else usual(self, inputs)
    sessile.Model.run = run
"""


@needs_pocl
@pytest.mark.parametrize(
    ("plant", "status"), [("ctypes.CDLL(None).pause()", "hung"), ("ctypes.string_at(8)", "crashed")]
)
def test_a_hang_or_a_crash_costs_one_case(kit, tmp_path, plant, status):
    (tmp_path / "sitecustomize.py").write_text(PLANT.format(plant))
    fault = {**ON_POCL, "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])}
    chosen = ["operators/test_tanh", "operators/test_top_k", "operators/test_tan"]
    words = ["--device=opencl", "--case-seconds=15", "--seconds=30", *chosen]
    process, results = rehearse(kit, tmp_path, *words, **fault)
    assert process.returncode == 1
    assert {case: found for (case, _), found in statuses(results).items()} == {
        "test_tan": "passed",
        "test_tanh": status,
        "test_top_k": "passed",
    }
    assert "tanh" in (tmp_path / "out/failures/operators-test_tanh-opencl/sessile.h").read_text()


@needs_shim
def test_cuda_cases_run_alone_and_under_the_sanitizer(kit, tmp_path):
    environment = shim_environment(tmp_path)
    tool = tmp_path / "compute-sanitizer"
    tool.write_text(
        '#!/bin/sh\ntool=$2 status=$4\nshift 4\n"$@"\n[ $tool != racecheck ] || exit $status\n'
    )
    tool.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    process, results = rehearse(kit, tmp_path, "fusion/0_*", environment=environment, PATH=path)
    assert process.returncode == 1
    assert {engine: status for (_, engine), status in statuses(results).items()} == {
        "cuda": "passed",
        "memcheck": "passed",
        "racecheck": "wrong",
        "synccheck": "passed",
    }
    (folder,) = (tmp_path / "out/failures").iterdir()
    assert "warp_product" in (folder / "kernel_0.cu").read_text()


def test_the_run_ends_with_its_budget(kit, tmp_path):
    process, results = rehearse(kit, tmp_path, "--device=cpu", "--seconds=0.01", "timings")
    assert (process.returncode, results) == (0, {})
    assert "4 not reached" in process.stdout


def test_an_unknown_case_is_named(kit, tmp_path):
    command = [sys.executable, kit / "run", "--device=cpu", "--output", tmp_path, "chian"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, "no case here matches 'chian'" in process.stderr) == (2, True)


def test_excerpts_give_what_the_whole_does():
    from gpu_kit.evidence import Subject

    image = np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)
    whole = Subject(read_graph(SMALL_NETWORK), {}, [image])
    (expected,) = whole.reference().values()
    for begin in range(0, len(whole.graph), len(whole.graph) // 4):
        (found,) = whole.excerpt(begin, len(whole.graph)).reference().values()
        assert relative_error(found, expected) < 1e-5


@pytest.mark.parametrize(
    ("own", "published"),
    [
        (vision.resnet50, torchvision.models.resnet50),
        (vision.mobilenet_v2, lambda: torchvision.models.mobilenet_v2(dropout=0)),
        (vision.shufflenet_v2, torchvision.models.shufflenet_v2_x1_0),
        (vision.efficientvit_b0, lambda: timm.create_model("efficientvit_b0")),
        (
            vision.swin_tiny,
            lambda: timm.create_model("swin_tiny_patch4_window7_224", drop_path_rate=0),
        ),
    ],
)
def test_the_networks_are_the_published_ones(own, published):
    ours, theirs, image = own(), published(), torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.copy_(mine)
        # In training, batch normalisation keeps the values from vanishing.
        torch.testing.assert_close(ours(image), theirs(image), rtol=1e-3, atol=1e-3)
