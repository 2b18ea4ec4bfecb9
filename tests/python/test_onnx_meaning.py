"""Where ONNX leaves room, operators mean what they do in ONNX Runtime."""

import itertools
import pickle

import numpy as np
import pytest
from onnx import helper

import sessile
from support import assert_same, interpret, make_model, parse_model, run_onnxruntime

MAPPINGS = "asymmetric half_pixel half_pixel_symmetric pytorch_half_pixel align_corners"
ROUNDINGS = "floor ceil round_prefer_floor round_prefer_ceil"


@pytest.mark.parametrize("mapping", MAPPINGS.split())
@pytest.mark.parametrize("rounding", ROUNDINGS.split())
def test_nearest_resize_picks_the_same_pixels(mapping, rounding):
    modes = {"coordinate_transformation_mode": mapping, "nearest_mode": rounding}
    nodes = [
        helper.make_node("Resize", ["x", "", "scales"], ["scaled"], **modes),
        helper.make_node("Resize", ["x", "", "", "sizes"], ["sized"], **modes),
    ]
    ports = {"x": ("f", [1, "n"]), "scales": ("f", [2]), "sizes": ("int64", [2])}
    source = make_model(nodes, ports, {"scaled": ("f", None), "sized": ("f", None)})
    model = sessile.compile(source)
    for length, scale in itertools.product(
        [6, 7, 9, 15, 26, 110], [1 / 3, 0.2, 0.7, 0.8, 1.6, 2.3]
    ):
        inputs = {
            "x": np.arange(length, dtype="f")[None],
            "scales": np.float32([1, scale]),
            "sizes": np.int64([1, length * scale + 1]),
        }
        assert_same(model.run(inputs), run_onnxruntime(source, inputs), 0, 0)


@pytest.mark.parametrize("operator", ["Div", "Mod", "Mod<fmod = 1>"])
def test_integer_division_by_zero_is_an_error(operator, target):
    source = parse_model("int32[n] a, int32[n] b", "y", f"y = {operator}(a, b)")
    model, good = sessile.compile(source, target), [np.int32([7, -7, 0]), np.int32([2, 2, -1])]
    for run in model.run, lambda inputs: interpret(source, inputs):
        with pytest.raises(sessile.Error, match="integer division by zero"):
            run([good[0], np.int32([1, 0, 1])])
    assert_same(model.run(good), interpret(source, good))


def series(model, count=3):
    return np.stack([model.run([np.full(4000, 0.5, "f")])[0] for _ in range(count)])


@pytest.mark.parametrize("operator", ["RandomNormalLike", "RandomUniformLike", "Bernoulli"])
def test_each_run_draws_anew_and_a_seed_repeats_the_series(operator, target):
    def compiled(settings):
        return sessile.compile(
            parse_model("float[n] x", "y", f"y = {operator}{settings}(x)"), target
        )

    seeded = compiled("<seed = 3.0>")
    first = series(seeded)
    for again in compiled("<seed = 3.0>"), pickle.loads(pickle.dumps(seeded)):
        assert (series(again) == first).all()
    others = [series(compiled(settings)) for settings in ("<seed = 4.0>", "", "")]
    correlations = np.corrcoef(np.concatenate([first, series(seeded), *others]))
    assert np.abs(correlations - np.eye(len(correlations))).max() < 0.1


def test_a_model_that_draws_can_be_tuned():
    from sessile._recipe import Recipe
    from sessile._source import read_model
    from sessile._tune.measurement import Bench, Job

    source = read_model(parse_model("float[9] x", "y", "y = RandomNormalLike(x)"))[1]
    bench = Bench(Job(Recipe(source), {"target": "cpu"}, "", "", [np.ones(9, "f")]))
    assert bench.trial({}).candidate
