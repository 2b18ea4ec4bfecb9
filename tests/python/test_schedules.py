"""Models large enough to reach each schedule, against float64 arithmetic, on every CPU variant."""

import re

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest

from sessile import _native
from sessile._model import compile_graph
from sessile._source import read_graph

pytestmark = pytest.mark.parametrize("variant", _native.runnable_cpu_variants())


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def build(nodes, feeds, constants, variant, open_axes=(), **options):
    """Returns the compiled model, with the output y, and the text of its plan."""
    graph = onnx.parser.parse_graph(f"main () => () {{ {nodes} }}")
    for name, value in feeds.items():
        shape = [f"n{axis}" if axis in open_axes else size for axis, size in enumerate(value.shape)]
        element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, element, shape))
    graph.output.add().name = "y"
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 22)])
    texts = {}
    compiled = compile_graph(
        read_graph(model), threads=2, cpu_variant=variant, observer=texts.__setitem__, **options
    )
    return compiled, texts


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)


def convolve(x, w, pad, stride=1):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], axis=(2, 3))
    windows = windows[:, :, ::stride, ::stride]
    return np.einsum("nchwij,ocij->nohw", windows, w.astype(np.float64), optimize=True)


@pytest.mark.parametrize(
    ("image", "outputs", "taps", "pad", "open_axes"),
    [
        ((1, 64, 30, 37), 72, (3, 3), 1, ()),
        ((2, 70, 13, 14), 130, (3, 3), 0, ()),
        ((1, 256, 11, 10), 256, (3, 3), 1, ()),
        ((1, 133, 16, 15), 140, (4, 3), 2, ()),
        ((2, 64, 39, 41), 64, (3, 3), 1, (0, 2, 3)),
    ],
)
def test_winograd_convolution(variant, image, outputs, taps, pad, open_axes):
    x, w, bias = normal(0, *image), normal(1, outputs, image[1], *taps), normal(2, outputs)
    nodes = f"c = Conv<pads = {[pad] * 4}>(x, w, bias) y = Relu(c)"
    model, _ = build(nodes, {"x": x}, {"w": w, "bias": bias}, variant, open_axes)
    expected = np.maximum(convolve(x, w, pad) + bias[:, None, None], 0)
    assert error(model.run([x])[0], expected) < 5e-6
    assert "Winograd" in model.report()["kernels"][0]["reason"]


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (7, 2)])
def test_first_layer_convolution(variant, taps, stride):
    x, w = normal(0, 2, 3, 41, 90), normal(1, 24, 3, taps, taps)
    nodes = f"y = Conv<pads = {[taps // 2] * 4}, strides = {[stride] * 2}>(x, w)"
    model, _ = build(nodes, {"x": x}, {"w": w}, variant)
    assert error(model.run([x])[0], convolve(x, w, taps // 2, stride)) < 1e-6


ATTENTION = """
    keys = Transpose<perm = [0, 1, 3, 2]>(k)
    scores = MatMul(q, keys)
    scaled = Mul(scores, scale)
    {mask}
    weights = Softmax<axis = -1>(masked)
    {after}
    y = MatMul(kept, v)
"""
ZERO_NAN = "is_nan = IsNaN(weights) kept = Where(is_nan, zero, weights)"


@pytest.mark.parametrize("keys", [1280, 1031])
@pytest.mark.parametrize("kind", ["none", "added", "lowest", "selected", "empty rows"])
def test_online_softmax(variant, keys, kind):
    q, k, v = normal(0, 1, 2, 210, 24), normal(1, 1, 2, keys, 24), normal(2, 1, 2, keys, 24)
    age = np.linspace(0, keys - 1, 210).astype(int)[:, None] - np.arange(keys)
    hidden = (age < 0) | (age > 400) if kind != "none" else np.zeros_like(age, bool)
    hidden[:105:13] |= kind == "empty rows"
    lowest = np.finfo(np.float32).min if kind == "lowest" else np.float32(-np.inf)
    mask = {
        "none": "masked = Identity(scaled)",
        "selected": "masked = Where(hidden, lowest, scaled)",
    }.get(kind, "masked = Add(scaled, bias)")
    after = ZERO_NAN if kind == "empty rows" else "kept = Identity(weights)"
    feeds = {"q": q, "k": k, "v": v, "hidden": hidden, "bias": np.where(hidden, lowest, 0)}
    constants = {"scale": np.float32(2), "zero": np.float32(0), "lowest": lowest}
    model, texts = build(ATTENTION.format(mask=mask, after=after), feeds, constants, variant)
    assert "stream" in texts["plan"]
    scores = np.where(hidden, -1e30, 2 * q.astype(np.float64) @ k.swapaxes(2, 3))
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * ~hidden
    expected = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30) @ v
    assert error(model.run(feeds)[0], expected) < 1e-5


@pytest.mark.parametrize("low", [np.finfo(np.float32).min, -1e4, -200])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_finite_mask_skips_only_what_has_no_weight(variant, low):
    q, k, v = (normal(seed, 1, 2, 640, 8) for seed in range(3))
    bias = np.triu(np.full((640, 640), low, np.float32), 1)
    bias[:70] = low
    # Scores that outweigh the mask, and a NaN under it.
    q[0, 0, 100], k[0, 0, 600], q[0, 0, 300] = 90, 20, 3e36 * (low < -1e30)
    k[0, 1, 630, 0] = np.nan
    nodes = ATTENTION.format(mask="masked = Add(scaled, bias)", after="kept = Identity(weights)")
    feeds = {"q": q, "k": k * (0.5 if low < -1e30 else 1), "v": v, "bias": bias}
    model, texts = build(nodes, feeds, {"scale": np.float32(1)}, variant)
    assert "stream" in texts["plan"]
    scores = q @ feeds["k"].swapaxes(2, 3) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = weights / weights.sum(-1, keepdims=True) @ v
    np.testing.assert_allclose(model.run(feeds)[0], expected, atol=2e-3 if low == -1e4 else 1e-4)


@pytest.mark.parametrize("open_axes", [(), (2,)])
def test_attention_workspace_is_linear_in_the_length(variant, open_axes):
    nodes = ATTENTION.format(mask="masked = Identity(scaled)", after="kept = Identity(weights)")
    sizes = []
    for length in (1024, 10240):
        feeds = {name: normal(0, 1, 1, length, 16) for name in "qkv"}
        model, _ = build(nodes, feeds, {"scale": np.float32(1)}, variant, open_axes)
        model.run(feeds)
        sizes.append(model.report()["workspace_bytes"])
    assert sizes[1] <= min(10.1 * sizes[0], 4 * feeds["k"].nbytes)


@pytest.mark.parametrize("fuse", [True, False])
def test_chain_with_streamed_output(variant, fuse):
    x, first, second = normal(0, 220_003, 16), normal(1, 16, 24), normal(2, 24, 64)
    nodes = "a = MatMul(x, first) b = Relu(a) y = MatMul(b, second)"
    constants = {"first": first, "second": second}
    model, _ = build(nodes, {"x": x}, constants, variant, fuse_contractions=fuse)
    assert len(model.report()["kernels"]) == (1 if fuse else 2)
    assert error(model.run([x])[0], np.maximum(x @ first.astype(np.float64), 0) @ second) < 1e-6


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("rows", [1, 53, 300])
def test_deep_product(variant, is_constant, rows):
    x, w = normal(0, rows, 5003), normal(1, 131, 5003)
    feeds, constants = ({"x": x}, {"w": w}) if is_constant else ({"x": x, "w": w}, {})
    model, _ = build("y = Gemm<transB = 1>(x, w)", feeds, constants, variant)
    assert error(model.run(feeds)[0], x.astype(np.float64) @ w.T) < 5e-6


@pytest.mark.parametrize(("shape", "axis"), [((3, 2_000_003), 1), ((1_000_003, 5), 0)])
def test_long_sums_stay_accurate(variant, shape, axis):
    x = np.full(shape, 0.1, np.float32)
    model, _ = build("y = ReduceSum<keepdims = 0>(x, axes)", {"x": x}, {"axes": [axis]}, variant)
    assert error(model.run([x])[0], x.sum(axis, np.float64)) < 1e-4


@pytest.mark.parametrize("element", [np.float16, ml_dtypes.bfloat16])
def test_narrow_weights_stay_narrow(variant, element):
    x, w = normal(0, 37, 700).astype(element), normal(1, 700, 90).astype(element)
    model, texts = build("y = MatMul(x, w)", {"x": x}, {"w": w}, variant)
    assert "prepared float32" not in texts["plan"]
    expected = x.astype(np.float64) @ w.astype(np.float64)
    assert error(model.run([x])[0], expected) < ml_dtypes.finfo(element).eps / 2


def integers(seed, element, *shape):
    limits = np.iinfo(element)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, element, True)


