"""No command overwrites its input, and a file that is overwritten never becomes another model."""

import contextlib
import os
import pickle
import shutil
import threading
import time

import numpy as np
import onnx
import pytest

import sessile
from sessile._cli import main
from support import parse_model

SMALL, LARGE = 64, 3000
"""Large weights are read only at the first run."""


def product(width, sign):
    body = "y = MatMul(x, w)" if sign > 0 else "u = Neg(x); y = MatMul(u, w)"
    return parse_model(f"float[1, {width}] x", "y", body, w=(width, width))


@pytest.fixture(scope="module", params=[SMALL, LARGE])
def files(request, tmp_path_factory):
    """A folder with a model and others to copy over it, the model's inputs, and its result."""
    folder, inputs = tmp_path_factory.mktemp("models"), [np.ones((1, request.param), "f")]
    for name, sign in ("other", -1), ("own", 1):
        onnx.save(product(request.param, sign), folder / f"{name}.onnx")
        (model := sessile.compile(folder / f"{name}.onnx")).save(folder / f"{name}.sessile")
    for suffix in "onnx", "sessile":
        (folder / f"short.{suffix}").write_bytes(b"short")
    return folder, inputs, model.run(inputs)[0]


OPENERS = {"onnx": sessile.compile, "sessile": sessile.load}


@pytest.mark.parametrize("suffix", OPENERS)
@pytest.mark.parametrize("other", ["other", "short"])
def test_a_model_goes_on_or_raises(files, suffix, other, tmp_path):
    folder, inputs, expected = files
    path = shutil.copyfile(folder / f"own.{suffix}", tmp_path / f"model.{suffix}")
    unused, used = OPENERS[suffix](path), OPENERS[suffix](path)
    used.run(inputs)
    shutil.copyfile(folder / f"{other}.{suffix}", path)
    assert (used.run(inputs)[0] == expected).all()
    for derive in (lambda: unused, lambda: pickle.loads(pickle.dumps(used))):
        with contextlib.suppress(sessile.Error):
            assert (derive().run(inputs)[0] == expected).all()
    with pytest.raises(sessile.Error, match="has changed"):
        used.save(tmp_path / "copy.sessile")
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("suffix", OPENERS)
def test_a_change_that_keeps_size_and_time(files, suffix, tmp_path):
    path = shutil.copyfile(files[0] / f"own.{suffix}", tmp_path / f"model.{suffix}")
    model, status = OPENERS[suffix](path), path.stat()
    time.sleep(0.02)  # The clock of a file system may tick slowly.
    with path.open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(bytes(8))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(sessile.Error, match=r"changed|damaged"):
        pickle.dumps(model)


@pytest.mark.parametrize("suffix", OPENERS)
def test_a_file_that_is_overwritten_while_it_is_read(files, suffix, tmp_path):
    folder, inputs, expected = files
    path = tmp_path / f"model.{suffix}"
    for delay in np.geomspace(1e-4, 0.1, 10):
        shutil.copyfile(folder / f"own.{suffix}", path)
        (cutter := threading.Timer(delay, os.truncate, [path, 100])).start()
        with contextlib.suppress(sessile.Error):
            assert (OPENERS[suffix](path).run(inputs)[0] == expected).all()
        cutter.join()


@pytest.mark.parametrize(
    "words",
    [
        "run m.sessile --output m.sessile",
        "run m.sessile --output link",
        "run m.onnx --input m.npz --output ./m.npz",
        "run m.sessile --input m.npz --output m.npz",
        "explain m.onnx --html m.npz",
        "explain m.onnx --html kernel_0.cl",
        "compile m.onnx -o m.onnx",
        "compile m.onnx --target opencl --emit .",
    ],
)
def test_no_command_overwrites_its_input(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(product(SMALL, 1), "m.onnx", save_as_external_data=True, location="kernel_0.cl")
    sessile.compile("m.onnx").save("m.sessile")
    np.savez("m.npz", x=np.ones((1, SMALL), "f"))
    os.symlink("m.sessile", "link")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(words.split()) == 1
    assert "would replace" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
