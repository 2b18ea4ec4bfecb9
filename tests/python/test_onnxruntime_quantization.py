"""What ONNX Runtime's quantisers write, against that runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime import quantization

import sessile
from support import (
    assert_same,
    make_model,
    parse_model,
    relative_error,
    run_onnxruntime,
)
from test_onnxruntime_operators import RANDOM, bytes_of, case, int32, normal, run_both


def parameters(scale=0.05, zero=120, dtype=np.uint8):
    return np.array(scale, np.float32), np.array(zero, dtype)


def steps(*shape):
    return bytes_of(*shape), *parameters(RANDOM.uniform(0.01, 0.03), RANDOM.integers(100, 150))


def weights(*shape):
    """Of seven bits, because ONNX Runtime's sums saturate on a CPU without VNNI."""
    return RANDOM.integers(-63, 64, shape, np.int8)


def scales(*shape):
    return np.asarray(RANDOM.uniform(0.001, 0.003, shape), np.float32)


def zeros(*shape):
    return np.zeros(shape, np.int8)


def gemm(*more, **attributes):
    inputs = [*steps(3, 8), weights(5, 8), scales(5), zeros(5), int32(*range(0, 500, 100)), *more]
    return case("ms.QGemm", inputs, transB=1, alpha=0.5, **attributes)


def gather(*more, **attributes):
    inputs = [bytes_of(9, 24), np.array([[8, -2, 0], [3, 3, 1]]), *more]
    return case("ms.GatherBlockQuantized", inputs, block_size=16, **attributes)


def embedding():
    tables = [steps(*shape) for shape in ((16, 8), (5, 8), (2, 8), (8,), (8,))]
    values, factors, zero_points = zip(*tables, strict=True)
    words, flags = int32([3, 9, 15, 0]), int32([1, 1, 1, 0])
    inputs = [words, flags, *values, flags, *factors, *zero_points]
    return case("ms.QEmbedLayerNormalization", inputs, "y lengths")


CASES = [
    case("ms.QLinearAdd", [*steps(2, 3, 9), *steps(3, 1), *parameters()]),
    case("ms.QLinearMul", [*steps(2, 9), *steps(2, 9), *parameters()]),
    case(
        "ms.QLinearAdd",
        [
            *(weights(9), scales(), zeros()),
            *(weights(9), scales(), zeros()),
            *parameters(0.002, -5, np.int8),
        ],
    ),
    case("ms.QLinearSigmoid", [*steps(40), *parameters(1 / 256, 0)]),
    case("ms.QLinearLeakyRelu", [*steps(40), *parameters()], alpha=0.3),
    case("ms.QLinearSoftmax", [*steps(2, 3, 4), *parameters(1 / 256, 0)], axis=1, opset=13),
    case("ms.QLinearSoftmax", [*steps(2, 3, 4), *parameters(1 / 256, 0)], axis=1, opset=11),
    case("ms.QLinearGlobalAveragePool", [*steps(2, 3, 4, 5), *parameters(0.01)]),
    case("ms.QLinearGlobalAveragePool", [*steps(2, 3, 4, 5), *parameters(0.01)], channels_last=1),
    case(
        "ms.QLinearAveragePool",
        [*steps(1, 2, 7, 7), *parameters(0.02)],
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1, 1, 1, 1],
    ),
    case("ms.QLinearConcat", [*parameters(), *steps(2, 3), *steps(2, 5), *steps(2, 1)], axis=1),
    case("ms.QLinearWhere", [normal(2, 9) > 0, *steps(2, 9), *steps(9), *parameters()]),
    gemm(),
    gemm(*parameters(0.01)),
    case("ms.QuantizeLinear", [normal(40), *parameters(0.001, 30000, np.uint16)]),
    case("ms.DequantizeLinear", [weights(3, 4), scales(3), weights(3)], axis=0),
    case("ms.DynamicQuantizeMatMul", [normal(2, 3, 8), weights(8, 5), scales(5), None, normal(5)]),
    case(
        "ms.MatMulIntegerToFloat",
        [bytes_of(3, 8), weights(8, 5), scales(), scales(5), parameters()[1], zeros(5), normal(5)],
    ),
    case(
        "ms.QAttention",
        [
            *(bytes_of(2, 5, 16), weights(16, 48), normal(48), parameters(0.02)[0], scales(48)),
            *(int32(3, 5), parameters()[1], zeros(48)),
        ],
        num_heads=2,
    ),
    embedding(),
    gather(normal(9, 3)),
    gather(normal(9, 3), bytes_of(9, 2)),
    gather(normal(9, 2), bytes_of(9, 2), bits=8),
]


