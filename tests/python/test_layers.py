"""A folder of src/ includes only its own headers and those of the layers above it."""

import ast
import graphlib
import re

import pytest

from support import ROOT

LAYERS = [
    ["base"],
    ["index"],
    ["runtime"],
    ["graph", "api"],
    ["ops"],
    ["autodiff"],
    ["frontend"],
    ["plan"],
    ["loop"],
    ["backend"],
    ["tune", "driver"],
    ["pjrt"],
]
DEPTH = {folder: depth for depth, folders in enumerate(LAYERS) for folder in folders}
SOURCES = ROOT / "src"


def includes(folder):
    for path in sorted((SOURCES / folder).rglob("*")):
        if path.is_file():
            for header in re.findall(r'^\s*#\s*include ["<](.+?)[">]', path.read_text(), re.M):
                yield str(path.relative_to(SOURCES)), header


def part(path):
    """Importers, and likewise back ends, do not see each other."""
    folders = path.split("/")[:-1]
    return folders[:2] if folders[0] in ("frontend", "backend") else folders[:1]


@pytest.mark.parametrize("folder", sorted(path.name for path in SOURCES.iterdir()))
def test_includes_point_upward(folder):
    def allowed(source, header):
        other = header.partition("/")[0]
        if other not in DEPTH:
            return ".." not in header
        return DEPTH[other] < DEPTH[folder] or part(header) in (part(source), [folder])

    assert folder in DEPTH
    assert [include for include in includes(folder) if not allowed(*include)] == []


def test_only_the_cpu_back_end_sees_llvm_and_only_its_c_interface():
    uses = [include for include in includes(".") if include[1].startswith("llvm")]
    # The C interface has no hook for failed allocations, which would end the process.
    uses.remove(("backend/cpu/codegen/compiler.cpp", "llvm/Support/ErrorHandling.h"))
    assert uses
    for source, header in uses:
        assert source.startswith("backend/cpu/")
        assert header.startswith(("llvm-c/", "llvm/Config/"))


def test_python_modules_import_each_other_in_no_circle():
    package = ROOT / "python"
    modules = {
        ".".join(path.relative_to(package).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    imports = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                named = {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
                imports[name] |= named & modules.keys()
    assert "sessile._model" in imports["sessile._compile"]
    graphlib.TopologicalSorter(imports).prepare()
