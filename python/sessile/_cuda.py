"""What the CUDA target needs from Python: NVRTC from a package, and tensors by DLPack."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from sessile import _native
from sessile._error import Error

_DLPACK_CUDA = 2
_LEGACY_DEFAULT_STREAM = 1


@functools.cache
def load_packaged_nvrtc() -> None:
    """Load the NVRTC of NVIDIA's Python package, if there is one: no search path holds it."""
    # Imported here, so that programs for the CPU do not hold them in memory.
    import ctypes
    from pathlib import Path

    newest = _native.newest_usable_cuda()

    def preference(library: Path) -> tuple[bool, int]:
        # One that is too new for the driver is loaded only so that the error can name it.
        major = int(library.suffix[1:])
        return major <= newest, major

    pattern = "nvidia/*/lib/libnvrtc.so.1[23]"
    if found := [library for folder in sys.path for library in Path(folder).glob(pattern)]:
        library = max(found, key=preference)
        # NVRTC opens its second half by name alone.
        for path in [*library.parent.glob("libnvrtc-builtins.so.*"), library]:
            ctypes.CDLL(str(path))


def gpu_of(value: Any) -> int | None:
    """The number of the GPU that holds a tensor."""
    kind, number = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (0, 0)
    return int(number) if kind == _DLPACK_CUDA else None


def export_tensors(names: Sequence[str], values: Sequence[Any]) -> list[object]:
    """DLPack capsules."""
    capsules = []
    for name, value in zip(names, values, strict=True):
        if (gpu := gpu_of(value)) != 0:
            place = "the host" if gpu is None else f"GPU {gpu}"
            raise Error(
                f"inputs must all be on the host or all on GPU 0, but {name!r} is on {place}"
            )
        try:
            # The producer makes this stream wait for the tensor, and runs keep order with it.
            capsules.append(value.__dlpack__(stream=_LEGACY_DEFAULT_STREAM))
        except (BufferError, RuntimeError) as error:
            raise Error(f"input {name!r} cannot be shared: {error}") from None
    return capsules
