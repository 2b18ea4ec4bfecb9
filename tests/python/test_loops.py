"""Loops as exporters write them: over sequences, without a trip count, recurrent and random."""

import numpy as np
import pytest

import sessile
from support import (
    assert_matches_differences,
    assert_same,
    interpret,
    parse_graph,
    run_onnxruntime,
)

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def test_only_the_body_has_a_condition():
    source = parse_graph(
        """g (float x) => (y) { y = Loop("", "", x) <body = b (int64 i, bool go, v) => (more, w) {
            w = Add(v, v) more = Less(w, ten) }> }""",
        ten=np.float32(10),
    )
    assert sessile.compile(source).run([np.array(1, np.float32)])[0] == 16


@pytest.mark.parametrize("rows", ["3", "n"])
@pytest.mark.parametrize("start", ["SequenceEmpty<dtype=1>()", "SequenceConstruct(first)"])
def test_a_loop_grows_a_sequence(rows, start):
    source = parse_graph(
        f"""g (float[{rows}, 2] x) => (joined, stacked, length, last, sums) {{
        empty = {start}
        shape = Shape<end=1>(x)
        all, count, sums = Loop("", yes, empty, zero) <body = b (int64 trip, bool go,
            seq(float[1, 2]) s, int64[1] i) => (bool more, seq(float[1, 2]) t, int64[1] j, sum) {{
            row = Gather(x, i) t = SequenceInsert(s, row) j = Add(i, one) more = Less(j, shape)
            sum = ReduceSum(row) }}>
        joined = ConcatFromSequence<axis=1>(all)
        stacked = ConcatFromSequence<axis=-1, new_axis=1>(all)
        length = SequenceLength(all)
        last = SequenceAt(all, end) }}""",
        yes=True,
        zero=[0],
        one=[1],
        end=-1,
        first=normal(1, 2),
    )
    model = sessile.compile(source)
    for count in [3] if rows == "3" else [1, 6]:
        feeds = {"x": normal(count, 2)}
        assert_same(model.run(feeds), run_onnxruntime(source, feeds))


@pytest.mark.parametrize("columns", ["4", "n"])
def test_a_loop_reads_a_sequence(columns):
    source = parse_graph(
        f"""g (float[2, {columns}] x) => (y) {{
        parts = SplitToSequence<axis=1, keepdims=0>(x)
        length = SequenceLength(parts)
        y = Loop(length, yes, zeros) <body = b (int64 i, bool go, float[2] s) => (more, t) {{
            part = SequenceAt(parts, i) u = Add(s, part) t = Tanh(u) more = Identity(go) }}> }}""",
        yes=True,
        zeros=np.zeros(2, np.float32),
    )
    feeds = {"x": normal(2, 4)}
    assert_same(sessile.compile(source).run(feeds), run_onnxruntime(source, feeds))


def test_a_sequence_that_a_run_must_read_as_it_grows_is_refused():
    source = parse_graph(
        """g (int64 n) => (y) { empty = SequenceEmpty<dtype=7>()
        all = Loop(n, yes, empty) <body = b (int64 i, bool go, s) => (more, t) {
            length = SequenceLength(s) t = SequenceInsert(s, length) more = Identity(go) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(all) }""",
        yes=True,
    )
    with pytest.raises(sessile.Error, match="only a run knows"):
        sessile.compile(source)


@pytest.mark.parametrize(
    ("names", "alphas", "betas"),
    [
        ("HardSigmoid Softsign ScaledTanh Sigmoid Affine Elu", [0.3, 2, 0.4, 0.7], [0.4, 0.6, 0.1]),
        ("sigmoid LeakyRelu Softplus HardSigmoid ThresholdedRelu tanh", [0.2, 0.3, 0.1], [0.5]),
    ],
)
def test_recurrent_activations(names, alphas, betas):
    listed = ", ".join(f'"{name}"' for name in names.split())
    source = parse_graph(
        f"""g (float[4, 2, 3] x) => (y) {{ y = LSTM<hidden_size=5, direction="bidirectional",
            activations=[{listed}], activation_alpha={list(map(float, alphas))},
            activation_beta={betas}>(x, w, r) }}""",
        w=normal(2, 20, 3) / 2,
        r=normal(2, 20, 5) / 2,
    )
    feeds = {"x": normal(4, 2, 3)}
    assert_same(sessile.compile(source).run(feeds), run_onnxruntime(source, feeds))


def test_classes_are_drawn_by_their_scores():
    source = parse_graph("g (float[2, 5] x) => (y) { y = Multinomial<sample_size=20000>(x) }")
    chances = np.float32([[0, 0.1, 0, 0.9, 0], [0.25, 0.25, 0.4, 0, 0.1]])
    with np.errstate(divide="ignore"):
        (drawn,) = sessile.compile(source).run([np.log(chances) + 300])
    shares = np.array([np.bincount(row, minlength=5) for row in drawn]) / 20000
    assert drawn.dtype == np.int32
    assert np.array_equal(shares == 0, chances == 0)
    np.testing.assert_allclose(shares, chances, atol=0.03)


def drawing(seed):
    return parse_graph(
        f"""g (float[50] x, bool wanted) => (y, all) {{
        y, all = Loop(three, "", x) <body = b (int64 i, bool go, v) => (more, w, drawn) {{
            drawn = If(wanted) <
                then_branch = t () => (r) {{ r = RandomUniformLike{seed}(x) }},
                else_branch = e () => (r) {{ r = Identity(x) }}>
            w = Mul(v, drawn) more = Identity(go) }}> }}""",
        three=3,
    )


