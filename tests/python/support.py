"""Helpers that the Python tests share."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

import sessile
from sessile import _native
from sessile._model import compile_graph
from sessile._signature import Signature
from sessile._source import read_graph

ROOT = Path(__file__).resolve().parents[2]
SMALL_NETWORK = ROOT / "examples/small_network.onnx"


def interpret(source, inputs, shapes=None):
    """Import a path or a ModelProto, and run the reference interpreter on a dict or a list."""
    graph = read_graph(source, shapes)
    return _native.interpret(graph, Signature(graph).arrange(inputs))


def compile_variant(source, cpu_variant, shapes=None, **options):
    """Compile for one of `_native.known_cpu_variants()`."""
    return compile_graph(read_graph(source, shapes), cpu_variant=cpu_variant, **options)


def run_onnxruntime(source, inputs):
    model = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, inputs)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    expected = expected.astype(np.float64)
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)


def make_model(nodes, inputs, outputs, weights=None, opset=21):
    """`inputs` and `outputs` map names to (dtype, shape), and `weights` maps names to arrays."""

    def describe(ports):
        return [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
            )
            for name, (dtype, shape) in ports.items()
        ]

    initializers = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", describe(inputs), describe(outputs), initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def parse_model(inputs, outputs, body, **weights):
    """A model in ONNX's text syntax. `weights` gives shapes, and `[1, 2]` is an int64 constant."""
    random = np.random.default_rng(0)

    def depth(shape):
        return np.prod(shape[1:]) if len(shape) > 2 else shape[0]

    arrays = {
        name: (random.normal(size=shape) * depth(shape) ** -0.5).astype(np.float32)
        for name, shape in weights.items()
    }
    lines = []
    for line in body.replace(";", "\n").strip().splitlines():
        head, arguments = line.rsplit("(", 1)
        while "[" in arguments:
            name, start, end = f"list{len(arrays)}", arguments.index("["), arguments.index("]")
            arrays[name] = np.array(arguments[start + 1 : end].split(","), np.int64)
            arguments = arguments[:start] + name + arguments[end + 1 :]
        lines.append(f"{head}({arguments}")
    results = ", ".join(f"float[] {name}" for name in outputs.split())
    header = f'<ir_version: 10, opset_import: ["" : 21]> test ({inputs}) => ({results})'
    model = parser.parse_model(header + "{" + "\n".join(lines) + "}")
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in arrays.items())
    return model


def parse_graph(text, opset=21, **constants):
    """A whole graph in ONNX's text syntax, with arrays as its constants."""
    imports = f'["" : {opset}, "ai.onnx.ml" : 4]'
    model = parser.parse_model(f"<ir_version: 10, opset_import: {imports}> {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    return model


def assert_same(outputs, expected, rtol=1e-4, atol=1e-5):
    """Types, shapes, integers, NaNs and infinities must match exactly."""
    for actual, wanted in zip(outputs, map(np.asarray, expected), strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, wanted)
        else:
            np.testing.assert_allclose(
                actual.astype(np.float64), wanted.astype(np.float64), rtol, atol
            )


def assert_matches_differences(function, arrays, wrt, order=1, note=""):
    """Gradients of a kernel or a model against central differences, in float64, up to an order."""
    random = np.random.default_rng(0)

    def call(function, arrays):
        outputs = function.run(arrays) if isinstance(function, sessile.Model) else function(*arrays)
        return [outputs] if isinstance(outputs, np.ndarray) else list(outputs)

    outputs = call(function, arrays)
    cotangents = [random.normal(size=each.shape).astype(each.dtype) for each in outputs]
    gradient = sessile.grad(function, wrt)
    for name, actual in zip(wrt, call(gradient, [*arrays, *cotangents]), strict=True):
        position = function.input_names.index(name)
        direction, step = random.normal(size=arrays[position].shape), 1e-6

        def loss(step, position=position, direction=direction):
            moved = [
                *arrays[:position],
                np.asarray(arrays[position] + step * direction),
                *arrays[position + 1 :],
            ]
            pairs = zip(call(function, moved), cotangents, strict=True)
            return sum((each * weight).sum() for each, weight in pairs if each.dtype.kind == "f")

        assert (actual.shape, actual.dtype) == (direction.shape, np.float64), note
        expected = (loss(step) - loss(-step)) / (2 * step)
        noise = 1e-7 * (1 + abs(loss(0)))
        np.testing.assert_allclose(
            (actual * direction).sum(), expected, 1e-5, noise, err_msg=f"{name} in {note}"
        )
    if order > 1:
        added = zip(gradient.input_names[len(arrays) :], cotangents, strict=True)
        wrt = [*wrt, *(name for name, each in added if each.dtype.kind == "f")]
        assert_matches_differences(gradient, [*arrays, *cotangents], wrt, order - 1, note)
