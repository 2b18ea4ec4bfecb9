"""The wheel that `--wheel` names: what it holds, and that it works away from the checkout."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from support import SMALL_NETWORK, relative_error, run_onnxruntime

SYSTEM_LIBRARIES = r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|z)|ld-linux[\w-]*)\.so\.\d+"


@pytest.fixture(scope="module")
def wheel(pytestconfig):
    return (pytestconfig.getoption("wheel") or pytest.skip("needs --wheel=FILE")).resolve()


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    """A virtual environment with nothing but the wheel and its two dependencies."""
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-I", "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-index", wheel], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for module in (np, ml_dtypes):
        package = Path(module.__file__).parent
        for path in package.parent.glob(f"{package.name}*"):
            (packages / path.name).symlink_to(path)
    return folder


@pytest.fixture(scope="module")
def extension(environment):
    (path,) = environment.glob("lib/*/site-packages/sessile/*.so")
    return path


def test_size_and_contents(wheel):
    assert wheel.stat().st_size < 40e6
    names = zipfile.ZipFile(wheel).namelist()
    assert all(re.match(r"sessile(-.*\.dist-info)?/", name) for name in names)
    assert {"sessile/_explain/page.css", "sessile/_explain/page.js"} <= set(names)
    assert not any(name.endswith(".pyc") for name in names)


def test_it_carries_the_notices_of_its_libraries(wheel):
    archive = zipfile.ZipFile(wheel)
    notices = {Path(name).stem: name for name in archive.namelist() if "/licenses/" in name}
    libraries = "llvm fmt nlohmann-json protozero xxhash zstd nanobind robin-map"
    for library in libraries.split():
        assert b"Copyright" in archive.read(notices[library]), library


def test_only_the_entry_point_is_exported(extension):
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", extension], text=True)
    assert symbols.split() == ["PyInit__native"]


def test_only_system_libraries_are_needed(extension):
    section = subprocess.check_output(["readelf", "--dynamic", extension], text=True)
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", section)
    assert needed
    assert [name for name in needed if not re.fullmatch(SYSTEM_LIBRARIES, name)] == []
    assert not re.search(r"\((RPATH|RUNPATH)\)", section)


def test_it_runs_with_no_other_program(environment, tmp_path):
    inputs = {"image": np.random.default_rng(0).standard_normal((3, 3, 32, 32), np.float32)}
    np.savez(tmp_path / "in.npz", **inputs)
    command = [environment / "bin/sessile", "run", SMALL_NETWORK, "--input=in.npz", "--output=out"]
    subprocess.run(command, cwd=tmp_path, env={"PATH": "", "HOME": str(tmp_path)}, check=True)
    actual = np.load(tmp_path / "out")["probabilities"]
    assert relative_error(actual, run_onnxruntime(SMALL_NETWORK, inputs)[0]) < 1e-5
