"""The promises of `sessile.compile` and `Model`."""

import gc
import json
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import sessile
from support import SMALL_NETWORK, make_model, relative_error, run_onnxruntime

ELEMENT_TYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", ml_dtypes.bfloat16, "float32", "float64"),
]
X = np.arange(12, dtype=np.float32).reshape(4, 3)
Y = np.array([5, -1, 2], np.float32)


def subtraction():
    return make_model(
        [make_node("Sub", ["x", "y"], ["difference"]), make_node("Neg", ["y"], ["negated"])],
        {"x": ("float32", ["rows", 3]), "y": ("float32", [3])},
        {"difference": ("float32", ["rows", 3]), "negated": ("float32", [3])},
    )


@pytest.fixture(scope="module")
def model():
    return sessile.compile(subtraction())


def images(batch):
    return np.random.default_rng(batch).standard_normal((batch, 3, 32, 32), np.float32)


def test_public_names():
    names = {name for name in dir(sessile) if not name.startswith("_")}
    assert sorted(names - {"isa", "jax", "onnx_backend"}) == sessile.__all__
    assert sessile.onnx_backend.supports_device("CPU")


def test_only_bfloat16_needs_more_than_numpy():
    script = """
import sys, numpy
before = set(sys.modules)
import sessile
sessile.compile(sys.argv[1]).run([numpy.zeros((1, 3, 32, 32), 'float32')])
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    command = [sys.executable, "-c", script, SMALL_NETWORK]
    assert set(subprocess.check_output(command, text=True).split()) - {"numpy"} == {"sessile"}


@pytest.mark.parametrize(
    "inputs", [{"y": Y, "x": X}, types.MappingProxyType({"x": X, "y": Y}), [X, Y], (X, Y)]
)
def test_inputs_by_name_or_position(model, inputs):
    outputs = model.run(inputs)
    assert type(outputs) is list
    np.testing.assert_array_equal(outputs[0], X - Y, strict=True)
    np.testing.assert_array_equal(outputs[1], -Y, strict=True)


def test_names(model):
    assert (model.input_names, model.output_names) == (["x", "y"], ["difference", "negated"])


@pytest.mark.parametrize("name", ["model.onnx", "mödel with spaces", "\udcff.onnx"])
def test_paths(tmp_path, name):
    path = tmp_path / name
    path.write_bytes(subtraction().SerializeToString())
    for source in (path, str(path)):
        np.testing.assert_array_equal(sessile.compile(source).run([X, Y])[0], X - Y)


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(X),
        X[::-1],
        np.tile(X, 2)[:, ::2],
        np.broadcast_to(Y, (4, 3)),
        X.astype(X.dtype.newbyteorder()),
        np.frombuffer(X.tobytes(), np.float32).reshape(4, 3),
        np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(4, 3),
        memoryview(X),
        X[:0],
    ],
    ids=[
        "fortran",
        "reversed",
        "strided",
        "broadcast",
        "swapped",
        "read-only",
        "unaligned",
        "buffer",
        "empty",
    ],
)
def test_layouts_of_inputs(model, x):
    before = np.array(x)
    np.testing.assert_array_equal(model.run([x, Y])[0], before - Y, strict=True)
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("dtype", ELEMENT_TYPES)
def test_element_types_cross_unchanged(dtype):
    source = make_model(
        [make_node("Transpose", ["x"], ["y"])], {"x": (dtype, [4, 3])}, {"y": (dtype, [3, 4])}
    )
    x = (X % 5).astype(dtype)
    (y,) = sessile.compile(source).run([x])
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, (3, 4), x.T.tobytes())


def test_scalars_and_equal_dtypes():
    source = make_model(
        [make_node("Neg", ["x"], ["y"])], {"x": ("int64", [])}, {"y": ("int64", [])}
    )
    model = sessile.compile(source)
    for x in (np.array(7), np.int64(7), np.array(7, np.longlong), 7):
        np.testing.assert_array_equal(model.run([x])[0], np.array(-7), strict=True)


@pytest.mark.parametrize("rows", [4, 300_000])
def test_outputs_belong_to_the_caller(rows):
    model = sessile.compile(subtraction())
    held = []
    for value in range(6):
        output = model.run([np.full((rows, 3), value, np.float32), Y])[0]
        if value % 2:
            held.append((value, output[1:]))  # A view alone must keep the memory.
    del model, output
    gc.collect()
    for value, view in held:
        assert view.flags.writeable
        assert (view == value - Y).all()


def test_outputs_share_nothing_with_inputs_weights_or_each_other():
    port = ("float32", [3])
    source = make_model(
        [make_node("Identity", [a], [b]) for a, b in ("xa", "xb", "wc")],
        {"x": port},
        dict.fromkeys("abc", port),
        {"w": Y},
    )
    model, x = sessile.compile(source), Y + 1
    for _ in range(2):
        for output, expected in zip(model.run([x]), (Y + 1, Y + 1, Y), strict=True):
            np.testing.assert_array_equal(output, expected)
            output[:] = 0
        np.testing.assert_array_equal(x, Y + 1)


@pytest.mark.parametrize("threads", [1, 2, 5, np.int64(3)])
def test_thread_counts(threads):
    inputs = {"image": images(9)}
    (actual,) = sessile.compile(SMALL_NETWORK, threads=threads).run(inputs)
    assert relative_error(actual, run_onnxruntime(SMALL_NETWORK, inputs)[0]) < 1e-5


def test_threads_run_one_model_at_once():
    model = sessile.compile(SMALL_NETWORK)

    def work(batch):
        inputs = {"image": images(batch)}
        (expected,) = run_onnxruntime(SMALL_NETWORK, inputs)
        return max(relative_error(model.run(inputs)[0], expected) for _ in range(50))

    with ThreadPoolExecutor(6) as pool:
        assert max(pool.map(work, [1, 2, 3, 8, 8, 17])) < 1e-5


def test_run_releases_the_gil():
    model, inputs = sessile.compile(SMALL_NETWORK, threads=1), [images(64)]
    may_go = threading.Event()
    went = []
    other = threading.Thread(target=lambda: went.append(may_go.wait()))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now only a release of the GIL lets the other thread go on.
    try:
        may_go.set()
        for _ in range(500):
            if not went:
                model.run(inputs)
        assert went
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_shapes_fix_open_dimensions():
    model = sessile.compile(subtraction(), shapes={"x": X.shape})
    np.testing.assert_array_equal(model.run([X, Y])[0], X - Y)
    with pytest.raises(sessile.Error, match="x"):
        model.run([X[:2], Y])


@pytest.mark.parametrize("fuse_contractions", [True, False])
def test_report(fuse_contractions):
    model = sessile.compile(SMALL_NETWORK, fuse_contractions=fuse_contractions)
    model.run([images(2)])
    report = json.loads(json.dumps(model.report()))
    assert all({"name", "flops", "bytes"} <= set(kernel) for kernel in report["kernels"])
    assert all({"tensor", "bytes", "reason"} <= set(copy) for copy in report["copies"])
    assert sum(kernel["flops"] for kernel in report["kernels"]) >= 2 * 2 * 16 * 27 * 32 * 32
    live = max(kernel["live_workspace_bytes"] for kernel in report["kernels"])
    assert report["workspace_bytes"] >= live
    assert fuse_contractions or live > 0
    assert report["host_ops"] == []


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, "missing input 'y'"),
        ({"x": X, "z": Y}, "unknown input 'z' and missing input 'y'"),
        ({"x": X, "y": Y, 3: Y}, "unknown input 3"),
        ([X], r"takes 2 inputs \('x', 'y'\), but got 1"),
        (X, "dict .* list .* ndarray"),
        ([X.astype(np.float64), Y], "'x' must be float32, but is float64"),
        ([X.astype(np.int32), Y], "'x' must be float32, but is int32"),
        ([X, None], "'y' must be float32, but is NoneType"),
        ([X, [[1], []]], "'y' is not an array"),
        ([X[:, :2], Y], r"'x'.*3.*2"),
        ([X[0], Y], "'x'"),
    ],
)
def test_wrong_inputs(model, inputs, message):
    with pytest.raises(sessile.Error, match=message):
        model.run(inputs)
    np.testing.assert_array_equal(model.run([X, Y])[0], X - Y)


def test_index_out_of_range():
    source = make_model(
        [make_node("Gather", ["table", "ids"], ["rows"], name="embedding")],
        {"ids": ("int64", [2])},
        {"rows": ("float32", [2, 3])},
        {"table": X},
    )
    model = sessile.compile(source)
    with pytest.raises(sessile.Error, match=r"(?s)(?=.*embedding).*77"):
        model.run([np.array([0, 77])])
    np.testing.assert_array_equal(model.run([np.array([-1, 2])])[0], X[[-1, 2]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": 3}, "an onnx.ModelProto or its bytes, or StableHLO or HLO text, but is int"),
        ({"source": onnx.GraphProto()}, "but is GraphProto"),
        ({"source": "a\0b"}, "null character"),
        ({"source": "missing.onnx"}, "missing.onnx"),
        ({"source": "missing-\udcff.onnx"}, "missing-"),
        ({"target": "abacus"}, "abacus"),
        ({"target": None}, "target"),
        *(({"threads": threads}, "threads") for threads in (0, -1, 1.5, "2", 2**40)),
        ({"shapes": [(4, 3)]}, "shapes must be a dict"),
        *(({"shapes": {"x": shape}}, "'x'") for shape in (4, (-1, 3), (2**70, 3), ("n", 3))),
        ({"shapes": {"x": (4, 5)}}, "x.*3.*5"),
        ({"shapes": {"nobody": (4, 3)}}, "nobody"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(sessile.Error, match=message):
        sessile.compile(**{"source": subtraction(), **options})


@pytest.mark.parametrize(
    "content",
    [b"", b"not a model\n", SMALL_NETWORK.read_bytes()[:5000]],
    ids=["empty", "text", "cut"],
)
def test_bad_files(tmp_path, content):
    path = tmp_path / "broken.onnx"
    path.write_bytes(content)
    with pytest.raises(sessile.Error, match=r"broken\.onnx"):
        sessile.compile(path)


def test_a_model_outlives_its_file(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(SMALL_NETWORK.read_bytes())
    model, inputs = sessile.compile(path), {"image": images(1)}
    path.unlink()
    assert relative_error(model.run(inputs)[0], run_onnxruntime(SMALL_NETWORK, inputs)[0]) < 1e-5