@pytest.mark.parametrize(("operator", "inputs", "outputs", "attributes"), CASES)
def test_operator(operator, inputs, outputs, attributes):
    actual, expected = run_both(operator, inputs, outputs, attributes)
    assert [each.dtype for each in actual] == [each.dtype for each in expected]
    if actual[0].dtype.kind == "f":
        assert_same(actual, expected)
    else:
        # A value near a tie may round either way.
        assert_same([actual[0].astype(float)], [expected[0].astype(float)], 0, 1)
        assert np.mean(actual[0] != expected[0]) < 0.1


def test_gathering_four_bit_elements_and_rows_that_do_not_exist():
    table, zero, factors = (
        RANDOM.integers(-8, 8, (9, 32)),
        RANDOM.integers(-8, 8, (9, 2)),
        normal(9, 2),
    )
    node = helper.make_node(
        "GatherBlockQuantized", list("tisz"), ["y"], domain="com.microsoft", block_size=16
    )
    constants = {"t": table.astype(ml_dtypes.int4), "s": factors, "z": zero.astype(ml_dtypes.int4)}
    model = make_model([node], {"i": (np.int64, [4])}, {"y": (np.float32, None)}, constants)
    rows = ((table - zero.repeat(16, 1)) * factors.repeat(16, 1)).astype(np.float32)
    expected = np.stack([rows[4], rows[0], np.zeros_like(rows[0]), np.zeros_like(rows[0])])
    assert_same(sessile.compile(model).run([np.array([4, -9, 9, -10])]), [expected])


def operators_of(path):
    return {node.op_type for node in onnx.load(path).graph.node if node.domain == "com.microsoft"}


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_recurrent_layer_with_quantised_weights(per_channel, tmp_path):
    body = 'y = LSTM<hidden_size=8, direction="bidirectional">(x, w, r, b)'
    model = parse_model("float[6, 2, 16] x", "y", body, w=(2, 32, 16), r=(2, 32, 8), b=(2, 64))
    path, feeds = tmp_path / "model.onnx", {"x": normal(6, 2, 16)}
    quantization.quantize_dynamic(model, path, per_channel=per_channel, reduce_range=True)
    assert operators_of(path) == {"DynamicQuantizeLSTM"}
    # ONNX Runtime also rounds the activations to eight bits.
    assert (
        relative_error(sessile.compile(path).run(feeds)[0], run_onnxruntime(path, feeds)[0]) < 3e-3
    )


def test_a_network_in_the_operator_format(tmp_path):
    body = """a = Conv<pads=[1, 1, 1, 1]>(x, first); b = Sigmoid(a); c = Mul(a, b); d = Add(c, x)
    e = Concat<axis=1>(d, b); f = GlobalAveragePool(e); g = Flatten(f); y = Gemm(g, last)"""
    model = parse_model("float[2, 8, 9, 9] x", "y", body, first=(8, 8, 3, 3), last=(16, 10))
    path, feeds = tmp_path / "model.onnx", {"x": normal(2, 8, 9, 9)}

    class Samples(quantization.CalibrationDataReader):
        rest = iter([feeds])

        def get_next(self):
            return next(self.rest, None)

    form = quantization.QuantFormat.QOperator
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        model, path, Samples(), form, activation_type=unsigned, reduce_range=True
    )
    assert operators_of(path) >= {"QLinearAdd", "QLinearConcat", "QLinearGlobalAveragePool"}
    assert (
        relative_error(sessile.compile(path).run(feeds)[0], run_onnxruntime(path, feeds)[0]) < 1e-2
    )
