"""Saved models: from Python, from the command line, and from C."""

import filecmp
import os
import pickle
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import accelerator_models
import sessile
from hazards import CASES
from sessile import _native
from sessile._cli import main
from sessile._model import compile_graph
from sessile.isa.accelerators import gemmini
from support import ROOT, SMALL_NETWORK, assert_same, make_model, parse_model

IMAGE = np.full((1, 3, 32, 32), 0.5, np.float32)
FIXTURE = ROOT / "tests/data/model_version_1.sessile"


def every_primitive():
    """What the fixture was saved from."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        test (float[n, 4] x, int64[2] rows, bool flag, int64 trips) => (float[] y, int64[] z) {
            w = Constant<value = float[4, 2] {1, 2, 3, 4, 5, 6, 7, 8}>()
            axis = Constant<value = int64 {0}>()
            p = MatMul(x, w)
            c = CumSum(p, axis)
            g = Gather(c, rows)
            two = Constant<value = int64[2] {2, 2}>()
            i = Expand(rows, two)
            j = Transpose(i)
            u = ScatterElements<reduction = "add">(c, j, g)
            b = If(flag) <then_branch = t () => (float[] r) { r = Neg(u) },
                          else_branch = e () => (float[] r) { r = Concat<axis = 0>(u, u) }>
            y = Loop(trips, , b) <body = l (int64 k, bool go, float[] v) => (bool on, float[] sum) {
                on = Identity(go)
                sum = Add(v, v) }>
            z = NonZero(p)
        }""")
    x = np.float32([[1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]])
    y = 4 * np.float32([[2, 4], [1, 2], [16, 20]])
    inputs = [x, np.array([2, 0]), np.array(False), np.array(2)]
    return model, inputs, [np.vstack([y, y]), np.array([[0, 0, 2, 2], [0, 1, 0, 1]])]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "network.sessile"
    model = sessile.compile(SMALL_NETWORK)
    model.save(path)
    return path, model.run([IMAGE])


@pytest.mark.parametrize("name", CASES)
def test_models_are_the_same_after_saving_and_pickling(name, tmp_path):
    model, feeds, *_ = CASES[name]()
    compiled = sessile.compile(model)
    compiled.save(tmp_path / "model")
    for copy in (sessile.load(tmp_path / "model"), pickle.loads(pickle.dumps(compiled))):
        assert (copy.input_names, copy.output_names) == (
            compiled.input_names,
            compiled.output_names,
        )
        assert_same(copy.run(feeds), compiled.run(feeds), 0, 0)
        assert copy.report()["compiled_kernels"] == 0


def test_the_first_format_opens_by_its_code_and_by_its_graph():
    model, inputs, expected = every_primitive()
    assert_same(sessile.compile(model).run(inputs), expected, 0, 0)
    assert_same(sessile.load(FIXTURE).run(inputs), expected, 0, 0)
    file = _native.SavedModel.open(os.fsencode(FIXTURE))
    assert_same(compile_graph(file.graph()).run(inputs), expected, 0, 0)


@pytest.mark.parametrize("variant", _native.runnable_cpu_variants())
def test_code_of_every_variant_loads_with_its_calls_of_the_c_library(variant, tmp_path):
    source = parse_model(
        "double[7] x, float[9, 8] a", "y z", "y = Sin(x); r = Round(a); z = MatMul(r, w)", w=(8, 5)
    )
    inputs = [np.arange(7.0), np.arange(72, dtype=np.float32).reshape(9, 8) / 3]
    model = sessile.compile(source)
    model._contents.choices["cpu_variant"] = variant
    model.save(tmp_path / "model")
    loaded = sessile.load(tmp_path / "model", threads=1)
    assert (loaded.report()["variant"], loaded.report()["threads"]) == (variant, 1)
    assert_same(loaded.run(inputs), model.run(inputs))


