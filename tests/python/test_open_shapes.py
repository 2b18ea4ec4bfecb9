"""Ranks, axes, branches and long sizes that depend on open dimensions or on inputs."""

import itertools
import pickle
import random

import numpy as np
import pytest

import sessile
from sessile._model import compile_graph
from sessile._source import read_graph
from support import assert_same, interpret, parse_model, run_onnxruntime


def seeded(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def check(source, runs):
    model = sessile.compile(source)
    restored = pickle.loads(pickle.dumps(model))
    for inputs in runs:
        expected = run_onnxruntime(source, inputs)
        for outputs in (model.run(inputs), restored.run(inputs), interpret(source, inputs)):
            assert_same(outputs, expected)


def test_squeeze_drops_the_open_dimensions_that_are_one():
    source = parse_model(
        "float[a, 1, b, 3] x", "y", "s = Squeeze(x); t = Transpose(s); y = Reshape(t, [-1])"
    )
    check(source, [{"x": seeded(a, 1, b, 3)} for a, b in itertools.product([1, 2], [1, 4])])


def test_unrelated_sizes_may_have_one_name():
    source = parse_model("float[n, 2] q, float[n, 2] k", "y", "y = Gemm<transB = 1>(q, k)")
    model = sessile.compile(source)
    for rows in (3, 1, 5):
        inputs = {"q": seeded(3, 2), "k": seeded(rows, 2)}
        assert_same(model.run(inputs), run_onnxruntime(source, inputs))

    model = sessile.compile(parse_model("float[n] a, float[n] b", "y", "y = Add(a, b)"))
    with pytest.raises(sessile.Error, match="where n is 2"):
        model.run([seeded(2), seeded(3)])


@pytest.mark.parametrize("seed", range(40))
def test_seeded_chains_of_changing_ranks(seed):
    draw = random.Random(seed)
    steps = [
        "Squeeze({x})",
        "Transpose({x})",
        "Unsqueeze({x}, [0])",
        "Unsqueeze({x}, axes)",
        "ReduceSum({x}, [-1])",
        "ReduceMax<keepdims = 0>({x}, axes)",
        "Concat<axis = -1>({x}, {x})",
        "Slice({x}, [1], [99], [-1])",
        "Softmax({x})",
        "Add({x}, other)",
    ]
    chain = draw.sample(steps, 4)
    lines = [f"x{at + 1} = {step.format(x=f'x{at}')}" for at, step in enumerate(chain)]
    ports = "float[a, 1, b, 7, 2] x0, float[1] other, int64[1] axes"
    source = parse_model(ports, "y", "\n".join([*lines, "y = Reshape(x4, [-1])"]))
    model = sessile.compile(source)
    for a, b, axis in itertools.product([1, 5], [1, 6], [0, -1]):
        inputs = {"x0": seeded(a, 1, b, 7, 2), "other": seeded(1), "axes": np.int64([axis])}
        try:
            expected = run_onnxruntime(source, inputs)
        except Exception:  # Such as an axis of a scalar.
            continue
        assert_same(model.run(inputs), expected)


def test_an_output_has_one_rank():
    model = sessile.compile(parse_model("float[n, 3] x", "y", "y = Squeeze(x)"))
    assert_same(model.run([seeded(2, 3)]), [seeded(2, 3)])
    with pytest.raises(sessile.Error, match="whether n is 1"):
        model.run([seeded(1, 3)])


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceSum(x, axes)",
        "y = ReduceMax<keepdims = 0>(x, axes)",
        "y = Unsqueeze(x, axes)",
        "axis = Squeeze(axes); y = CumSum(x, axis)",
    ],
)
def test_axes_from_an_input(body):
    source = parse_model("float[2, n, 4] x, int64[1] axes", "y", body)
    check(source, [{"x": seeded(2, 3, 4), "axes": np.int64([axis])} for axis in range(-3, 3)])
    with pytest.raises(sessile.Error, match="expected an axis in"):
        sessile.compile(source).run([seeded(2, 3, 4), np.int64([4])])


def test_two_axes_from_an_input():
    source = parse_model("float[2, 3, 4] x, int64[2] axes", "y", "y = ReduceSum(x, axes)")
    pairs = itertools.permutations(range(3), 2)
    check(source, [{"x": seeded(2, 3, 4), "axes": np.int64(pair)} for pair in pairs])


def many_axes(step, count):
    ports = ", ".join(f"int64[1] axes{at}" for at in range(count))
    return ports, "\n".join(step.format(x=f"x{at}", y=f"x{at + 1}", at=at) for at in range(count))


def drawn_axes(draw, count, choices=(0, 1, -1)):
    return {f"axes{at}": np.int64([draw.choice(choices)]) for at in range(count)}


