"""Reads whatever a caller gives as a model into a graph, and can read it again later."""

import operator
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from sessile import _native
from sessile._error import Error
from sessile._files import check_spared


@runtime_checkable
class ModelProto(Protocol):
    """The part of `onnx.ModelProto` that is used, so that `onnx` need not be installed."""

    ir_version: int

    def SerializeToString(self) -> bytes: ...  # noqa: N802


Source = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto
Shapes = Mapping[str, Sequence[int]]

TEXT_SUFFIXES = (b".mlir", b".hlo", b".stablehlo", b".txt")
# What has a line break or starts as a program does is no path.
PROGRAM_TEXT = re.compile(r'[\r\n]|^\W*(module|func\.func|builtin\.module|HloModule|ENTRY)[ "].*\{')


class ModelSource(NamedTuple):
    """A model that has been read once."""

    path: bytes | None
    serialised: bytes
    """The model itself, if it has no path."""
    shapes: dict[str, list[int]]
    structure: int | str = 0
    stamps: tuple[tuple[bytes, int, int], ...] = ()
    """The path, size and time of the model's file, then those of its external data."""
    is_text: bool = False
    is_for_xla: bool = False
    encodings: dict[str, str] = {}  # noqa: RUF012
    """For inputs and outputs that the graph holds as bytes, the names of their own types."""
    defaults: tuple[str, ...] = ()
    """The weights that are also inputs, and so may be given in a run."""
    coverage: str = "all"
    """Which of the model's variants its graph holds: "all", the "usual" ones, or "one"."""

    @property
    def name(self) -> str:
        unnamed = b"a program's text" if self.is_text else b"a ModelProto"
        return os.fsdecode(os.path.basename(self.path or unnamed))

    @property
    def identity(self) -> object:
        return self.structure

    def check_unchanged(self, may_be_gone: bool = False) -> None:
        for stamp in self.stamps:
            if not (_stamp(stamp[0]) == stamp if os.path.exists(stamp[0]) else may_be_gone):
                raise Error(f"{os.fsdecode(stamp[0])} has changed since the model was compiled")

    def check_spared(self, output: str | os.PathLike[str]) -> None:
        """Refuse an output that would replace one of the model's own files."""
        for path, _, _ in self.stamps:
            check_spared(path, output)

    def read(
        self, lifted: list[str], unshared: Sequence[str] = ()
    ) -> tuple[_native.Graph, _native.Weights]:
        """The graph, with parameters in the place of the `lifted` weights, and those weights.

        Each use of an `unshared` name is a dimension of its own.
        """
        self.check_unchanged()
        if self.is_text:
            if lifted:
                raise Error(f'the program has no input "{lifted[0]}"')
            text = self.serialised if self.path is None else _read_file(self.path)
            return read_text(text, self.shapes, self.is_for_xla)[0], _native.Weights([], [])
        source = self.path or self.serialised
        return _native.import_onnx(source, self.path is not None, self.shapes, lifted, unshared)[:2]

    def read_variant(
        self, lifted: list[str], unshared: Sequence[str], route: Sequence[bool]
    ) -> tuple[_native.Graph, _native.Weights, bool]:
        """As `read`, for where a route leads. Also tells if that is a further question."""
        self.check_unchanged()
        source, is_path = self.path or self.serialised, self.path is not None
        graph, weights, *_, coverage = _native.import_onnx(
            source, is_path, self.shapes, lifted, unshared, route
        )
        return graph, weights, coverage == "question"


class Entry(NamedTuple):
    """What a program's text says of its main function, beside the graph."""

    name: str
    donated: list[int]
    complex_outputs: list[int]


def read_model(source: Source, shapes: Shapes | None = None) -> tuple[_native.Graph, ModelSource]:
    fixed = _checked_shapes({} if shapes is None else shapes)
    if isinstance(source, str) and PROGRAM_TEXT.search(source) and not os.path.isfile(source):
        return read_text(source.encode(errors="backslashreplace"), fixed)[:2]
    if isinstance(source, (str, os.PathLike)):
        path = os.fsencode(source)
        if b"\0" in path:
            raise Error(f"the path {os.fspath(source)!r} holds a null character")
        return _read_path(path, fixed)
    serialised = serialise(source)
    graph, found, _ = _read_onnx(serialised, False, fixed)
    return graph, found._replace(serialised=serialised)


def _read_onnx(
    source: bytes, is_path: bool, shapes: dict[str, list[int]]
) -> tuple[_native.Graph, ModelSource, list[bytes]]:
    """Also gives the files of external data."""
    graph, _, external, structure, encodings, defaults, coverage = _native.import_onnx(
        source, is_path, shapes, []
    )
    found = ModelSource(
        None, b"", shapes, structure, encodings=encodings, defaults=(*defaults,), coverage=coverage
    )
    return graph, found, external


def serialise(source: object) -> bytes:
    if isinstance(source, (bytes, bytearray, memoryview)):
        return bytes(source)
    if not isinstance(source, ModelProto):
        raise Error(
            "source must be a path, an onnx.ModelProto or its bytes, or StableHLO or HLO text, "
            f"but is {type(source).__name__}"
        )
    try:
        return source.SerializeToString()
    except Exception as error:  # Each implementation of protobuf raises its own class.
        raise Error(
            f"cannot serialise the model ({error}); "
            "save one over 2 GB with external data and compile its path"
        ) from None


def read_text(
    text: bytes, shapes: dict[str, list[int]] | None = None, is_for_xla: bool = False
) -> tuple[_native.Graph, ModelSource, Entry]:
    """StableHLO or HLO."""
    graph, name, donated, pairs, digest, encodings = _native.import_hlo(
        text, shapes or {}, is_for_xla
    )
    source = ModelSource(None, text, shapes or {}, digest, (), True, is_for_xla, encodings)
    return graph, source, Entry(name, donated, pairs)


def _read_path(path: bytes, shapes: dict[str, list[int]]) -> tuple[_native.Graph, ModelSource]:
    external: list[bytes] = []
    if path.lower().endswith(TEXT_SUFFIXES):
        text = _read_file(path)
        try:
            graph, source, _ = read_text(text, shapes)
        except Error as error:
            raise Error(f"{os.fsdecode(path)}: {error}") from None
        source = source._replace(serialised=b"")
    else:
        graph, source, external = _read_onnx(path, True, shapes)
    path = os.path.join(os.getcwdb(), path) if not os.path.isabs(path) else path
    files = [path, *(os.path.join(os.path.dirname(path), name) for name in external)]
    return graph, source._replace(path=path, stamps=tuple(map(_stamp, files)))


def _read_file(path: bytes) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise Error(f"cannot read {os.fsdecode(path)}: {error.strerror}") from None


def read_graph(source: Source, shapes: Shapes | None = None) -> _native.Graph:
    return read_model(source, shapes)[0]


def _stamp(path: bytes) -> tuple[bytes, int, int]:
    status = os.stat(path)
    return path, status.st_size, status.st_ctime_ns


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
