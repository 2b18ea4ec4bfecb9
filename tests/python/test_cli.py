"""The commands `run` and `devices`, and what all commands share."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import sessile
from sessile._cli import main
from support import SMALL_NETWORK, make_model, relative_error, run_onnxruntime

MODEL = str(SMALL_NETWORK)
IMAGE = np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", [[], ["run"], ["explain"], ["bench"], ["devices"]])
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    assert " ".join(["sessile", *command]) in capsys.readouterr().out.partition("example:")[2]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_run_with_files(save, capsys):
    save("inputs.npz", image=IMAGE)
    assert main(["run", MODEL, "--input", "inputs.npz", "--output", "outputs.npz"]) == 0
    (expected,) = run_onnxruntime(MODEL, {"image": IMAGE})
    assert relative_error(np.load("outputs.npz")["probabilities"], expected) < 1e-5
    assert sorted(os.listdir()) == ["inputs.npz", "outputs.npz"]
    assert "probabilities: float32[2, 10]" in capsys.readouterr().out


def test_compile_fixes_sizes(capsys):
    assert main(["compile", MODEL, "--size", "batch=2", "-o", "fixed.sessile"]) == 0
    model = sessile.load("fixed.sessile")
    (expected,) = run_onnxruntime(MODEL, {"image": IMAGE})
    assert relative_error(model.run([IMAGE])[0], expected) < 1e-5
    with pytest.raises(sessile.Error, match="image"):
        model.run([IMAGE[:1]])

    ports = {"x": ("f", ["a", "b"])}, {"y": ("f", None)}
    onnx.save(make_model([make_node("Relu", ["x"], ["y"])], *ports), "two.onnx")
    for size, cause in (("a=2", "also needs a size for 'b'"), ("c=2", "unknown dimension 'c'")):
        assert main(["compile", "two.onnx", "--size", size]) == 1
        assert cause in capsys.readouterr().err


def test_seeded_inputs_are_announced_and_repeat(capsys):
    for name in ("a.npz", "b.npz"):
        assert main(["run", MODEL, "--size", "batch=3", "--output", name, "--json"]) == 0
        out, err = capsys.readouterr()
        assert "seeded" in err
        assert "batch=3" in err
        summary = json.loads(out)
        assert summary["outputs"] == [
            {"name": "probabilities", "dtype": "float32", "shape": [3, 10]}
        ]
        assert summary["report"]["kernels"]
    assert np.array_equal(np.load("a.npz")["probabilities"], np.load("b.npz")["probabilities"])


def test_odd_names_and_bfloat16():
    port, names = (ml_dtypes.bfloat16, [3]), ["file", "allow_pickle", "../a/b:0", "\x1b[2Jü"]
    nodes = [make_node("Neg", ["in/put"], [name]) for name in names]
    onnx.save(make_model(nodes, {"in/put": port}, dict.fromkeys(names, port)), "model.onnx")
    x = np.array([1, -2, 3], ml_dtypes.bfloat16)
    np.savez("inputs.npz", **{"in/put": x})
    assert main(["run", "model.onnx", "--input", "inputs.npz", "--output", "outputs.npz"]) == 0
    outputs = {name: array.tobytes() for name, array in np.load("outputs.npz").items()}
    assert outputs == dict.fromkeys(names, (-x).tobytes())


def test_print_ir(capsys):
    def headings(*stages):
        assert main(["run", MODEL, *(f"--print-ir={stage}" for stage in stages)]) == 0
        lines = capsys.readouterr().err.splitlines()
        return list(dict.fromkeys(line.strip("= ") for line in lines if line.startswith("=== ")))

    assert headings() == []
    assert headings("all") == ["graph", "plan", "loop", "llvm"]
    assert headings("llvm", "plan") == ["plan", "llvm"]


def test_devices(capsys):
    assert main(["devices", "--json"]) == 0
    cpu = json.loads(capsys.readouterr().out)[0]
    assert cpu["target"] == "cpu"
    assert 1 <= cpu["threads"] <= len(os.sched_getaffinity(0))
    assert main(["devices"]) == 0
    assert cpu["instructions"] in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "absent.onnx"], "absent.onnx"),
        (["run", "text"], "text"),
        (["run", "."], "not a file"),
        (["bench", "absent.onnx"], "absent.onnx"),
        (["run", MODEL, "--input", "absent.npz"], "cannot read absent.npz"),
        (["run", MODEL, "--input", "text"], "not a .npz file"),
        (["run", MODEL, "--input", "cut.npz"], "not a .npz file"),
        (["run", MODEL, "--input", "objects.npz"], "not a .npz file"),
        (["run", MODEL, "--input", "misnamed.npz"], "unknown input 'picture'"),
        (["bench", MODEL, "--input", "double.npz"], "float64"),
        (["run", MODEL, "--input", "good.npz", "--output", "absent/out.npz"], "cannot write"),
        (["run", MODEL, "--input", "good.npz", "--output", "."], "cannot write"),
        (["run", MODEL, "--input", "good.npz", "--target", "abacus"], "abacus"),
        (["explain", "absent.onnx"], "absent.onnx"),
        (["explain", MODEL, "--donate", "picture"], "unknown input 'picture'"),
        (["bench", MODEL, "--donate", "picture"], "unknown input 'picture'"),
        (["bench", MODEL, "--threads", "0"], "threads"),
        (["run", MODEL, "--size", "length=3"], "'length': the open ones are 'batch'"),
    ],
)
def test_a_fault_is_one_message(words, cause, capsys):
    Path("text").write_text("neither a model nor arrays\n")
    np.savez("good.npz", image=IMAGE)
    np.savez("misnamed.npz", picture=IMAGE)
    np.savez("double.npz", image=IMAGE.astype(np.float64))
    np.savez("objects.npz", image=np.array([{}]))
    Path("cut.npz").write_bytes(Path("good.npz").read_bytes()[:999])
    assert main(words) == 1
    out, err = capsys.readouterr()
    assert out == ""
    (message,) = err.splitlines()
    assert message.startswith("sessile: error: ")
    assert cause in message


@pytest.mark.parametrize(
    "words", [[], ["walk"], ["run"], ["run", MODEL, "--size", "3"], ["bench", MODEL, "--rounds=0"]]
)
def test_wrong_usage_is_one_message(words):
    process = subprocess.run([sys.executable, "-m", "sessile", *words], capture_output=True)
    assert (process.returncode, process.stdout, process.stderr.count(b"\n")) == (2, b"", 1)


def test_ctrl_c_stops_a_long_loop():
    scalar = {"float32": ("float32", []), "bool": ("bool", [])}
    body = make_model(
        [make_node("Identity", ["go"], ["again"]), make_node("Neg", ["old"], ["new"])],
        {"trip": ("int64", []), "go": scalar["bool"], "old": scalar["float32"]},
        {"again": scalar["bool"], "new": scalar["float32"]},
    ).graph
    loop = make_node("Loop", ["trips", "", "x"], ["y"], body=body)
    inputs = {"trips": ("int64", []), "x": scalar["float32"]}
    onnx.save(make_model([loop], inputs, {"y": scalar["float32"]}), "model.onnx")
    script = """
