"""Outputs that extend donated inputs, as views of buffers with room to spare."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from sessile import _native
from sessile._signature import Array


class Extender:
    """Runs a model, and remembers the buffer behind each view until that is donated again."""

    def __init__(self, compiled: _native.Model) -> None:
        self._compiled = compiled
        self._extensions = compiled.extensions()
        self._buffers: dict[int, tuple[weakref.ref[Array], Array, int]] = {}

    def run(self, given: Sequence[Any], arrange: Callable[[list[Any]], list[Array]]) -> list[Array]:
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
        outputs, lengths = self._compiled.run_with_room(arrange(values), lengths)
        for (_, position, axis), length in zip(self._extensions, lengths, strict=True):
            if (buffer := outputs[position]).shape[axis] != length:
                outputs[position] = self._view(buffer, axis, length)
        return outputs

    @staticmethod
    def _is_intact(view: Array, buffer: Array) -> bool:
        """NumPy lets its owner give an array another shape or type, or protect it."""
        return (
            view.strides == buffer.strides and view.dtype is buffer.dtype and view.flags.writeable
        )

    def _view(self, buffer: Array, axis: int, length: int) -> Array:
        view = buffer[(slice(None),) * axis + (slice(length),)]
        buffers, key = self._buffers, id(view)
        buffers[key] = weakref.ref(view, lambda _: buffers.pop(key, None)), buffer, axis
        return view
