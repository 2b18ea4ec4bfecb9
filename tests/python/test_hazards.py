import numpy as np
import onnx
import pytest

import sessile
from hazards import CASES
from support import assert_same, parse_model


@pytest.mark.parametrize("name", CASES)
def test_hazard(name):
    case = CASES[name]()
    outputs = sessile.compile(case.model).run(case.feeds)
    assert_same(outputs, case.expected, case.rtol, case.atol)


def test_an_initializer_that_is_also_an_input_can_be_overridden():
    source = parse_model("float[2, 3] x, float[3, 4] w", "y", "y = MatMul(x, w)", w=(3, 4))
    x, usual = np.ones((2, 3), np.float32), onnx.numpy_helper.to_array(source.graph.initializer[0])
    model = sessile.compile(source)
    assert model.input_names == ["x"]
    assert_same(model.run({"x": x, "w": 2 + usual}), [x @ (2 + usual)])
    assert_same(model.run({"x": x}), [x @ usual])


@pytest.mark.parametrize("keep", [0, 1])
def test_the_logarithm_of_a_sum_of_exponentials(keep):
    body = f"e = Exp(x); s = ReduceSum<keepdims = {keep}>(e, [0]); y = Log(s)"
    rows = [[0, -30], [0, 0], [-60, -61], [0, 50], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]]
    x = np.array(rows, np.float32).T
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.reduce(x, 0, keepdims=bool(keep))
    model = sessile.compile(parse_model("float[2, 7] x", "y", body))
    assert_same(model.run([x]), [expected], 1e-6, 0)
