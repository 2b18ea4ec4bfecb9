"""The onnx package's node tests. Each one passes or is refused: none gives a wrong answer."""

import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import sessile
from sessile import _native
from support import ROOT, assert_same

# Raise this when an operator is added.
LEAST_PASSING = 1800

DISPUTED = re.compile(
    # It counts what overhangs the padding, unlike PyTorch, ONNX Runtime and the 2D cases.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    # They expect log(1.0001) from a graph that first rounds 1.0001 to float16.
    "|test_logsoftmax_small_log_probability_float16_.*_expanded"
)


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def compile_case(source, feeds, target):
    """Turn the inputs that must be constants into initializers, as exporters write them."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    while True:
        try:
            return sessile.compile(model, target, threads=1)
        except sessile.Error as error:
            wanted = re.search(r'\("([^"]*)"\) must be a constant', str(error))
            if not wanted or wanted[1] not in feeds:
                raise
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(feeds.pop(wanted[1]), wanted[1])
            )


def check(case, target="cpu"):
    inputs, expected = case.data_sets[0]
    names = [port.name for port in case.model.graph.input]
    feeds = dict(zip(names, map(as_array, inputs), strict=True))
    outputs = compile_case(case.model, feeds, target).run(feeds)
    for output, wanted in zip(outputs, map(as_array, expected), strict=True):
        # The expected narrow floats were rounded after every step, and ours only once.
        narrow = {"float16": 2**-9, "bfloat16": 2**-6}.get(output.dtype.name, 0)
        assert_same([output], [wanted], max(case.rtol, narrow), max(case.atol, 1e-6))


@functools.cache
def undisputed_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if not DISPUTED.match(case.name)]


def try_cases(cases, target):
    passed, refused, wrong = [], {}, {}
    for case in cases:
        try:
            check(case, target)
            passed.append(case.name)
        except sessile.Error as error:
            refused[case.name] = str(error)
        except (AssertionError, RuntimeError) as error:
            wrong[case.name] = str(error)
    return passed, refused, wrong


@pytest.fixture(scope="module")
def outcomes():
    return try_cases(undisputed_cases(), "cpu")


def test_no_answer_is_wrong(outcomes):
    assert outcomes[2] == {}


def test_refusals_say_what_is_not_supported(outcomes):
    assert {name: why for name, why in outcomes[1].items() if "not supported" not in why} == {}


def test_enough_cases_pass(outcomes):
    assert len(outcomes[0]) >= LEAST_PASSING


def test_the_documented_operators_are_the_supported_ones():
    rows = re.findall(r"^\| [^|]+ \| (`.*) \|$", (ROOT / "docs/operators.md").read_text(), re.M)
    documented = [name for row in rows for name in re.findall(r"`(\w+)`", row)]
    assert sorted(documented) == _native.supported_operators()
