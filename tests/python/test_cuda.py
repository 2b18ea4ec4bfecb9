"""The CUDA target. Most of these need a GPU, and those with tensors on it also need PyTorch.

Those of the interface also run on the host shim, in a process that takes it for NVIDIA's libraries.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

import sessile
from gpu_tensors import from_gpu, to_gpu
from hazards import CASES
from sessile._cli import main
from sessile._devices import list_devices
from support import ROOT, SMALL_NETWORK, assert_same, make_model, parse_model
from test_donation import ROW, cache_update, numbers
from test_operators import REFUSED, check, undisputed_cases

HAS_GPU = any(device["target"] == "cuda" for device in list_devices())
SHIM = ROOT / "build/develop/libsessile_cuda_shim.so"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")


@pytest.fixture(scope="module")
def doubled_rows():
    nodes = [
        helper.make_node("Gather", ["x", "at"], ["y"]),
        helper.make_node("Add", ["y", "y"], ["z"]),
    ]
    inputs = {"x": (np.float32, ["rows", 64]), "at": (np.int64, ["count"])}
    return sessile.compile(make_model(nodes, inputs, {"z": (np.float32, ["count", 64])}), "cuda")


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_a_missing_gpu_is_named():
    with pytest.raises(sessile.Error, match="NVIDIA driver"):
        sessile.compile(SMALL_NETWORK, target="cuda")


def test_source_is_emitted_without_a_gpu(tmp_path):
    folder = tmp_path / "kernels"
    assert main(["compile", str(SMALL_NETWORK), "--target", "cuda", "--emit", str(folder)]) == 0
    assert {path.name for path in folder.glob("*.cuh")} == {"sessile.cuh", "sessile_ptx.cuh"}
    assert "__global__" in (folder / "kernel_0.cu").read_text()


@pytest.mark.parametrize("flags", [[], ["--tf32"]])
def test_float32_products_use_tensor_cores_only_on_request(tmp_path, flags):
    path = tmp_path / "product.onnx"
    source = parse_model("float[256, 256] a, float[256, 256] b", "c", "c = MatMul(a, b)")
    path.write_bytes(source.SerializeToString())
    assert main(["compile", str(path), "--target", "cuda", "--emit", str(tmp_path), *flags]) == 0
    assert ("warp_product" in (tmp_path / "kernel_0.cu").read_text()) == bool(flags)


@pytest.mark.parametrize(
    ("options", "cause"),
    [([], "--target cuda"), (["--target", "cuda", "--architecture", "sm_75"], "sm_80 or newer")],
)
def test_emitting_refuses_other_targets(tmp_path, capsys, options, cause):
    assert main(["compile", str(SMALL_NETWORK), "--emit", str(tmp_path / "out"), *options]) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_hazard(name):
    case = CASES[name]()
    outputs = sessile.compile(case.model, "cuda").run(case.feeds)
    assert_same(outputs, case.expected, case.rtol, case.atol)


@needs_gpu
def test_operators(record_property):
    def outcome(case):
        try:
            check(case, "cuda")
        except (sessile.Error, AssertionError, RuntimeError) as error:
            is_refusal = isinstance(error, sessile.Error) and "not supported" in str(error)
            return "refused" if is_refusal else f"{case.name}: {error}"
        return "passed"

    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(outcome, undisputed_cases()))
    record_property("passed", outcomes.count("passed"))
    assert [text for text in outcomes if text not in ("passed", "refused")] == []
    assert outcomes.count("refused") <= len(REFUSED)


@needs_gpu
def test_interface_lets_sizes_change_and_threads_share_a_model(doubled_rows):
    def run(rows):
        x = np.random.default_rng(rows).standard_normal((rows, 64), np.float32)
        at = np.arange(-rows, rows)
        held = [doubled_rows.run([x * scale, at]) for scale in range(4)]
        for scale, outputs in enumerate(held):
            assert_same(outputs, [2 * scale * x[at]])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(0, 300, 37)))


@needs_gpu
def test_a_product_is_rounded_before_a_subtraction():
    nodes = [
        helper.make_node("Mul", ["x", "x"], ["y"]),
        helper.make_node("Sub", ["y", "square"], ["z"]),
    ]
    port = (np.float32, [1000])
    model = sessile.compile(make_model(nodes, {"x": port, "square": port}, {"z": port}), "cuda")
    x = np.random.default_rng(0).standard_normal(1000, np.float32)
    assert not model.run([x, x * x])[0].any()


@needs_gpu
def test_interface_fails_only_the_run_with_a_bad_index(doubled_rows):
    x = np.ones((3, 64), np.float32)
    with pytest.raises(sessile.Error, match="index 3 is out of range"):
        doubled_rows.run([x, np.array([0, 3])])
    assert_same(doubled_rows.run([x, np.array([2])]), [2 * x[:1]])


@needs_gpu
def test_interface_names_too_little_memory():
    nodes = [helper.make_node("Expand", ["x", "shape"], ["y"])]
    ports = {"x": (np.float32, [1])}, {"y": (np.float32, [2**38])}
    model = sessile.compile(make_model(nodes, *ports, {"shape": np.array([2**38])}), "cuda")
    with pytest.raises(sessile.Error, match="too little free memory"):
        model.run([np.ones(1, np.float32)])


@needs_gpu
@pytest.mark.parametrize("offset", [0, 1])
def test_gpu_tensors_go_in_and_out_in_stream_order(doubled_rows, offset):
    torch = pytest.importorskip("torch")
    at = torch.arange(1024, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        slow = torch.ones(8192, 8192, device="cuda")
        x = (slow @ slow).flatten()[offset : offset + 1024 * 64].view(1024, 64)
        (y,) = map(torch.from_dlpack, doubled_rows.run([x, at]))
        assert y.is_cuda
        assert torch.equal(y, torch.full_like(x, 2 * 8192))


@needs_gpu
@pytest.mark.parametrize(("offset", "count"), [(0, 5), (1, 5), (0, 0)])
def test_interface_takes_and_gives_gpu_tensors(doubled_rows, offset, count):
    x, at = numbers(7, 64), np.arange(count) - 2
    held = [doubled_rows.run([to_gpu(x * scale, offset), to_gpu(at)]) for scale in range(4)]
    for scale, (y,) in enumerate(held):
        assert y.__dlpack_device__() == (2, 0)
        assert_same([from_gpu(y)], [2 * scale * x[at]])


@needs_gpu
def test_interface_names_bad_gpu_tensors(doubled_rows):
    x, at = np.ones((64, 64), np.float32), np.arange(3)
    for inputs, cause in [
        ([to_gpu(x), at], "'at' is on the host"),
        ([to_gpu(x.astype(np.float16)), to_gpu(at)], "'x' must be float32, but is float16"),
        ([to_gpu(x).T, to_gpu(at)], "contiguous"),
        ([to_gpu(x[:, :3]), to_gpu(at)], "64"),
    ]:
        with pytest.raises(sessile.Error, match=cause):
            doubled_rows.run(inputs)


@needs_gpu
def test_interface_updates_a_donated_input_in_place():
    model = sessile.compile(cache_update(), "cuda", donate=["cache"])
    assert model.report()["donations"] == [{"input": "cache", "output": "updated"}]
    entry, expected = numbers(1, 8), numbers(5, 8)
    expected[2] = -entry
    for offset in (0, 1):
        cache = to_gpu(numbers(5, 8), offset)
        sums, updated = model.run([cache, to_gpu(ROW), to_gpu(entry)])
        assert_same([from_gpu(sums), from_gpu(updated)], [expected + entry, expected])
        # A misaligned tensor is copied first.
        assert (updated is cache) == (offset == 0)
        assert_same([from_gpu(cache)], [numbers(5, 8) if offset else expected])
    cache = numbers(5, 8)
    assert model.run([cache, ROW, entry])[1] is cache
    assert_same([cache], [expected])


@pytest.mark.skipif(HAS_GPU or not SHIM.exists(), reason="needs the shim in place of a GPU")
def test_the_shim_runs_the_tests_above(tmp_path):
    for name in ("libcuda.so.1", "libnvrtc.so.13"):
        (tmp_path / name).symlink_to(SHIM)
    start = "import ctypes, pytest; ctypes.CDLL('libnvrtc.so.13'); pytest.console_main()"
    result = subprocess.run(
        [sys.executable, "-c", start, __file__, "-q", "-k", "test_interface"],
        env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert "8 passed" in result.stdout, result.stdout + result.stderr
