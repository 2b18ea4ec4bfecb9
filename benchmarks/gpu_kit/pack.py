"""Writes the kit, with all that a machine with only PyTorch would lack.

It needs the packages of the tests, and tests/python on its path.
"""

import argparse
import json
import pickle
import shutil
import subprocess
import sys
import tarfile
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

import hazards
import sessile
import test_operators
from gpu_kit import interface
from gpu_kit.catalogue import GROUPS, WEIGHTS_FILE, Case, stored_weights
from gpu_kit.checks import Example
from gpu_kit.tasks import UNEXPORTED
from sessile import onnx_backend
from sessile._source import read_graph

HERE = Path(__file__).resolve().parent
LARGEST_KIT_BYTES = 52 << 20


class WeightsAsInputs(nn.Module):
    """So that the exporter folds nothing into them."""

    def __init__(self, module: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.call: Any = lambda inputs, weights: torch.func.functional_call(
            module, dict(zip(names, weights, strict=True)), tuple(inputs)
        )

    def forward(self, inputs: list[Tensor], weights: list[Tensor]) -> Any:
        return self.call(inputs, weights)


def export(case: Case, path: Path) -> None:
    module, inputs = case.module(), case.inputs(case.model.small)
    weights = {name: (tensor, offset) for name, tensor, offset in stored_weights(module)}
    axes = [
        dict.fromkeys(case.model.open_axes.get(name, ()), torch.export.Dim.DYNAMIC)
        for name in inputs
    ]
    with torch.no_grad():
        program = torch.onnx.export(
            WeightsAsInputs(module, list(weights)).eval(),
            (list(inputs.values()), [tensor for tensor, _ in weights.values()]),
            input_names=[*inputs, *weights],
            dynamic_shapes=(axes, [{} for _ in weights]),
            verbose=False,
        )
    model = program.model_proto
    for port in model.graph.input[len(inputs) :]:
        tensor, offset = weights[port.name]
        weight = model.graph.initializer.add(name=port.name, dims=tensor.shape)
        weight.data_type, weight.data_location = port.type.tensor_type.elem_type, weight.EXTERNAL
        for key, value in ("location", WEIGHTS_FILE), ("offset", offset), ("length", tensor.nbytes):
            weight.external_data.add(key=key, value=str(value))
    del model.graph.input[len(inputs) :]
    # These hold stack traces, with the paths of this machine.
    for node in model.graph.node:
        node.ClearField("metadata_props")
    path.write_bytes(model.SerializeToString())


def write_interface_models(folder: Path) -> None:
    for name, text in interface.MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {name} {text}')
        onnx.save(model, folder / f"{name}.onnx")


def _operator_example(case: Any) -> Example:
    """With sequences, options and axes resolved, as `sessile.onnx_backend` does that."""
    inputs, outputs = case.data_sets[0]
    try:
        model, names = case.model.SerializeToString(), read_graph(case.model).inputs()
        arrays = map(test_operators.as_array, inputs)
        feeds = {port[0]: array for port, array in zip(names, arrays, strict=True)}
    except sessile.Error:
        prepared: Any = onnx_backend.prepare(case.model)
        prepared.run(inputs)
        variant, feeds = prepared._variant(prepared._by_name(inputs))
        model = variant._origin[0].source.serialised
    flat = [
        each for output in outputs for each in (output if isinstance(output, list) else [output])
    ]
    expected = [test_operators.as_array(each) for each in flat if each is not None]
    return Example(model, feeds, expected, [test_operators.tolerances(case, x) for x in expected])


def _examples(pattern: str) -> Iterator[tuple[str, str, Example]]:
    for name, make in hazards.CASES.items():
        if fnmatchcase(f"hazards/{name}", pattern):
            model, feeds, expected, *bounds = make()
            example = Example(model.SerializeToString(), feeds, expected, [bounds] * len(expected))
            yield "hazards", name, example
    for case in test_operators.undisputed_cases():
        if case.name not in test_operators.REFUSED and fnmatchcase(
            f"operators/{case.name}", pattern
        ):
            yield "operators", case.name, _operator_example(case)


def write_data(folder: Path, generator: Path, patterns: list[str]) -> None:
    (folder / "models").mkdir(parents=True)
    write_interface_models(folder / "models")
    subprocess.run(["strip", generator, "-o", folder / "gpu_cases"], check=True)
    checks = {"interface": list(interface.CHECKS)}
    with tempfile.TemporaryDirectory() as graphs:
        for line in subprocess.check_output([generator, graphs], text=True).split():
            group, name = line.split("/")
            checks.setdefault(group, []).append(name)
    generated = list(checks)[1:]
    with zipfile.ZipFile(folder / "examples.zip", "w") as archive:
        for pattern in patterns:
            for group, name, example in _examples(pattern):
                archive.writestr(f"{group}/{name}", pickle.dumps(example))
                checks.setdefault(group, []).append(name)
    timings: dict[str, list[str]] = {}
    for group, cases in GROUPS.items():
        for name, case in cases.items():
            if any(fnmatchcase(f"{group}/{name}", pattern) for pattern in patterns):
                timings.setdefault(group, []).append(name)
                path = folder / "models" / case.file_name
                if group != UNEXPORTED and not path.exists():
                    print(f"Exporting {path.name}", flush=True)
                    export(case, path)
    index = {"checks": checks, "generated": generated, "timings": timings}
    (folder / "index.json").write_text(json.dumps(index))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path)
    parser.add_argument("--generator", type=Path, required=True, help="the built sessile_gpu_cases")
    parser.add_argument("--wheels", type=Path, help="a folder with Sessile's and those it needs")
    parser.add_argument("--python", default=f"3.{sys.version_info.minor}", help="their version")
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns for GROUP/CASE")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        kit, contents = Path(folder, "kit"), Path(folder, "contents")
        kit.mkdir()
        write_data(contents / "data", arguments.generator.resolve(), arguments.only)
        unwanted = shutil.ignore_patterns("__pycache__", "run", "pack.py")
        shutil.copytree(HERE, contents / "gpu_kit", ignore=unwanted)
        shutil.copy(HERE.parent / "workloads.py", contents)
        for wheel in arguments.wheels.glob("*.whl") if arguments.wheels else ():
            if wheel.name.startswith("sessile-"):
                shutil.copy(wheel, kit)
                continue
            # As wheels they would not fit.
            with zipfile.ZipFile(wheel) as files:
                files.extractall(contents, [n for n in files.namelist() if "/tests/" not in n])
        with tarfile.open(kit / "contents.tar.xz", "w:xz") as archive:
            archive.add(contents, ".")
        shutil.copy(HERE / "run", kit)
        (kit / "python-version").write_text(f"{arguments.python}\n")
        size = sum(path.stat().st_size for path in kit.iterdir())
        if size > LARGEST_KIT_BYTES:
            sys.exit(f"The kit has {size} bytes, and must not have more than {LARGEST_KIT_BYTES}.")
        for earlier in arguments.kit.glob("sessile-*.whl"):
            earlier.unlink()
        shutil.copytree(kit, arguments.kit, dirs_exist_ok=True)
    print(f"Wrote {arguments.kit}, of {size / 2**20:.1f} MiB.")


if __name__ == "__main__":
    main()
