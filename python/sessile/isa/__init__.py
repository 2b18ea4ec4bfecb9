"""A simulator and a compiler back end from a description of an accelerator's instructions.

Example:
    unit = Accelerator("Rows")
    unit.add_data_model("rows", [32], [8], "f32")
    ...
    model = sessile.compile("model.onnx", target=unit)
    print(programs(model)[0].assembly)
"""

import json
from typing import Any, NamedTuple

import numpy as np

from sessile import _native
from sessile._error import Error
from sessile._kernel import Kernel
from sessile._model import Model
from sessile._signature import Array
from sessile._taidl.description import Accelerator, Instruction
from sessile._taidl.oracle import Oracle

__all__ = [
    "Accelerator",
    "Instruction",
    "Program",
    "Stored",
    "generate_backend",
    "generate_oracle",
    "programs",
]


class Stored(NamedTuple):
    """A tensor in an accelerator's main memory."""

    name: str
    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_rearranged: bool
    """Whether the host pads or reorders the model's tensor of that name to get this one."""
    value: Array | None
    """The elements of a constant."""


class Program(NamedTuple):
    """What an accelerator runs between two turns of the host."""

    assembly: str
    c_source: str
    memory_bytes: int
    inputs: list[Stored]
    outputs: list[Stored]
    counts: dict[str, Any]


def _checked(accelerator: Accelerator) -> Accelerator:
    if not isinstance(accelerator, Accelerator):
        raise Error(f"expected an Accelerator, found {accelerator!r}")
    return accelerator


def generate_oracle(accelerator: Accelerator) -> Oracle:
    """The simulator for hand-written kernels, with TAIDL's `kernel` and `api`."""
    return _checked(accelerator).generate_oracle()


def generate_backend(accelerator: Accelerator) -> Accelerator:
    """Analyse the instructions now, rather than in the first compile, and return the target."""
    return _checked(accelerator).generate_backend()


def programs(owner: Model | Kernel | Accelerator) -> list[Program]:
    """The code of a model, or of a kernel's latest call, in the order that it runs.

    For an accelerator, it is the code of all that was compiled for it and still exists, such as
    the graphs of `torch.compile`, JAX and TensorFlow.
    """
    if isinstance(owner, Kernel):
        if owner._latest is None:
            raise Error("the kernel has no programs before its first call, which gives it shapes")
        owner = owner._latest
    if not isinstance(owner, Model | Accelerator):
        raise Error(f"expected a compiled model, a kernel or an accelerator, found {owner!r}")

    def stored(slots: list[Any]) -> list[Stored]:
        return [Stored(*slot)._replace(shape=tuple(slot[3])) for slot in slots]

    return [
        Program(assembly, source, size, stored(inputs), stored(outputs), json.loads(counts))
        for assembly, source, size, inputs, outputs, counts in _native.describe_programs(
            owner._compiled if isinstance(owner, Model) else owner._built()
        )
    ]