def test_of_many_variants_those_that_occur_are_compiled_once(monkeypatch):
    step = "a{at} = Squeeze(axes{at}); s{at} = CumSum({x}, a{at}); {y} = Sin(s{at})"
    ports, body = many_axes(step, 8)
    source = parse_model(f"float[2, n, 3] x0, {ports}", "x8", body)
    model, draw = sessile.compile(source), random.Random(0)
    runs = [drawn_axes(draw, 8) for _ in range(4)] + [drawn_axes(draw, 8, [2])]
    for length in (4, 1, 2):
        for axes in runs:
            inputs = {"x0": seeded(2, length, 3), **axes}
            assert_same(model.run(inputs), run_onnxruntime(source, inputs))
        monkeypatch.setattr("sessile._model.compile_graph", None)
    monkeypatch.undo()
    with pytest.raises(sessile.Error, match="expected an axis in"):
        model.run({**inputs, "axes5": np.int64([3])})
    assert model.outputs[0].shape == (None, None, None)
    with pytest.raises(sessile.Error, match="too many variants"):
        pickle.dumps(model)


def test_a_list_of_axes_with_many_variants(monkeypatch):
    monkeypatch.setattr("sessile._variants.MOST_VARIANTS", 2)
    body = "y = ReduceSum<keepdims = 0>(x, axes)"
    source = parse_model("float[2, 3, 4, 5, n] x, int64[3] axes", "y", body)
    model = sessile.compile(source)
    for axes in [(0, 1, 2), (4, -2, 0), (1, 3, 2), (0, 1, 2)]:
        inputs = {"x": seeded(2, 3, 4, 5, 6), "axes": np.int64(axes)}
        assert_same(model.run(inputs), run_onnxruntime(source, inputs))


def test_the_gradient_of_a_model_with_many_variants():
    body = "s = Mul(x, x); y = ReduceSum<keepdims = 0>(s, axes)"
    source = parse_model("float[2, 3, 4, 5, 6] x, int64[3] axes", "y", body)
    gradient, x = sessile.grad(sessile.compile(source), "x"), seeded(2, 3, 4, 5, 6)
    for axes in [(0, 1, 2), (4, 3, 0), (1, 3, 2)]:
        dy = seeded(*x.sum(axes).shape)
        assert_same([gradient(x, np.int64(axes), dy)], [2 * x * np.expand_dims(dy, axes)])


def test_a_donated_input_is_updated_once_among_many_variants():
    ports, body = many_axes("{y} = ReduceMax({x}, axes{at})", 8)
    body = f'next = ScatterND<reduction = "add">(state, rows, row); x0 = Sin(next); {body}'
    ports = f"float[2, 2, 2] state, int64[1, 1] rows, float[1, 2, 2] row, {ports}"
    source = parse_model(ports, "next x8", body)
    inputs = {"state": seeded(2, 2, 2), "rows": np.int64([[0]]), "row": seeded(1, 2, 2)}
    inputs |= drawn_axes(random.Random(0), 8, [0, 1])
    expected = run_onnxruntime(source, inputs)
    assert_same(sessile.compile(source, donate=["state"]).run(inputs), expected)


def test_squeezes_past_the_limit_of_variants():
    ports = ", ".join(f"float[n{at}, 2] x{at}" for at in range(8))
    lines = [
        f"s{at} = Squeeze(x{at}); t{at} = Transpose(s{at}); r{at} = Reshape(t{at}, [-1])"
        for at in range(8)
    ]
    joined = f"y = Concat<axis = 0>({', '.join(f'r{at}' for at in range(8))})"
    source = parse_model(ports, "y", "\n".join([*lines, joined]))
    model = sessile.compile(source)
    for rows in ([3] * 8, [1] * 8, [3, 1] * 4, [3] * 7 + [1]):
        inputs = {f"x{at}": seeded(count, 2) for at, count in enumerate(rows)}
        assert_same(model.run(inputs), run_onnxruntime(source, inputs))


def branches(then, otherwise):
    return (
        f"If<then_branch = a () => (float[] p) {{ {then} }}, "
        f"else_branch = b () => (float[] q) {{ {otherwise} }}>(flag)"
    )


def test_branches_of_different_ranks():
    choice = branches("p = Flatten(x)", "q = Neg(x)")
    body = f"z = {choice}; t = Transpose(z); y = Reshape(t, [-1])"
    source = parse_model("bool flag, float[n, 2, 3] x", "y", body)
    check(source, [{"flag": np.array(flag), "x": seeded(4, 2, 3)} for flag in (True, False)])


