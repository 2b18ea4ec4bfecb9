"""How a tensor lies in memory, so that it can be read and written where it is."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from sessile._error import Error

TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"


class Layout(NamedTuple):
    """That of a tensor that is not contiguous."""

    order: tuple[int, ...] | None
    """The axes from the outermost on, if the tensor is dense."""
    strides: tuple[int | None, ...] = ()
    """Otherwise these. None stands for a stride that each call gives."""


def _address_in_storage(tensor: torch.Tensor) -> int:
    start = torch._C._data_address(tensor)
    return int(start and start + tensor.storage_offset() * tensor.element_size())


address_of: Callable[[torch.Tensor], int] = getattr(
    torch.Tensor, "const_data_ptr", _address_in_storage
)
"""Unlike `data_ptr`, it does not count as a write. PyTorch 2.11 lacks the faster method."""


@functools.cache
def dtype_of(dtype: torch.dtype) -> np.dtype[Any]:
    """That of the parts, for complex numbers."""
    name = str(dtype.to_real() if dtype.itemsize > 4 else dtype).removeprefix("torch.")
    if name not in TYPES.split():
        raise Error(f"{dtype} is not supported")
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """The axes from the outermost on, if the elements fill their memory exactly once."""
    # Axes of size one have any stride, and keep their places.
    places = [axis for axis, size in enumerate(shape) if size != 1]
    order, span = list(range(len(shape))), 1
    if 0 in shape:
        return tuple(order)
    for place, axis in zip(reversed(places), sorted(places, key=strides.__getitem__), strict=True):
        if strides[axis] != span:
            return None
        order[place] = axis
        span *= shape[axis]
    return tuple(order)


def _typical(size: Any) -> int:
    if isinstance(size, int):
        return size
    expression, hints = size.node.expr, size.node.shape_env.backed_var_to_val
    return int(expression.xreplace({each: hints.get(each, 7) for each in expression.free_symbols}))


def traced_order(example: torch.Tensor) -> tuple[int, ...] | None:
    """The same for a traced tensor, without a guard on any of its symbols."""
    return dense_order([*map(_typical, example.shape)], [*map(_typical, example.stride())])


def traced_bytes(example: torch.Tensor) -> int:
    return _typical(example.numel()) * int(example.element_size())


def fills_its_storage(example: torch.Tensor) -> bool:
    return traced_order(example) is not None and str(example.storage_offset()) == "0"


def layout_of(tensor: torch.Tensor, has_open_shape: bool) -> Layout:
    strides = tensor.stride()
    if order := dense_order(tensor.shape, strides):
        return Layout(order)
    return Layout(None, tuple(None if has_open_shape and each > 1 else each for each in strides))


def span_of(tensor: torch.Tensor) -> int:
    """The number of elements from the first to the last in memory."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.numel() and 1 + sum((size - 1) * stride for size, stride in steps))


def stored_shape(tensor: torch.Tensor, layout: Layout | None) -> Sequence[int]:
    shape: Sequence[int] = tensor.shape
    if layout is None:
        return shape
    return [shape[axis] for axis in layout.order] if layout.order else [span_of(tensor)]