import numpy, sessile, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
model = sessile.compile("model.onnx")
try:
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    model.run([numpy.int64(2**62), numpy.float32(2)])
except KeyboardInterrupt:
    print(*model.run([numpy.int64(3), numpy.float32(2)]))
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"-2.0\n"


def test_ctrl_c_stops_a_long_compile(tmp_path):
    count = 2000
    nodes = [make_node("Softmax", [f"x{n}"], [f"y{n}"]) for n in range(count)]
    inputs, outputs = (
        {f"{name}{n}": ("float32", [3, 2 + n]) for n in range(count)} for name in "xy"
    )
    onnx.save(make_model(nodes, inputs, outputs), "model.onnx")
    cache, arguments = tmp_path / "cache", ["compile", "model.onnx", "-o", "model.sessile"]
    process = subprocess.Popen(
        ["env", "--default-signal=INT", sys.executable, "-m", "sessile", *arguments],
        env=os.environ | {"SESSILE_CACHE_DIR": str(cache)},
        stderr=subprocess.PIPE,
    )
    while process.poll() is None and len(list(cache.rglob("*"))) < 5:
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (b"", 130)
    assert sum(path.is_file() for path in cache.rglob("*")) < count / 2
    assert not Path("model.sessile").exists()


def test_a_model_outlives_a_run_that_is_out_of_memory():
    nodes = [make_node("Expand", ["x", "shape"], ["y"])]
    inputs = {"x": ("float32", [1]), "shape": ("int64", [1])}
    onnx.save(make_model(nodes, inputs, {"y": ("float32", ["n"])}), "model.onnx")
    script = """
import numpy, resource, sessile
model = sessile.compile("model.onnx")
resource.setrlimit(resource.RLIMIT_AS, (2**37, 2**37))
try:
    model.run([numpy.float32([2]), numpy.int64([2**36])])
except (MemoryError, sessile.Error) as error:
    print(error, *model.run([numpy.float32([2]), numpy.int64([2])]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], timeout=60, text=True)
    assert "memory" in output
    assert output.endswith("[2. 2.]\n")


def test_a_failed_write_keeps_the_old_file(monkeypatch):
    def fail(*_):
        raise OSError("no space left")

    Path("outputs.npz").write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array", fail)
    assert main(["run", MODEL, "--output", "outputs.npz"]) == 1
    assert (os.listdir(), Path("outputs.npz").read_text()) == (["outputs.npz"], "old")


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_inputs_in_every_form(dtype, capsys):
    nodes = [make_node("Cast", ["a/b"], ["wide"], to=1), make_node("Sub", ["wide", "c"], ["y"])]
    inputs = {"a/b": (dtype, [3]), "c": (np.float32, [3])}
    onnx.save(make_model(nodes, inputs, {"y": (np.float32, [3])}), "model.onnx")
    first, second = np.array([1, -2, 3]).astype(dtype), np.float32([4, 5, 6])
    np.savez("both.npz", **{"a/b": first, "c": second})
    np.save("first.npy", first)
    np.save("c.npy", second)
    Path("set").mkdir()
    for number, array in enumerate([first, second]):
        onnx.save_tensor(onnx.numpy_helper.from_array(array), f"set/input_{number}.pb")
    for files in (["both.npz"], ["c.npy", "first.npy"], ["set"], ["set/input_0.pb", "c.npy"]):
        assert (
            main(["run", "model.onnx", "--output=y.npz", *(f"--input={each}" for each in files)])
            == 0
        )
        assert np.load("y.npz")["y"].tolist() == [-3, -7, -3]
    Path("cut.pb").write_bytes(Path("set/input_1.pb").read_bytes()[:-1])
    for words, cause in [
        (["--input=both.npz", "--input=first.npy"], "no input is left for first.npy"),
        (["--input=both.npz", "--input=c.npy"], "given twice"),
        (["--input=cut.pb"], "cut.pb: not an ONNX tensor"),
        (["--input=set", "--output=set/input_1.pb"], "would replace the inputs"),
    ]:
        assert main(["run", "model.onnx", *words]) == 1
        assert cause in capsys.readouterr().err


def test_a_git_lfs_pointer_is_named(capsys):
    Path("model.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    assert main(["run", "model.onnx"]) == 1
    assert "Git LFS pointer" in capsys.readouterr().err


def test_a_saved_model_is_explained_and_timed(capsys):
    sessile.compile(SMALL_NETWORK).save("model.sessile")
    assert main(["explain", "model.sessile", "--seconds=0.01", "--html=page.html"]) == 0
    assert "contraction" in capsys.readouterr().out
    assert main(["bench", "model.sessile", "--seconds=0.01", "--rounds=1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert list(result["engines"]) == ["sessile"]
    assert "saved model" in result["skipped"]["onnxruntime"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compile_shows_progress_on_a_terminal(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr("sessile._waiting.QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert main(["compile", str(SMALL_NETWORK)]) == 0
    assert ("Compiling... " in capsys.readouterr().err) == is_terminal
