"""Random Tile programs against the definition, and their gradients against finite differences."""

import numpy as np
import pytest

import sessile
from random_tile import Contraction, seeds
from support import assert_matches_differences


def test_contractions_mean_what_the_definition_says(target):
    outcomes = set()
    for seed in seeds(600 if target == "cpu" else 60):
        contraction = Contraction(seed)
        random = np.random.default_rng(seed)
        dtype = np.float32 if seed % 4 else np.float64
        values = [-2, -1, -0.5, 0.5, 1, 2]
        arrays = [random.choice(values, shape).astype(dtype) for shape in contraction.shapes]
        if seed % 5 == 0:
            arrays[0].flat[0] = np.inf
        kernel = sessile.kernel(contraction.text, target)
        if not contraction.is_bounded():
            outcomes.add("unbounded")
            with pytest.raises(sessile.Error, match="is unbounded"):
                kernel(*arrays)
            continue
        if contraction.tuples() is None:
            continue
        with np.errstate(all="ignore"):
            expected = contraction.evaluate(arrays)
        if expected is None:
            outcomes.add("twice")
            with pytest.raises(sessile.Error, match="two assignments to one element"):
                kernel(*arrays)
        elif np.abs(expected[np.isfinite(expected)]).max(initial=0) < 1e30:
            outcomes.add("value")
            actual = kernel(*arrays)
            assert actual.shape == expected.shape, contraction.text
            if contraction.combination == "==" and actual.dtype == bool:
                expected = expected != 0
            np.testing.assert_allclose(actual, expected, 1e-6, 1e-30, err_msg=contraction.text)
    assert outcomes >= ({"value", "twice", "unbounded"} if target == "cpu" else {"value"})


def test_gradients_of_contractions_match_finite_differences(target):
    checked = 0
    for seed in seeds(150 if target == "cpu" else 12):
        contraction = Contraction(10_000 + seed, combinations=("", "*", "+"))
        if not contraction.is_bounded() or not contraction.tuples():
            continue
        random = np.random.default_rng(seed)
        arrays = [random.uniform(0.5, 1.5, shape) for shape in contraction.shapes]
        if contraction.evaluate(arrays) is None:
            continue
        # A maximum that has one term twice is not given a true derivative, by definition.
        if contraction.aggregation in "<>" and any(
            len(set(terms)) < len(terms) for terms in contraction.terms(arrays).values()
        ):
            continue
        if contraction.aggregation == "*":
            arrays[0].flat[:: seed % 3 + 2] = 0
        kernel = sessile.kernel(contraction.text, target)
        order = 2 if seed % 3 == 0 else 1
        assert_matches_differences(kernel, arrays, contraction.names, order, contraction.text)
        checked += 1
    assert checked >= 5
