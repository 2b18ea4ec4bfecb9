"""The OpenCL target, on the default device. Tests of a particular driver run in a new process."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import sessile
from hazards import CASES
from sessile._cli import main
from sessile._devices import list_devices
from support import SMALL_NETWORK, assert_same, parse_model, relative_error, run_onnxruntime
from test_operators import REFUSED, try_cases, undisputed_cases

POCL = Path("/etc/OpenCL/vendors/pocl.icd")
IMAGE = np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)


@pytest.fixture(scope="module")
def target():
    if not POCL.exists() and not any("opencl" in device["target"] for device in list_devices()):
        pytest.skip("needs an OpenCL device")
    return "opencl"


@pytest.fixture(scope="module")
def gather(target):
    model = parse_model("float[rows, 64] x, int64[count] at", "y", "y = Gather(x, at)")
    return sessile.compile(model, target)


def test_a_cache_on_the_host_grows(target):
    body = "grown = Concat <axis = 1> (cache, entry)"
    source = parse_model("float[2, past, 8] cache, float[2, new, 8] entry", "grown", body)
    model = sessile.compile(source, target, donate=["cache"])
    whole = np.arange(2 * 9 * 8, dtype=np.float32).reshape(2, 9, 8)
    cache = whole[:, :0]
    for begin, end in (0, 3), (3, 3), (3, 4), (4, 9):
        (cache,) = model.run([cache, whole[:, begin:end]])
        assert_same([cache], [whole[:, :end]])


@pytest.mark.parametrize("kind", ["even", "rising", "hidden", "infinite"])
def test_attention_over_many_keys_stays_accurate(target, kind):
    inputs = "float[rows, 8] q, float[8, keys] k, float[keys, 8] v"
    body = "scores = MatMul(q, k) weights = Softmax(scores) y = MatMul(weights, v)"
    model = sessile.compile(parse_model(inputs, "y", body), target)
    q, k = np.ones((3, 8), np.float32), np.zeros((8, 400_003), np.float32)
    v = np.full(k.T.shape, 0.1, np.float32)
    k[0, 0] = 1
    if kind == "rising":
        k[0], v[:, 0] = np.linspace(0, 3, len(v)), np.linspace(1, 2, len(v))
    elif kind == "hidden":
        k[0, :5000] = -np.inf
    elif kind == "infinite":
        v[7, 0] = np.inf
    weights = np.exp(q.astype(np.float64) @ k)
    expected = weights / weights.sum(1, keepdims=True) @ v
    np.testing.assert_allclose(model.run([q, k, v])[0], expected, rtol=5e-5)


def test_the_pass_that_only_gpus_have_is_printable(target, capsys):
    assert main(["run", str(SMALL_NETWORK), "--target", target, "--print-ir=recomputation"]) == 0
    assert "=== recomputation ===" in capsys.readouterr().err


def command_on_pocl(*words, **settings):
    if not POCL.exists():
        pytest.skip("needs PoCL")
    return subprocess.run(
        [sys.executable, "-m", "sessile", *map(str, words)],
        env={**os.environ, "OCL_ICD_VENDORS": str(POCL), **settings},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("name", CASES)
def test_hazard(target, name):
    model, feeds, *expectation = CASES[name]()
    assert_same(sessile.compile(model, target).run(feeds), *expectation)


def test_operators(target, pytestconfig, record_property):
    stride = pytestconfig.getoption("opencl_stride")
    cases = undisputed_cases()[::stride]
    passed, refused, wrong = try_cases(cases, target)
    record_property("passed", len(passed))
    assert wrong == {}
    assert refused == try_cases([case for case in cases if case.name in refused], "cpu")[1]
    assert len(passed) >= (len(cases) - len(REFUSED) if stride == 1 else len(cases) / 2)


def test_a_network_is_built_and_then_cached(target, tmp_path, monkeypatch):
    monkeypatch.setenv("SESSILE_CACHE_DIR", str(tmp_path))
    (expected,) = run_onnxruntime(SMALL_NETWORK, {"image": IMAGE})
    entries = []
    for _ in range(2):
        (actual,) = sessile.compile(SMALL_NETWORK, target).run([IMAGE])
        assert relative_error(actual, expected) < 1e-5
        (entry,) = tmp_path.iterdir()
        entries.append(entry.stat().st_ino)
    assert entries[0] == entries[1]


def test_threads_run_at_different_sizes(gather):
    def run(rows):
        x = np.arange(rows * 64, dtype=np.float32).reshape(rows, 64)
        at = np.arange(-rows, rows)
        assert_same(gather.run([x, at]) + gather.run([-x, at]), [x[at], -x[at]])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(0, 1000, 37)))


def test_a_model_outlives_a_bad_index(gather):
    x = np.eye(3, 64, dtype=np.float32)
    with pytest.raises(sessile.Error, match="index -4 is out of range"):
        gather.run([x, np.array([0, -4])])
    assert_same(gather.run([x, np.array([2])]), [x[2:]])


def test_a_model_outlives_too_little_memory(target):
    source = parse_model("float[1] x, int64[1] shape", "y", "y = Expand(x, shape)")
    model, x = sessile.compile(source, target), np.ones(1, np.float32)
    with pytest.raises(sessile.Error, match="too little free memory"):
        model.run([x, np.array([2**38])])
    assert_same(model.run([x, np.array([3])]), [x.repeat(3)])


def test_a_difference_is_not_fused_with_a_product(target):
    source = parse_model(
        "float[999] x, float[999] square", "z", "y = Mul(x, x); z = Sub(y, square)"
    )
    x = IMAGE.ravel()[:999]
    assert not sessile.compile(source, target).run([x, x * x])[0].any()


def test_devices_are_listed_and_chosen(tmp_path):
    two = {"POCL_DEVICES": "basic pthread"}
    listed = json.loads(command_on_pocl("devices", "--json", **two).stdout)[-2:]
    assert [device["target"] for device in listed] == ["opencl:0", "opencl:1"]
    assert listed[0]["name"] != listed[1]["name"]
    refusal = command_on_pocl("run", SMALL_NETWORK, "--target", "opencl:2", **two).stderr
    assert f"'opencl:1' ({listed[1]['name']})" in refusal
    for device in listed:
        # Too small for Sessile, which then names the device that it chose.
        words = ("run", SMALL_NETWORK, "--target", device["target"])
        refusal = command_on_pocl(*words, **two, POCL_MAX_WORK_GROUP_SIZE="64").stderr
        assert f"{device['name']} has 64" in refusal


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("LD_LIBRARY_PATH", "no OpenCL loader"), ("OCL_ICD_VENDORS", "no device")],
)
def test_what_is_missing_is_named(tmp_path, setting, cause):
    (tmp_path / "libOpenCL.so.1").touch()
    settings = {setting: str(tmp_path)}
    process = command_on_pocl("run", SMALL_NETWORK, "--target", "opencl", **settings)
    assert (process.returncode, cause in process.stderr) == (1, True)
    process = command_on_pocl("devices", **settings)
    assert (process.returncode, "opencl" in process.stdout) == (0, False)


def test_emitted_source(tmp_path, capsys):
    words = ["compile", str(SMALL_NETWORK), "--target", "opencl", "--emit", str(tmp_path)]
    assert main([*words, "--architecture", "sm_80"]) == 1
    assert "--architecture needs --target cuda" in capsys.readouterr().err
    assert main(words) == 0
    assert "report_fault" in (tmp_path / "sessile.h").read_text()
    assert "__kernel" in (tmp_path / "kernel_0.cl").read_text()
