"""`sessile.InferenceSession` against ONNX Runtime's, and what a model says of its ports."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import sessile
from support import SMALL_NETWORK, assert_same, parse_graph, parse_model

X = np.float32([[1, -2, 3], [-4, 5, 6]])


def described():
    model = parse_graph(
        """g (float[batch, 3] x, int64[?] i, float[3] w) => (float[batch, 3] y, float[] z, p) {
        y = Mul(x, w) z = Gather(y, i) p = SplitToSequence<axis=1>(x) }""",
        w=np.float32([1, 2, 3]),
    )
    model.producer_name, model.doc_string, model.model_version = "tool", "About", 7
    model.graph.output[2].type.sequence_type.elem_type.tensor_type.elem_type = 1
    onnx.helper.set_model_props(model, {"characters": "a\né", "empty": ""})
    return model


def ports(arguments):
    return [(each.name, each.type, each.shape) for each in arguments]


@pytest.mark.parametrize("form", ["bytes", "path", "text"])
def test_it_answers_as_onnx_runtime_does(form, tmp_path):
    path = tmp_path / "módel.onnx"
    onnx.save(described(), path)
    source = {"bytes": path.read_bytes(), "path": path, "text": str(path)}[form]
    ours, theirs = (
        engine.InferenceSession(source, providers=["CPUExecutionProvider"])
        for engine in (sessile, onnxruntime)
    )
    assert ports(ours.get_inputs()) == ports(theirs.get_inputs())
    assert ports(ours.get_outputs())[:2] == [
        ("y", "tensor(float)", ["batch", 3]),
        ("z", "tensor(float)", [None, 3]),
    ]
    assert ours.get_outputs()[2].type == theirs.get_outputs()[2].type
    assert ports(ours.get_overridable_initializers()) == [("w", "tensor(float)", [3])]
    assert ours.get_providers() == theirs.get_providers()
    for field, value in ours.get_modelmeta()._asdict().items():
        assert value == getattr(theirs.get_modelmeta(), field), field
    for feeds in [
        {"x": X, "i": np.array([1])},
        {"x": [[1, 2, 3]], "i": [0, 0]},
        {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X), "i": [1], "w": X[0]},
    ]:
        assert_same(ours.run(["z", "y"], feeds), theirs.run(["z", "y"], feeds))
        assert_same(ours.run(None, feeds)[2], theirs.run([], feeds)[2])


def test_options_choose_the_threads_and_the_first_provider_that_runs():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    providers = [("CoreMLExecutionProvider", {}), "CPUExecutionProvider", "CUDAExecutionProvider"]
    session = sessile.InferenceSession(SMALL_NETWORK, options, providers)
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session._models[()].report()["threads"] == 3


def test_an_input_needs_no_rank():
    source = parse_graph("g (float[] x) => (float[] y) { y = Relu(x) }")
    session = sessile.InferenceSession(source.SerializeToString())
    for x in (X, X[0], X):
        assert_same(session.run(None, {"x": x}), [np.maximum(x, 0)])


def test_faults_are_named():
    session = sessile.InferenceSession(described().SerializeToString())
    for names, feeds, cause in [
        (["q"], {"x": X, "i": [0]}, "unknown output 'q'"),
        (None, {"x": X}, "missing input 'i'"),
        (None, {"x": X.astype(np.float64), "i": [0]}, "must be float32"),
        (None, {"x": [[1], [2, 3]], "i": [0]}, "not an array"),
        (None, [X], "must be a dict"),
    ]:
        with pytest.raises(sessile.Error, match=cause):
            session.run(names, feeds)
    for source, cause in [(b"", "not an ONNX model"), ("absent.onnx", "absent"), (3, "source")]:
        with pytest.raises(sessile.Error, match=cause):
            sessile.InferenceSession(source)


@pytest.mark.parametrize("code", [1, 2, 7, 9, 10, 11, 16, 17, 18, 19])
def test_an_output_without_a_stated_type_has_the_one_that_follows(code):
    source = parse_model("float[n] x", "y", f"y = Cast<to = {code}>(x)")
    source.graph.output[0].ClearField("type")
    ours, theirs = (
        engine.InferenceSession(source.SerializeToString()).get_outputs()[0]
        for engine in (sessile, onnxruntime)
    )
    assert (ours.type, ours.shape) == (theirs.type, theirs.shape)


def test_it_does_not_import_onnx_runtime():
    program = (
        f"import sessile, sys; sessile.InferenceSession({str(SMALL_NETWORK)!r}); "
        "assert not {'onnx', 'onnxruntime'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_model_tells_its_ports_also_when_loaded(tmp_path):
    source = parse_graph("""g (float[batch, 3] x, int64[?] i) => (y, z) {
        y = Gather<axis=1>(x, i) z = Concat<axis=0>(x, x) }""")
    model = sessile.compile(source.SerializeToString())
    model.save(tmp_path / "model.sessile")
    for each in (model, sessile.load(tmp_path / "model.sessile")):
        assert each.inputs == [("x", np.float32, ("batch", 3)), ("i", np.int64, (None,))]
        assert [port.shape for port in each.outputs] == [("batch", None), (None, 3)]
