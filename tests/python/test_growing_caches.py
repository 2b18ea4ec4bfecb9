"""Donated inputs that an output extends."""

import pickle

import numpy as np
import pytest

import sessile
from support import ROOT, assert_same, parse_model


def appending():
    return parse_model(
        "float[b, 2, past, 3] cache, float[b, 2, new, 3] x",
        "grown total",
        "grown = Concat<axis = 2>(cache, x); total = ReduceSum(grown, [2])",
    )


def entries(count, seed, batch=2):
    return np.random.default_rng(seed).integers(0, 9, (batch, 2, count, 3)).astype(np.float32)


@pytest.fixture(scope="module", params=["compiled", "pickled", "version 2"])
def model(request):
    if request.param == "version 2":
        return sessile.load(ROOT / "tests/data/model_version_2.sessile")
    compiled = sessile.compile(appending(), donate=["cache"])
    return compiled if request.param == "compiled" else pickle.loads(pickle.dumps(compiled))


def test_a_cache_seldom_moves_as_it_grows(model):
    cache = expected = entries(0, 0)
    moves = 0
    for step in range(400):
        x, before = entries(step % 4, step), cache
        cache, total = model.run([cache, x])
        expected = np.concatenate([expected, x], 2)
        assert_same([cache, total], [expected, expected.sum(2, keepdims=True)], 0, 0)
        moves += not np.shares_memory(before, cache)
    assert moves < 16


def test_continuing_twice_from_one_cache_keeps_both_results(model):
    start, _ = model.run([entries(3, 0), entries(2, 1)])
    kept = start.copy()
    branches = [model.run([start, entries(1, seed)])[0] for seed in (2, 3)]
    shorter, _ = model.run([branches[0][:, :, :4], entries(2, 4)])
    for seed, branch in zip((2, 3), branches, strict=True):
        np.testing.assert_array_equal(branch, np.concatenate([kept, entries(1, seed)], 2))
    np.testing.assert_array_equal(shorter, np.concatenate([kept[:, :, :4], entries(2, 4)], 2))
    np.testing.assert_array_equal(start, kept)


def test_a_refused_run_leaves_the_cache_usable(model):
    cache, _ = model.run([entries(3, 0), entries(2, 1)])
    kept = cache.copy()
    with pytest.raises(sessile.Error):
        model.run([cache, entries(1, 2, batch=3)])
    grown, _ = model.run([cache, entries(1, 2)])
    np.testing.assert_array_equal(grown, np.concatenate([kept, entries(1, 2)], 2))


def test_the_appended_part_may_be_the_cache_itself(model):
    cache, _ = model.run([entries(3, 0), entries(2, 1)])
    kept = cache.copy()
    np.testing.assert_array_equal(model.run([cache, cache])[0], np.concatenate([kept, kept], 2))


def test_a_mask_is_planned_as_long_as_the_cache_but_may_still_broadcast():
    source = parse_model(
        "float[past, 3] cache, float[new, 3] x, float[total, 1] mask",
        "grown y",
        "grown = Concat<axis = 0>(cache, x); y = Mul(grown, mask)",
    )
    model, random = sessile.compile(source, donate=["cache"]), np.random.default_rng(0)
    for past, new, total in [(4, 2, 6), (4, 2, 1), (4, 0, 4), (0, 1, 5)]:
        inputs = [random.random(shape, np.float32) for shape in ((past, 3), (new, 3), (total, 1))]
        grown = np.concatenate(inputs[:2])
        assert_same(model.run(inputs), [grown, grown * inputs[2]], 0, 0)
        assert bool(model._variants) == (total != 6)
    with pytest.raises(sessile.Error, match="'mask': expected shape"):
        model.run([np.zeros(shape, np.float32) for shape in ((4, 3), (2, 3), (5, 1))])
