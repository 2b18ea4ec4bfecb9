"""Builds the CUDA kernels of the GPU kit's models, and lists those that spill registers.

    PYTHONPATH=tests/python python benchmarks/spills.py [PATTERN for GROUP/CASE ...]

It needs no GPU. The status is 1 if any kernel spills.
"""

import contextlib
import re
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from gpu_kit import engines, pack
from gpu_kit.catalogue import GROUPS
from gpu_kit.evidence import Subject
from gpu_kit.tasks import UNEXPORTED, Settings, Task
from sessile import _native
from sessile._dynamo import segment
from sessile._model import compile_graph, make_options
from sessile._signature import Signature

ARCHITECTURES = 80, 90


def subjects(group: str, name: str, folder: Path) -> list[Subject]:
    settings = Settings(str(folder), "", "", "opencl", False, {}, {})
    if group != UNEXPORTED:
        case = GROUPS[group][name]
        if not (path := folder / "models" / case.file_name).exists():
            pack.export(case, path)
        return [engines.subject(Task(group, name, "onnx"), settings)]
    found = []

    # The backward graphs come only when the forward one has run, which the CPU does sooner.
    def keep(graph: _native.Graph, **options: Any) -> Any:
        found.append(Subject(graph, options, []))
        on_cpu: dict[str, Any] = options | {"target": "cpu"}
        return compile_graph(graph, **on_cpu)

    trial = engines.Trial(Task(group, name, "dynamo"), settings)
    with mock.patch.object(segment, "compile_graph", keep):
        trial.through_dynamo()(*trial.inputs.values())()
    return found


def kernels_of(subject: Subject, architecture: int) -> list[str]:
    on_cuda: dict[str, Any] = subject.options | {"target": "cuda"}
    options = make_options(Signature(subject.graph), **on_cuda)
    files = _native.cuda_sources(subject.graph, options, architecture)
    return [text for name, text in files.items() if name.endswith(".cu")]


def main() -> None:
    warnings.simplefilter("ignore")
    patterns, spills = sys.argv[1:] or ["*"], []
    cases = [(group, name) for group, names in GROUPS.items() for name in names]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("models").mkdir()
        for group, name in cases:
            if not any(fnmatchcase(f"{group}/{name}", pattern) for pattern in patterns):
                continue
            torch._dynamo.reset()
            found = subjects(group, name, Path(folder))
            for architecture in ARCHITECTURES:
                kernels = {text for each in found for text in kernels_of(each, architecture)}
                build = partial(_native.cuda_build_log, architecture=architecture)
                with ThreadPoolExecutor() as pool:
                    logs = "".join(pool.map(build, kernels))
                spilled = re.findall(
                    r"properties for (\w+)\n.* ([1-9]\d*) bytes spill stores", logs
                )
                print(f"{name} sm_{architecture}: {len(kernels)} kernels, spills {spilled}")
                spills += spilled
    sys.exit(bool(spills))


if __name__ == "__main__":
    main()