@pytest.mark.parametrize(("depth", "columns"), [(2, 9), (130, 70), (4100, 33), (7, 20)])
@pytest.mark.parametrize("element", [np.int8, np.uint8])
def test_integer_product_is_exact(variant, depth, columns, element):
    x, w = integers(0, np.uint8, 29, depth), integers(1, element, depth, columns)
    feeds, zeros = {"x": x, "zero": np.array(131, np.uint8)}, integers(2, element, columns)
    nodes = "y = MatMulInteger(x, w, zero, zeros)"
    model, texts = build(nodes, feeds, {"w": w, "zeros": zeros}, variant)
    assert ("dot_product" in texts["loop"]) == (depth % 2 == 0)
    expected = (x.astype(np.int64) - 131) @ (w.astype(np.int64) - zeros)
    np.testing.assert_array_equal(model.run(feeds)[0], expected)


def test_dequantised_convolution_uses_integers(variant):
    x, w = integers(0, np.uint8, 2, 11, 13, 20), integers(1, np.int8, 40, 20, 3, 3)
    scales = np.abs(normal(2, 40))
    nodes = """
        planes = Transpose<perm = [0, 3, 1, 2]>(x)
        real = DequantizeLinear(planes, scale, zero)
        weights = DequantizeLinear<axis = 0>(w, scales)
        y = Conv<pads = [1, 1, 1, 1]>(real, weights)
    """
    constants = {"w": w, "scales": scales, "scale": np.float32(0.5), "zero": np.uint8(100)}
    model, texts = build(nodes, {"x": x}, constants, variant)
    assert "dot_product" in texts["loop"]
    real = (x.transpose(0, 3, 1, 2) - 100.0) / 2
    assert error(model.run([x])[0], convolve(real, w * scales[:, None, None, None], 1)) < 1e-6


