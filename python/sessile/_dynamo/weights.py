"""Decides when a module's weights may be compiled in as constants, and notices when they change.

PyTorch's version counters miss writes through `.data`. So each storage is marked copy-on-write,
with no other owner: any access for writing removes the mark, and copies nothing. Memory that
PyTorch does not own, or has lent to NumPy, is watched by its version and by samples instead.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from sessile import _native
from sessile._dynamo.layout import address_of, span_of

SAMPLES = 16
QUIET_CALLS = 8
"""Weights that have changed are frozen again after so many calls without another change."""
MOST_EAGER_SETS = 64
"""Further sets of weights for one graph are probably short-lived, and wait as changed ones do."""

Programs = TypeVar("Programs")
Tensors = Sequence[torch.Tensor]

_is_marked = torch._C._is_cow_tensor


def _ranges(weights: Tensors) -> list[tuple[int, int]]:
    return [(address_of(each), span_of(each) * each.element_size()) for each in weights]


class Watch:
    renewals = 0
    """Counts the times that a mark was set, which may hide a write from another watch."""

    def __init__(self, weights: Tensors) -> None:
        for weight in weights:
            if not _is_marked(weight):
                with contextlib.suppress(RuntimeError):
                    torch._lazy_clone(weight.detach())
                    Watch.renewals += 1
        self._renewals = Watch.renewals
        self._marks = list(map(_is_marked, weights))
        self._addresses = list(map(address_of, weights))
        self._exposed = [
            position
            for position, weight in enumerate(weights)
            if not (self._marks[position] and weight.untyped_storage().resizable())
        ]
        self._ranges = _ranges([weights[position] for position in self._exposed])
        self._signs = self._signs_of(weights)

    def _signs_of(self, weights: Tensors) -> tuple[int, list[int]]:
        exposed = [weights[position] for position in self._exposed]
        versions = [each._version for each in exposed if not each.is_inference()]
        return _native.digest_memory(self._ranges, SAMPLES), versions

    def is_quiet(self, weights: Tensors) -> bool:
        return (
            self._renewals == Watch.renewals
            and list(map(address_of, weights)) == self._addresses
            and list(map(_is_marked, weights)) == self._marks
            and (not self._exposed or self._signs_of(weights) == self._signs)
        )


@dataclass
class Entry(Generic[Programs]):
    watch: Watch
    references: list[weakref.ref[torch.Tensor]]
    calls_to_wait: int
    digest: int | None = None
    programs: Programs | None = None


class Freezer(Generic[Programs]):
    """Keeps what was compiled for each set of weights, for as long as they live unchanged."""

    def __init__(self, make: Callable[[], Programs]) -> None:
        self._make = make
        self._entries: dict[tuple[int, ...], Entry[Programs]] = {}
        self._sets_seen = 0

    def find(self, weights: Tensors) -> Programs | None:
        """None if the weights are to be passed as arguments this time."""
        key = tuple(map(id, weights))
        entry = self._entries.get(key)
        if entry is None:
            self._sets_seen += 1
            references = [weakref.ref(weights[0], lambda _: self._entries.pop(key, None))]
            entry = Entry(
                Watch(weights), references, 0 if self._sets_seen <= MOST_EAGER_SETS else QUIET_CALLS
            )
            self._entries[key] = entry
        elif not entry.watch.is_quiet(weights):
            entry.watch = Watch(weights)
            if entry.programs is None or entry.digest != _native.digest_memory(_ranges(weights), 0):
                entry.programs, entry.calls_to_wait = None, QUIET_CALLS
        if entry.programs is None:
            entry.calls_to_wait -= 1
            if entry.calls_to_wait < 0:
                entry.digest = _native.digest_memory(_ranges(weights), 0)
                entry.programs = self._make()
        return entry.programs
