"""Donated inputs are updated in place where that is safe, and copied first where it is not."""

import gc

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node

import sessile
from support import make_model

ROW = np.array([[2]])


def cache_update():
    return make_model(
        [
            make_node("Neg", ["entry"], ["negated"]),
            make_node("ScatterND", ["cache", "row", "negated"], ["updated"]),
            make_node("Add", ["updated", "entry"], ["sums"]),
        ],
        {"cache": ("float32", ["rows", 8]), "row": ("int64", [1, 1]), "entry": ("float32", [1, 8])},
        {"sums": ("float32", ["rows", 8]), "updated": ("float32", ["rows", 8])},
    )


@pytest.fixture(scope="module")
def model():
    return sessile.compile(cache_update(), "cpu", None, None, ["cache"])


def numbers(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


def check_run(model, cache, entry):
    expected, entry_before = cache.astype(np.float32), entry.copy()
    expected[2] = -entry
    sums, updated = model.run([cache, ROW, entry])
    np.testing.assert_array_equal(updated, expected)
    np.testing.assert_array_equal(sums, expected + entry_before)
    np.testing.assert_array_equal(entry, entry_before)
    assert updated.flags.writeable
    return updated


def test_the_output_is_the_input(model):
    cache = numbers(5, 8)
    for step in range(3):
        assert check_run(model, cache, numbers(1, 8) + step) is cache
    assert model.report()["donations"] == [{"input": "cache", "output": "updated"}]


def test_the_output_outlives_the_model_and_the_input():
    model = sessile.compile(cache_update(), donate=("cache",))
    updated = model.run([numbers(1 << 16, 8), ROW, numbers(1, 8)])[1]
    del model
    gc.collect()
    np.testing.assert_array_equal(updated[3:], numbers(1 << 16, 8)[3:])


def read_only():
    return np.frombuffer(numbers(5, 8).tobytes(), np.float32).reshape(5, 8)


def misaligned():
    return np.frombuffer(bytearray(b"\0" + numbers(5, 8).tobytes()), "f4", offset=1).reshape(5, 8)


@pytest.mark.parametrize(
    "make",
    [read_only, misaligned, lambda: numbers(5, 16)[:, ::2], lambda: numbers(5, 8).astype(">f4")],
)
def test_an_unfit_array_is_copied(model, make):
    cache = make()
    assert not np.shares_memory(check_run(model, cache, numbers(1, 8)), cache)
    np.testing.assert_array_equal(cache, make())


@pytest.mark.parametrize("step", [1, -1])
def test_an_array_that_overlaps_another_input_is_copied(model, step):
    cache = numbers(5, 8)
    check_run(model, cache, cache[2:3, ::step])
    np.testing.assert_array_equal(cache, numbers(5, 8))


def test_neighbouring_arrays_do_not_overlap(model):
    block = numbers(6, 8)
    assert np.shares_memory(check_run(model, block[:5], block[5:]), block)


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
@pytest.mark.parametrize("size", [0, 6])
def test_an_output_with_no_kernel(dtype, size):
    ports = [{name: (dtype, ["size"])} for name in "xy"]
    model = sessile.compile(make_model([make_node("Identity", "x", "y")], *ports), donate=["x"])
    x = numbers(size).astype(dtype)
    (y,) = model.run([x])
    assert y.dtype == x.dtype
    np.testing.assert_array_equal(y.astype(np.float32), numbers(size))
    assert model.report()["kernels"] == []


def test_other_inputs_may_be_donated_to_no_effect():
    model = sessile.compile(cache_update(), donate=["entry", "row", "entry"])
    cache = numbers(5, 8)
    check_run(model, cache, numbers(1, 8))
    np.testing.assert_array_equal(cache, numbers(5, 8))


def test_donation_with_virtual_tensors_off():
    model = sessile.compile(cache_update(), donate=["cache"], virtual_tensors=False)
    check_run(model, numbers(5, 8), numbers(1, 8))


@pytest.mark.parametrize(
    ("donate", "message"),
    [
        (["cash"], "unknown input 'cash': the model's inputs are 'cache', 'row', 'entry'"),
        ([0], "unknown input 0"),
        ("cache", "must be a list of input names"),
        (None, "must be a list of input names"),
    ],
)
def test_bad_names(donate, message):
    with pytest.raises(sessile.Error, match=message):
        sessile.compile(cache_update(), donate=donate)
