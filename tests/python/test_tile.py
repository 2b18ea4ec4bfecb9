"""The Tile language, and calling a kernel."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import sessile
from support import assert_same, make_model, relative_error

PRODUCT = "function (A[M, L], B[L, N]) -> (C) { C[i, j : M, N] = +(A[i, k] * B[k, j]); }"
PADDED = "function (X[L], W[K]) -> (Y) { Y[x : L] = +(X[x + k - 1] * W[k]); }"
UPSAMPLE = """
function (X[N, L, CI], W[K, CI, CO]) -> (Y) {
    Up[n, 2 * x + k, co : N, 2 * L + K - 2, CO] = +(X[n, x, ci] * W[k, ci, co]);
    Y = Up < 0 ? Up / 10 : Up;
}"""


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def evaluate(expression, **arguments):
    return sessile.kernel(f"function ({', '.join(arguments)}) -> (O) {{ O = {expression}; }}")(
        **arguments
    )


def test_one_kernel_serves_many_shapes_and_types(target):
    product = sessile.kernel(PRODUCT, target)
    for rows, depth, dtype in [
        (3, 4, np.float32),
        (40, 1, np.float64),
        (5, 6, np.int32),
        (2, 0, np.float32),
        (0, 3, np.float32),
    ]:
        a, b = (3 * normal(rows, depth)).astype(dtype), (3 * normal(depth, 7)).astype(dtype)
        assert_same([product(a, b)], [a @ b])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_add_in_float32(dtype):
    a = np.ones((2, 4096), dtype)
    assert_same([sessile.kernel(PRODUCT)(a, a.T)], [np.full((2, 2), 4096, dtype)])


def test_a_transposed_convolution_does_only_the_work_that_counts(target):
    x, w = normal(2, 50, 16), normal(4, 16, 32)
    expected = np.zeros((2, 102, 32), np.float32)
    for tap in range(4):
        expected[:, tap : tap + 100 : 2] += x @ w[tap]
    upsample = sessile.kernel(UPSAMPLE, target)
    assert_same([upsample(x, w)], [np.where(expected < 0, expected / 10, expected)])
    useful = 2 * x.size * 4 * 32
    assert sum(kernel["flops"] for kernel in upsample.report()["kernels"]) < 1.15 * useful


def test_a_convolution_gets_the_kernels_of_its_onnx_version():
    x, w = normal(1, 64, 30, 30), normal(64, 64, 3, 3)
    nodes = [helper.make_node("Conv", ["x", "w"], ["c"]), helper.make_node("Relu", ["c"], ["y"])]
    model = sessile.compile(make_model(nodes, {"x": ("f", x.shape)}, {"y": ("f", None)}, {"w": w}))
    convolve = sessile.kernel(
        """function (X[N, C, H, W], K[D, C, I, J]) -> (Y) {
             S[n, d, y, x : N, D, H - I + 1, W - J + 1] = +(X[n, c, y + i, x + j] * K[d, c, i, j]);
             Y = relu(S); }""",
        constants={"K": w},
    )
    assert relative_error(convolve(x), model.run([x])[0]) < 1e-6
    own, other = (
        [(each["flops"], each["reason"]) for each in f.report()["kernels"]]
        for f in (convolve, model)
    )
    assert own == other


def test_a_transpose_is_virtual_and_products_fuse():
    chain = sessile.kernel("""function (X[K, M], A[K, L], B[L, N]) -> (Y) {
        T[m, k : M, K] = =(X[k, m]);
        H[m, l : M, L] = +(T[m, k] * A[k, l]);
        R = relu(H);
        Y[m, n : M, N] = +(R[m, l] * B[l, n]); }""")
    x, a, b = normal(16, 4096), normal(16, 32), normal(32, 16)
    assert relative_error(chain(x, a, b), np.maximum(x.T @ a, 0) @ b) < 1e-6
    assert (len(chain.report()["kernels"]), chain.report()["copies"]) == (1, [])


def test_a_skipped_tuple_is_not_a_zero(target):
    x = np.array([1, 2, 3], np.float32)
    padded = sessile.kernel(PADDED, target)
    assert padded(x, np.array([np.inf, 1, 1], np.float32)).tolist() == [3, np.inf, np.inf]
    assert padded(x, x).tolist() == [8, 14, 8]
    pool = sessile.kernel("function (X[L]) -> (Y) { Y[x : L] = >(X[2 * x + k]), k < 2; }", target)
    assert pool(-x).tolist() == [-1, -3, 0]


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("O[i : N] = +(X[i - k]), k < N;", [1, 3, 6, 10, 15]),
        ("O[i : N] = *(X[k]), i - k < N;", [1, 2, 6, 24, 120]),
        ("O[2i : 2 * N - 1] = =(X[i]);", [1, 0, 2, 0, 3, 0, 4, 0, 5]),
        ("O[i : N] = +(X[i / 2]);", [1, 0, 2, 0, 3]),
        ("O[i : N / 2] = <(X[N / 2 * i + j]), j < N / 2;", [1, 3]),
        ("O[i : N] = =(X[N - 1 - i]), i < 2 default X;", [5, 4, 3, 4, 5]),
        ("[[pid(sum)]] O[] = +(X[i]) no_defract;", 15),
        ("O[i, i : 2, 2] = =(X[i]);", [[1, 0], [0, 2]]),
        ("S[] = +(X[i]); O = S / N;", 3),
        ("H = N / 2; O[i : H] = =(X[i + H]);", [3, 4]),
        ("M[] = >(X[i]); I = index(X, 0); O[] = >(X[i] == M[] ? I[i]);", 4),
        ("O = shape(X);", [5]),
        ("O = reshape(X, 1, N);", [[1, 2, 3, 4, 5]]),
        ("O = gather(X, as_int(X, 32));", [2, 3, 4, 5, 5]),
        ("O = scatter(X, as_int(X / 2, 32), X);", [1, 5, 9, 0, 0]),
        ("O = X;", [1, 2, 3, 4, 5]),
    ],
)
def test_statements(statements, expected):
    kernel = sessile.kernel(f"function (X[N]) -> (O) {{ {statements} }}")
    assert kernel(np.arange(1, 6, dtype=np.float32)).tolist() == expected


@pytest.mark.parametrize(
    "name",
    [
        "abs",
        "exp",
        "log",
        "sqrt",
        "floor",
        "ceil",
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "atanh",
    ],
)
def test_functions(name):
    x = np.linspace(0.01 if name in ("log", "sqrt") else -0.99, 0.99, 37, dtype=np.float32)
    assert_same([evaluate(f"{name}(X)", X=x)], [getattr(np, name)(x)], 1e-5, 1e-6)


def test_other_functions():
    x, y = 3 * normal(4, 5), normal(5)
    softmax = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    for expression, expected in {
        "min(X, Y) + max(X, 0) * relu(Y)": np.minimum(x, y) + np.maximum(x, 0) * np.maximum(y, 0),
        "sigmoid(X) + pow(abs(X), Y)": 1 / (1 + np.exp(-x)) + np.abs(x) ** y,
        "builtin_softmax(X + 500, 4, 5)": softmax,
        "builtin_logsoftmax(X, 4, 5)": np.log(softmax),
        "as_float(as_int(X, 8), 64)": np.trunc(x).astype(np.float64),
        "as_uint(X > 0, 16)": (x > 0).astype(np.uint16),
        "atan2(X, Y)": np.arctan2(x, y),
    }.items():
        assert_same([evaluate(expression, X=x, Y=y)], [expected])
    assert evaluate("round(X)", X=np.float32([0.5, 1.5, 2.5, -0.5])).tolist() == [1, 2, 3, -1]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("X ^ 1 | 2", 7 ^ (1 | 2)),
        ("X | 8 & 1", 7),
        ("X & 6 == 6", 1),
        ("X << 1 + 1", 28),
        ("1 < X >> 1", True),
        ("-X / 2", -3),
        ("~X * 2 - 3 - 1", -20),
        ("X > 8 ? 1 : X > 5 ? 2 : 3", 2),
        ("X / 2.0", 3.5),
    ],
)
def test_precedence(expression, expected):
    assert evaluate(expression, X=np.array(7, np.int32)) == expected


def test_python_numbers_take_the_precision_of_the_arrays():
    x = normal(3, dtype=np.float64)
    assert_same([evaluate("X * S + 0.1", X=x, S=0.3)], [x * 0.3 + 0.1], 1e-15, 1e-15)
    assert evaluate("X * S", X=x.astype(np.float16), S=2).dtype == np.float16
    head = sessile.kernel("function (X[N], C) -> (O) { O[i : C] = =(X[i]); }")
    assert [len(head(x, count)) for count in (1, 2, np.int64(3))] == [1, 2, 3]


def test_arguments_may_be_named_strided_or_lists():
    product, a = sessile.kernel(PRODUCT), normal(4, 4)
    assert (product.input_names, product.output_names) == (["A", "B"], ["C"])
    assert_same([product(B=a.T, A=a[::-1].astype(">f4"))], [a[::-1] @ a.T])
    assert product([[1, 2]], [[3], [4]]).tolist() == [[11]]
    assert_same([pickle.loads(pickle.dumps(product))(a, a)], [a @ a])


def test_several_outputs_are_a_tuple_of_separate_arrays():
    x = normal(3)
    first, second, third = sessile.kernel("function (X) -> (A, B, X) { A = -X; B = A; }")(x)
    first += 1
    assert_same([second, third], [-x, x])
    assert not np.shares_memory(third, x)


def test_constants_are_copied():
    a, b = normal(3, 4), normal(4, 5)
    product, expected = sessile.kernel(PRODUCT, constants={"B": b}), a @ b
    b[...] = 0
    assert_same([product(a)], [expected])


def test_threads_share_a_kernel():
    product = sessile.kernel(PRODUCT)
    squares = [normal(size % 5 + 1, size % 5 + 1) for size in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(pool.map(product, squares, squares), [a @ a for a in squares])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + UPSAMPLE.replace("\n", "\r\n"),
        UPSAMPLE.replace("\n", " # größer\r"),
        UPSAMPLE.replace(" ", "\t").replace(";", "; // a note"),
        UPSAMPLE.replace(" ", "\u00a0").replace(",", "/* , */,"),
        "".join(UPSAMPLE.split()),
    ],
)
def test_text_as_editors_save_it(text):
    x, w = normal(1, 3, 2), normal(3, 2, 2)
    np.testing.assert_array_equal(sessile.kernel(text)(x, w), sessile.kernel(UPSAMPLE)(x, w))


def test_an_error_shows_its_line_with_a_caret():
    with pytest.raises(sessile.Error) as raised:
        sessile.kernel("# Product\r\n" + PRODUCT.replace("{", "{\r\n"))(normal(2, 3), normal(4, 5))
    assert str(raised.value).splitlines() == [
        'line 2, column 22: sizes disagree: L is 3 in "A", but axis 0 of "B" has 4',
        "  function (A[M, L], B[L, N]) -> (C) {",
        "                       ^",
    ]


@pytest.mark.parametrize(
    ("statements", "cause", "place"),
    [
        ("O[i : N] = +(X[i + j - k]);", "is unbounded", "j - k"),
        ("O[i : N] = =(X[i + j]), j < 2;", "two assignments to one element", "O[i"),
        ("O[i : N] = +(X[i * i]);", "must be affine", "* i"),
        ("O[i : N] = +(X[i, i]);", "expected 1 indices", "X[i, i"),
        ("O[i : N - 9] = +(X[i]);", "at least 0", "- 9"),
        ("O[i : N / 0] = +(X[i]);", "division by zero", "/ 0"),
        ("O[i : X] = +(X[i]);", "follows from sizes", "X]"),
        ("O[i, j : N] = +(X[i]);", "a size for each", "] ="),
        ("O[i : N] = -(X[i]);", "an aggregation", "-("),
        ("O[i, j : 99999999, 99999999] = +(X[i]);", "limit", "O[i"),
        ("O = X; O = X + 1;", "cannot be assigned again", "O = X +"),
        ("O = Z;", '"Z" is not defined', "Z"),
        ("O = frob(X);", "frob", "frob"),
        ("O = exp(X, X);", "expected 1 arguments", "exp"),
        ("O = 2X;", "expected an operator", "X;"),
        ("O = X + reshape(X, 2);", "cannot reshape", "reshape"),
        ("T[i : 2] = +(X[i]); O = X + T;", "broadcast", "+ T"),
        ("O = X $ 1;", "not part of the language", "$"),
        ("O = X", 'expected ";"', "}"),
        ("P = X;", "never assigned", "O)"),
    ],
)
def test_errors(statements, cause, place):
    with pytest.raises(sessile.Error, match=cause) as raised:
        sessile.kernel(f"function (X[N]) -> (O) {{ {statements} }}")(normal(3))
    _, line, caret = str(raised.value).splitlines()
    assert line[caret.index("^") :].startswith(place)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda f: f(normal(2, 2)), "takes 2 arguments"),
        (lambda f: f(normal(2, 2), A=1), "takes 2 arguments"),
        (lambda f: f(normal(2), normal(2, 2)), "rank 2"),
        (lambda f: f(None, normal(2, 2)), "array of numbers"),
        (lambda f: f(np.ones((2, 2), complex), normal(2, 2)), "complex128"),
        (lambda f: f.report(), "before its first call"),
        (lambda _: sessile.kernel(b""), "must be a string"),
        (lambda _: sessile.kernel(""), 'expected "function"'),
        (lambda _: sessile.kernel(PRODUCT, "tpu"), "tpu"),
        (lambda _: sessile.kernel(PRODUCT, constants={"Z": 1}), "unknown constant 'Z'"),
        (lambda _: sessile.kernel(PRODUCT, tune="yes"), "tune must be"),
        (lambda _: evaluate("(" * 100_000 + "X", X=1), "deeper than the limit"),
        (lambda _: evaluate("X" + "+X" * 100_000, X=1), "deeper than the limit"),
        (lambda _: sessile.kernel(" " * 5_000_000), "above the limit"),
    ],
)
def test_bad_calls(call, cause):
    with pytest.raises(sessile.Error, match=cause):
        call(sessile.kernel(PRODUCT))


def test_thousands_of_statements():
    statements = "".join(f"T{step + 1} = T{step} + 1;" for step in range(3000))
    assert (
        sessile.kernel(f"function (T0) -> (T3000) {{ {statements} }}")(np.zeros(2)).tolist()
        == [3000] * 2
    )


def test_binary_cross_entropy_and_its_gradient():
    f = sessile.kernel("function (P[N], T[N]) -> (R) { R = builtin_binary_crossentropy(P, T, N); }")
    p, t = np.float32([0.25, 0.25, 1e-9]), np.float32([1, 0, 0])
    assert_same([f(p, t)], [np.float32([-np.log(0.25), -np.log(0.75), 1e-9])], atol=0)
    assert_same([sessile.grad(f, "P")(p, t, np.ones_like(p))], [np.float32([-4, 4 / 3, 1])])


def test_a_reversed_gradient_leaves_the_values():
    f = sessile.kernel("function (X, C) -> (Y) { Y = reverse_grad(X, C); }")
    x = np.float32([1, -2e38, np.inf, np.nan])
    for factor in (0.0, 2.0):
        assert_same([f(x, factor)], [x], 0, 0)
        assert_same(
            [sessile.grad(f, "X")(x[:2], factor, x[:1] + x[:2] * 0)], [np.float32([-factor] * 2)]
        )


def test_random_numbers_are_those_of_taus88(target):
    text = """function (S) -> (Next, V) {
        T = prng_step(S, 2, 5); Next = prng_state(T); V = prng_value(T); }"""
    state = np.random.default_rng(0).integers(1 << 8, 1 << 32, (3, 4), np.uint32)
    expected, numbers = state.copy(), []
    for position in range(10):
        a, b, c = expected[:, position % 4 :][:, :1]
        a[:] = ((a & 0xFFFFFFFE) << 12) ^ (((a << 13) ^ a) >> 19)
        b[:] = ((b & 0xFFFFFFF8) << 4) ^ (((b << 2) ^ b) >> 25)
        c[:] = ((c & 0xFFFFFFF0) << 17) ^ (((c << 3) ^ c) >> 11)
        numbers.append((a ^ b ^ c) / 2**32)
    assert_same(sessile.kernel(text, target)(state), [expected, np.float32(numbers).reshape(2, 5)])
    with pytest.raises(sessile.Error, match="takes the result of prng_step"):
        sessile.kernel("function (S) -> (V) { V = prng_value(S); }")(state)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("+(I[b, k]), i - k < N", lambda x: np.cumsum(x, 1)),
        ("+(I[b, i - k]), k < N", lambda x: np.cumsum(x, 1)),
        ("+(I[b, k]), i - k - 1 < N", lambda x: np.cumsum(x, 1) - x),
        ("+(I[b, i + k]), k < N", lambda x: np.cumsum(x[:, ::-1], 1)[:, ::-1]),
    ],
)
def test_a_cumulative_sum_does_linear_work(terms, expected):
    f = sessile.kernel(f"function (I[B, N]) -> (O) {{ O[b, i : B, N] = {terms}; }}")
    x = np.round(normal(3, 5000) * 9)
    assert_same([f(x)], [expected(x)], 0, 0)
    assert sum(kernel["flops"] for kernel in f.report()["kernels"]) < 10 * x.size


def test_a_schedule_sets_knobs():
    text = "function (A[M, L], B[L, N]) -> (C) { C[i, j : M, N] = +(A[i, k] * B[k, j]); }"
    f, a, b = sessile.kernel(text, schedule={"tile_rows": 3}), normal(70, 90), normal(90, 100)
    assert relative_error(f(a, b), a @ b) < 1e-6
    (knobs,) = f.report()["kernels"][-1]["schedules"].values()
    assert knobs["tile_rows"] == 3
    for schedule, cause in [({"rows": 3}, "unknown knob"), ({"tile_rows": 0.5}, "whole number")]:
        with pytest.raises(sessile.Error, match=cause):
            sessile.kernel(text, schedule=schedule)
