"""Outputs that extend donated inputs, as views of buffers with room to spare."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sessile import _native

Run = Callable[[list[Any], list[int]], tuple[list[Any], list[int]]]
"""Takes inputs and how much of each extended one is filled, and gives the same of the outputs."""


class Extender:
    """Runs a model, and remembers the buffer behind each view until that is donated again."""

    def __init__(self, compiled: _native.Model) -> None:
        self._extensions = compiled.extensions()
        self._buffers: dict[int, tuple[weakref.ref[Any], Any, int]] = {}

    def run(self, given: Sequence[Any], run: Run) -> list[Any]:
        values, lengths = list(given), []
        for position, _, axis in self._extensions:
            # Only the very view that a run gave ends where the room begins.
            view = values[position]
            known = self._buffers.pop(id(view), None)
            if known and known[2] == axis and self._is_intact(view, known[1]):
                values[position] = known[1]
                lengths.append(view.shape[axis])
            else:
                lengths.append(-1)
        outputs, lengths = run(values, lengths)
        for (_, position, axis), length in zip(self._extensions, lengths, strict=True):
            if (buffer := outputs[position]).shape[axis] != length:
                outputs[position] = self._view(buffer, axis, length)
        return outputs

    @staticmethod
    def _is_intact(view: Any, buffer: Any) -> bool:
        """An owner can give an array or a tensor another shape or type, or protect it."""
        if not isinstance(view, np.ndarray):
            return bool(view.stride() == buffer.stride() and view.data_ptr() == buffer.data_ptr())
        return bool(
            view.strides == buffer.strides and view.dtype is buffer.dtype and view.flags.writeable
        )

    def _view(self, buffer: Any, axis: int, length: int) -> Any:
        view = buffer[(slice(None),) * axis + (slice(length),)]
        buffers, key = self._buffers, id(view)
        buffers[key] = weakref.ref(view, lambda _: buffers.pop(key, None)), buffer, axis
        return view
