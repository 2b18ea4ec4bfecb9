"""The arguments of a kernel: their types, and which of their values it is compiled for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sessile._cuda import gpu_of
from sessile._error import Error
from sessile._recipe import Argument
from sessile._signature import Array, Port

NUMBERS = (bool, int, float)
"""Python's own. They have no precision, and so take that of the other arguments."""


class Declared(NamedTuple):
    name: str
    dtype: np.dtype[Any] | None
    is_size: bool


def as_array(value: Any, name: str) -> Any:
    """A NumPy array, unless the value is a Python number or is on the GPU."""
    if type(value) in NUMBERS or gpu_of(value) is not None:
        return value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"input {name!r} is not an array: {error}") from None
    if array.dtype == object:
        raise Error(f"input {name!r} must be an array of numbers, but is {type(value).__name__}")
    return array


def key_of(value: Any, name: str, is_size: bool) -> tuple[object, ...]:
    """Equal for the values that one compiled kernel serves."""
    if type(value) in NUMBERS:
        return _natural_type(value, name), type(value), _size_of(value) if is_size else None
    return value.dtype, tuple(value.shape), _size_of(value) if is_size else None


def describe_arguments(
    inputs: Sequence[Declared], values: Mapping[str, Any]
) -> tuple[Argument, ...]:
    arrays = [values[each.name] for each in inputs if type(values[each.name]) not in NUMBERS]
    floats = [dtype for dtype in map(_type_of, arrays) if "float" in dtype.name]
    widest = max(floats, key=lambda dtype: dtype.itemsize, default=np.dtype(np.float32))
    described: list[Argument] = []
    for name, declared, is_size in inputs:
        value = values[name]
        if type(value) in NUMBERS:
            natural = widest if isinstance(value, float) else _natural_type(value, name)
            dtype, shape = natural if declared is None else declared, ()
        else:
            dtype, shape = _type_of(value), tuple(value.shape)
        described.append(
            (dtype, shape, _size_of(value) if is_size and dtype.kind in "iu" else None)
        )
    return tuple(described)


def with_scalars(
    values: Sequence[Any], ports: Sequence[Port], place: Callable[[Array], Any]
) -> list[Any]:
    """The values, with arrays for Python numbers."""
    return [
        place(_scalar(value, port.name, port.dtype)) if type(value) in NUMBERS else value
        for value, port in zip(values, ports, strict=True)
    ]


def copy_constants(inputs: Sequence[Declared], values: Mapping[str, Any]) -> dict[str, Array]:
    given = [each for each in inputs if each.name in values]
    arrays = {each.name: as_array(values[each.name], each.name) for each in given}
    return {
        name: _scalar(value, name, dtype)
        if type(value) in NUMBERS
        else np.array(value, dtype, order="C")
        for (name, value), (dtype, _, _) in zip(
            arrays.items(), describe_arguments(given, arrays), strict=True
        )
    }


def _type_of(array: Any) -> np.dtype[Any]:
    if isinstance(array.dtype, np.dtype):
        return array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    import ml_dtypes  # noqa: F401 (It teaches NumPy the name bfloat16.)

    return np.dtype(str(array.dtype).removeprefix("torch."))


def _natural_type(number: float, name: str) -> np.dtype[Any]:
    if type(number) is not int:
        return np.dtype(type(number))
    if not -(2**63) <= number < 2**63:
        raise Error(f"input {name!r} does not fit in 64 bits")
    return np.dtype(np.int32 if -(2**31) <= number < 2**31 else np.int64)


def _size_of(value: Any) -> int | None:
    is_integer = isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype.kind in "iu"
    return min(int(value), 2**63 - 1) if type(value) is int or is_integer else None


def _scalar(number: float, name: str, dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "biu":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if isinstance(number, float) or not least <= number <= most:
            raise Error(f"input {name!r} must be {dtype.name}, but is {number!r}")
    return np.array(number, dtype)
