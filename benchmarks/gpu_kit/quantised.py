"""Quantises models as ONNX Runtime's tools do, but in PyTorch's plain arithmetic."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from gpu_kit import vision

BLOCK = 32


class Encoded(nn.Module):
    """A layer whose weights have 4 bits and a scale for each block, or 8 and one for each row."""

    def __init__(self, layer: nn.Linear | nn.Conv2d, bits: int) -> None:
        super().__init__()
        self.bits, self.bias = bits, layer.bias
        weights = layer.weight.detach()
        blocks = weights.unflatten(1, (-1, BLOCK)) if bits == 4 else weights
        axes = (2,) if bits == 4 else tuple(range(1, blocks.dim()))
        self.register_buffer("scales", blocks.abs().amax(axes, True) / (2 ** (bits - 1) - 1))
        codes = (blocks / self.scales).round()
        self.register_buffer("codes", (codes + 8).byte() if bits == 4 else codes.char())
        self.register_buffer("dense", None)
        self.operation: Callable[..., Tensor] = functional.linear
        if isinstance(layer, nn.Conv2d):
            options = {name: getattr(layer, name) for name in ("stride", "padding", "groups")}
            self.operation = partial(functional.conv2d, **options)

    def decoded(self) -> Tensor:
        if self.bits == 4:
            return (((self.codes & 15).to(self.scales.dtype) - 8) * self.scales).flatten(1)
        return self.codes.to(self.scales.dtype) * self.scales

    def forward(self, x: Tensor) -> Tensor:
        return self.operation(x, self.decoded() if self.dense is None else self.dense, self.bias)


class Rounding(nn.Module):
    """To bytes and back, over the range of each call's values until it is calibrated."""

    def __init__(self) -> None:
        super().__init__()
        self.is_skipped = False
        self.register_buffer("scale", None)
        self.register_buffer("zero", None)

    @staticmethod
    def fit(x: Tensor) -> tuple[Tensor, Tensor]:
        least = x.min().clamp(max=0)
        scale = (x.max().clamp(min=0) - least) / 255
        return scale, (-least / scale).round().byte()

    def forward(self, x: Tensor) -> Tensor:
        if self.is_skipped:
            return x
        if self.training:
            self.scale, self.zero = self.fit(x)
        scale, zero = self.fit(x) if self.scale is None else (self.scale, self.zero)
        codes = ((x / scale).round() + zero.to(x.dtype)).clamp(0, 255).byte()
        return (codes.int() - zero.int()).to(x.dtype) * scale


def _replace(module: nn.Module, change: Callable[[nn.Module], nn.Module]) -> nn.Module:
    for name, child in module.named_children():
        setattr(module, name, _replace(child, change))
    return change(module)


def in_four_bits(module: nn.Module) -> nn.Module:
    return _replace(module, lambda each: Encoded(each, 4) if isinstance(each, nn.Linear) else each)


def in_dynamic_bytes(module: nn.Module) -> nn.Module:
    def change(each: nn.Module) -> nn.Module:
        return nn.Sequential(Rounding(), Encoded(each, 8)) if isinstance(each, nn.Linear) else each

    return _replace(module, change)


def in_static_bytes(module: nn.Module, sample: Tensor) -> nn.Module:
    """For a convolutional network, whose tensors between layers all become bytes."""

    def change(each: nn.Module) -> nn.Module:
        if isinstance(each, vision.Convolution):
            layer, norm, activation = each
            return nn.Sequential(Encoded(fuse_conv_bn_eval(layer, norm), 8), activation, Rounding())
        if isinstance(each, vision.Residual | vision.Mean | nn.MaxPool2d):
            return nn.Sequential(each, Rounding())
        return Encoded(each, 8) if isinstance(each, nn.Linear) else each

    result = nn.Sequential(Rounding(), _replace(module.eval(), change))
    with torch.no_grad():
        result.train()(sample)
    return result


def decode(module: nn.Module) -> nn.Module:
    """Leaves a model of plain floats, which is what PyTorch has fast kernels for."""
    for each in module.modules():
        if isinstance(each, Encoded):
            each.dense = each.decoded()
        elif isinstance(each, Rounding):
            each.is_skipped = True
    return module
