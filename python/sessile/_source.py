"""Reads whatever a caller gives as a model into a graph."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from sessile import _native
from sessile._error import Error


@runtime_checkable
class ModelProto(Protocol):
    """The part of `onnx.ModelProto` that is used, so that `onnx` need not be installed."""

    ir_version: int

    def SerializeToString(self) -> bytes: ...  # noqa: N802


Source = str | os.PathLike[str] | ModelProto
Shapes = Mapping[str, Sequence[int]]


def read_graph(source: Source, shapes: Shapes | None = None) -> _native.Graph:
    fixed = _checked_shapes({} if shapes is None else shapes)
    if isinstance(source, (str, os.PathLike)):
        path = os.fsencode(source)
        if b"\0" in path:
            raise Error(f"the path {os.fspath(source)!r} holds a null character")
        return _native.import_file(path, fixed)
    if isinstance(source, ModelProto):
        try:
            serialised = source.SerializeToString()
        except Exception as error:  # Each implementation of protobuf raises its own class.
            raise Error(
                f"cannot serialise the model ({error}); "
                "save one over 2 GB with external data and compile its path"
            ) from None
        return _native.import_bytes(serialised, fixed)
    raise Error(f"source must be a path or an onnx.ModelProto, but is {type(source).__name__}")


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
