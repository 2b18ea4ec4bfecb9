"""The tensors that a segment fills. They are PyTorch's own, and so behave as eager mode's do."""

import math
import sys
from collections.abc import Sequence

import torch
from torch.fx import Node

from sessile._dynamo.layout import traced_order
from sessile._dynamo.translation import example_of
from sessile._locks import make_lock

LEAST_RECYCLED_BYTES = 1 << 20
"""The allocator gives larger blocks back to the system, and fresh pages are slow to fill."""


def _count_idle_references() -> int:
    """As `Result` counts them. It depends on the version of Python."""
    storages = [torch.UntypedStorage()]
    for _, storage in enumerate(storages):
        count = sys.getrefcount(storage)
    return count


IDLE_REFERENCES = _count_idle_references()


class Result:
    def __init__(self, node: Node, recycles: bool) -> None:
        example = example_of(node)
        self.order = traced_order(example) or tuple(range(example.dim()))
        self.sizes = [size if isinstance(size, int) else size.node.expr for size in example.shape]
        self.is_open = not all(isinstance(size, int) for size in self.sizes)
        self._dtype = example.dtype
        self._recycles = recycles
        self._storages: list[torch.UntypedStorage] = []
        self._lock = make_lock()

    def stored_shape(self, shape: Sequence[int]) -> list[int]:
        return [shape[axis] for axis in self.order] + [2] * self._dtype.is_complex

    def from_stored(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a GPU, whose runs allocate their own results."""
        tensor = torch.view_as_complex(tensor) if self._dtype.is_complex else tensor
        plain = tuple(range(len(self.order)))
        return tensor if self.order == plain else tensor.permute([*map(self.order.index, plain)])

    def allocate(self, shape: Sequence[int]) -> torch.Tensor:
        size = math.prod(shape) * self._dtype.itemsize
        if not self._recycles or size < LEAST_RECYCLED_BYTES:
            return torch.empty_permuted(shape, self.order, dtype=self._dtype, device="cpu")
        # Two are kept, for a caller who holds one result while asking for the next.
        with self._lock:
            storage = self._take_idle(size)
            if storage is None:
                storage = torch.UntypedStorage(size, device="cpu")
            self._storages = [*self._storages[-1:], storage]
        strides = torch.empty_permuted(shape, self.order, device="meta").stride()
        return torch.empty(0, dtype=self._dtype, device="cpu").set_(storage, 0, shape, strides)

    def _take_idle(self, size: int) -> torch.UntypedStorage | None:
        for position, storage in enumerate(self._storages):
            if (
                sys.getrefcount(storage) <= IDLE_REFERENCES
                and torch._C._storage_Use_Count(storage._cdata) == 1
                and storage.nbytes() == size
                and storage.resizable()
                and not storage.is_shared()
            ):
                return self._storages.pop(position)
        return None