def test_each_trip_and_run_draws_anew_and_a_seed_repeats_the_series():
    def series(seed):
        model = sessile.compile(drawing(seed))
        return np.stack([model.run([normal(50), np.array(True)])[1] for _ in range(2)])

    seeded = series("<seed=1.0>")
    assert len(np.unique(seeded.reshape(6, 50), axis=0)) == 6
    assert np.array_equal(seeded, series("<seed=1.0>"))
    assert not np.array_equal(series(""), series(""))


def test_a_gradient_sees_the_draws_of_its_loop():
    arguments = [np.ones(50, np.float32), np.array(True)]
    model = sessile.compile(drawing("<seed=1.0>"))
    y, drawn = model.run(arguments)
    assert_same([sessile.grad(model, "x")(*arguments, np.ones_like(y), 0 * drawn)], [y])


def update(source, result, value):
    return (
        f"at{result} = Unsqueeze(i, zero) {result} = ScatterElements({source}, at{result}, {value})"
    )


def inner(source, result):
    return f"""{result} = Loop(two, "", {source}) <body = b (int64 j, bool g, a) => (m, c) {{
        k = Add(i, j) at = Unsqueeze(k, zero) c = ScatterElements<reduction="add">(a, at, ones)
        m = Identity(g) }}>"""


def sometimes(source, result):
    return f"""parity = Mod(i, two) is_odd = Cast<to=9>(parity) {result} = If(is_odd) <
        then_branch = t () => (r) {{ {update(source, "r", "ones")} }},
        else_branch = e () => (q) {{ q = Identity({source}) }}>"""


def nested(body):
    return parse_graph(
        f"""g (float[n] x) => (y, z) {{
        y = Loop(five, "", x) <body = b (int64 i, bool go, v) => (more, w) {{
            {body} more = Identity(go) }}>
        z = Neg(x) }}""",
        zero=[0],
        two=2,
        five=5,
        ones=np.ones(1, np.float32),
    )


@pytest.mark.parametrize(
    "body",
    [
        inner("v", "w"),
        sometimes("v", "w"),
        update("v", "s", "ones") + inner("s", "t") + sometimes("t", "u") + update("u", "w", "ones"),
    ],
    ids=["loop", "branch", "all"],
)
def test_nested_updates_stay_in_place(body, target):
    source, x = nested(body), normal(4000)
    model, given = sessile.compile(source, target), x.copy()
    for _ in range(2):
        assert_same(model.run([given]), interpret(source, [x]))
    assert np.array_equal(given, x)
    # One copy gives the result of the outermost loop to the caller.
    assert sum(copy["bytes"] for copy in model.report()["copies"]) < 2.1 * x.nbytes


@pytest.mark.parametrize(
    "body",
    [
        inner("v", "t") + "w = Add(t, v)",
        sometimes("v", "t") + inner("v", "u") + "w = Mul(t, u)",
        inner("x", "t") + "w = Add(t, v)",
        inner("v", "t") + update("t", "u", "ones") + "w = Add(t, u)",
    ],
    ids=["argument", "both", "invariant", "result"],
)
def test_what_is_read_later_is_not_overwritten(body, target):
    source, x = nested(body), normal(40)
    assert_same(sessile.compile(source, target).run([x]), interpret(source, [x]))


def test_a_trip_of_a_gradient_touches_only_its_own_rows():
    def gradient(length):
        source = parse_graph(
            f"""g (double[{length}, 4] x, double[4] s) => (y) {{ z, y = Scan<num_scan_inputs=1,
            body = b (a, r) => (c, o) {{ u = Mul(a, r) c = Cos(u) o = Add(c, r) }}>(s, x) }}"""
        )
        return sessile.compile(source), [random.normal(size=shape) for shape in ((length, 4), 4)]

    assert_matches_differences(*gradient(5), ["x", "s"])
    model, (x, s) = gradient(5000)
    backward = sessile.grad(model, "x")
    backward(x, s, x)
    # The report counts one trip.
    assert sum(kernel["flops"] for kernel in backward.report()["kernels"]) < x.size / 10


def filling_a_table(rows, indices):
    """Each trip reads the row before its own, and writes at these offsets from its own."""
    return parse_graph(
        f"""g (double[{rows}, 4] x, double[4] w) => (y) {{
        y = Loop(trips, "", x) <body = b (int64 i, bool go, table) => (go, next) {{
            before = Gather(table, i) mixed = Mul(before, w) row = Tanh(mixed)
            rows = Mul(row, factors) places = Add(i, offsets)
            next = ScatterND(table, places, rows) }}> }}""",
        trips=np.int64(rows - 2),
        offsets=np.array(indices)[:, None],
        factors=1.0 + np.arange(len(indices))[:, None],
    )


@pytest.mark.parametrize("indices", [[1], [1, 2]])
def test_the_gradient_of_a_loop_that_updates_a_table(indices):
    model = sessile.compile(filling_a_table(12, indices))
    assert_matches_differences(model, [random.normal(size=(12, 4)), np.ones(4)], ["x", "w"], 2)


def test_the_gradient_of_such_a_loop_does_not_grow_with_the_table():
    costs = []
    for rows in (100, 10000):
        gradient = sessile.grad(sessile.compile(filling_a_table(rows, [1])), ["x", "w"])
        gradient(np.ones((rows, 4)), np.ones(4), np.ones((rows, 4)))
        kernels = gradient.report()["kernels"]
        costs.append(sum(each["bytes"] for each in kernels if each["origins"] != ['output "dx"']))
    assert costs[0] == costs[1]
