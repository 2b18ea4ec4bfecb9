"""Five published networks in nothing but PyTorch. The tests compare them with the libraries'."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


class Convolution(nn.Sequential):
    def __init__(
        self,
        before: int,
        after: int,
        window: int = 1,
        stride: int = 1,
        groups: int = 1,
        then: Callable[[], nn.Module] = nn.Identity,
        has_norm: bool = True,
    ) -> None:
        layer = nn.Conv2d(before, after, window, stride, window // 2, 1, groups, not has_norm)
        super().__init__(layer, nn.BatchNorm2d(after) if has_norm else nn.Identity(), then())


class Residual(nn.Module):
    def __init__(
        self,
        *layers: nn.Module,
        shortcut: nn.Module | None = None,
        then: Callable[[], nn.Module] = nn.Identity,
    ) -> None:
        super().__init__()
        self.layers, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()
        self.then = then()

    def forward(self, x: Tensor) -> Tensor:
        return self.then(self.layers(x) + self.shortcut(x))


class Mean(nn.Module):
    def __init__(self, *axes: int) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(self.axes)


def resnet50() -> nn.Module:
    layers, before = [Convolution(3, 64, 7, 2, then=nn.ReLU), nn.MaxPool2d(3, 2, 1)], 64
    for stage, count in enumerate((3, 4, 6, 3)):
        for block in range(count):
            width, stride = 64 << stage, 2 if stage > 0 and block == 0 else 1
            bottleneck = Residual(
                Convolution(before, width, then=nn.ReLU),
                Convolution(width, width, 3, stride, then=nn.ReLU),
                Convolution(width, 4 * width),
                shortcut=Convolution(before, 4 * width, 1, stride) if block == 0 else None,
                then=nn.ReLU,
            )
            layers, before = [*layers, bottleneck], 4 * width
    return nn.Sequential(*layers, Mean(2, 3), nn.Linear(before, 1000))


def mobilenet_v2() -> nn.Module:
    layers, before = [Convolution(3, 32, 3, 2, then=nn.ReLU6)], 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for after, count, stride in stages:
        for block in range(count):
            wide = before if len(layers) == 1 else 6 * before
            parts = [Convolution(before, wide, then=nn.ReLU6)] if wide > before else []
            parts += [Convolution(wide, wide, 3, 1 if block else stride, wide, nn.ReLU6)]
            parts += [Convolution(wide, after)]
            layers, before = [*layers, (Residual if block else nn.Sequential)(*parts)], after
    layers += [Convolution(before, 1280, then=nn.ReLU6), Mean(2, 3), nn.Linear(1280, 1000)]
    return nn.Sequential(*layers)


class Shuffle(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        half, self.shrinks = after // 2, before != after
        self.left = nn.Identity()
        if self.shrinks:
            self.left = nn.Sequential(
                Convolution(before, before, 3, 2, before), Convolution(before, half, then=nn.ReLU)
            )
        self.right = nn.Sequential(
            Convolution(before if self.shrinks else half, half, then=nn.ReLU),
            Convolution(half, half, 3, 1 + self.shrinks, half),
            Convolution(half, half, then=nn.ReLU),
        )

    def forward(self, x: Tensor) -> Tensor:
        left, right = (x, x) if self.shrinks else x.chunk(2, 1)
        joined = torch.cat([self.left(left), self.right(right)], 1)
        return joined.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def shufflenet_v2() -> nn.Module:
    widths = [24] + [116] * 4 + [232] * 8 + [464] * 4
    return nn.Sequential(
        Convolution(3, 24, 3, 2, then=nn.ReLU),
        nn.MaxPool2d(3, 2, 1),
        *map(Shuffle, widths, widths[1:]),
        Convolution(464, 1024, then=nn.ReLU),
        Mean(2, 3),
        nn.Linear(1024, 1000),
    )


class LinearAttention(nn.Module):
    HEAD = 16

    def __init__(self, width: int) -> None:
        super().__init__()
        wide = 3 * width
        self.qkv = nn.Conv2d(width, wide, 1, bias=False)
        self.coarser = nn.Sequential(
            nn.Conv2d(wide, wide, 5, padding=2, groups=wide, bias=False),
            nn.Conv2d(wide, wide, 1, groups=wide // self.HEAD, bias=False),
        )
        self.out = Convolution(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x)
        heads = torch.cat([qkv, self.coarser(qkv)], 1).flatten(2).unflatten(1, (-1, 3 * self.HEAD))
        q, k, v = heads.mT.float().chunk(3, -1)
        sums = q.relu() @ (k.relu().mT @ functional.pad(v, (0, 1), value=1.0))
        attended = (sums[..., :-1] / (sums[..., -1:] + 1e-5)).to(x.dtype)
        return self.out(attended.mT.reshape(x.shape[0], -1, *x.shape[2:]))


def _inverted(before: int, after: int, has_norms: bool) -> nn.Module:
    wide, stride = 4 * before, 1 + (before != after)
    layers = (
        Convolution(before, wide, then=nn.Hardswish, has_norm=has_norms),
        Convolution(wide, wide, 3, stride, wide, nn.Hardswish, has_norms),
        Convolution(wide, after),
    )
    return Residual(*layers) if before == after else nn.Sequential(*layers)


def efficientvit_b0() -> nn.Module:
    layers = [
        Convolution(3, 8, 3, 2, then=nn.Hardswish),
        Residual(Convolution(8, 8, 3, groups=8, then=nn.Hardswish), Convolution(8, 8)),
    ]
    for width in (16, 32):
        layers += [_inverted(width // 2, width, True), _inverted(width, width, True)]
    for width in (64, 128):
        layers.append(_inverted(width // 2, width, False))
        for _ in range(2):
            layers += [Residual(LinearAttention(width)), _inverted(width, width, False)]
    return nn.Sequential(
        *layers,
        Convolution(128, 1024, then=nn.Hardswish),
        Mean(2, 3),
        nn.Linear(1024, 1280, bias=False),
        nn.LayerNorm(1280),
        nn.Hardswish(),
        nn.Linear(1280, 1000),
    )


WINDOW = 7


def _windows(x: Tensor) -> Tensor:
    """From (batch, height, width, channels) to (batch, window, place, channels)."""
    tiled = x.unflatten(2, (-1, WINDOW)).unflatten(1, (-1, WINDOW))
    return tiled.transpose(2, 3).flatten(3, 4).flatten(1, 2)


class WindowAttention(nn.Module):
    def __init__(self, width: int, side: int, is_shifted: bool) -> None:
        super().__init__()
        self.heads, self.shift = width // 32, WINDOW // 2 if is_shifted and side > WINDOW else 0
        self.biases = nn.Parameter(0.02 * torch.randn((2 * WINDOW - 1) ** 2, self.heads))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        # After the shift, a window at an edge holds parts that were not neighbours.
        has_wrapped = (torch.arange(side) >= side - self.shift).float()
        parts = _windows((2 * has_wrapped[:, None] + has_wrapped)[None, :, :, None])[0]
        self.register_buffer("mask", -100.0 * (parts != parts.mT)[:, None])

    def forward(self, x: Tensor) -> Tensor:
        batch, side, _, width = x.shape
        places = torch.arange(WINDOW**2, device=x.device)
        codes = places // WINDOW * (2 * WINDOW - 1) + places % WINDOW
        bias = self.biases[codes[:, None] - codes + 2 * WINDOW * (WINDOW - 1)].permute(2, 0, 1)
        mask = bias[None].contiguous()
        if self.shift:
            x = x.roll((-self.shift, -self.shift), (1, 2))
            mask = (mask + self.mask).repeat(batch, 1, 1, 1)
        qkv = self.qkv(_windows(x).flatten(0, 1)).unflatten(2, (3, self.heads, -1))
        attended = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), mask)
        tiled = self.out(attended.transpose(1, 2).flatten(2))
        tiled = tiled.view(batch, side // WINDOW, -1, WINDOW, WINDOW, width)
        x = tiled.transpose(2, 3).reshape(x.shape)
        return x.roll((self.shift, self.shift), (1, 2)) if self.shift else x


class ChannelsLast(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1)


class MergePatches(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 4, 2, 5).flatten(3)


def swin_tiny() -> nn.Module:
    layers = [nn.Conv2d(3, 96, 4, 4), ChannelsLast(), nn.LayerNorm(96)]
    for stage, count in enumerate((2, 2, 6, 2)):
        width = 96 << stage
        if stage > 0:
            layers += [MergePatches(), nn.LayerNorm(2 * width), nn.Linear(2 * width, width, False)]
        for block in range(count):
            attention = WindowAttention(width, 56 >> stage, block % 2 == 1)
            perceptron = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            layers.append(Residual(nn.LayerNorm(width), attention))
            layers.append(Residual(nn.LayerNorm(width), *perceptron))
    return nn.Sequential(*layers, nn.LayerNorm(768), Mean(1, 2), nn.Linear(768, 1000))
