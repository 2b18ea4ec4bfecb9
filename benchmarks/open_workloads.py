"""Workloads with open dimensions, some quantised. Each is timed at several sizes.

`export` writes NAME@SIZE.onnx, which are links to one file, and the inputs NAME@SIZE.npz.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import quantisers
import workloads

Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Case:
    """A model that is exported at one size, and timed at others."""

    module: Callable[[], nn.Module]
    inputs: Callable[..., Inputs]
    open_axes: Mapping[str, tuple[int, ...]]
    exported: tuple[int, ...]
    sizes: list[tuple[int, ...]]
    quantise: quantisers.Quantiser | None = None


def images(batch: int, height: int, width: int) -> Inputs:
    return {"image": torch.randn(batch, 3, height, width)}


def tokens(batch: int, length: int) -> Inputs:
    ids = torch.randint(5, 1000, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def vision(name: str) -> nn.Module:
    return workloads.torchvision_model(name, size=96)[0]


def text(kind: str, **config: Any) -> nn.Module:
    return workloads.text_model(kind, **config)[0]


def upscaler() -> nn.Module:
    """Few channels on large images."""
    return nn.Sequential(
        nn.Conv2d(3, 24, 5, padding=2), nn.ReLU(), nn.Conv2d(24, 12, 3, padding=1), nn.ReLU(),
        nn.Conv2d(12, 12, 3, padding=1), nn.PixelShuffle(2),
    )  # fmt: skip


class Vocoder(nn.Module):
    """Transposed and dilated convolutions over a long signal, as in HiFi-GAN."""

    def __init__(self) -> None:
        super().__init__()
        self.enter, self.leave = nn.Conv1d(80, 128, 7, padding=3), nn.Conv1d(16, 1, 7, padding=3)
        self.ups = nn.ModuleList(nn.ConvTranspose1d(c, c // 2, 8, 4, 2) for c in (128, 64, 32))
        self.blocks = nn.ModuleList(nn.Conv1d(c, c, 7, padding=9, dilation=3) for c in (64, 32, 16))

    def forward(self, mel: Tensor) -> Tensor:
        x = self.enter(mel)
        for up, block in zip(self.ups, self.blocks, strict=True):
            x = up(functional.leaky_relu(x, 0.1))
            x = x + block(functional.leaky_relu(x, 0.1))
        return self.leave(x).tanh()


def perceptron(*widths: int) -> nn.Module:
    return workloads.chain(1, *widths)[0]


IMAGE_AXES = {"image": (0, 2, 3)}
TOKEN_AXES = {"input_ids": (0, 1), "attention_mask": (0, 1)}
SMALL_BERT = partial(text, "bert", hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
SMALL_LLAMA = partial(
    text, "llama", hidden_size=2048, intermediate_size=8192, num_hidden_layers=2,
    num_attention_heads=32, num_key_value_heads=8, vocab_size=2000,
)  # fmt: skip

CASES = {
    "open_resnet18": Case(
        partial(vision, "resnet18"),
        images,
        IMAGE_AXES,
        (2, 96, 128),
        [(1, 224, 224), (64, 32, 32), (1, 720, 1280)],
    ),
    "open_upscaler": Case(upscaler, images, IMAGE_AXES, (2, 40, 48), [(1, 32, 32), (1, 540, 960)]),
    "open_bert": Case(SMALL_BERT, tokens, TOKEN_AXES, (2, 9), [(1, 6), (1, 512), (64, 12)]),
    "open_llama": Case(SMALL_LLAMA, tokens, TOKEN_AXES, (2, 9), [(1, 1), (4, 1), (1, 1024)]),
    "open_vocoder": Case(
        Vocoder,
        lambda batch, frames: {"mel": torch.randn(batch, 80, frames)},
        {"mel": (0, 2)},
        (2, 20),
        [(1, 16), (1, 3000)],
    ),
    "open_perceptron": Case(
        partial(perceptron, 400, 1024, 512, 256, 1),
        lambda rows: {"x": torch.randn(rows, 400)},
        {"x": (0,)},
        (5,),
        [(1,), (4096,)],
    ),
    **{
        f"int8_{name}": Case(
            partial(vision, name),
            images,
            {"image": (0,)},
            (2, 224, 224),
            [(1, 224, 224)],
            quantisers.static_int8,
        )
        for name in ("resnet50", "mobilenet_v2")
    },
    "int8_bert": Case(
        partial(text, "bert"),
        tokens,
        TOKEN_AXES,
        (2, 9),
        [(1, 8), (1, 128)],
        quantisers.dynamic_int8,
    ),
    "int4_llama": Case(
        SMALL_LLAMA, tokens, TOKEN_AXES, (2, 9), [(1, 1), (1, 256)], quantisers.int4
    ),
}
SIZES = {
    f"{name}@{'x'.join(map(str, size))}": size
    for name, case in CASES.items()
    for size in case.sizes
}


def group_of(label: str) -> str:
    return "quantised" if CASES[label.partition("@")[0]].quantise else "open"


def export(label: str, path: Path) -> None:
    name = label.partition("@")[0]
    case, shared = CASES[name], path.with_stem(name)
    if not shared.exists():
        torch.manual_seed(0)
        module, example = case.module().eval(), case.inputs(*case.exported)
        axes = [dict.fromkeys(case.open_axes[each], torch.export.Dim.DYNAMIC) for each in example]
        with torch.no_grad():
            program = torch.onnx.export(
                module,
                tuple(example.values()),
                input_names=list(example),
                dynamic_shapes=axes,
                verbose=False,
            )
        program.save(shared)
        if case.quantise:
            quantisers.apply(case.quantise, shared, {key: x.numpy() for key, x in example.items()})
    path.unlink(missing_ok=True)
    path.hardlink_to(shared)
    torch.manual_seed(0)
    feeds = {each: x.numpy() for each, x in case.inputs(*SIZES[label]).items()}
    np.savez(path.with_suffix(".npz"), **feeds)
