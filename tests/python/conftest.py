import os
from pathlib import Path

import pytest

from sessile._devices import list_devices

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--wheel", type=Path, help="a built wheel, to install and test")
    parser.addoption("--runtime", type=Path, help="where the C library is installed")
    parser.addoption(
        "--gradient-stride",
        type=int,
        default=3,
        metavar="N",
        help="differentiate every Nth operator case",
    )
    parser.addoption(
        "--opencl-stride",
        type=int,
        default=24,
        metavar="N",
        help="run every Nth operator case on OpenCL, where kernels are slow to build",
    )


@pytest.fixture(autouse=True, scope="session")
def private_environment(tmp_path_factory):
    """Keep away from the user's cache, and let child processes import this checkout."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SESSILE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.mktemp("pocl")))
        patch.setenv("PYTHONPATH", str(Path(__file__).resolve().parents[2] / "python"))
        yield


@pytest.fixture(params=["cpu", "opencl"])
def target(request):
    if not any(device["target"].startswith(request.param) for device in list_devices()):
        pytest.skip("needs an OpenCL device")
    return request.param


@pytest.fixture
def programs(monkeypatch):
    """The reports of what torch.compile has Sessile compile, in order, after a fresh start."""
    import torch

    from sessile._dynamo import backend, segment

    torch._dynamo.reset()
    torch.manual_seed(0)
    backend._reported.clear()
    reports, compile_graph = [], segment.compile_graph

    def record(*arguments, **options):
        model = compile_graph(*arguments, **options)
        reports.append({**model.report(), "names": model.input_names})
        return model

    monkeypatch.setattr(segment, "compile_graph", record)
    return reports


@pytest.fixture
def models(monkeypatch):
    """What torch.compile has Sessile compile. Their reports follow the sizes of the latest run."""
    from sessile._dynamo import segment

    found, compile_graph = [], segment.compile_graph

    def keep(*arguments, **options):
        found.append(compile_graph(*arguments, **options))
        return found[-1]

    monkeypatch.setattr(segment, "compile_graph", keep)
    return found