def test_a_weight_that_is_an_argument_is_packed_once(variant):
    feeds = {"x": normal(0, 600, 300), "w": normal(1, 300, 300) / 16}
    nodes = (
        "t = Transpose(w) a = MatMul(x, t) b = Transpose(a) c = Reshape(b, shape) y = MatMul(c, t)"
    )
    model, texts = build(nodes, feeds, {"shape": np.array([600, 300])}, variant)
    x, w = (each.astype(np.float64) for each in feeds.values())
    assert error(model.run(feeds)[0], (x @ w.T).T.reshape(600, 300) @ w.T) < 1e-6
    assert len(re.findall(r"workspace .*# w$", texts["plan"], re.MULTILINE)) == 1


@pytest.mark.parametrize(("depth", "rows", "columns"), [(300, 203, 600), (1024, 128, 640)])
def test_a_transposed_left_operand_is_packed(variant, depth, rows, columns):
    feeds = {"a": normal(0, depth, rows), "b": normal(1, depth, columns)}
    model, texts = build("t = Transpose(a) y = MatMul(t, b)", feeds, {}, variant)
    assert f"[{(rows + 7) // 8}, {depth}, 8]" in texts["plan"]
    assert error(model.run(feeds)[0], feeds["a"].T.astype(np.float64) @ feeds["b"]) < 1e-6


def test_growing_concatenations_share_one_buffer(variant):
    nodes, weights, x = (
        ["f0 = Conv(x, w0)"],
        {"w0": normal(0, 16, 16, 1, 1)},
        normal(1, 1, 16, 9, 9),
    )
    features = [convolve(x, weights["w0"], 0)]
    for layer in range(1, 14):
        weights[f"w{layer}"] = normal(layer, 16, 16 * layer, 1, 1) / 8
        sources = ", ".join(f"f{earlier}" for earlier in range(layer))
        nodes.append(f"c{layer} = Concat<axis = 1>({sources}) r{layer} = Relu(c{layer})")
        nodes.append(f"f{layer} = Conv(r{layer}, w{layer})")
        features.append(
            convolve(np.maximum(np.concatenate(features, 1), 0), weights[f"w{layer}"], 0)
        )
    model, _ = build(" ".join([*nodes, "y = Neg(f13)"]), {"x": x}, weights, variant)
    assert model.report()["copies"] == []
    assert error(model.run([x])[0], -features[-1]) < 1e-5


@pytest.mark.parametrize("stride", [1, 2])
def test_expand_depthwise_project_is_one_kernel(variant, stride):
    x = normal(0, 9, 8, 240, 40)
    weights = {
        "expand": normal(1, 96, 8, 1, 1),
        "each": normal(2, 96, 1, 3, 3),
        "project": normal(3, 16, 96, 1, 1),
    }
    nodes = f"""
        wide = Conv(x, expand)
        active = Relu(wide)
        mixed = Conv<group = 96, pads = [1, 1, 1, 1], strides = {[stride] * 2}>(active, each)
        y = Conv(mixed, project)
    """
    model, _ = build(nodes, {"x": x}, weights, variant)
    assert (len(model.report()["kernels"]), model.report()["workspace_bytes"]) == (1, 0)
    active = np.pad(
        np.maximum(convolve(x, weights["expand"], 0), 0), [(0, 0), (0, 0), (1, 1), (1, 1)]
    )
    mixed = sum(
        active[:, :, row : row + 240 : stride, column : column + 40 : stride]
        * weights["each"][:, :, row, column, None]
        for row, column in np.ndindex(3, 3)
    )
    assert error(model.run([x])[0], convolve(mixed, weights["project"], 0)) < 1e-6


def test_convolution_is_pooled_in_bands(variant):
    x, first, second = normal(0, 4, 3, 384, 96), normal(1, 64, 3, 3, 3), normal(2, 64, 64, 3, 3)
    nodes = """
        wide = Conv<pads = [1, 1, 1, 1]>(x, first)
        pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(wide)
        y = Conv<pads = [1, 1, 1, 1]>(pooled, second)
    """
    model, _ = build(nodes, {"x": x}, {"first": first, "second": second}, variant)
    assert ["Winograd" in kernel["reason"] for kernel in model.report()["kernels"]] == [False, True]
    wide = np.pad(convolve(x, first, 1), [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    taps = [
        wide[..., row : row + 384 : 2, column : column + 96 : 2] for row, column in np.ndindex(3, 3)
    ]
    assert error(model.run([x])[0], convolve(np.maximum.reduce(taps), second, 1)) < 5e-6
