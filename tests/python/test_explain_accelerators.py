"""`sessile explain` and the other commands, with an accelerator as the target."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import accelerator_models as models
from sessile._cli import main
from support import make_model

ODD_NAME = "<script>\x1b[2J"
DESIGN = """
from sessile.isa.accelerators import gemmini

def small():
    return gemmini(8, scratchpad_kib=16)

def broken():
    return 1 / 0

def number():
    return 3
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "design.py").write_text(DESIGN)
    (tmp_path / "floats.hlo").write_text(models.multiply(4, 4))
    nodes = [
        make_node("MatMulInteger", ["x", "w"], ["p"], ODD_NAME),
        make_node("Cast", ["p"], ["y"], "last", to=1),
    ]
    ports = {"x": ("int8", ["n", 256])}, {"y": ("float32", ["n", 256])}
    weights = np.random.default_rng(0).integers(-9, 9, (256, 256), np.int8)
    onnx.save(make_model(nodes, *ports, {"w": weights}), tmp_path / "model.onnx")
    return tmp_path


@pytest.mark.parametrize(("rows", "limit"), [(1, "load"), (256, "matrix")])
def test_the_limit_of_a_layer_and_the_timeline(rows, limit, capsys):
    assert main(["explain", "model.onnx", "--target=gemmini", f"--size=n={rows}", "--json"]) == 0
    explanation = json.loads(capsys.readouterr().out)
    counts, (layer,) = explanation["accelerator"], explanation["layers"]
    assert (layer["limit"], layer["cycles"]) == (limit, counts["cycles"])
    assert (layer["engines"], layer["flops"]) == (counts["engines"], 2 * rows * 256 * 256)
    for engine, shares in explanation["timeline"].items():
        assert np.mean(shares) * counts["cycles"] == pytest.approx(counts["engines"][engine])
    for name, size in explanation["buffer_bytes"].items():
        assert 0 < layer["buffer_bytes"][name] <= size
    assert explanation["buffer_bytes"]["scratchpad"] == 256 << 10


def test_text_and_page_for_a_description_in_a_file(folder, capsys):
    words = ["explain", "model.onnx", "--target=design.py:small", "--all", "--html=page.html"]
    assert main(words) == 0
    text, page = capsys.readouterr().out, (folder / "page.html").read_text()
    for shown in (text, page):
        assert "16.4 kB" in shown
        assert "no instruction gives float32" in shown
        assert ODD_NAME not in shown
    assert "matrix |" in text
    assert text.replace("\n", "").isprintable()
    assert page.count("<script>") == 1


def test_nothing_is_offloaded(folder, capsys):
    assert main(["explain", "floats.hlo", "--target=amx", "--html=page.html"]) == 0
    assert "Timeline: none." in capsys.readouterr().out
    assert "takes no cycles" in (folder / "page.html").read_text()


def test_a_saved_model_keeps_its_accelerator(capsys):
    assert main(["compile", "model.onnx", "--target=tpu", "-o", "model.sessile"]) == 0
    assert main(["explain", "model.sessile"]) == 0
    assert "Target TPU, simulated." in capsys.readouterr().out


def test_a_long_search_shows_how_far_it_is(capsys, monkeypatch):
    monkeypatch.setattr("sessile._waiting.QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["compile", "model.onnx", "--target=gemmini", "--size=n=300"]) == 0
    assert "%, " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "target", "message"),
    [
        ("explain", "gemini", "one of amx, attention_unit, gemmini"),
        ("explain", "absent.py:small", "No such file"),
        ("explain", "design.py:large", "does not define 'large'"),
        ("explain", "design.py:broken", "design.py, line 8: ZeroDivisionError"),
        ("explain", "design.py:number", "must give an Accelerator, but gives int"),
        ("bench", "gemmini", "cycles and no times"),
        ("tune", "gemmini", "cycles and no times"),
    ],
)
def test_bad_targets(command, target, message, capsys):
    assert main([command, "model.onnx", f"--target={target}"]) == 1
    assert message in capsys.readouterr().err
