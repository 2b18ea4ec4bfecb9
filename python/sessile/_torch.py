"""Kernels on PyTorch tensors, as nodes of autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from sessile._error import Error


class Kernel(Protocol):
    """What this module needs of `sessile.Kernel`, which imports it."""

    _options: dict[str, Any]

    @property
    def input_names(self) -> list[str]: ...

    def _gradient(self, names: tuple[str, ...]) -> "Kernel": ...

    def _run(
        self, values: Sequence[Any], upload: Callable[[Any], Any] = ..., /
    ) -> Sequence[Any]: ...


def call_on_tensors(kernel: Kernel, arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in arguments):
        outputs: Sequence[torch.Tensor] = Application.apply(kernel, *arguments)
        return outputs
    return run(kernel, arguments)


class Application(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: Kernel, *arguments: Any) -> tuple[torch.Tensor, ...]:
        context.kernel = kernel
        context.save_for_backward(*(each if torch.is_tensor(each) else None for each in arguments))
        # Autograd would not notice a change to a NumPy array before the backward pass.
        context.others = [
            None if torch.is_tensor(each) else each.copy() if isinstance(each, np.ndarray) else each
            for each in arguments
        ]
        outputs = run(kernel, arguments)
        context.mark_non_differentiable(*(each for each in outputs if not each.is_floating_point()))
        return outputs

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        kernel: Kernel = context.kernel
        needed = zip(kernel.input_names, context.needs_input_grad[1:], strict=True)
        names = tuple(name for name, is_needed in needed if is_needed)
        saved = zip(context.saved_tensors, context.others, strict=True)
        arguments = [other if tensor is None else tensor for tensor, other in saved]
        results = call_on_tensors(kernel._gradient(names), [*arguments, *cotangents])
        return None, *map(dict(zip(names, results, strict=True)).get, kernel.input_names)


def run(kernel: Kernel, arguments: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    gpu = next((each.device for each in arguments if torch.is_tensor(each) and each.is_cuda), None)
    if gpu is not None and kernel._options["target"] == "cuda":
        values = [
            each.detach().contiguous() if torch.is_tensor(each) else each for each in arguments
        ]
        outputs = kernel._run(values, lambda scalar: to_tensor(scalar).to(gpu))
        return tuple(map(torch.from_dlpack, outputs))
    values = [
        to_array(each, name) if torch.is_tensor(each) else each
        for each, name in zip(arguments, kernel.input_names, strict=True)
    ]
    return tuple(map(to_tensor, kernel._run(values)))


def to_array(tensor: torch.Tensor, name: str) -> Any:
    if not tensor.is_cpu:
        raise Error(
            f"input {name!r} is on {tensor.device}, where the kernel's target cannot read it"
        )
    try:
        if tensor.dtype != torch.bfloat16:
            return tensor.numpy(force=True)
        import ml_dtypes

        return (
            tensor.detach()
            .resolve_neg()
            .view(torch.int16)
            .numpy(force=True)
            .view(ml_dtypes.bfloat16)
        )
    except (TypeError, RuntimeError) as error:
        raise Error(f"input {name!r} is not a dense array of a supported type: {error}") from None


def to_tensor(array: Any) -> torch.Tensor:
    if array.dtype.kind != "V":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
