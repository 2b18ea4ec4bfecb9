"""Plans for ranges of sizes: guards, the weights that alternatives share, and sizes of tasks."""

import os
import pickle

import numpy as np
import pytest

import sessile
from sessile import _native
from sessile._cli import main
from sessile._model import compile_graph
from sessile._source import read_graph
from support import SMALL_NETWORK, interpret, parse_model, relative_error, run_onnxruntime


def seeded(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def reasons(model, inputs):
    model.run(inputs)
    return " | ".join(kernel["reason"] for kernel in model.report()["kernels"])


def convolution(channels):
    body = "c = Conv<pads = [1, 1, 1, 1]>(x, w); y = Relu(c)"
    return parse_model(f"float[n, {channels}, h, v] x", "y", body, w=(channels, channels, 3, 3))


def attention(heads, shared, attributes=""):
    ports = f"float[b, {heads}, m, 16] q, float[b, {shared}, n, 16] k, float[b, {shared}, n, 16] v"
    source = parse_model(ports, "y", f"y = Attention{attributes}(q, k, v)")
    source.opset_import[0].version = 23
    return source


@pytest.mark.parametrize("channels", [64, 512])
def test_a_convolution_takes_winograd_only_for_large_images(channels):
    source = convolution(channels)
    model = sessile.compile(source, threads=2)
    restored = pickle.loads(pickle.dumps(model))
    for side, is_large in [(1, False), (61, True), (2, False)]:
        inputs = {"x": seeded(1, channels, side, side + 1)}
        taken = reasons(model, inputs)
        assert "taken when" in taken
        assert ("Winograd" in taken) == is_large
        assert reasons(restored, inputs) == taken
        (result,) = model.run(inputs)
        assert relative_error(result, run_onnxruntime(source, inputs)[0]) < 1e-5
        np.testing.assert_array_equal(restored.run(inputs)[0], result)


def test_alternatives_share_weights_and_take_no_workspace_unless_taken():
    model = sessile.compile(convolution(512), threads=2)
    model.run({"x": seeded(1, 512, 1, 1)})
    report = model.report()
    assert report["weight_bytes"] < 1.01 * 4 * 512 * 512 * 9
    assert report["workspace_bytes"] == 0


def test_weights_that_tasks_transform_confine_a_nan():
    source = convolution(512)
    inputs = {"x": seeded(1, 512, 21, 18)}
    inputs["x"][0, 5, 9, 7] = np.nan
    model = sessile.compile(source, threads=2)
    assert "Winograd" in reasons(model, inputs)
    expected = np.zeros((21, 18), bool)
    expected[8:11, 6:9] = True
    assert (np.isnan(model.run(inputs)[0][0]) == expected).all()


def test_one_long_signal_gives_every_thread_work():
    body = """up = ConvTranspose<strides = [4], pads = [2, 2]>(x, u); a = LeakyRelu(up)
              c = Conv<pads = [3, 3]>(a, w); y = Add(c, up)"""
    model = sessile.compile(
        parse_model("float[b, 32, n] x", "y", body, u=(32, 16, 8), w=(16, 16, 7)), threads=4
    )
    model.run({"x": seeded(1, 32, 20000)})
    assert min(kernel["tasks"] for kernel in model.report()["kernels"]) >= 4
    model.run({"x": seeded(3, 32, 2)})
    assert max(kernel["tasks"] for kernel in model.report()["kernels"]) == 1


@pytest.mark.parametrize("operator", ["ReduceSum", "ReduceMax"])
def test_an_open_reduction_is_split_where_it_is_long(operator):
    source = parse_model("float[n] x", "y", f"y = {operator}(x)")
    model = sessile.compile(source, threads=2)
    for length, threads in [(0, 1), (5, 1), (1 << 20, 2), (300001, 2)]:
        inputs = {"x": np.abs(seeded(length))}
        np.testing.assert_allclose(model.run(inputs)[0], interpret(source, inputs)[0], rtol=1e-6)
        assert min(max(kernel["tasks"] for kernel in model.report()["kernels"]), 2) == threads


@pytest.mark.parametrize("attributes", ["", "<is_causal = 1>"])
def test_attention_of_open_length_runs_online_where_it_is_long(attributes):
    source = attention(4, 2, attributes)
    model = sessile.compile(source, threads=2)
    for queries, keys, is_online in [
        (9, 9, False),
        (1100, 1100, True),
        (1, 1100, False),
        (50, 1025, True),
    ]:
        inputs = {
            "q": seeded(1, 4, queries, 16),
            "k": seeded(1, 2, keys, 16),
            "v": seeded(1, 2, keys, 16) + 1,
        }
        assert ("online" in reasons(model, inputs)) == is_online
        assert relative_error(model.run(inputs)[0], run_onnxruntime(source, inputs)[0]) < 1e-5
        # A causal mask is a guard, so nothing grows with the square of the length.
        assert model.report()["workspace_bytes"] < 1000 * keys


def test_the_gradient_of_attention_with_a_causal_guard():
    source = attention(2, 1, "<is_causal = 1>")
    q, k, v, cotangent = (seeded(4, 1, 2, 5, 16)[each] for each in range(4))
    k, v = k[:, :1], v[:, :1]
    (actual,) = np.atleast_1d([sessile.grad(sessile.compile(source), "v")(q, k, v, cotangent)])
    scores = np.where(np.tri(5, dtype=bool), np.exp(q @ k.swapaxes(2, 3) / 4), 0)
    weights = scores / scores.sum(-1, keepdims=True)
    assert relative_error(actual, (weights.swapaxes(2, 3) @ cotangent).sum(1, keepdims=True)) < 1e-5


def test_every_pass_is_printable(capsys):
    names = _native.pass_names()
    assert (
        main(["run", str(SMALL_NETWORK), "--bf16", *(f"--print-ir={name}" for name in names)]) == 0
    )
    headings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("===")]
    assert headings == [f"=== {name} ===" for name in names if name != "recomputation"]


