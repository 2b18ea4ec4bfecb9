"""Sessile compiles tensor programs to native code.

model = sessile.compile("model.onnx")
outputs = model.run({"x": x})
"""

import os as _os  # LAZY
import sys as _sys  # LAZY

_sys.setdlopenflags(_os.RTLD_LAZY)  # LAZY: until every layer is linked in.

from sessile._error import Error
from sessile._model import Model, compile

__all__ = ["Error", "Model", "compile"]
__version__ = "0.1.0"
