"""ONNX Runtime's class, for programs that were written for it."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sessile import _native
from sessile._compile import compile
from sessile._devices import has_cuda_gpu
from sessile._error import Error
from sessile._locks import make_lock
from sessile._model import Model
from sessile._signature import quoted
from sessile._source import Source, serialise

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDERS = ("CUDAExecutionProvider", "TensorrtExecutionProvider")
TYPE_NAMES = (
    *("undefined", "float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool"),
    *("float16", "double", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4", "int4"),
    *("float4e2m1", "float8e8m0", "uint2", "int2", "float6e2m3", "float6e3m2"),
)
"""By their codes in ONNX."""
MOST_VARIANTS = 64

Provider = str | tuple[str, Mapping[str, Any]]


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Declared(NamedTuple):
    name: str
    code: int
    is_sequence: bool
    shape: list[int | str | None] | None

    def argument(self) -> NodeArg:
        kind = f"tensor({TYPE_NAMES[self.code if 0 <= self.code < len(TYPE_NAMES) else 0]})"
        return NodeArg(
            self.name, f"seq({kind})" if self.is_sequence else kind, list(self.shape or ())
        )


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`, which it does not import.

    Args:
        path_or_bytes: An ONNX model.
        sess_options: Its `intra_op_num_threads` gives the number of threads.
        providers: The first that this machine can run gives the target. The CPU always can.

    Raises:
        Error: As `compile` does.
    """

    __module__ = "sessile"

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **unused: Any,
    ) -> None:
        self._source: str | bytes
        if isinstance(path_or_bytes, (str, os.PathLike)):
            self._source = os.path.abspath(os.fsdecode(path_or_bytes))
            if "\0" in self._source:
                raise Error(f"the path {self._source!r} holds a null character")
        else:
            self._source = serialise(path_or_bytes)
        declared = _native.describe_onnx(os.fsencode(self._source), isinstance(self._source, str))
        weights = set(declared["weights"])
        inputs = [Declared(*port) for port in declared["inputs"]]
        self._inputs = [port for port in inputs if port.name not in weights]
        self._defaults = [port for port in inputs if port.name in weights]
        self._outputs = [Declared(*port) for port in declared["outputs"]]
        self._metadata = ModelMetadata(*declared["metadata"])
        self._rankless = [port.name for port in self._inputs if port.shape is None]
        if sequences := [port.name for port in self._inputs if port.is_sequence]:
            raise Error(f"input {sequences[0]!r}: inputs other than tensors are not supported")
        self._options = sess_options
        self._compiling = make_lock()
        self.set_providers(providers)

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs, or all of them. Inputs are arrays, nested lists or OrtValues."""
        if not isinstance(input_feed, Mapping):
            raise Error(f"input_feed must be a dict by name, but is {type(input_feed).__name__}")
        feeds = {
            name: value if type(value) is np.ndarray else self._as_array(name, value)
            for name, value in input_feed.items()
        }
        model = self._model_for(feeds)
        results: dict[str, Any] = dict(zip(model.output_names, model.run(feeds), strict=True))
        for port in self._outputs:
            if port.name not in results:
                elements = [each for name, each in results.items() if _is_in(name, port.name)]
                results[port.name] = elements if elements or port.is_sequence else None
        known = [port.name for port in self._outputs]
        wanted = list(output_names or known)
        if unknown := [name for name in wanted if name not in results]:
            raise Error(
                f"unknown output {quoted(unknown)}: the model's outputs are {quoted(known)}"
            )
        return [results[name] for name in wanted]

    def get_inputs(self) -> list[NodeArg]:
        return [port.argument() for port in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        """Types and sizes that the file leaves out are given where they follow from the inputs."""
        found = {} if self._rankless else {port.name: port for port in self._models[()].outputs}
        arguments = []
        for port in self._outputs:
            shape = [*found[port.name].shape] if port.name in found else port.shape
            if port.shape is not None and shape is not None and len(port.shape) == len(shape):
                pairs = zip(port.shape, shape, strict=True)
                shape = [
                    ours if stated is None or isinstance(ours, int) else stated
                    for stated, ours in pairs
                ]
            code = port.code or (_code_of(found[port.name].dtype) if port.name in found else 0)
            arguments.append(port._replace(code=code, shape=shape).argument())
        return arguments

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [port.argument() for port in self._defaults]

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys([self._provider, CPU_PROVIDER]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self.get_providers()}

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Compile the model for the first of these that this machine can run."""
        if isinstance(providers, str):
            raise Error(f"providers must be a list of names, but is {providers!r}")
        names = [each if isinstance(each, str) else each[0] for each in providers or ()]
        self._provider = next(filter(_is_available, names), CPU_PROVIDER)
        self._models: dict[object, Model] = {} if self._rankless else {(): self._compile({})}

    def enable_fallback(self) -> None:
        """Does nothing: a run never moves to another provider."""

    def disable_fallback(self) -> None:
        """Does nothing: a run never moves to another provider."""

    def _compile(self, shapes: Mapping[str, Sequence[int]]) -> Model:
        threads = getattr(self._options, "intra_op_num_threads", 0) or None
        target = "cpu" if self._provider == CPU_PROVIDER else "cuda"
        return compile(self._source, target, threads, shapes)

    def _model_for(self, feeds: Mapping[str, Any]) -> Model:
        """An input whose rank the file leaves out takes a compile for each of its shapes."""
        if not self._rankless:
            return self._models[()]
        if missing := [name for name in self._rankless if name not in feeds]:
            raise Error(f"missing input {quoted(missing)}")
        key = tuple(feeds[name].shape for name in self._rankless)
        with self._compiling:
            if key not in self._models:
                if len(self._models) == MOST_VARIANTS:
                    del self._models[next(iter(self._models))]
                self._models[key] = self._compile(dict(zip(self._rankless, key, strict=True)))
            return self._models[key]

    def _as_array(self, name: str, value: Any) -> Any:
        """Lists and Python's numbers take the input's type."""
        if hasattr(value, "numpy"):
            return value.numpy()
        port = next((port for port in self._inputs + self._defaults if port.name == name), None)
        try:
            if port is None or isinstance(value, (np.ndarray, np.generic)):
                return np.asarray(value)
            kind = TYPE_NAMES[port.code]
            return np.asarray(value, "float32" if kind == "float" else kind)
        except (TypeError, ValueError, OverflowError, IndexError) as error:
            raise Error(f"input {name!r} is not an array of its type: {error}") from None


def _code_of(dtype: np.dtype[Any]) -> int:
    name = {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name.replace("_", ""))
    return next(
        code for code, known in enumerate(TYPE_NAMES) if re.fullmatch(f"{known}(fnu?)?", name)
    )


def _is_available(provider: str) -> bool:
    return provider == CPU_PROVIDER or (provider in CUDA_PROVIDERS and has_cuda_gpu())


def _is_in(name: str, sequence: str) -> bool:
    return name.endswith("]") and name.rpartition("[")[0] == sequence
