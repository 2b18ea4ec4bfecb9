"""Kernels on PyTorch tensors, and their gradients against PyTorch's own."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import sessile
from test_tile import PRODUCT, UPSAMPLE


def convolution(stride, padding, dilation=1):
    def place(position, tap):
        return f"{stride} * {position} + {dilation} * {tap} - {padding}"

    def size(side, taps):
        return f"({side} + {2 * padding} - {dilation} * ({taps} - 1) - 1) / {stride} + 1"

    text = f"""function (X[N, C, H, W], K[D, C, I, J]) -> (Y) {{
        Y[n, d, y, x : N, D, {size("H", "I")}, {size("W", "J")}] =
            +(X[n, c, {place("y", "i")}, {place("x", "j")}] * K[d, c, i, j]); }}"""
    return text, lambda x, k: functional.conv2d(x, k, None, stride, padding, dilation)


def upsample(x, w):
    return functional.leaky_relu(
        functional.conv_transpose1d(x.mT, w.permute(1, 2, 0), stride=2).mT, 0.1
    )


CASES = {
    "product": (PRODUCT, torch.matmul, (33, 50), (50, 21)),
    "convolution": (*convolution(1, 1), (2, 64, 24, 22), (48, 64, 3, 3)),
    "strided": (*convolution(2, 1), (2, 5, 13, 12), (18, 5, 3, 4)),
    "dilated": (*convolution(3, 2, 2), (1, 17, 14, 12), (6, 17, 3, 2)),
    "upsample": (UPSAMPLE, upsample, (2, 9, 5), (3, 5, 4)),
    "pool": (
        """function (X[N, C, L]) -> (Y) {
             Y[n, c, x : N, C, (L + 1) / 2] = >(X[n, c, 2 * x + k - 1]), k < 3; }""",
        lambda x: functional.max_pool1d(x, 3, 2, 1),
        (2, 3, 11),
    ),
    "attention": (
        """function (Q[M, D], K[N, D], V[N, E]) -> (Y) {
             S[m, n : M, N] = +(Q[m, d] * K[n, d]);
             P = builtin_softmax(S / sqrt(D), M, N);
             Y[m, e : M, E] = +(P[m, n] * V[n, e]); }""",
        functional.scaled_dot_product_attention,
        (20, 16),
        (30, 16),
        (30, 8),
    ),
    "product of sums": (
        PRODUCT.replace("+(", "*(").replace("* B", "+ B"),
        lambda a, b: (a[:, :, None] + b).prod(1),
        (4, 5),
        (5, 3),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_agree_with_pytorch(name, target):
    text, reference, *shapes = CASES[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    actual, expected = sessile.kernel(text, target)(*inputs), reference(*inputs)
    cotangent = torch.randn_like(expected)
    own, other = (
        [each, *torch.autograd.grad(each, inputs, cotangent)] for each in (actual, expected)
    )
    for left, right in zip(own, other, strict=True):
        assert left.shape == right.shape
        assert (left - right).norm() < 1e-5 * right.norm()


def test_second_derivatives():
    kernel = sessile.kernel(
        """function (X[N], W[K]) -> (Y, S) {
             C[x : N] = +(X[x + k - 1] * W[k]); Y = tanh(C); S[] = *(W[k]); }"""
    )
    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in (5, 3)]
    assert torch.autograd.gradcheck(kernel, inputs)
    assert torch.autograd.gradgradcheck(kernel, inputs)


def test_only_some_arguments_are_tensors_or_need_gradients():
    kernel = sessile.kernel(
        "function (X, A, S, I) -> (Y, P) { Y = gather(X * A * S, I); P = X > 1; }"
    )
    x, array = torch.arange(3.0, requires_grad=True), np.float32([1, 2, 3])
    y, positive = kernel(x, array, 2.0, torch.tensor([2, 2, 0]))
    array[...] = 0
    y.sum().backward()
    assert (x.grad.tolist(), positive.tolist()) == ([2, 0, 12], [False, False, True])
    with torch.no_grad():
        assert not kernel(x, array, 2.0, torch.tensor([0]))[0].requires_grad


def test_bfloat16_and_strided_tensors():
    a = torch.randint(-3, 4, (8, 8)).bfloat16().requires_grad_()
    product = sessile.kernel(PRODUCT)(a, a.T)
    assert torch.equal(product, a @ a.T)
    assert torch.equal(*(torch.autograd.grad(each.sum(), a)[0] for each in (product, a @ a.T)))


def test_a_tensor_that_cannot_be_read_is_named():
    with pytest.raises(sessile.Error, match="'B' is on meta"):
        sessile.kernel(PRODUCT)(torch.ones(2, 2), torch.ones(2, 2, device="meta"))
