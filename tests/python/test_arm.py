"""NEON code, saved on this machine and run by the C library in an emulator."""

import random
import shutil
import subprocess

import numpy as np
import pytest
from onnx import helper

import sessile
from hazards import CASES
from support import ROOT, assert_same, make_model, run_onnxruntime
from test_encoded_weights import matmul_nbits
from test_large_graphs import FAMILIES, example
from test_operators import as_array, undisputed_cases

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"

pytestmark = [
    pytest.mark.skipif(
        not all(map(shutil.which, (COMPILER, EMULATOR))), reason="needs an emulator"
    ),
    pytest.mark.filterwarnings("ignore:this model draws random numbers"),
]


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_COMPILER": COMPILER,
        "SESSILE_COMPILER": "OFF",
        "SESSILE_WARNINGS_AS_ERRORS": "ON",
    }
    flags = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *flags], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", "sessile_run_saved"], check=True)
    return [EMULATOR, "-L", "/usr/aarch64-linux-gnu", folder / "sessile_run_saved"]


def stage(folder, source, feeds, variant="neon"):
    """Writes what the runner reads, and returns this machine's outputs."""
    model = sessile.compile(source, shapes={name: each.shape for name, each in feeds.items()})
    outputs = model.run(feeds)
    folder.mkdir(exist_ok=True)
    model._contents.choices["cpu_variant"] = variant
    model.save(folder / "model.sessile")
    for position, name in enumerate(model.input_names):
        feeds[name].tofile(folder / f"input_{position}")
    return outputs


def outputs_in(folder, like):
    return [
        np.fromfile(folder / f"output_{position}", each.dtype).reshape(each.shape)
        for position, each in enumerate(like)
    ]


def emulate(runner, folder, source, feeds):
    like = stage(folder, source, feeds)
    subprocess.run([*runner, folder], check=True)
    return outputs_in(folder, like)


@pytest.mark.parametrize("name", CASES)
def test_hazard(name, runner, tmp_path):
    case = CASES[name]()
    outputs = emulate(runner, tmp_path, case.model, case.feeds)
    assert_same(outputs, case.expected, case.rtol, case.atol)


@pytest.mark.parametrize("make", FAMILIES)
def test_each_schedule(make, runner, tmp_path):
    model, feeds = example(make, random.Random(make.__name__), is_fixed=True)
    (expected,) = run_onnxruntime(model, feeds)
    outputs = emulate(runner, tmp_path, model, feeds)
    assert_same(outputs, [expected], 0, 1e-4 * np.abs(expected).max())


def integer_product(random):
    weights = {"w": random.integers(-128, 128, (64, 37), np.int8), "zero": np.array(77, np.uint8)}
    node = helper.make_node("MatMulInteger", ["x", *weights], ["y"])
    model = make_model([node], {"x": (np.uint8, [11, 64])}, {"y": (np.int32, None)}, weights)
    return model, random.integers(0, 256, (11, 64), np.uint8)


@pytest.mark.parametrize("bits", [2, 4, 8, None])
def test_dot_products_of_bytes(bits, runner, tmp_path):
    random = np.random.default_rng(0)
    model, x = integer_product(random)
    if bits:
        model = matmul_nbits(random, 96, 21, bits, 32, 4, "packed")
        x = random.integers(-127, 128, (11, 96)).astype(np.float32)
        x[:, ::16] = 127
    expected = stage(tmp_path, model, {"x": x}, "neon_dot")
    subprocess.run([*runner, tmp_path], check=True)
    assert_same(outputs_in(tmp_path, expected), expected, 0, 1e-5 * np.abs(expected[0]).max())
    words = np.frombuffer((tmp_path / "model.sessile").read_bytes(), np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(words, 4).copy().view(np.uint32)
    is_sdot = (windows & 0xFFE0FC00 == 0x4E809400) | (windows & 0xFFC0F400 == 0x4F80E000)
    assert is_sdot.sum() >= 8


def test_operators_agree_with_this_machine(runner, tmp_path):
    staged = {}
    for case in undisputed_cases():
        names = [port.name for port in case.model.graph.input]
        feeds = dict(zip(names, map(as_array, case.data_sets[0][0]), strict=True))
        if all(isinstance(each, np.ndarray) for each in feeds.values()):
            try:
                staged[case.name] = stage(tmp_path / case.name, case.model, feeds)
            except sessile.Error:
                continue  # Such as those whose axes are inputs.
    assert len(staged) > 1400
    subprocess.run([*runner, *staged], cwd=tmp_path, check=True)
    for name, expected in staged.items():
        for actual, wanted in zip(outputs_in(tmp_path / name, expected), expected, strict=True):
            narrow = {"float16": 2**-9, "bfloat16": 2**-6}.get(actual.dtype.name, 1e-4)
            assert_same([actual], [wanted], narrow)
