"""Gradients of kernels and of ONNX models."""

import os
import re

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import sessile
from support import assert_matches_differences, assert_same, parse_model
from test_operators import as_array, undisputed_cases
from test_tile import PRODUCT, normal

LEAST_DIFFERENTIATED = 340
NETWORK = parse_model(
    "float[batch, 3, 8, 8] x",
    "y",
    """c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w, b); r = Tanh(c)
    p = MaxPool<kernel_shape = [2, 2]>(r); f = Flatten(p); d = MatMul(f, v); y = LogSoftmax(d)""",
    w=(4, 3, 3, 3),
    b=(4,),
    v=(36, 5),
)


def in_double(model, weights_as_inputs=False):
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    for port in [*graph.input, *graph.output]:
        if port.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            port.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    for weight in graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT:
            weight.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(weight).astype(float), weight.name)
            )
    if weights_as_inputs:
        graph.input.extend(
            onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims)
            for w in graph.initializer
        )
        del graph.initializer[:]
    return result


def rounds_to_float32(case):
    """Such a model is too coarse for differences."""
    return "linear_attention" in case.name or any(
        node.op_type == "DequantizeLinear"
        or (
            node.op_type == "Cast"
            and any(each.name == "to" and each.i == 1 for each in node.attribute)
        )
        for node in case.model.graph.node
    )


def gradient_of(statements, x, cotangent=None):
    kernel = sessile.kernel(f"function (X) -> (O) {{ {statements} }}")
    x = np.float32(x)
    return sessile.grad(kernel, "X")(x, np.ones_like(kernel(x)) if cotangent is None else cotangent)


def test_the_inputs_come_first_and_then_the_cotangents(target):
    a, b, c = normal(3, 4), normal(4, 5), normal(3, 5)
    gradient = sessile.grad(sessile.kernel(PRODUCT, target), wrt=["B", "A"])
    assert (gradient.input_names, gradient.output_names) == (["A", "B", "dC"], ["dB", "dA"])
    assert_same(gradient(a, b, c), [a.T @ c, c @ b.T])


def test_ties_share_the_cotangent():
    assert gradient_of("O[] = >(X[i]);", [1, 3, 3], 2.0).tolist() == [0, 1, 1]
    assert gradient_of("O[] = <(X[i] + X[i]);", [1, 1, 3]).tolist() == [1, 1, 0]


def test_products_with_zeros():
    rows = [[2, 3, 4], [2, 0, 4], [0, 0, 4]]
    assert gradient_of("O[i : 3] = *(X[i, j]);", rows).tolist() == [
        [12, 8, 6],
        [0, 8, 0],
        [0, 0, 0],
    ]


def test_softmax_and_its_relatives_are_stable():
    x, weights = [[1000, 0, -1000]], np.float32([[1, 2, 3]])
    assert gradient_of("O = builtin_softmax(X, 1, 3);", x, weights).tolist() == [[0, 0, 0]]
    assert gradient_of("O = builtin_logsoftmax(X, 1, 3);", x, weights).tolist() == [[-5, 2, 3]]
    assert gradient_of("O = sigmoid(X);", x).tolist() == [[0, 0.25, 0]]
    for operator, expected in {"Softplus": [1, 0.5, 0], "ReduceLogSumExp": [1, 0, 0]}.items():
        model = sessile.compile(parse_model("float[1, 3] x", "y", f"y = {operator}(x)"))
        ones = np.ones_like(model.run([np.float32(x)])[0])
        assert sessile.grad(model, ["x"])(np.float32(x), ones).tolist() == [expected]


def test_a_discarded_side_leaves_no_nan():
    assert gradient_of("O = X > 0 ? sqrt(X) : 0;", [-1, 0, 4]).tolist() == [0, 0, 0.25]


def test_an_input_that_does_not_matter_gets_zeros():
    assert gradient_of("O = as_float(X > 0, 32);", [1, 2]).tolist() == [0, 0]


def test_the_terms_of_a_large_maximum_are_never_stored():
    kernel = sessile.kernel(PRODUCT.replace("+(", ">(").replace("* B", "+ B"))
    a, b = normal(100, 101), normal(101, 102)
    gradient = sessile.grad(kernel, ["A", "B"])
    terms = a[:, :, None] + b
    wins = (terms == terms.max(1, keepdims=True)).astype(np.float32)
    assert_same(gradient(a, b, np.ones((100, 102), np.float32)), [wins.sum(2), wins.sum(0)])
    assert gradient.report()["workspace_bytes"] < 10 * a.nbytes


