"""Sessile compiles tensor programs to native code.

Example:
    model = sessile.compile("model.onnx")
    outputs = model.run({"x": x})

    transpose = sessile.kernel("function (A[M, N]) -> (T) { T[j, i : N, M] = =(A[i, j]); }")
    t = transpose(a)
"""

from sessile._compile import compile
from sessile._decoder import Decoder
from sessile._error import Error
from sessile._kernel import Kernel, grad, kernel
from sessile._model import Model
from sessile._saving import load
from sessile._session import InferenceSession

__all__ = [
    "Decoder",
    "Error",
    "InferenceSession",
    "Kernel",
    "Model",
    "compile",
    "grad",
    "kernel",
    "load",
]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """The modules that need other packages, or more memory, are imported when first named."""
    if name not in ("isa", "jax", "onnx_backend"):
        raise AttributeError(f"module 'sessile' has no attribute {name!r}")
    return __import__(f"sessile.{name}", fromlist=[name])
