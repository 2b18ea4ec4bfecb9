"""ONNX Runtime's own operators on drawn attributes, with fixed and open sizes, against it."""

import os

import numpy as np
import pytest
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as peer

import sessile
from drawn_operators import OPERATORS, Draw
from support import assert_same, make_model, run_onnxruntime

SEEDS = int(os.environ.get("SESSILE_TEST_SEEDS", 4))
REFUSALS = peer.Fail, peer.InvalidArgument, peer.NotImplemented, peer.RuntimeException


def compare(draw, is_open):
    model, feeds = draw.model(is_open)
    try:
        expected = run_onnxruntime(model, feeds)
    except REFUSALS:
        return False
    outputs = sessile.compile(model).run(feeds)
    if draw.operator == "GroupQueryAttention":
        # The rest of each cache is unspecified.
        for row, last in enumerate(draw.inputs[5].array):
            for cache in *outputs[1:], *expected[1:]:
                cache[row, :, last + 1 :] = 0
    for actual, wanted in zip(outputs, expected, strict=True):
        if wanted.dtype.itemsize <= 2:
            # A real number near a tie may round to either step.
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            assert np.abs(actual.astype(int) - wanted).max() <= 1
        else:
            assert_same([actual], [wanted], 1e-4, 1e-4)
    return True


@pytest.mark.parametrize("operator", OPERATORS)
def test_drawn_nodes(operator):
    count, compared = SEEDS * (6 if operator.endswith("Attention") else 1), 0
    for seed in range(count):
        draw = Draw(operator, seed)
        try:
            compared += compare(draw, is_open=seed % 2 == 1)
        except Exception as error:
            shapes = [each and each.array.shape for each in draw.inputs]
            error.add_note(f"seed {seed}: {draw.attributes} on {shapes}")
            raise
    assert compared >= count / 2


def test_a_simplified_normalisation_gives_its_statistics():
    """ONNX Runtime leaves them unset."""
    names = ["y", "mean", "inverse", "total"]
    node = helper.make_node(
        "SkipSimplifiedLayerNormalization", ["x", "x", "scale"], names, domain="com.microsoft"
    )
    outputs = dict.fromkeys(names, (np.float32, None))
    model = make_model(
        [node], {"x": (np.float32, [1, 1, 2])}, outputs, {"scale": np.float32([1, 2])}
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    expected = [np.float32([[row]]) for row in ([1, 2], [0], [0.25], [4, 4])]
    assert_same(sessile.compile(model).run([np.float32([[[2, 2]]])]), expected)