def test_a_branch_that_does_not_fit_fails_only_when_taken():
    body = "y = " + branches("p = MatMul(x, x)", "q = Neg(x)")
    model = sessile.compile(parse_model("bool flag, float[2, 3] x", "y", body))
    assert_same(model.run([np.array(False), seeded(2, 3)]), [-seeded(2, 3)])
    with pytest.raises(sessile.Error, match="MatMul"):
        model.run([np.array(True), seeded(2, 3)])


@pytest.mark.parametrize(
    ("otherwise", "copies"),
    [
        ("t = Neg(x); q = MatMul(t, w)", 1),
        ("q = MatMul(x, v)", 2),
        ("q = Gemm<transB = 1>(x, w)", 2),
    ],
)
def test_branches_share_equal_packed_weights(otherwise, copies, target):
    body = "y = " + branches("p = MatMul(x, w)", otherwise)
    source = parse_model("bool flag, float[n, 256] x", "y", body, w=(256, 256), v=(256, 256))
    model = sessile.compile(source, target)
    for each in (model, pickle.loads(pickle.dumps(model))):
        for flag in (False, True):
            inputs = {"flag": np.array(flag), "x": seeded(5, 256)}
            assert_same(each.run(inputs), run_onnxruntime(source, inputs))
        assert each.report()["weight_bytes"] <= copies * 256 * 256 * 4


def test_an_unknown_operator_in_a_branch_is_refused_at_once():
    body = "y = " + branches("p = Unheard(x)", "q = Neg(x)")
    with pytest.raises(sessile.Error, match="Unheard"):
        sessile.compile(parse_model("bool flag, float[2, 3] x", "y", body))


def circular_padding(depth):
    layer = """
        head{0} = Slice(x{0}, [0], [2], [2]); tail{0} = Slice(x{0}, [-2], [9999], [2])
        padded{0} = Concat<axis = 2>(tail{0}, x{0}, head{0}); x{1} = Conv(padded{0}, w)"""
    lines = [layer.format(step, step + 1).strip() for step in range(depth)]
    return parse_model("float[1, 2, n] x0", f"x{depth}", "\n".join(lines), w=(2, 2, 5))


def cropped_residuals(depth):
    """As in WaveNet: each layer shortens the signal, and crops its input to match."""
    layer = """
        near{0} = Conv<dilations = [{2}]>(x{0}, w); size{0} = Shape<start = 2>(near{0})
        start{0} = Neg(size{0}); kept{0} = Slice(x{0}, start{0}, [999999], [2])
        x{1} = Add(near{0}, kept{0})"""
    lines = [layer.format(step, step + 1, 1 + step % 3).strip() for step in range(depth)]
    return parse_model("float[1, 2, n] x0", f"x{depth}", "\n".join(lines), w=(2, 2, 2))


@pytest.mark.parametrize(
    ("make", "lengths"), [(circular_padding, (2, 3, 50)), (cropped_residuals, (25, 90))]
)
def test_sizes_grow_linearly_with_depth(make, lengths):
    def printed_length(depth):
        stages = {}
        compile_graph(read_graph(make(depth)), stages.__setitem__)
        return len(stages["graph"]) + len(stages["plan"])

    assert printed_length(24) < 3 * printed_length(12)
    check(make(12), [{"x0": seeded(1, 2, length)} for length in lengths])


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiased_resize_of_an_open_image(mode):
    body = f'y = Resize<mode = "{mode}", antialias = 1>(x, "", "", [1, 2, 5, 6])'
    source = parse_model("float[1, 2, h, w] x", "y", body)
    check(source, [{"x": seeded(1, 2, *size)} for size in [(5, 6), (23, 40), (3, 13)]])


def test_a_computed_zero_in_reshape_copies_the_size():
    body = "size = Shape(z); shape = Concat<axis = 0>(size, [-1]); y = Reshape(x, shape)"
    source = parse_model("float[2, 6] x, float[n] z", "y", body)
    check(source, [{"x": seeded(2, 6), "z": seeded(size)} for size in (0, 3)])


def test_sizes_computed_in_floats_round_as_the_model_does():
    body = """
        size = Shape(x); real = Cast<to = 1>(size); high = Constant<value_float = 22050.0>()
        low = Constant<value_float = 16000.0>(); product = Mul(real, high)
        ratio = Div(product, low); length = Cast<to = 7>(ratio); y = ConstantOfShape(length)
    """
    check(parse_model("float[n] x", "y", body), [{"x": seeded(n)} for n in (7, 16000, 480320)])


def test_a_convolution_with_an_open_kernel():
    source = parse_model("float[1, 2, h, w] x, float[3, 2, p, q] k", "y", "y = Conv(x, k)")
    check(source, [{"x": seeded(1, 2, 9, 8), "k": seeded(3, 2, p, 2)} for p in (1, 4)])
