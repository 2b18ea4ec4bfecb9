"""Operators that need an algorithm of their own: their answers, and how their work grows."""

import numpy as np
import pytest

import sessile
from support import (
    assert_matches_differences,
    assert_same,
    interpret,
    parse_graph,
    relative_error,
    run_onnxruntime,
)

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def work(model, *inputs):
    model.run(list(inputs))
    report = model.report()
    moved = sum(kernel["flops"] + kernel["bytes"] for kernel in report["kernels"])
    return moved + report["workspace_bytes"] + report["weight_bytes"]


def expected_top(x, count, largest):
    """NaN is the largest, and ties go to the first."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    positions = np.argsort(-ranks if largest else ranks, -1, kind="stable")[..., :count]
    return [np.take_along_axis(x, positions, -1), positions]


def with_ties(kind, *shape):
    if kind == "int64":
        return random.integers(-3, 3, shape) * 2**40 + random.integers(0, 9, shape)
    x = np.round(normal(*shape), 1)
    x.flat[random.integers(0, x.size, 6)] = [np.nan, np.nan, np.inf, -np.inf, -0.0, 0.0]
    return x


@pytest.mark.parametrize(
    ("kind", "length", "count", "largest"),
    [
        ("float", 200, 5, 1),
        ("float", 5003, 20, 0),
        ("float", 700, 700, 1),
        ("int64", 1030, 600, 0),
        ("int64", 900, 3, 1),
    ],
)
def test_top_k(kind, length, count, largest, target):
    text = f"g ({kind}[3, {length}] x) => (y, z) {{ y, z = TopK<largest={largest}>(x, k) }}"
    source, x = parse_graph(text, k=[count]), with_ties(kind, 3, length)
    assert_same(sessile.compile(source, target).run([x]), expected_top(x, count, largest))


def test_top_k_with_open_sizes():
    fixed = sessile.compile(parse_graph("g (float[b, n] x) => (y, z) { y, z = TopK(x, k) }", k=[4]))
    given = parse_graph("g (float[b, n] x, int64[1] k) => (y, z) { y, z = TopK(x, k) }")
    model = sessile.compile(given)
    for rows, length in [(1, 4), (2, 33), (0, 9), (3, 256), (2, 257), (1, 9000)]:
        x = with_ties("float", 3, length)[:rows]
        assert_same(fixed.run([x]), expected_top(x, 4, True))
        for count in (0, 3, length):
            assert_same(model.run([x, np.array([count])]), expected_top(x, count, True))
    assert_same(interpret(given, [x[:, :300], np.array([9])]), expected_top(x[:, :300], 9, True))


def test_sorting_does_linear_work():
    def sorting(length):
        text = f"g (float[{length}] x) => (y) {{ y, z = TopK(x, k) }}"
        return work(sessile.compile(parse_graph(text, k=[length])), normal(length))

    assert sorting(64000) < 17 * sorting(4000)


def test_unique_rows():
    model = sessile.compile(
        parse_graph("g (float[n, 3] x) => (y, i, j, c) { y, i, j, c = Unique<axis=0>(x) }")
    )
    for count in (1, 30, 20000):
        x = np.round(normal(count, 3)) + 0.0
        assert_same(model.run([x]), np.unique(x, True, True, True, axis=0))


def complex_of(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def parts_of(z):
    return np.stack([z.real, z.imag], -1)


@pytest.mark.parametrize("length", [1, 12, 64, 97, 514, 1009, 4096])
def test_fourier_transforms(length):
    text = f"""g (float[2, {length}, 1] x, float[2, {length}, 2] z) => (half, back) {{
        half = DFT<onesided=1>(x) back = DFT<inverse=1>(z) }}"""
    x, z = normal(2, length, 1), normal(2, length, 2)
    half, back = sessile.compile(parse_graph(text)).run([x, z])
    assert relative_error(half, parts_of(np.fft.rfft(complex_of(x).astype(np.float64)))) < 1e-6
    assert relative_error(back, parts_of(np.fft.ifft(complex_of(z).astype(np.complex128)))) < 1e-6


def test_a_short_time_transform(target):
    source = parse_graph(
        "g (float[1, 900, 1] x) => (y) { y = STFT(x, k, w) }", k=160, w=normal(400)
    )
    feeds = {"x": normal(1, 900, 1)}
    assert (
        relative_error(sessile.compile(source, target).run(feeds)[0], interpret(source, feeds)[0])
        < 1e-6
    )


def test_a_fourier_transform_of_open_length():
    source = parse_graph("g (double[b, n, 2] x) => (y) { y = DFT(x) }")
    model = sessile.compile(source)
    for length in (1, 2, 7, 64, 65, 30000):
        x = normal(2, length, 2).astype(np.float64)
        assert relative_error(model.run([x])[0], parts_of(np.fft.fft(complex_of(x)))) < 1e-13


def test_a_fourier_transform_is_not_quadratic_and_has_a_gradient():
    def compiled(length, kind="float"):
        return sessile.compile(parse_graph(f"g ({kind}[1, {length}, 2] x) => (y) {{ y = DFT(x) }}"))

    short, long = (work(compiled(length), normal(1, length, 2)) for length in (1024, 65536))
    assert long < 150 * short
    assert_matches_differences(compiled(60, "double"), [random.normal(size=(1, 60, 2))], ["x"])


def boxes(*shape, side=100):
    corners = random.uniform(0, side, (*shape, 2))
    far = corners + random.uniform(0, 0.4 * side, (*shape, 2))
    return np.concatenate([corners, far], -1).astype(np.float32)


SUPPRESSION = """g (float[i, n, 4] b, float[i, c, n] s, int64[1] most, float[1] least) => (y) {
    y = NonMaxSuppression(b, s, most, overlap, least) }"""


def test_suppression():
    source = parse_graph(SUPPRESSION, overlap=np.float32([0.3]))
    model = sessile.compile(source)
    for images, classes, count in [(1, 1, 1), (2, 3, 40), (1, 5, 333), (1, 2, 0)]:
        scores = np.round(random.random((images, classes, count), np.float32) ** 3, 2)
        scores[:, 1:2] = 0
        for most, least in [(2**62, -1), (3, 0.5), (100, 0.1), (0, 0.1), (5, 2)]:
            feeds = {"b": boxes(images, count), "s": scores, "most": np.array([most])}
            feeds["least"] = np.float32([least])
            assert_same(model.run(feeds), run_onnxruntime(source, feeds))


def test_a_chain_of_boxes_that_each_suppress_the_next():
    lefts = np.arange(150, dtype=np.float32)
    chain = np.stack([0 * lefts, lefts, 0 * lefts + 1, lefts + 2], -1)
    model = sessile.compile(parse_graph(SUPPRESSION, overlap=np.float32([0.3])))
    (kept,) = model.run([chain[None], -lefts[None, None], np.array([999]), np.float32([-999])])
    assert kept[:, 2].tolist() == list(range(0, 150, 2))


def test_boxes_under_the_threshold_are_not_compared():
    model = sessile.compile(parse_graph(SUPPRESSION, overlap=np.float32([0.3])))
    scores = np.zeros((1, 80, 8400), np.float32)
    scores[0, 3, ::400] = 0.9
    assert (
        work(model, boxes(1, 8400), scores, np.array([99]), np.float32([0.5])) < 4 * scores.nbytes
    )


def alignment(kind, mode, ratio):
    return parse_graph(f"""g ({kind}[2, 5, h, w] x, {kind}[n, 4] r, int64[n] b) => (y) {{
        y = RoiAlign<output_height=3, output_width=2, spatial_scale=0.5, mode="{mode}",
                     sampling_ratio={ratio}>(x, r, b) }}""")


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_regions_are_aligned(mode, ratio):
    source = alignment("float", mode, ratio)
    model = sessile.compile(source)
    for count in (0, 1, 12):
        regions = boxes(count, side=40) - 4
        regions[1:2, 2:] = regions[1:2, :2]
        feeds = {"x": normal(2, 5, 17, 13), "r": regions, "b": random.integers(0, 2, count)}
        assert_same(model.run(feeds), run_onnxruntime(source, feeds))
    with pytest.raises(sessile.Error, match="out of range"):
        model.run({**feeds, "b": feeds["b"] + 2})


@pytest.mark.parametrize("ratio", [0, 2])
def test_the_gradient_of_aligned_regions(ratio):
    arrays = [random.normal(size=(2, 5, 9, 8)), boxes(4, side=14).astype(np.float64)]
    model = sessile.compile(alignment("double", "avg", ratio))
    assert_matches_differences(model, [*arrays, np.array([0, 1, 1, 0])], ["x"])


def test_one_large_region_takes_little_memory():
    model = sessile.compile(alignment("float", "avg", 0))
    regions, x = np.float32([[0, 0, 199, 199]] * 30), normal(2, 5, 100, 100)
    model.run([x, regions, np.zeros(30, np.int64)])
    assert model.report()["workspace_bytes"] < 2 * x.nbytes


def test_the_maximum_of_regions():
    source = parse_graph("""g (float[2, 5, 17, 13] x, float[n, 5] r) => (y) {
        y = MaxRoiPool<pooled_shape=[3, 2], spatial_scale=0.5>(x, r) }""")
    regions = np.concatenate([random.integers(0, 2, (20, 1)), boxes(20, side=40) - 4], 1)
    feeds = {"x": normal(2, 5, 17, 13), "r": np.round(regions).astype(np.float32)}
    assert_same(sessile.compile(source).run(feeds), run_onnxruntime(source, feeds))
