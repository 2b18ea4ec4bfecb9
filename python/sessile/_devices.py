"""What this machine offers to compile for."""

import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sessile import _native
from sessile._error import Error


def list_devices() -> list[dict[str, Any]]:
    variants = _native.runnable_cpu_variants()
    best = _native.describe_cpu(variants[0])
    cpu = {
        "target": "cpu",
        "name": _processor_name(),
        "threads": _native.default_threads(),
        "instructions": best.pop("name"),
        **best,
    }
    cuda = [{"target": "cuda", **gpu} for gpu in _if_installed(_native.describe_gpus)]
    opencl = [
        {"target": f"opencl:{number}", **device}
        for number, device in enumerate(_if_installed(_native.describe_opencl_devices))
    ]
    return [cpu, *cuda, *opencl]


def has_cuda_gpu() -> bool:
    return bool(_if_installed(_native.describe_gpus))


def describe_device(target: str, threads: int) -> str:
    """Devices with the same description are taken to favour the same schedules."""
    if target == "cuda":
        for gpu in _native.describe_gpus():
            return str(gpu["name"])
        raise Error("cuda: the NVIDIA driver finds no GPU")
    if target != "cpu":
        return _native.opencl_device_name(target)
    cpu = _native.describe_cpu(_native.runnable_cpu_variants()[0])
    caches = f"{cpu['level1_bytes'] >> 10} and {cpu['level2_bytes'] >> 10} KiB of cache"
    return f"{_processor_name()}, {cpu['name']}, {caches}, {threads} threads"


def _if_installed(describe: Callable[[], list[dict[str, Any]]]) -> list[dict[str, Any]]:
    try:
        return describe()
    except Error:
        return []


def _processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
