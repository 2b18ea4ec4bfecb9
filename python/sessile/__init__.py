"""Sessile compiles tensor programs to native code.

Example:
    model = sessile.compile("model.onnx")
    outputs = model.run({"x": x})

    transpose = sessile.kernel("function (A[M, N]) -> (T) { T[j, i : N, M] = =(A[i, j]); }")
    t = transpose(a)
"""

from sessile._compile import compile
from sessile._error import Error
from sessile._kernel import Kernel, grad, kernel
from sessile._model import Model

__all__ = ["Error", "Kernel", "Model", "compile", "grad", "kernel"]
__version__ = "0.1.0"
