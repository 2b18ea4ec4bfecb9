"""The onnx package's tests, through the back end. Each passes or is refused: none is wrong."""

import functools
import re
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test import BackendTest
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import operator_table
import sessile
from sessile import onnx_backend
from support import ROOT, assert_same, parse_graph, run_onnxruntime

# Remove a line when its test passes. None may be added.
REFUSED = set((ROOT / "tests/data/onnx_refusals.txt").read_text().split())

DISPUTED = re.compile(
    # It counts what overhangs the padding, unlike PyTorch, ONNX Runtime and the 2D cases.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    # They expect the draws of NumPy's generator.
    "|test_bernoulli"
    # ONNX leaves floats out of range undefined. Since onnx 1.21, whose files wrap them as ONNX
    # Runtime does, the expected values are whatever the installed ml_dtypes gives.
    "|test_cast(like)?_FLOAT(16)?_to_U?INT[24]"
)
# These are right, but ONNX's own comparison does not accept them.
BEYOND_THE_RUNNER = re.compile(
    # What it expects has more rounding error than it allows.
    "test_attention_4d_causal_fp16|test_dft_inverse"
    # It cannot compare sequences that hold a scalar.
    "|test_loop16_seq_none"
)


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def tolerances(case, output):
    # The expected narrow floats were rounded after every step, and ours only once.
    narrow = {"float16": 2**-9, "bfloat16": 2**-6}.get(output.dtype.name, 0)
    return max(case.rtol, narrow), max(case.atol, 1e-6)


def check(case, target="cpu"):
    inputs, expected = case.data_sets[0]
    outputs = onnx_backend.prepare(case.model, target=target, threads=1).run(inputs)
    for output, wanted in zip(outputs, expected, strict=True):
        pairs = zip(output, wanted, strict=True) if isinstance(wanted, list) else [(output, wanted)]
        for actual, each in pairs:
            assert_same([actual], [as_array(each)], *tolerances(case, actual))


@functools.cache
def undisputed_cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in load_model_tests(kind="node") if not DISPUTED.match(case.name)]


def try_all(checks):
    passed, refused, wrong = [], {}, {}
    for name, run in checks:
        try:
            run()
            passed.append(name)
        except sessile.Error as error:
            refused[name] = str(error)
        except (AssertionError, RuntimeError, TypeError) as error:
            wrong[name] = str(error)
    return passed, refused, wrong


def try_cases(cases, target):
    return try_all((case.name, functools.partial(check, case, target)) for case in cases)


@pytest.fixture(scope="module")
def outcomes():
    with warnings.catch_warnings(action="ignore"):
        suites = BackendTest(onnx_backend).test_cases
    return try_all(
        (name.removesuffix("_cpu"), getattr(suite(name), name))
        for title, suite in suites.items()
        for name in dir(suite)
        if name.endswith("_cpu") and "RealModel" not in title
    )


def test_no_answer_is_wrong(outcomes):
    rejected = {name: why for name, why in outcomes[2].items() if not DISPUTED.match(name)}
    assert {name: why for name, why in rejected.items() if not BEYOND_THE_RUNNER.match(name)} == {}
    cases = [case for case in undisputed_cases() if case.name in rejected]
    assert try_cases(cases, "cpu")[0] == [case.name for case in cases]


def test_only_the_known_cases_are_refused_and_by_name(outcomes):
    assert set(outcomes[1]) == REFUSED
    assert {name: why for name, why in outcomes[1].items() if "not supported" not in why} == {}


def test_enough_cases_pass(outcomes):
    assert len(outcomes[0]) >= 0.96 * sum(map(len, outcomes))


@pytest.mark.parametrize("source", [np.float32, np.float16])
@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_floats_wrap_into_small_integers(source, name):
    x, small = np.arange(-20, 20, 0.75, source), np.dtype(getattr(ml_dtypes, name))
    node = onnx.helper.make_node(
        "Cast", ["x"], ["y"], to=onnx.helper.np_dtype_to_tensor_dtype(small)
    )
    limits = ml_dtypes.iinfo(small)
    expected = (np.trunc(x) - limits.min) % 2**limits.bits + limits.min
    (actual,) = onnx_backend.run_node(node, [x])
    assert (actual.dtype, actual.tolist()) == (small, expected.tolist())


@pytest.mark.parametrize(
    ("name", "size"),
    {
        "q4_0": 18,
        "q4_1": 20,
        "q5_0": 22,
        "q5_1": 24,
        "q8_0": 34,
        "q8_1": 36,
        "iq4_nl": 18,
        "mxfp4": 17,
    }.items(),
)
def test_packed_blocks_agree_with_the_reference(name, size):
    blocks = np.random.default_rng(0).integers(0, 256, (6, size), np.uint8)
    blocks[:, [1, 3]] &= 0xBF
    blocks[:, 0] = [0, 1, 2, 100, 127, 200]
    node = onnx.helper.make_node(
        "DequantizePacked", ["x"], ["y"], format=f"gguf:{name}", shape=[3, 64]
    )
    expected = ReferenceEvaluator(node).run(None, {"x": blocks.ravel()})
    assert_same(onnx_backend.run_node(node, [blocks.ravel()]), expected, 1e-6, 0)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_word_counts_agree_with_onnxruntime(mode):
    source = parse_graph(
        f"""g (int32[2, length] x) => (float[2, 6] y) {{ y = TfIdfVectorizer<mode = "{mode}",
        min_gram_length = 1, max_gram_length = 3, max_skip_count = 2, ngram_counts = [0, 2, 6],
        pool_int64s = [0, 2, 1, 0, 2, 2, 0, 1, 0, 2, 0, 0], ngram_indexes = [0, 1, 2, 3, 4, 5],
        weights = [1.0, 2.0, 3.0, 4.0, 5.0, 0.5]>(x) }}"""
    )
    model = sessile.compile(source)
    for length in (1, 4, 40):
        feeds = {"x": np.random.default_rng(0).integers(0, 3, (2, length), np.int32)}
        assert_same(model.run(feeds), run_onnxruntime(source, feeds))


def test_the_documented_operators_are_the_supported_ones():
    assert operator_table.table() in operator_table.PAGE.read_text()


def test_single_nodes_and_values_that_decide_an_axis():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    node = onnx.helper.make_node("CumSum", ["x", "axis"], ["y"])
    for axis in (0, 1):
        assert_same(onnx_backend.run_node(node, [x, np.int64(axis)]), [x.cumsum(axis)])
    with pytest.raises(sessile.Error, match="expected 'CPU'"):
        onnx_backend.run_node(node, [x, np.int64(0)], "CUDA")
