"""Reads whatever a caller gives as a model into a graph, and can read it again later."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from sessile import _native
from sessile._error import Error


@runtime_checkable
class ModelProto(Protocol):
    """The part of `onnx.ModelProto` that is used, so that `onnx` need not be installed."""

    ir_version: int

    def SerializeToString(self) -> bytes: ...  # noqa: N802


Source = str | os.PathLike[str] | ModelProto
Shapes = Mapping[str, Sequence[int]]


class OnnxSource(NamedTuple):
    """A model that has been read once."""

    path: bytes | None
    serialised: bytes
    """The model itself, if it has no path."""
    shapes: dict[str, list[int]]
    structure: int = 0
    stamps: tuple[tuple[bytes, int, int], ...] = ()
    """The path, size and time of the model's file, then those of its external data."""

    @property
    def name(self) -> str:
        return os.fsdecode(os.path.basename(self.path or b"a ModelProto"))

    @property
    def identity(self) -> object:
        return self.structure

    def read(self, lifted: list[str]) -> tuple[_native.Graph, _native.Weights]:
        """The graph, with parameters in the place of the `lifted` weights, and those weights."""
        for stamp in self.stamps:
            if not os.path.exists(stamp[0]) or _stamp(stamp[0]) != stamp:
                raise Error(f"{os.fsdecode(stamp[0])} has changed since the model was compiled")
        source = self.path or self.serialised
        return _native.import_onnx(source, self.path is not None, self.shapes, lifted)[:2]


def read_onnx(source: Source, shapes: Shapes | None = None) -> tuple[_native.Graph, OnnxSource]:
    fixed = _checked_shapes({} if shapes is None else shapes)
    if isinstance(source, (str, os.PathLike)):
        path = os.fsencode(source)
        if b"\0" in path:
            raise Error(f"the path {os.fspath(source)!r} holds a null character")
        graph, _, external, structure = _native.import_onnx(path, True, fixed, [])
        path = os.path.join(os.getcwdb(), path) if not os.path.isabs(path) else path
        files = [path, *(os.path.join(os.path.dirname(path), name) for name in external)]
        return graph, OnnxSource(path, b"", fixed, structure, tuple(map(_stamp, files)))
    if isinstance(source, ModelProto):
        try:
            serialised = source.SerializeToString()
        except Exception as error:  # Each implementation of protobuf raises its own class.
            raise Error(
                f"cannot serialise the model ({error}); "
                "save one over 2 GB with external data and compile its path"
            ) from None
        graph, _, _, structure = _native.import_onnx(serialised, False, fixed, [])
        return graph, OnnxSource(None, serialised, fixed, structure)
    raise Error(f"source must be a path or an onnx.ModelProto, but is {type(source).__name__}")


def read_graph(source: Source, shapes: Shapes | None = None) -> _native.Graph:
    return read_onnx(source, shapes)[0]


def _stamp(path: bytes) -> tuple[bytes, int, int]:
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns


def _checked_shapes(shapes: Shapes) -> dict[str, list[int]]:
    if not isinstance(shapes, Mapping) or not all(isinstance(name, str) for name in shapes):
        raise Error(f"shapes must be a dict of shapes by input name, but is {shapes!r}")
    fixed = {}
    for name, shape in shapes.items():
        fault = f"the shape for {name!r} must be a sequence of sizes, but is {shape!r}"
        try:
            fixed[name] = [operator.index(size) for size in shape]
        except TypeError:
            raise Error(fault) from None
        if not all(0 <= size < 2**63 for size in fixed[name]):
            raise Error(fault)
    return fixed
