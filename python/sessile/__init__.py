"""Sessile compiles tensor programs to native code.

Example:
    model = sessile.compile("model.onnx")
    outputs = model.run({"x": x})
"""

from sessile._error import Error
from sessile._model import Model, compile

__all__ = ["Error", "Model", "compile"]
__version__ = "0.1.0"
