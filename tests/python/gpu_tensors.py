"""Tensors on the GPU: PyTorch's, or on the shim NumPy's, whose DLPack capsules name a GPU."""

import ctypes

import numpy as np
import pytest

from sessile._devices import list_devices

CPU, CUDA = 1, 2
IS_SHIM = any(device["name"] == "shim" for device in list_devices())


class Relabelled:
    """A tensor that claims to be on another kind of device."""

    def __init__(self, tensor, kind):
        self.tensor, self.kind = tensor, kind

    @property
    def T(self):  # noqa: N802
        return Relabelled(self.tensor.T, self.kind)

    def __dlpack_device__(self):
        return self.kind, 0

    def __dlpack__(self, stream=None, **_):
        assert stream == (1 if self.kind == CUDA else None)
        capsule = self.tensor.__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        # In a DLTensor, the kind of device follows the pointer to the data.
        ctypes.c_int32.from_address(address + 8).value = self.kind
        return capsule


def to_gpu(array, offset=0):
    """A copy, which starts `offset` elements after an aligned address."""
    padded = np.concatenate([np.zeros(offset, array.dtype), array.ravel()])
    if IS_SHIM:
        return Relabelled(padded[offset:].reshape(array.shape), CUDA)
    return pytest.importorskip("torch").from_numpy(padded).cuda()[offset:].view(array.shape)


def from_gpu(tensor):
    if not IS_SHIM:
        return pytest.importorskip("torch").from_dlpack(tensor).cpu().numpy()
    is_ours = isinstance(tensor, Relabelled)
    return tensor.tensor if is_ours else np.from_dlpack(Relabelled(tensor, CPU))
