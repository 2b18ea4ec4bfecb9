"""Tensor Comprehensions."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import sessile
from support import assert_matches_differences, assert_same
from test_tile import normal

POOLED = """
def pooled(float(B, L) X, float(K) W) -> (Y, Z) {
    Y(b, i) +=! X(b, i + k) * W(k)  # A valid convolution.
    Z(b, i) max=! Y(b, 3 * i + r) where r in 0:3
}"""


def test_ranges_are_inferred_in_rounds(target):
    x, w = normal(2, 20), normal(4)
    y = sliding_window_view(x, 4, axis=1) @ w
    assert_same(sessile.kernel(POOLED, target)(x, w), [y, y[:, :15].reshape(2, 5, 3).max(2)])


def test_a_tensor_is_updated_by_later_statements():
    layer = sessile.kernel("""def layer(float(B, M) I, float(N, M) W, float(N) Bias) -> (O) {
        O(b, n) = Bias(n) where b in 0:B
        O(b, n) += I(b, m) * W(n, m)
        O(b, n) = fmax(O(b, n), 0)
    }""")
    x, w, bias = normal(30, 20), normal(40, 20), normal(40)
    assert_same([layer(x, w, bias)], [np.maximum(x @ w.T + bias, 0)])


def test_a_product_is_one_contraction():
    product = sessile.kernel(
        "def mm(float(M, K) A, float(K, N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }"
    )
    a, b = normal(50, 60), normal(60, 70)
    assert_same([product(a, b)], [a @ b])
    assert [kernel["name"] for kernel in product.report()["kernels"]] == ["contraction_0"]


def test_indirect_reads(target):
    text = "def bag(double(E, D) T, int32(B, L) I) -> (O) { O(b, d) +=! T(I(b, l), d) }"
    bag, table = sessile.kernel(text, target), normal(6, 3, dtype=np.float64)
    rows = np.int32([[0, 5, 5], [2, 1, 0]])
    assert_same([bag(table, rows)], [table[rows].sum(1)])
    assert_matches_differences(bag, [table, rows], ["T"])
    for shift in (-1, 1):
        with pytest.raises(sessile.Error, match="O in line 1"):
            bag(table, rows + shift)


def test_scalars_may_be_strides():
    strided = sessile.kernel("""def f(float(N) X, float(K) W, int32 s, float a) -> (Y) {
        Y(i) +=! a * X(s * i + k) * W(k) }""")
    x, w = normal(11), normal(3)
    for step in (1, 2, 3):
        assert_same([strided(x, w, step, 2)], [2 * sliding_window_view(x, 3)[::step] @ w])


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("O +=! X(i)", 15),
        ("O() *=! X(i)", 120),
        ("O(i) min=! X(i + j) where j in 1:3", [2, 3, 4]),
        ("O(i) = X(N - 1 - i)", [5, 4, 3, 2, 1]),
        ("O(i) = X(i / 2)", [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]),
        ("O(i) = X(i + 1) - X(i)", [1, 1, 1, 1]),
        ("O(i) = X((i + 1) % N) where i in 0:N", [2, 3, 4, 5, 1]),
        ("O(i) = i > 0 ? X(i - 1) : 0 where i in 0:N", [0, 1, 2, 3, 4]),
        ("O(i) +=! j <= i ? X(j) : 0 where i in 0:N", [1, 3, 6, 10, 15]),
        ("O(i) = X(i) O(i) = 0 where i in 1:3", [1, 0, 0, 4, 5]),
        ("O(i) = X(i); O(i) max= X(4 - i)", [5, 4, 3, 4, 5]),
        ("O(i) = float(i) * h where h = 0.5, exists X(i)", [0, 0.5, 1, 1.5, 2]),
        ("M max=! X(i) O(i) = X(i) == M && !(i < X.0 - 1)", [0, 0, 0, 0, 1]),
    ],
)
def test_statements(statements, expected):
    kernel = sessile.kernel(f"def f(float(N) X) -> (O) {{ {statements} }}")
    assert kernel(np.arange(1, 6, dtype=np.float32)).tolist() == expected


@pytest.mark.parametrize(
    ("statements", "cause", "place"),
    [
        ("O(i) +=! X(i + k)", "is unbounded", "i) +"),
        ("O(i) = X(i) + X(j)", "two assignments", "j"),
        ("O(i) += X(i)", "no values to update", "O(i"),
        ("O(i + 1) = X(i)", "plain indices", "+ 1"),
        ("O(i) = X(i + 1) where i in 0:N", "outside the range", "+ 1"),
        ("X(i) = 1 O(i) = X(i)", "already defined", "X(i) = 1"),
        ("O(i) = X", "unbounded", "i) ="),
        ("O(i) = Z(i) + X(i)", '"Z" is not a tensor', "Z"),
    ],
)
def test_errors(statements, cause, place):
    with pytest.raises(sessile.Error, match=cause) as raised:
        sessile.kernel(f"def f(float(N) X) -> (O) {{ {statements} }}")(normal(3))
    _, line, caret = str(raised.value).splitlines()
    assert line[caret.index("^") :].startswith(place)


def test_declared_types_are_checked():
    with pytest.raises(sessile.Error, match='"X" to be float32, found float64'):
        sessile.kernel(POOLED)(normal(2, 20, dtype=np.float64), normal(4))


def test_gradients(target):
    arrays = [normal(2, 20, dtype=np.float64), normal(4, dtype=np.float64)]
    assert_matches_differences(
        sessile.kernel(POOLED.replace("float", "double"), target), arrays, ["X", "W"], 2
    )
