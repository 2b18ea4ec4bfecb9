"""A model's inputs and outputs, and the checks that turn a caller's values into its inputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sessile import _native
from sessile._error import Error

Array = NDArray[Any]
Inputs = Mapping[str, Any] | Sequence[Any]


class Port(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    """An open dimension is its name."""


class PublicPort(NamedTuple):
    """An input or an output of a model."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...]
    """An open dimension is its name, or None if the model's inputs give it none."""


def quoted(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names)) or "none"


class Signature:
    def __init__(self, graph: _native.Graph | _native.Model) -> None:
        self.inputs = [Port(*port) for port in graph.inputs()]
        self.outputs = [Port(*port) for port in graph.outputs()]
        self.is_encoded = False

    def encode(self, encodings: Mapping[str, str]) -> None:
        """Give the ports that the graph holds as bytes their own types, by name."""
        if not encodings:
            return
        import ml_dtypes

        self.is_encoded = True
        for ports in (self.inputs, self.outputs):
            for position, port in enumerate(ports):
                if port.name in encodings:
                    ports[position] = port._replace(
                        dtype=np.dtype(getattr(ml_dtypes, encodings[port.name]))
                    )

    def public(self, ports: Sequence[Port]) -> list[PublicPort]:
        """The ports without the names that the compiler made up for sizes."""
        names = {
            size
            for port in self.inputs
            for axis, size in enumerate(port.shape)
            if size != f"{port.name}[{axis}]"
        }

        def shown(size: int | str) -> int | str | None:
            return size if isinstance(size, int) or size in names else None

        return [PublicPort(name, dtype, tuple(map(shown, shape))) for name, dtype, shape in ports]

    def order(self, inputs: Inputs) -> Sequence[Any]:
        """One value for each input, by position."""
        ports = self.inputs
        if isinstance(inputs, (list, tuple)):
            values = inputs
            if len(values) != len(ports):
                raise Error(
                    f"the model takes {len(ports)} inputs ({quoted(port.name for port in ports)}), "
                    f"but got {len(values)}"
                )
        elif isinstance(inputs, (dict, Mapping)):
            values = [inputs[port.name] for port in ports if port.name in inputs]
            if not len(values) == len(ports) == len(inputs):
                raise Error(self._describe_wrong_names(inputs))
        else:
            raise Error(
                "inputs must be a dict of arrays by name or a list of arrays by position, "
                f"but got {type(inputs).__name__}"
            )
        return values

    def positions(self, donate: Iterable[str]) -> list[int]:
        """The positions of the inputs to donate."""
        if isinstance(donate, (str, bytes)) or not isinstance(donate, Iterable):
            raise Error(f"donate must be a list of input names, but is {donate!r}")
        wanted, names = list(donate), [port.name for port in self.inputs]
        if unknown := [name for name in wanted if not isinstance(name, str) or name not in names]:
            raise Error(
                f"donate names the unknown input {quoted(unknown)}: "
                f"the model's inputs are {quoted(names)}"
            )
        return [names.index(name) for name in wanted]

    def arrange(self, inputs: Inputs, overwritten: Sequence[int] = ()) -> list[Array]:
        """Contiguous arrays of the right types, in order. The runtime checks their shapes.

        It also checks whether those at the `overwritten` positions overlap the others.
        """
        values = self.order(inputs)
        arrays = []
        for position, value in enumerate(values):
            port = self.inputs[position]
            # Small models run in microseconds, so the usual case takes the fewest tests.
            usual = type(value) is np.ndarray and value.dtype is port.dtype
            arrays.append(value if usual and value.flags.c_contiguous else _convert(value, port))
        if overwritten:
            _protect(arrays, values, overwritten)
        if self.is_encoded:
            return [
                each.view(np.uint8) if each.dtype.isbuiltin == 2 and each.itemsize == 1 else each
                for each in arrays
            ]
        return arrays

    def conflicting_names(self, arrays: Sequence[Array]) -> tuple[str, ...]:
        """The open dimensions to which the arrays give more than one size."""
        sizes: dict[str, set[int]] = {}
        for port, array in zip(self.inputs, arrays, strict=True):
            if array.ndim != len(port.shape):
                return ()
            for name, size in zip(port.shape, array.shape, strict=True):
                if isinstance(name, str):
                    sizes.setdefault(name, set()).add(size)
        return tuple(name for name, found in sizes.items() if len(found) > 1)

    def _describe_wrong_names(self, inputs: Mapping[str, Any]) -> str:
        names = [port.name for port in self.inputs]
        faults = []
        if unknown := [name for name in inputs if name not in names]:
            faults.append(f"unknown input {quoted(unknown)}")
        if missing := [name for name in names if name not in inputs]:
            faults.append(f"missing input {quoted(missing)}")
        return f"{' and '.join(faults)}: the model's inputs are {quoted(names)}"


def _protect(arrays: list[Array], values: Sequence[Any], overwritten: Sequence[int]) -> None:
    """Copy each donated array that is read-only, or overlaps an input that a copy replaced."""
    replaced = [
        np.asarray(value)
        for array, value in zip(arrays, values, strict=True)
        if array is not value and array.flags.owndata
    ]
    for position in overwritten:
        array = arrays[position]
        if not array.flags.writeable or any(np.may_share_memory(array, each) for each in replaced):
            arrays[position] = array.copy()


def _convert(value: object, port: Port) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"input {port.name!r} is not an array: {error}") from None
    # Only the byte order may differ: any other conversion would hide a caller's mistake.
    if not np.can_cast(array.dtype, port.dtype, "equiv"):
        found = type(value).__name__ if array.dtype == object else array.dtype.name
        raise Error(f"input {port.name!r} must be {port.dtype.name}, but is {found}")
    return np.asarray(array, port.dtype, order="C")