def test_any_damage_is_found(network, tmp_path):
    contents, path = network[0].read_bytes(), tmp_path / "damaged"
    places = [*range(300), *range(300, len(contents), len(contents) // 200), len(contents) - 1]
    damaged = [contents[:place] for place in places[::7]] + [contents + b"\0"]
    damaged += [
        contents[:place] + bytes([contents[place] ^ 4]) + contents[place + 1 :] for place in places
    ]
    for each in [*damaged, contents.replace(b"\r\n", b"\n")]:
        path.write_bytes(each)
        with pytest.raises(sessile.Error, match=r"damaged (is|has) "):
            sessile.load(path)
    path.write_bytes(contents[:12] + b"\3" + contents[13:])
    with pytest.raises(sessile.Error, match="format version 3"):
        sessile.load(path)
    with pytest.raises(sessile.Error, match="not a saved model"):
        sessile.load(SMALL_NETWORK)
    with pytest.raises(sessile.Error, match=r"which `sessile\.load` opens"):
        sessile.compile(network[0])


def test_large_weights_are_stored_once_and_checked_before_their_first_use(tmp_path):
    source = parse_model("float[2, 3000] x", "y", "y = MatMul(x, w)", w=(3000, 3000))
    path, inputs = tmp_path / "large", [np.ones((2, 3000), np.float32)]
    model = sessile.compile(source)
    model.save(path)
    assert path.stat().st_size < 1.01 * 4 * 3000**2
    assert_same(sessile.load(path).run(inputs), model.run(inputs), 0, 0)
    with path.open("r+b") as file:
        file.seek(20_000_000)
        file.write(b"fault")
    loaded = sessile.load(path)
    for _ in range(2):
        with pytest.raises(sessile.Error, match="checksum of its section 'weights'"):
            loaded.run(inputs)


def test_a_model_outlives_its_files_and_can_replace_its_own(network, tmp_path):
    source, path = tmp_path / "model.onnx", tmp_path / "näme with spaces"
    source.write_bytes(SMALL_NETWORK.read_bytes())
    model = sessile.compile(source)
    source.unlink()
    model.save(str(path))
    loaded = sessile.load(path)
    loaded.save(path)
    assert path.read_bytes() == network[0].read_bytes()
    path.unlink()
    assert_same(pickle.loads(pickle.dumps(loaded)).run([IMAGE]), network[1], 0, 0)
    source.write_bytes(b"another")
    with pytest.raises(sessile.Error, match="has changed"):
        model.save(path)
    assert [each.name for each in tmp_path.iterdir()] == ["model.onnx"]


def test_options_small_types_and_other_targets_are_kept(target):
    source = make_model(
        [
            helper.make_node("ScatterND", ["cache", "at", "row"], ["y"]),
            helper.make_node("Cast", ["row"], ["z"], to=22),
        ],
        {"cache": (np.float32, [4, 3]), "at": (np.int64, [1, 1]), "row": (np.float32, [1, 3])},
        {"y": (np.float32, [4, 3]), "z": (ml_dtypes.int4, [1, 3])},
    )
    model = pickle.loads(pickle.dumps(sessile.compile(source, target, threads=1, donate=["cache"])))
    cache = np.zeros((4, 3), np.float32)
    y, z = model.run([cache, np.array([[2]]), np.float32([[-3, 0, 7]])])
    assert y is cache
    assert (z.dtype, z.tolist(), cache[2].tolist()) == (ml_dtypes.int4, [[-3, 0, 7]], [-3, 0, 7])
    assert (model.report()["target"], model.report()["threads"]) == (target, 1)


def test_an_accelerators_description_is_kept():
    model = pickle.loads(
        pickle.dumps(sessile.compile(accelerator_models.product(2, 3, 2), gemmini(4)))
    )
    assert (
        model.run([np.ones((2, 3), np.int8), np.ones((3, 2), np.int8)])[0].tolist() == [[3, 3]] * 2
    )
    assert model.report()["accelerator"]["calls"]["compute"] == 1


def test_a_description_from_before_engines_opens():
    unit = gemmini(4)
    del unit._parts["approximations"]
    for instruction in unit._parts["instructions"]:
        del instruction["engine"], instruction["ideal"]
    model = pickle.loads(pickle.dumps(sessile.compile(accelerator_models.product(2, 3, 2), unit)))
    counts = model.report()["accelerator"]
    assert counts["engines"] == {"default": counts["cycles"]}


def test_the_command_saves_whole_or_not_at_all(network, tmp_path):
    def sessile_command(*arguments, prefix=()):
        command = [*prefix, sys.executable, "-m", "sessile", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert sessile_command("compile", SMALL_NETWORK, "-o", "model.sessile").returncode == 0
    assert "probabilities" in sessile_command("run", "model.sessile").stdout
    failed = sessile_command(
        "compile", SMALL_NETWORK, "-o", "model.sessile", prefix=["prlimit", "--fsize=30000"]
    )
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "cannot write model.sessile" in failed.stderr
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [network[0].read_bytes()]


def test_the_command_knows_a_saved_model_under_any_name(network, tmp_path, capsys):
    assert main(["run", str(shutil.copy(network[0], tmp_path / "model.bin"))]) == 0
    assert "Loaded" in capsys.readouterr().out


def test_what_would_be_lost_or_ignored_is_refused(network, tmp_path, capsys):
    source = shutil.copy(SMALL_NETWORK, tmp_path)
    for command, flag in (("compile", "-o"), ("run", "--output"), ("explain", "--html")):
        assert main([command, source, flag, source]) == 1
        assert "would replace the model" in capsys.readouterr().err
    with pytest.raises(sessile.Error, match="would replace the model"):
        sessile.compile(source).save(source)
    assert filecmp.cmp(source, SMALL_NETWORK, shallow=False)
    assert main(["run", str(network[0]), "--target", "opencl"]) == 1
    assert "keeps the options" in capsys.readouterr().err
    with pytest.raises(sessile.Error, match="loaded model cannot be differentiated"):
        sessile.grad(sessile.load(network[0]), "image")


def test_the_examples_build_against_the_installed_library(network, tmp_path, pytestconfig):
    if (prefix := pytestconfig.getoption("runtime")) is None:
        pytest.skip("needs --runtime")
    (library,) = prefix.glob("lib*/**/libsessile.so.1")
    assert library.stat().st_size < 2_000_000
    needed = subprocess.check_output(["ldd", library], text=True).lower()
    assert "llvm" not in needed
    assert "python" not in needed
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True).split()[
        2::3
    ]
    assert all(name.startswith("sessile_") for name in symbols)
    flags = [f"-DCMAKE_{language}_FLAGS=-Wall -Wextra -Werror" for language in ("C", "CXX")]
    configure = ["cmake", "-S", ROOT / "examples/deploy", "-B", tmp_path, *flags]
    subprocess.run([*configure, f"-DCMAKE_PREFIX_PATH={prefix.resolve()}"], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)

    name, *scores = subprocess.check_output([tmp_path / "classify", network[0]], text=True).split()
    assert name == "probabilities:"
    assert_same([np.float32([scores])], network[1], 0, 0)
    classes = subprocess.check_output([tmp_path / "serve", network[0]], text=True).split()
    assert classes == [str(network[1][0].argmax())] * 4
    for path, message in ((SMALL_NETWORK, "not a saved model"), (FIXTURE, "expected 4 inputs")):
        failed = subprocess.run([tmp_path / "classify", path], capture_output=True, text=True)
        assert failed.returncode == 1
        assert message in failed.stderr
