"""Seeded graphs that are large enough for blocked products, packing, grouping and many tasks.

SESSILE_TEST_SEEDS names other seeds, as "7" or "100-200".
"""

import os
import random

import numpy as np
import pytest

from sessile import _native
from support import compile_variant, parse_model, run_onnxruntime


def seeds(count):
    first, _, last = os.environ.get("SESSILE_TEST_SEEDS", f"0-{count - 1}").partition("-")
    return range(int(first), int(last or first) + 1)


# Each gives the inputs' shapes, the operators, and the weights' shapes. A size that is a key of the
# last value is left open in half of the seeds.


def deep_product(draw):
    rows, depth = draw.choice([1, 7, 50, 301]), draw.choice([2500, 4099, 9000])
    columns = draw.choice([5, 64, 100, 259])
    inputs, weights = {"x": ("rows", "depth")}, {"bias": (columns,)}
    body = draw.choice(["p = MatMul (x, w)", "t = Transpose (w); p = MatMul (x, t)"])
    order = -1 if "Transpose" in body else 1
    if draw.random() < 0.5:
        inputs["w"], sizes = ("depth", columns)[::order], {"rows": rows, "depth": depth}
    else:
        inputs["x"], weights["w"], sizes = (
            ("rows", depth),
            (depth, columns)[::order],
            {"rows": rows},
        )
    last = draw.choice(["Relu", "Softsign", "Transpose"])
    return inputs, f"{body}; s = Add (p, bias); y = {last} (s)", weights, sizes


def product_chain(draw):
    widths = [draw.choice([16, 33, 64, 130, 256]) for _ in range(draw.randint(3, 5))]
    body, weights = "h0 = Identity (x)", {}
    for layer in range(1, len(widths)):
        weights[f"w{layer}"] = (widths[layer - 1], widths[layer])
        between = draw.choice(["Relu", "Gelu", "LogSoftmax"])
        body += f"; p{layer} = MatMul (h{layer - 1}, w{layer}); h{layer} = {between} (p{layer})"
    body += f"; y = Concat <axis = 1> (h{len(widths) - 1}, {draw.choice(['x', 'h1', 'p1'])})"
    return {"x": ("rows", widths[0])}, body, weights, {"rows": draw.choice([1000, 4097, 20011])}


def grouped_attention(draw):
    groups, each, width = draw.choice([1, 2, 3]), draw.choice([1, 3, 4]), draw.choice([32, 64, 80])
    cache = ("batch", groups, "length", width)
    inputs = {"q": ("batch", groups * each, "queries", width), "k": cache, "v": cache}
    inputs["mask"] = ("queries", "length")
    body = "; ".join(
        f"""{name}1 = Unsqueeze ({name}, [2]); {name}2 = Expand ({name}1, [1, 1, {each}, 1, 1])
        {name}3 = Reshape ({name}2, [0, {groups * each}, -1, {width}])"""
        for name in "kv"
    )
    body += """; t = Transpose <perm = [0, 1, 3, 2]> (k3); s = MatMul (q, t); m = Add (s, mask)
        p = Softmax (m); o = MatMul (p, v3); y = Transpose <perm = [0, 2, 1, 3]> (o)"""
    sizes = {"batch": draw.choice([1, 2]), "queries": draw.choice([1, 5, 197, 300])}
    return inputs, body, {}, sizes | {"length": draw.choice([77, 512, 1201, 3000])}


