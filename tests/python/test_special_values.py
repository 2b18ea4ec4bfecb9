"""No rewrite takes a NaN, an infinity or an outlier to results that do not depend on it."""

import numpy as np
import pytest
from onnx import numpy_helper

import sessile
from sessile import _native
from support import assert_same, compile_variant, interpret, parse_model, run_onnxruntime

CHANNELS = 64


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def change_weight(model, position, value):
    weight = numpy_helper.to_array(model.graph.initializer[0]).copy()
    weight[position] = value
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(weight, "w"))


def convolution(sizes, taps=3):
    body = "c = Conv<pads = [1, 1, 1, 1]>(x, w); y = Add(c, b)"
    shapes = {"w": (CHANNELS, CHANNELS, taps, taps), "b": (CHANNELS, 1, 1)}
    return parse_model(f"float[2, {CHANNELS}, {sizes}] x", "y", body, **shapes)


@pytest.mark.parametrize("variant", _native.runnable_cpu_variants())
@pytest.mark.parametrize(("sizes", "taps"), [("19, 22", 3), ("h, w", 3), ("19, 22", 4)])
@pytest.mark.parametrize("is_fused", [0, 1])
def test_winograd_keeps_unusual_inputs_in_their_windows(variant, sizes, taps, is_fused):
    source = convolution(sizes, taps)
    keys = compile_variant(source, variant)._compiled.knobs()
    schedules = {key: {"winograd": 2, "winograd_fused": is_fused} for key in keys}
    model = compile_variant(source, variant, schedules=schedules)
    assert "Winograd" in model.report()["kernels"][0]["reason"]
    for value in 1, 1e4, 1e9, 1e30, np.inf, np.nan:
        for row, column in (0, 0), (7, 12), (18, 21):
            x = normal(2, CHANNELS, 19, 22)
            x[1, 5, row, column] = value
            assert_same(model.run([x]), run_onnxruntime(source, {"x": x}), 1e-3, 1e-4)
    # Nor do ordinary values reach windows of far smaller ones.
    x = normal(2, CHANNELS, 19, 22)
    x[..., 9:] = 0
    (bias,) = model.run([np.zeros_like(x)])
    assert (model.run([x])[0] == bias)[..., 10:].all()


def test_winograd_with_an_infinite_weight():
    source = convolution("16, 16")
    change_weight(source, (3, 5, 1, 1), np.inf)
    model, x = sessile.compile(source), normal(2, CHANNELS, 16, 16)
    assert "Winograd" in model.report()["kernels"][0]["reason"]
    assert_same(model.run([x]), run_onnxruntime(source, {"x": x}), 1e-3, 1e-4)


@pytest.mark.parametrize("scale", [np.inf, 3e38, 1e-44, 0])
def test_a_scale_acts_on_the_whole_sum(scale, target):
    source = parse_model(
        "float[8, 16] x", "y", "u = MatMul(x, v); y = Mul(u, w)", w=(16,), v=(16, 16)
    )
    change_weight(source, 0, scale)
    inputs = [normal(8, 16) * np.float32(1e30 if scale < 1 else 1e-3)]
    assert_same(sessile.compile(source, target).run(inputs), interpret(source, inputs), 1e-3, 0)


@pytest.mark.parametrize("operand", ["k", "v"])
def test_attention_does_not_skip_a_nan(operand):
    ports = "float[2, 32, 8] q, float[2, 8, 1024] k, float[2, 1024, 8] v, float[32, 1024] mask"
    body = "s = MatMul(q, k); m = Add(s, mask); p = Softmax(m); y = MatMul(p, v)"
    source = parse_model(ports, "y", body)
    model = sessile.compile(source)
    assert any("online" in kernel["reason"] for kernel in model.report()["kernels"])
    inputs = {"q": normal(2, 32, 8), "k": normal(2, 8, 1024), "v": normal(2, 1024, 8)}
    inputs[operand][1, -1, -1] = np.nan
    for hidden in -np.inf, -1e4:
        inputs["mask"] = np.tile(np.where(np.arange(1024) < 100, 0, hidden), (32, 1)).astype("f")
        assert_same(model.run(inputs), run_onnxruntime(source, inputs))


@pytest.mark.parametrize(
    "body",
    [
        "y = ConvTranspose<strides = [2, 2]>(x, w)",
        "y = ConvTranspose<strides = [4, 2], pads = [1, 0, 0, 1], output_padding = [1, 1]>(x, w)",
        "y = ConvTranspose<strides = [2, 3], dilations = [3, 2]>(x, w)",
        "y = GridSample(x, grid)",
        'y = GridSample<mode = "nearest">(x, grid)',
        's = Shape(x); u = Cast<to = 7>(ones); v = Mul(s, u);y = Resize<mode = "linear">(x, , , v)',
    ],
)
@pytest.mark.parametrize("place", [(0, 0, 0, 0), (1, 1, 2, 3), (1, 0, 4, 5)])
def test_a_tap_that_does_not_exist_passes_no_nan_on(body, place):
    ports = "float[2, 2, 5, 6] x, float[2, 4, 4, 2] grid, float[4] ones"
    source = parse_model(ports, "y", body, w=(2, 3, 3, 3))
    inputs = {"x": normal(2, 2, 5, 6), "grid": 2 * normal(2, 4, 4, 2), "ones": np.ones(4, "f")}
    inputs["x"][place] = np.nan
    assert_same(sessile.compile(source).run(inputs), run_onnxruntime(source, inputs))
