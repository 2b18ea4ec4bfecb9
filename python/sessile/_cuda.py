"""What the CUDA target needs from Python: NVRTC from a package, and tensors on the GPU."""

import functools
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

from sessile import _native
from sessile._error import Error
from sessile._locks import make_lock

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


def _export_tensors(names: Sequence[str], values: Sequence[Any]) -> list[object]:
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


class GpuTensor:
    """An output whose run may not have ended. DLPack makes the taker's stream wait for it."""

    def __init__(self, array: Any, end: _native.Milestone) -> None:
        self._array, self._end = array, end

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, 0

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if stream is not None and stream > _LEGACY_DEFAULT_STREAM:
            self._end.precede(stream)
        return self._array.__dlpack__(**options)


@functools.cache
def _torch_type(name: str) -> Any:
    return getattr(sys.modules["torch"], name)


def _allocate(dtype: str, shape: list[int]) -> tuple[Any, int]:
    tensor = sys.modules["torch"].empty(shape, dtype=_torch_type(dtype), device=0)
    return tensor, tensor.data_ptr()


class GpuRunner:
    """Queues runs on GPU tensors. An output that overwrites an input is that one's position."""

    def __init__(self, compiled: _native.Model) -> None:
        self._compiled = compiled
        self.checks = False
        """Whether a run that can meet an error waits, since its user has no `synchronize`."""
        self._names = [port[0] for port in compiled.inputs()]
        self._types = [port[1].name for port in compiled.inputs()]
        self._extended = {position for position, _, _ in compiled.extensions()}
        self._borrowed: deque[tuple[_native.Milestone, object]] = deque()
        """Inputs that unfinished runs may still read."""
        self._lock = make_lock()

    def suits_pytorch(self, values: Sequence[Any]) -> bool:
        """Whether all are its tensors, as kernels can read them. DLPack names what is wrong."""
        torch = sys.modules.get("torch")
        if torch is None or not values:
            return False
        return all(
            isinstance(each, torch.Tensor)
            and each.is_cuda
            and each.get_device() == 0
            and each.dtype is _torch_type(dtype)
            and (each.is_contiguous() or position in self._extended)
            and not each.is_neg()
            for position, (each, dtype) in enumerate(zip(values, self._types, strict=True))
        )

    def run_in_pytorch(
        self, tensors: Sequence[Any], lengths: list[int], addresses: list[int] | None = None
    ) -> tuple[list[Any], list[int]]:
        """On its current stream, and in memory from its allocator."""
        return _native.run_on_stream(
            self._compiled,
            addresses or [each.data_ptr() for each in tensors],
            [each.shape for each in tensors],
            sys.modules["torch"]._C._cuda_getCurrentRawStream(0),
            _allocate,
            lengths,
            self.checks,
        )

    def run_by_dlpack(self, values: Sequence[Any]) -> list[Any]:
        capsules = _export_tensors(self._names, values)
        outputs, inputs = _native.run_on_gpu(self._compiled, capsules, self.checks)
        end = _native.Milestone()
        with self._lock:
            self._borrowed.append((end, inputs))
        self._let_go()
        return [each if isinstance(each, int) else GpuTensor(each, end) for each in outputs]

    def synchronize(self) -> None:
        _native.synchronize(self._compiled)
        self._let_go()

    def _let_go(self) -> None:
        with self._lock:
            while self._borrowed and self._borrowed[0][0].is_reached():
                self._borrowed.popleft()
