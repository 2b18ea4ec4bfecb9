"""The disk cache, as users meet it."""

import subprocess
import sys

import numpy as np
import pytest

import sessile
from support import SMALL_NETWORK, relative_error, run_onnxruntime

INPUTS = {"image": np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SESSILE_CACHE_DIR", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache"


def entries(folder):
    return {path: path.stat().st_ino for path in folder.rglob("*") if path.is_file()}


def check(actual):
    assert relative_error(actual, run_onnxruntime(SMALL_NETWORK, INPUTS)[0]) < 1e-5


def compile_and_check():
    check(sessile.compile(SMALL_NETWORK).run(INPUTS)[0])


def test_a_second_compile_writes_nothing(cache):
    compile_and_check()
    first = entries(cache)
    compile_and_check()
    assert first
    assert entries(cache) == first


def test_default_place(tmp_path, monkeypatch):
    monkeypatch.delenv("SESSILE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compile_and_check()
    assert entries(tmp_path / "sessile")


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + b"?" * 9])
def test_damaged_entries_are_not_used(cache, damage):
    compile_and_check()
    for path in entries(cache):
        path.write_bytes(damage(path.read_bytes()))
    compile_and_check()


def test_a_cache_that_cannot_be_written_is_no_obstacle(cache):
    cache.parent.write_text("a file where a folder should be")
    compile_and_check()


def test_processes_fill_one_cache_at_once(cache, tmp_path):
    np.savez(tmp_path / "inputs.npz", **INPUTS)
    command = [sys.executable, "-m", "sessile", "run", SMALL_NETWORK, "--input", "inputs.npz"]
    names = [f"outputs{number}.npz" for number in range(5)]
    processes = [subprocess.Popen([*command, "--output", name], cwd=tmp_path) for name in names]
    assert [process.wait() for process in processes] == [0] * len(names)
    for name in names:
        check(np.load(tmp_path / name)["probabilities"])
    filled = entries(cache)
    compile_and_check()
    assert entries(cache) == filled
