"""The accelerators that the command line can name."""

import runpy
import sys
import traceback
from pathlib import Path

from sessile._error import Error
from sessile._model import Target
from sessile._taidl.description import Accelerator
from sessile.isa import accelerators


def find_target(text: str) -> Target:
    """A device, the name of a description that ships, or "file.py:function"."""
    if text in accelerators.__all__:
        shipped: Accelerator = getattr(accelerators, text)()
        return shipped
    file, _, name = text.rpartition(":")
    if file.endswith(".py"):
        return _described(Path(file), name)
    if text in ("cpu", "cuda") or text.partition(":")[0] == "opencl":
        return text
    raise Error(
        "target: expected 'cpu', 'cuda', 'opencl', 'opencl:N', 'FILE.py:FUNCTION' or one of "
        f"{', '.join(accelerators.__all__)}, found {text!r}"
    )


def _described(path: Path, name: str) -> Accelerator:
    # As when the file is run, it may import its neighbours.
    sys.path.insert(0, str(path.parent))
    try:
        names = runpy.run_path(str(path))
        if name not in names:
            raise Error(f"{path} does not define {name!r}")
        found = names[name]() if callable(names[name]) else names[name]
    except (Error, OSError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {each.lineno}" for each in frames if each.filename == str(path)]
        raise Error(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from None
    if not isinstance(found, Accelerator):
        raise Error(f"{path}:{name} must give an Accelerator, but gives {type(found).__name__}")
    return found
