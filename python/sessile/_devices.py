"""What this machine offers to compile for."""

import platform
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
    try:
        gpus = _native.describe_gpus()
    except Error:
        gpus = []
    return [cpu, *({"target": "cuda", **gpu} for gpu in gpus)]


def _processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