def test_a_model_by_its_inputs_and_its_weights(target):
    x, cotangent = normal(2, 3, 8, 8, dtype=np.float64), normal(2, 5, dtype=np.float64)
    weights = [numpy_helper.to_array(each).astype(float) for each in NETWORK.graph.initializer]
    free = sessile.compile(in_double(NETWORK, weights_as_inputs=True))
    assert_matches_differences(free, [x, *weights], ["x", "w", "b", "v"], 2)
    gradient = sessile.grad(sessile.compile(in_double(NETWORK), target), ["v", "x", "b", "w"])
    assert gradient.input_names == ["x", "dy"]
    for rows in (2, 1):
        expected = sessile.grad(free, ["v", "x", "b", "w"])(x[:rows], *weights, cotangent[:rows])
        assert_same(gradient(x[:rows], cotangent[:rows]), expected, 1e-9, 1e-12)


def test_branches_and_loops():
    model = sessile.compile(
        onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        test (double[3] x, double[3] w, int64 trips) => (double[3] last, double[] all) {
          last, all = Loop(trips, "", x) <body = step (int64 i, bool go, double[3] h)
                                                  => (bool more, double[3] next, double[3] kept) {
            more = Identity(go)
            one = Constant <value = int64 {1}> ()
            second = Equal(i, one)
            next = If(second) <then_branch = a () => (double[3] p) { p = Mul(h, h) },
                               else_branch = b () => (double[3] q) { m = Mul(h, w) q = Tanh(m) }>
            kept = Sin(next)
          }>
        }""")
    )
    for trips in (0, 4):
        arrays = [*normal(2, 3, dtype=np.float64), np.array(trips)]
        assert_matches_differences(model, arrays, ["x", "w"], 2)


def test_a_kernel_by_its_constants():
    a, b, c = normal(3, 4), normal(4, 5), normal(3, 5)
    assert_same([sessile.grad(sessile.kernel(PRODUCT, constants={"B": b}), "B")(a, c)], [a.T @ c])


def test_a_changed_file_is_noticed(tmp_path):
    path = tmp_path / "network.onnx"
    onnx.save(
        in_double(NETWORK), path, save_as_external_data=True, location="weights", size_threshold=0
    )
    model = sessile.compile(path)
    assert sessile.grad(model, "w").output_names == ["dw"]
    os.utime(tmp_path / "weights", (0, 0))
    with pytest.raises(sessile.Error, match="weights has changed since"):
        sessile.grad(model, "w")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: sessile.grad(print, ["A"]), "takes a kernel or a compiled model"),
        (lambda: sessile.grad(sessile.kernel(PRODUCT), []), "one or more names"),
        (lambda: sessile.grad(sessile.kernel(PRODUCT), ["C"]), "unknown input 'C'"),
        (lambda: sessile.grad(sessile.compile(NETWORK), ["z"]), 'no input or weight "z"'),
        (
            lambda: sessile.grad(sessile.kernel(PRODUCT), "A")(*np.ones((3, 2, 2), int)),
            "expected floats",
        ),
        (lambda: gradient_of("O = X;", [1, 2], np.float32([1])), "dO"),
    ],
)
def test_errors(call, cause):
    with pytest.raises(sessile.Error, match=cause):
        call()


def compile_case(model, feeds):
    """Turn the inputs that must be constants into initializers, as exporters write them."""
    while True:
        try:
            return sessile.compile(model, threads=1)
        except sessile.Error as error:
            wanted = re.search(r'\("([^"]*)"\) must be a constant', str(error))
            if not wanted or wanted[1] not in feeds:
                raise
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(feeds.pop(wanted[1]), wanted[1])
            )


def test_the_operator_cases_match_finite_differences(pytestconfig):
    """In float64, at a point moved off any ties and kinks."""
    passed, wrong = [], []
    for number, case in enumerate(undisputed_cases()[:: pytestconfig.getoption("gradient_stride")]):
        if rounds_to_float32(case):
            continue
        values = list(map(as_array, case.data_sets[0][0]))
        if not all(isinstance(each, np.ndarray) and each.size < 10_000 for each in values):
            continue
        random = np.random.default_rng(number)
        feeds = {
            port.name: each.astype(float) if each.dtype == np.float32 else each
            for port, each in zip(case.model.graph.input, values, strict=True)
        }
        try:
            model = compile_case(in_double(case.model), feeds)
            wrt = [name for name in model.input_names if feeds[name].dtype == float]
            for name in wrt:
                feeds[name] = np.asarray(
                    feeds[name] + random.uniform(0.001, 0.01, feeds[name].shape)
                )
            outputs = model.run(feeds)
        except sessile.Error:
            continue
        floats = [each for each in outputs if each.dtype.kind not in "biu"]
        if (
            not wrt
            or not floats
            or not all(
                each.dtype == float and np.isfinite(each).all()
                for each in [*floats, *map(feeds.get, wrt)]
            )
        ):
            continue
        try:
            assert_matches_differences(model, [feeds[name] for name in model.input_names], wrt)
            passed.append(case.name)
        except (AssertionError, RuntimeError, sessile.Error) as error:
            wrong.append(f"{case.name}: {error}")
    assert not wrong, "\n".join(wrong)
    assert len(passed) >= LEAST_DIFFERENTIATED
