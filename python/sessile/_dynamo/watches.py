"""Notices every write to a weight, or says that it cannot.

PyTorch's version counters miss writes through `.data`, NumPy and DLPack. So a storage that PyTorch
owns is marked copy-on-write, with no other owner: any access for writing removes the mark, and
copies nothing. That holds as long as the memory has not been lent out. Checkpoints and safetensors
are mapped files instead, where the kernel knows of each page that has been written.
"""

import contextlib
import errno
import fcntl
import gc
import mmap
import os
import resource
import signal
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from sessile._dynamo.layout import address_of, span_of

WRITE_BACK_SECONDS = 60
"""After so long, a write through another mapping of a file shows in the file's time again."""

Tensors = Sequence[torch.Tensor]

_is_marked = torch._C._is_cow_tensor


def ranges_of(weights: Tensors) -> list[tuple[int, int]]:
    return [(address_of(each), span_of(each) * each.element_size()) for each in weights]


def _count_tensors(weight: torch.Tensor) -> int:
    """On its storage, whether or not Python knows of them."""
    storage = weight.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def _unlent(weights: Tensors) -> list[bool]:
    """Whether only tensors can reach their memory. A borrower holds a tensor on the storage."""
    verdicts = [_count_tensors(each) == 1 and each._use_count() == 1 for each in weights]
    # Lending to NumPy makes a storage fixed in size.
    doubtful = {
        each.untyped_storage()._cdata: each
        for each, is_alone in zip(weights, verdicts, strict=True)
        if not is_alone and each.untyped_storage().resizable()
    }
    aliases = defaultdict(list)
    for each in gc.get_objects() if doubtful else ():
        if type(each) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(each):
            aliases[torch._C._storage_address(each)].append(each)
    accounted = set()
    for key, weight in doubtful.items():
        views = Counter(id(each._base) for each in aliases[key])
        if len(aliases[key]) == _count_tensors(weight) and all(
            each._use_count() == 1 + views[id(each)] for each in aliases[key]
        ):
            accounted.add(key)
    return [
        is_alone or each.untyped_storage()._cdata in accounted
        for each, is_alone in zip(weights, verdicts, strict=True)
    ]


class MappedFile:
    """A part of a file that lies in memory. Raises `OSError` if writes to it could be missed."""

    def __init__(self, path: bytes, inode: int, ranges: list[tuple[int, int]]) -> None:
        self._file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._file)
        self._stamp = self._read_stamp()
        if os.fstat(self._file).st_ino != inode or self._may_have_writers():
            raise OSError("the file has been replaced, or is being written")
        self._first = min(start for start, _ in ranges) // mmap.PAGESIZE
        self._end = max(-(-(start + size) // mmap.PAGESIZE) for start, size in ranges)
        self._written = self._written_pages()

    def _read_stamp(self) -> tuple[int, int, int]:
        status = os.fstat(self._file)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _may_have_writers(self) -> bool:
        """Those that have it mapped can write without changing its time."""
        status = os.fstat(self._file)
        device = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}".encode()
        mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
        if any(line.split()[2] == device and b" - tmpfs " in line for line in mounts):
            return True
        try:
            # A writer that comes during the lease sends a signal, which must be a harmless one.
            fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            is_recent = time.time() - status.st_mtime < WRITE_BACK_SECONDS
            return error.errno == errno.EAGAIN or is_recent
        return False

    def _written_pages(self) -> set[int]:
        """Those that are in memory or in swap, and no longer the file's."""
        with open("/proc/self/pagemap", "rb") as table:
            table.seek(8 * self._first)
            kinds = np.frombuffer(table.read(8 * (self._end - self._first)), np.uint8)[7::8]
        return set((self._first + np.flatnonzero((kinds >= 0x40) & (kinds & 0x20 == 0))).tolist())

    def is_untouched(self, start: int, size: int) -> bool:
        return self._written.isdisjoint(
            range(start // mmap.PAGESIZE, -(-(start + size) // mmap.PAGESIZE))
        )

    def is_quiet(self, may_have_faulted: bool) -> bool:
        return self._read_stamp() == self._stamp and (
            not may_have_faulted or self._written_pages() == self._written
        )


def _mapped_files(ranges: dict[int, tuple[int, int]]) -> dict[int, MappedFile]:
    """For those of the ranges that lie in files and have not been written."""
    files: dict[int, MappedFile] = {}
    for line in Path("/proc/self/maps").read_bytes().splitlines() if ranges else ():
        place, rights, _, _, inode, *path = line.split(maxsplit=5)
        low, high = (int(each, 16) for each in place.split(b"-"))
        if not int(inode) or rights[1::2] == b"ws":
            continue
        if inside := {
            key: each for key, each in ranges.items() if low <= each[0] <= high - each[1]
        }:
            with contextlib.suppress(OSError):
                file = MappedFile(path[0], int(inode), list(inside.values()))
                files |= {key: file for key, each in inside.items() if file.is_untouched(*each)}
    return files


def _count_faults() -> int:
    """The first write to a page of a file is one."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


class Watch:
    renewals = 0
    """Counts the times that a mark was set, which may hide a write from another watch."""

    def __init__(self, weights: Tensors) -> None:
        self._faults = _count_faults()
        plain = [not (each.is_neg() or each.is_conj() or each._is_zerotensor()) for each in weights]
        marked = set()
        for position, is_unlent in enumerate(_unlent(weights)):
            # This fails for memory that PyTorch does not own.
            with contextlib.suppress(RuntimeError):
                if is_unlent and plain[position]:
                    if not _is_marked(weights[position]):
                        torch._lazy_clone(weights[position].detach())
                        Watch.renewals += 1
                    marked.add(position)
        ranges = enumerate(ranges_of(weights))
        files = _mapped_files(
            {k: each for k, each in ranges if plain[k] and k not in marked and weights[k].is_cpu}
        )
        self.watched = [k in marked or k in files for k in range(len(weights))]
        self._files = set(files.values())
        self._renewals = Watch.renewals
        self._marks = list(map(_is_marked, weights))
        self._addresses = list(map(address_of, weights))
        # With the storage gone, other memory could come to lie at the same address.
        self._lost: list[object] = []
        self._storages = [
            weakref.ref(weights[position].untyped_storage(), self._lost.append)
            for position in files
        ]

    def is_quiet(self, weights: Tensors) -> bool:
        """Whether none of the watched weights can have changed."""
        if (
            self._lost
            or self._renewals != Watch.renewals
            or list(map(address_of, weights)) != self._addresses
            or list(map(_is_marked, weights)) != self._marks
        ):
            return False
        before, self._faults = self._faults, _count_faults() if self._files else 0
        return all(file.is_quiet(before != self._faults) for file in self._files)
