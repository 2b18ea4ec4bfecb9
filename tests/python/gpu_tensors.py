"""The host shim as a GPU. Its tensors are NumPy's, with DLPack capsules that name a GPU."""

import ctypes
import os
import shutil

import numpy as np
import pytest

from gpu_kit.interface import Rig
from sessile._devices import list_devices
from support import ROOT

CPU, CUDA = 1, 2
HAS_GPU = any(device["target"] == "cuda" for device in list_devices())
IS_SHIM = any(device["name"] == "shim" for device in list_devices())
SHIM = ROOT / "build/develop/libsessile_cuda_shim.so"
needs_shim = pytest.mark.skipif(HAS_GPU or not SHIM.exists(), reason="needs the shim, and no GPU")


def shim_environment(folder, driver=12080, compilers=(12,)):
    """A process with it takes the shim for NVIDIA's driver, and for NVRTC's Python packages.

    The usual driver is too old for the real NVRTC that PyTorch loads.
    """
    shutil.copy(SHIM, folder / "libcuda.so.1")
    for major in compilers:
        (libraries := folder / f"nvidia/cu{major}/lib").mkdir(parents=True)
        # A copy lacks the name that the loader would know the real one by.
        (folder / f"libnvrtc.so.{major}").symlink_to(
            shutil.copy(SHIM, libraries / f"libnvrtc.so.{major}")
        )
    paths = [folder, *(ROOT / name for name in ("python", "benchmarks", "tests/python"))]
    return {
        **os.environ,
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "SESSILE_CACHE_DIR": str(folder / "cache"),
        "SESSILE_SHIM_DRIVER_VERSION": str(driver),
    }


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


class ShimRig(Rig):
    def torch(self):
        pytest.skip("PyTorch cannot use the shim")

    @staticmethod
    def to_gpu(array, offset=0):
        padded = np.concatenate([np.zeros(offset, array.dtype), array.ravel()])
        return Relabelled(padded[offset:].reshape(array.shape), CUDA)

    @staticmethod
    def from_gpu(tensor):
        is_ours = isinstance(tensor, Relabelled)
        return tensor.tensor if is_ours else np.from_dlpack(Relabelled(tensor, CPU))