def convolutions(draw):
    half, stride = draw.choice([12, 32, 58, 160]), draw.choice([1, 2])
    body = f"""a = Conv <pads = [1, 1, 1, 1], strides = [{stride}, {stride}]> (x, enter)
        b, c = Split <axis = 1, num_outputs = 2> (a)
        d = Conv <pads = [1, 1, 1, 1], group = {half}> (c, depthwise); e = Relu (d)
        f = Conv <pads = [1, 1, 1, 1]> (e, full)
        g = Concat <axis = 1> ({draw.choice(["b, f", "f, e", "e, c"])})
        h = Reshape (g, [0, 2, {half}, -1]); i = Transpose <perm = [0, 2, 1, 3]> (h)
        shape = Shape (g); j = Reshape (i, shape); k = Conv ({draw.choice("gj")}, leave)
        y = {draw.choice(["Relu", "DepthToSpace <blocksize = 2>", "GlobalMaxPool"])} (k)"""
    channels = draw.choice([3, 20, 300])
    weights = {
        "enter": (2 * half, channels, 3, 3),
        "depthwise": (half, 1, 3, 3),
        "full": (half, half, 3, 3),
        "leave": (draw.choice([8, 68]), 2 * half, 1, 1),
    }
    sizes = {"batch": draw.choice([1, 3]), "height": draw.choice([7, 30])}
    return {"x": ("batch", channels, "height", draw.choice([7, 28, 45]))}, body, weights, sizes


def transposed_reductions(draw):
    order = draw.sample(range(3), 3)
    reduction = draw.choice(["ReduceMean", "ReduceMax", "ReduceL2"])
    body = f"""t = Transpose <perm = {order}> (x); r = {reduction} (t, [{draw.randrange(3)}])
        d = Sub (t, r); y = Softmax <axis = {draw.randrange(3)}> (d)"""
    shape = draw.sample([draw.choice([2, 9]), draw.choice([64, 131]), draw.choice([500, 1024])], 3)
    return {"x": ("first", shape[1], "last")}, body, {}, {"first": shape[0], "last": shape[2]}


def long_reductions(draw):
    reduction = draw.choice(["ReduceMean", "ReduceMax", "ReduceL2"])
    axes = draw.choice([[0, 2], [2], [0, 1, 2]])
    body = f"a = Abs (x); r = {reduction} (a, {axes}); y = Div (x, r)"
    sizes = {"batch": draw.choice([1, 3])}
    return {"x": ("batch", draw.choice([1, 5]), draw.choice([30011, 70001]))}, body, {}, sizes


FAMILIES = [
    deep_product,
    product_chain,
    grouped_attention,
    convolutions,
    transposed_reductions,
    long_reductions,
]


def example(make, draw, is_fixed):
    shapes, body, weights, sizes = make(draw)
    fixed = {name: size for name, size in sizes.items() if is_fixed or draw.random() < 0.3}
    ports = [
        f"float[{', '.join(str(fixed.get(size, size)) for size in shape)}] {name}"
        for name, shape in shapes.items()
    ]
    model = parse_model(", ".join(ports), "y", body, **weights)
    numbers = np.random.default_rng(draw.getrandbits(32))
    inputs = {
        name: numbers.standard_normal([sizes.get(size, size) for size in shape], np.float32)
        for name, shape in shapes.items()
    }
    if "w" in inputs:
        inputs["w"] /= np.float32(sizes["depth"] ** 0.5)
    if "mask" in inputs and draw.random() < 0.6:
        queries, length = inputs["mask"].shape
        # A causal band, which leaves each query at least its own key.
        ahead = np.arange(length) - np.arange(queries)[:, None] * (length - 1) // queries
        inputs["mask"][(ahead > 0) | (ahead < -draw.choice([40, length]))] = -np.inf
    return model, inputs


@pytest.mark.parametrize("seed", seeds(6))
@pytest.mark.parametrize("make", FAMILIES)
def test_agrees_with_onnxruntime(make, seed):
    draw = random.Random(f"{make.__name__} {seed}")
    model, inputs = example(make, draw, is_fixed=seed % 2 == 0)
    variant = draw.choice(_native.runnable_cpu_variants())
    (actual,) = compile_variant(model, variant, threads=draw.choice([1, 2, 5])).run(inputs)
    (expected,) = run_onnxruntime(model, inputs)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
