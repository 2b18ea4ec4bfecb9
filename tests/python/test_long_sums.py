"""Long sums are as accurate with open sizes as with fixed ones, and no worse than PyTorch's."""

import numpy as np
import pytest
import torch

import sessile
from support import parse_model

LONG = 300_001
ROUNDING = 5e-7
SUMS = {
    "a row": ((LONG,), "y = ReduceSum<keepdims = 0>(x)", torch.sum),
    "rows": ((9, LONG), "y = ReduceMean<keepdims = 0>(x, [1])", lambda x: x.mean(1)),
    "columns": ((LONG, 5), "y = ReduceSum<keepdims = 0>(x, [0])", lambda x: x.sum(0)),
    "short rows": ((LONG, 2, 3), "y = ReduceSum<keepdims = 0>(x, [0, 2])", lambda x: x.sum((0, 2))),
    "windows": ((LONG, 3, 4), "y = ReduceSum<keepdims = 0>(x, [0])", lambda x: x.sum(0)),
    "squares": ((LONG, 5), "y = ReduceL2<keepdims = 0>(x, [0])", lambda x: (x * x).sum(0).sqrt()),
    "a scan": ((LONG, 2), "y = CumSum(x, [0])", lambda x: x.cumsum(0)),
    "a softmax": ((2, LONG), "y = Softmax(x)", lambda x: x.softmax(1)),
}


def largest_error(actual, exact):
    return float((torch.as_tensor(actual) / exact - 1).abs().max())


def make_input(shape, kind):
    """Equal terms all round the same way, which is the worst case."""
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return torch.full(shape, 0.1) if kind == "equal" else 100 + noise


def compile_for(shape, body, target, is_open):
    sizes = ["n" if size == LONG and is_open else str(size) for size in shape]
    return sessile.compile(parse_model(f"float[{', '.join(sizes)}] x", "y", body), target)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("name", SUMS)
def test_sums(name, is_open, target):
    if (name, is_open, target) == ("a softmax", False, "opencl"):
        pytest.skip("PoCL takes minutes over its kernels")
    shape, body, function = SUMS[name]
    model = compile_for(shape, body, target, is_open)
    for kind in "equal", "noisy":
        x = make_input(shape, kind)
        exact = function(x.double())
        allowed = max(largest_error(function(x), exact), ROUNDING)
        assert largest_error(model.run([x.numpy()])[0], exact) <= allowed, kind


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("width", [2, 40])
def test_products(width, is_open, target):
    model = compile_for((LONG, width), "y = Gemm<transA = 1>(x, x)", target, is_open)
    for kind, allowed in ("equal", 2e-5), ("noisy", 2e-6):
        x = make_input((LONG, width), kind)
        assert largest_error(model.run([x.numpy()])[0], x.double().T @ x.double()) < allowed, kind


@pytest.mark.parametrize("length", [0, 1, 33, 511, 1030, 5000])
def test_every_term_counts_once(length, target):
    body = "a = ReduceSum(x, [0]); b = ReduceSum(x); t = Transpose(x); c = MatMul(t, x)"
    model = sessile.compile(parse_model("float[n, 40] x", "a b c", body), target)
    x = np.random.default_rng(0).integers(-3, 4, (length, 40)).astype(np.float32)
    for actual, exact in zip(model.run([x]), (x.sum(0), x.sum(), x.T @ x), strict=True):
        assert (actual == exact).all()


def test_an_infinite_sum_stays_infinite(target):
    body = "a = ReduceSum(x, [0]); b = ReduceSum(x); c = CumSum(x, [0]); d = Gemm<transA = 1>(x, x)"
    model = sessile.compile(parse_model("float[n, 40] x", "a b c d", body), target)
    x = np.ones((5000, 40), np.float32)
    x[0] = np.inf
    assert all(np.isposinf(each).all() for each in model.run([x]))


@pytest.mark.parametrize("body", ["y = ReduceProd(x, [0])", "y = ReduceProd(x)"])
@pytest.mark.parametrize("is_open", [False, True])
def test_many_factors_near_one(body, is_open, target):
    x = torch.full((LONG, 3), 1 + 1e-6)
    exact = x.double().prod(0) if "[0]" in body else x.double().prod()
    model = compile_for(x.shape, body, target, is_open)
    assert largest_error(model.run([x.numpy()])[0], exact) < 2e-5
