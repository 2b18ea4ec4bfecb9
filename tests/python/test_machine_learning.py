"""The numeric operators of ai.onnx.ml, against ONNX Runtime."""

import numpy as np
import pytest

import sessile
from support import assert_same, parse_graph, run_onnxruntime

LINEAR = "coefficients=[1.0, -2.0, 0.5, 0.0, 1.0, 3.0, -1.0, 0.0, 0.0], intercepts=[0.5, 0.0, 0.0]"
FLOATS = np.float32([[1, -2, 3], [0, 0, 0], [-4, -1, -0.5], [0.5, 7, 1]])
INTEGERS = np.int64([[1, 4, 9], [4, 4, 0]])


def model_of(call, x, outputs="y"):
    kind = "float" if x.dtype == np.float32 else "int64"
    text = f"g ({kind}[n, 3] x) => ({outputs}) {{ {outputs} = ai.onnx.ml.{call} }}"
    return parse_graph(text, **({"at": [2, 0]} if "at)" in call else {}))


@pytest.mark.parametrize(
    ("call", "x"),
    [
        ("Scaler<offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, 1.0]>(x)", FLOATS),
        ("Scaler<offset=[1.0], scale=[0.5]>(x)", INTEGERS),
        ("Binarizer<threshold=0.5>(x)", FLOATS),
        *((f'Normalizer<norm="{norm}">(x)', FLOATS) for norm in ("MAX", "L1", "L2")),
        ("Imputer<imputed_value_floats=[5.0, 6.0, 7.0], replaced_value_float=1.0>(x)", FLOATS),
        ("Imputer<imputed_value_int64s=[5], replaced_value_int64=4>(x)", INTEGERS),
        ("ArrayFeatureExtractor(x, at)", FLOATS),
        ("FeatureVectorizer<inputdimensions=[2, 5]>(x, x)", FLOATS),
        ("OneHotEncoder<cats_int64s=[4, 1]>(x)", INTEGERS),
        ("LabelEncoder<keys_int64s=[4, 1], values_floats=[0.5, 2.0]>(x)", INTEGERS),
        ("LabelEncoder<keys_floats=[0.0, 7.0], values_int64s=[5, 6], default_int64=9>(x)", FLOATS),
        (f"LinearRegressor<{LINEAR}, targets=3>(x)", FLOATS),
    ],
)
def test_transformers(call, x):
    source = model_of(call, x)
    assert_same(sessile.compile(source).run([x]), run_onnxruntime(source, {"x": x}))


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_a_classifier(transform):
    call = (
        f'LinearClassifier<{LINEAR}, classlabels_ints=[7, 3, 5], post_transform="{transform}">(x)'
    )
    source = model_of(call, FLOATS, "label, scores")
    assert_same(sessile.compile(source).run([FLOATS]), run_onnxruntime(source, {"x": FLOATS}))


def test_faults_are_named():
    model = sessile.compile(model_of("OneHotEncoder<cats_int64s=[4, 1], zeros=0>(x)", INTEGERS))
    assert model.run([np.int64([[1, 4, 4]])])[0].sum() == 3
    with pytest.raises(sessile.Error, match="no category"):
        model.run([INTEGERS])
    with pytest.raises(sessile.Error, match="strings"):
        sessile.compile(model_of('OneHotEncoder<cats_strings=["a"]>(x)', INTEGERS))
