"""Models past the limits, and machines that run short."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.helper import make_function, make_node, make_opsetid

import sessile
from support import SMALL_NETWORK, assert_same, make_model, parse_model, run_onnxruntime

PRELUDE = """
import numpy, resource, sessile, sys

def allow(more):
    pages = int(open("/proc/self/statm").read().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + more, -1))
"""


def run_python(code, *arguments):
    command = [sys.executable, "-c", PRELUDE + code, *map(str, arguments)]
    return subprocess.check_output(command, timeout=120, text=True)


def doubling_functions():
    model = parse_model("float[4] x", "y", "y = local.F0(x)")
    model.opset_import.append(make_opsetid("local", 1))
    for level in range(50):
        inner = ("Neg", "") if level == 49 else (f"F{level + 1}", "local")
        nodes = [make_node(inner[0], [a], [b], domain=inner[1]) for a, b in ("ab", "bc")]
        model.functions.append(
            make_function("local", f"F{level}", ["a"], ["c"], nodes, model.opset_import)
        )
    return model


def overstated_weight():
    model = parse_model("float[1] x", "y", "y = Add(x, w)", w=(1, 1))
    model.graph.initializer[0].dims[:] = [2**18, 2**18]
    return model


def relu(shape):
    ports = [{name: ("float32", shape)} for name in "xy"]
    return make_model([make_node("Relu", ["x"], ["y"])], *ports)


EXCESSES = {
    "limit of 32": relu([1] * 33),
    "limit of 1099511627776 elements": relu([2**30] * 3),
    "limit of 1000000 nodes": doubling_functions(),
    "found 4": overstated_weight(),
    "overflows 64 bits": parse_model("float[4] x", "y", f"y = Tile(x, [{2**62}])"),
    "above 65536": parse_model(
        f"float[{2**30}] x", "y", "s = SplitToSequence(x); y = ConcatFromSequence<axis = 0>(s)"
    ),
}


@pytest.mark.parametrize("message", EXCESSES)
def test_excess_is_refused_in_little_memory(message, tmp_path):
    onnx.save(EXCESSES[message], tmp_path / "model.onnx")
    code = """
allow(32 << 20)
try:
    sessile.compile(sys.argv[1])
except sessile.Error as error:
    print(error)
"""
    assert message in run_python(code, tmp_path / "model.onnx")


@pytest.mark.parametrize("megabytes", [1, 3, 4, 5, 6, 8, 12, 14, 16, 24])
def test_a_compile_that_runs_out_of_memory_can_be_repeated(megabytes, tmp_path, monkeypatch):
    monkeypatch.setenv("SESSILE_CACHE_DIR", str(tmp_path))
    code = """
allow(int(sys.argv[2]) << 20)
try:
    sessile.compile(sys.argv[1], threads=2)
except (MemoryError, sessile.Error):
    pass
allow(1 << 40)
print(round(sessile.compile(sys.argv[1]).run([numpy.ones((3, 3, 32, 32), "float32")])[0].sum()))
"""
    assert run_python(code, SMALL_NETWORK, megabytes) == "3\n"


def test_a_full_disk_leaves_no_part_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SESSILE_CACHE_DIR", str(tmp_path))
    code = """
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
print(round(sessile.compile(sys.argv[1]).run([numpy.ones((3, 3, 32, 32), "float32")])[0].sum()))
"""
    assert run_python(code, SMALL_NETWORK) == "3\n"
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_an_unrolled_iteration_is_cut_into_equal_kernels():
    steps = 2000
    body = "\n".join(f"x{step + 1} = Sin(x{step})" for step in range(steps))
    model = sessile.compile(parse_model("float[n] x0", f"x{steps}", body))
    start = expected = np.linspace(-1, 1, 50, dtype=np.float32)
    for _ in range(steps):
        expected = np.sin(expected.astype(np.float64))
    assert_same(model.run([start]), [expected.astype(np.float32)])
    report = model.report()
    assert len(report["kernels"]) > steps / 64
    assert report["compiled_kernels"] <= 3


def test_a_waveform_is_planned_for_a_length_that_survives_its_strides():
    body = """keys = Conv<strides=[320]>(x, w); frames = Transpose<perm=[0, 2, 1]>(keys)
    scores = MatMul(frames, keys); weights = Softmax(scores); y = MatMul(weights, frames)"""
    source = parse_model("float[1, 1, samples] x", "y", body, w=(64, 1, 400))
    model = sessile.compile(source)
    assert model.report()["least_flops"] >= 2 * 32 * 64 * 400
    for samples in (400, 48_000):
        feeds = {"x": np.random.default_rng(0).random((1, 1, samples), np.float32)}
        assert_same(model.run(feeds), run_onnxruntime(source, feeds), 1e-4, 1e-5)


def test_one_long_row_takes_no_room_for_a_whole_tile_of_rows(tmp_path):
    model = parse_model("float[rows, length] x", "y", "y = Softmax(x)")
    onnx.save(model, path := tmp_path / "model.onnx")
    code = """
model = sessile.compile(sys.argv[1], threads=2)
allow(400 << 20)
(y,) = model.run([numpy.ones((1, 1 << 22), "float32")])
print(numpy.allclose(y * y.size, 1))
"""
    assert run_python(code, path) == "True\n"