def drawn_images(random):
    """A network of windows, with inputs of several sizes."""
    channels = first = int(random.choice([3, 32, 40]))
    lines, weights = [], {}
    for step in range(4):
        x, y, wider = f"x{step}", f"x{step + 1}", int(random.choice([1, 12, 32, 44, 64]))
        taps, stride = random.choice([1, 3, 3, 4, 5]), random.choice([1, 1, 1, 2])
        window = f"pads = {[int(taps) // 2] * 4}, strides = [{stride}, {stride}]"
        kind = random.choice(["dense", "dense", "depthwise", "MaxPool", "AveragePool"])
        if kind == "dense":
            lines += [f"c{step} = Conv<{window}>({x}, w{step})", f"{y} = Tanh(c{step})"]
            weights[f"w{step}"], channels = (wider, channels, taps, taps), wider
        elif kind == "depthwise":
            lines.append(f"{y} = Conv<{window}, group = {channels}>({x}, w{step})")
            weights[f"w{step}"] = (channels, 1, taps, taps)
        else:
            lines.append(f"{y} = {kind}<{window}, kernel_shape = [{taps}, {taps}]>({x})")
    source = parse_model(f"float[n, {first}, h, v] x0", "x4", "\n".join(lines), **weights)
    sizes = [(1, 1, 1), (5, 3, 2), (1, 37, 45), (3, *random.integers(1, 30, 2))]
    return source, [{"x0": seeded(n, first, h, v)} for n, h, v in sizes]


def drawn_tokens(random):
    """A layer of a transformer, with awkward widths."""
    width, hidden = int(random.choice([8, 20, 72])), int(random.choice([5, 48, 130]))
    body = """
        q = MatMul(x, wq); k = MatMul(x, wk); t = Transpose<perm = [0, 2, 1]>(k); s = MatMul(q, t)
        p = Softmax(s); a = MatMul(p, x); r = Add(a, x); n = LayerNormalization(r, scale)
        h = MatMul(n, up); g = Gelu(h); y = MatMul(g, down)"""
    weights = {
        "wq": (width, 8),
        "wk": (width, 8),
        "scale": (width,),
        "up": (width, hidden),
        "down": (hidden, width),
    }
    source = parse_model(f"float[b, n, {width}] x", "y", body, **weights)
    sizes = [(1, 1), (1, 2), (1, 7), (9, 1), (2, 70), (1, random.integers(1, 300))]
    return source, [{"x": seeded(*size, width)} for size in sizes]


@pytest.mark.parametrize("draw", [drawn_images, drawn_tokens])
def test_drawn_networks_on_a_tiny_target(draw):
    """With tiny caches and tasks, small inputs take the paths of large ones."""
    seen, variants = "", _native.runnable_cpu_variants()
    for seed in range(int(os.environ.get("SESSILE_TEST_SEEDS", "12"))):
        source, runs = draw(np.random.default_rng(seed))
        options = {
            "threads": 1 + seed % 4,
            "cpu_shrinkage": (1, 16, 256)[seed % 3],
            "cpu_variant": variants[seed // 3 % len(variants)],
        }
        model = compile_graph(read_graph(source), lambda stage, text: None, **options)
        for inputs in runs:
            (expected,) = run_onnxruntime(source, inputs)
            assert relative_error(model.run(inputs)[0], expected) < 1e-4, seed
            seen += reasons(model, inputs)
    assert "taken when" in seen
    assert ("Winograd" if draw is drawn_images else "online") in seen
