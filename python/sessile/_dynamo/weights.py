"""Decides when a module's weights may be compiled in as constants."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from sessile import _native
from sessile._dynamo.watches import Tensors, Watch, ranges_of

QUIET_CALLS = 8
"""Weights that have changed are frozen again after so many calls without another change."""
MOST_EAGER_SETS = 64
"""Further sets of weights for one graph are probably short-lived, and wait as changed ones do."""

Programs = TypeVar("Programs")


@dataclass
class Entry(Generic[Programs]):
    watch: Watch
    calls_to_wait: int
    reference: weakref.ref[torch.UntypedStorage]
    calls: int = 0
    contents: tuple[list[bool], list[int]] | None = None
    programs: Programs | None = None

    def read_contents(self, weights: Tensors) -> tuple[list[bool], list[int]]:
        watched = itertools.compress(weights, self.watch.watched)
        on_host = (each.detach().cpu() if each.is_cuda else each for each in watched)
        return self.watch.watched, [_native.digest_memory(ranges_of([each])) for each in on_host]

    def is_due(self) -> bool:
        """Memory that was lent out may have come back, which is looked for ever more seldom."""
        is_round = self.calls > QUIET_CALLS and self.calls & (self.calls - 1) == 0
        return is_round and not all(self.watch.watched)


class Freezer(Generic[Programs]):
    """Keeps what was compiled for each set of weights, for as long as they live unchanged."""

    def __init__(self, make: Callable[[], Programs]) -> None:
        self._make = make
        self._entries: dict[tuple[int, ...], Entry[Programs]] = {}
        self._dropped: deque[tuple[int, ...]] = deque(maxlen=MOST_EAGER_SETS)
        """These may be weights that are given new memory in each step of training."""
        self._sets_seen = 0

    def _follow(self, key: tuple[int, ...], weights: Tensors) -> weakref.ref[torch.UntypedStorage]:
        """A weak reference to a tensor would keep `swap_tensors` from taking it."""

        def drop(_: object) -> None:
            self._entries.pop(key, None)
            self._dropped.append(key)

        return weakref.ref(weights[0].untyped_storage(), drop)

    def find(self, weights: Tensors) -> tuple[Programs, list[bool]] | None:
        """With which weights are constants there. None if all are to be arguments this time."""
        key = tuple(map(id, weights))
        entry = self._entries.get(key)
        if entry is None:
            self._sets_seen += 1
            is_eager = self._sets_seen <= MOST_EAGER_SETS and key not in self._dropped
            entry = Entry(
                Watch(weights), 0 if is_eager else QUIET_CALLS, self._follow(key, weights)
            )
            self._entries[key] = entry
        elif not entry.watch.is_quiet(weights) or entry.is_due():
            entry.watch, entry.reference = Watch(weights), self._follow(key, weights)
            if entry.programs is None or entry.contents != entry.read_contents(weights):
                entry.programs, entry.calls_to_wait = None, QUIET_CALLS
        entry.calls += 1
        if entry.programs is None:
            entry.calls_to_wait -= 1
            if entry.calls_to_wait >= 0 or not any(entry.watch.watched):
                return None
            entry.contents, entry.programs = entry.read_contents(weights), self._make()
        return entry.programs, entry.watch.watched
